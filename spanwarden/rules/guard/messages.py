"""The text of a denial. It is built from the rule alone, so it quotes no value of any step."""

from spanwarden.client.denials import format_denial_reference
from spanwarden.rules.ruleset import Rule
from spanwarden.rules.verbs import NO_RETRY_ADVICE

MISSING_EVIDENCE_REASON = "an argument, an earlier result or part of the history is missing"
NO_USER_REASON = "the session has no user_id"
UNREPORTED_STEP_REASON = "it reads model calls or runs, which the guard does not see"


def format_denial(rule: Rule, call_id: str, unknown_reason: str | None) -> str:
    """Return the message for the model. `unknown_reason` is `None` for a definite violation."""
    sentences = [f"This call was denied by the rule '{rule.id}' and did not run."]
    if rule.description:
        sentences.append(" ".join(rule.description.split()).removesuffix(".") + ".")
    if unknown_reason:
        sentences.append(f"The rule could not be checked, because {unknown_reason}.")
    if unknown_reason in (None, MISSING_EVIDENCE_REASON):
        sentences.append(rule.traits.denial_advice)
    else:
        sentences.append(NO_RETRY_ADVICE)
    return " ".join([*sentences, format_denial_reference(call_id)])
