"""Lists the values that `leak` rules protect, so that they can be removed from other output."""

from collections.abc import Sequence

from spanwarden.rules.matching.context import EvaluationContext
from spanwarden.rules.results import SettleState
from spanwarden.rules.ruleset import RuleSet
from spanwarden.traces.model import Trajectory


def list_protected_values(session: Sequence[Trajectory], rules: RuleSet) -> set[str]:
    """Return the values that the `leak` rules in `rules` extract from the steps of `session`."""
    if not (session and rules.overrides.has_secret_sources):
        return set()
    context = EvaluationContext(session, [SettleState()] * len(session), rules.overrides)
    return rules.overrides.extract_secrets(context)
