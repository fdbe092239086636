"""`GuardEngine`: routes events to their turn, session and user, and decides calls."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

from msgspec import Struct

from spanwarden.errors import InputError
from spanwarden.rules.guard import messages
from spanwarden.rules.guard.events import Decision, GuardEvent, Identity
from spanwarden.rules.guard.scopes import ScopeHistory, build_trajectory
from spanwarden.rules.matching.context import EvaluationContext
from spanwarden.rules.results import SettleState
from spanwarden.rules.ruleset import Rule, RuleSet
from spanwarden.rules.scope_keys import ScopeKey, SharedScope
from spanwarden.traces.model import Step

type ScopeId = tuple[SharedScope, ScopeKey]


class Denial(NamedTuple):
    """A rule that denies a call."""

    rule: Rule
    unknown_reason: str | None
    """`None` if the call definitely violates the rule."""


class EventSource(Protocol):
    """Supplies the history of the scopes that are not in memory."""

    def load_events(self, scope_id: ScopeId, identity: Identity) -> Iterable[GuardEvent]:
        """Return the accepted events of `scope_id`, which `identity` is in, oldest first."""

    def record_eviction(self, scope_id: ScopeId, last_time: int) -> None:
        """Note that `scope_id`, whose last event was at `last_time`, has left memory."""


class EvictionLog:
    """An `EventSource` that stores no events, and reports an evicted history as lost."""

    def __init__(self) -> None:
        self._last_time_by_hash: dict[int, int] = {}

    def load_events(self, scope_id: ScopeId, identity: Identity) -> Iterable[GuardEvent]:
        if (last_time := self._last_time_by_hash.get(hash(scope_id))) is None:
            return ()
        return [GuardEvent("lost", identity, last_time)]

    def record_eviction(self, scope_id: ScopeId, last_time: int) -> None:
        if last_time:
            self._last_time_by_hash[hash(scope_id)] = last_time


class _Scope(Struct):
    histories: list[ScopeHistory]
    last_time: int = 0
    identity: Identity | None = None
    """That of the latest event. Its user id applies to the events of a session that have none."""
    identity_by_call_id: dict[str, Identity] = {}
    """The allowed calls that have no result."""

    def record_event(self, event: GuardEvent) -> None:
        self.last_time, self.identity = event.time, event.identity
        if event.kind == "call":
            self.identity_by_call_id[event.call_id] = event.identity
        elif event.kind == "result":
            self.identity_by_call_id.pop(event.call_id, None)


class GuardEngine:
    """Enforces `rules`, which default to those of `ruleset` in `mode: block`. Not thread-safe.

    At most `max_scopes` sessions and as many users stay in memory; the least recently used leave.
    """

    def __init__(
        self,
        ruleset: RuleSet,
        source: EventSource,
        max_scopes: int,
        rules: Sequence[Rule] | None = None,
    ) -> None:
        self.ruleset = ruleset
        self.rules = [r for r in ruleset.rules if r.mode == "block"] if rules is None else rules
        self._source = source
        self._max_scopes = max_scopes
        unreported = list(filter(_reads_unreported_steps, self.rules))
        self._rules_by_scope = {
            scope: [r for r in self.rules if r.scope == scope and r not in unreported]
            for scope in ("trace", "session", "user")
        }
        uncheckable = [(rule, messages.UNREPORTED_STEP_REASON) for rule in unreported]
        user_rules = [(rule, messages.NO_USER_REASON) for rule in self._rules_by_scope["user"]]
        self._uncheckable_rules = {True: uncheckable, False: uncheckable + user_rules}
        """The rules that are unknown for every call they select, by whether there is a user id."""
        self._scopes: dict[SharedScope, OrderedDict[ScopeKey, _Scope]] = {
            "session": OrderedDict(),
            "user": OrderedDict(),
        }
        self._last_time = 0

    def load_scopes(self, event: GuardEvent) -> list[ScopeId]:
        """Load the session and any user of `event`, complete its identity, and return their ids.

        Raises `InputError` for a result whose call is not pending.
        """
        identity, build_key = event.identity, self.ruleset.systems.build_key
        key = build_key(identity.service, identity.environment, identity.session_id)
        assert key
        session = self._get_scope(("session", key), identity)
        if event.kind == "result":
            if event.call_id not in session.identity_by_call_id:
                raise InputError("`call_id` is not that of a pending call in this session")
            identity = event.identity = session.identity_by_call_id[event.call_id]
        elif identity.user_id is None and session.identity and session.identity.user_id:
            identity = event.identity = identity.inherit_user_id(session.identity)
        if identity.user_id is None or not self._rules_by_scope["user"]:
            return [("session", key)]
        user_key = key[0], key[1], identity.user_id
        self._get_scope(("user", user_key), identity)
        return [("session", key), ("user", user_key)]

    def apply_event(self, event: GuardEvent) -> list[Denial]:
        """Add `event` unless it is a denied call, and return its denials, definite ones first.

        Raises as `load_scopes` does. After any other exception, the event's scopes are evicted.
        """
        scope_ids, histories = self.load_scopes(event), []
        # The run of a trace starts 1 ns before its first event.
        event.time = self._last_time = max(event.time, self._last_time + 2)
        for name, key in scope_ids:
            scope = self._scopes[name][key]
            scope.last_time = event.time
            histories += scope.histories
        try:
            denials = self._apply_to_histories(event, histories)
        except BaseException:
            for scope_id in scope_ids:
                self.evict_scope(scope_id)
            raise
        if not denials:
            self._scopes["session"][scope_ids[0][1]].record_event(event)
        return denials

    def is_pending_call(self, event: GuardEvent) -> bool:
        """Return whether the session of `event` has a pending call with its `call_id`."""
        (name, key), *_ = self.load_scopes(event)
        return event.call_id in self._scopes[name][key].identity_by_call_id

    def evict_scope(self, scope_id: ScopeId) -> None:
        """Remove a session or user from memory. Its next event loads it from the source."""
        name, key = scope_id
        self._source.record_eviction(scope_id, self._scopes[name].pop(key).last_time)

    def evict_idle_scopes(self, cutoff_time: int) -> None:
        """Remove the sessions and users whose last event is before `cutoff_time` from memory."""
        for name, scopes in self._scopes.items():
            while scopes and scopes[key := next(iter(scopes))].last_time < cutoff_time:
                self.evict_scope((name, key))

    def _apply_to_histories(self, event: GuardEvent, histories: list[ScopeHistory]) -> list[Denial]:
        denials = []
        for history in histories:
            for rule, is_unknown in history.apply_event(event):
                reason = messages.MISSING_EVIDENCE_REASON if is_unknown else None
                denials.append(Denial(rule, reason))
        if event.kind != "call":
            return denials
        for rule, reason in self._uncheckable_rules[event.identity.user_id is not None]:
            if self._selects_call(rule, event):
                denials.append(Denial(rule, reason))
        if denials and (denials := self._select_enforced_denials(denials)):
            for history in histories:
                history.cancel_call(event.call_id)
        return denials

    def _select_enforced_denials(self, denials: list[Denial]) -> list[Denial]:
        return sorted(
            (d for d in denials if not (d.unknown_reason and d.rule.spec.on_unknown == "ignore")),
            key=lambda denial: (bool(denial.unknown_reason), self.rules.index(denial.rule)),
        )

    def _selects_call(self, rule: Rule, event: GuardEvent) -> bool:
        if not rule.verb.subject.tools.matches_by_name[event.tool]:
            return False
        trace = build_trajectory(event.identity, "", event.time)
        call = Step("tool", event.time, event.time, event.tool, event.args, agent=event.agent)
        trace.calls = [call]
        context = EvaluationContext([trace], [SettleState()], self.ruleset.overrides)
        return any(step is call for step in rule.select_steps(context).steps)

    def _get_scope(self, scope_id: ScopeId, identity: Identity) -> _Scope:
        name, key = scope_id
        scopes = self._scopes[name]
        if scope := scopes.get(key):
            scopes.move_to_end(key)
            return scope
        scope = _Scope(
            [
                ScopeHistory(self.ruleset, rules, is_turn=rule_scope == "trace")
                for rule_scope in (("trace", name) if name == "session" else (name,))
                if (rules := self._rules_by_scope[rule_scope])
            ]
        )
        for event in self._source.load_events(scope_id, identity):
            for history in scope.histories:
                history.apply_event(event)
            scope.record_event(event)
        self._last_time = max(self._last_time, scope.last_time)
        if len(scopes) >= self._max_scopes:
            self.evict_scope((name, next(iter(scopes))))
        scopes[key] = scope
        return scope


def build_decision(call_id: str, denials: Sequence[Denial]) -> Decision:
    """Return the decision for the call `call_id`, which names the first of `denials`."""
    if not denials:
        return Decision(True, None, None, call_id)
    rule, reason = denials[0]
    return Decision(False, rule.id, messages.format_denial(rule, call_id, reason), call_id)


def _reads_unreported_steps(rule: Rule) -> bool:
    """Return whether a model call or a run can make a call violate `rule`."""
    counts_subjects = not (rule.traits.allows_omitting_step or rule.traits.is_single_step)
    return any(
        {"model", "run"} & set(selector.kinds)
        for selector in rule.selectors
        if counts_subjects or selector is not rule.verb.subject
    )
