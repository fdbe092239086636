"""Finds the preconditions that are variants of one another, or that others imply."""

from collections.abc import Sequence

from spanwarden.analysis.suggestions.validation import Evidence


def count_constraints(evidence: Evidence) -> int:
    precondition = evidence.candidate.precondition
    return precondition.constraint_count if precondition else 0


def has_same_tools(first: Evidence, second: Evidence) -> bool:
    """Return whether both are preconditions between the same tools, on at most one argument."""
    left, right = first.candidate.precondition, second.candidate.precondition
    if not (left and right) or first.candidate.subject_tools != second.candidate.subject_tools:
        return False
    has_distinct_links = left.link and right.link and left.link[0] != right.link[0]
    return left.tools == right.tools and not has_distinct_links


def is_stricter_variant(first: Evidence, second: Evidence) -> bool:
    """Return whether `first` is `second`, or a precondition of the same tool that implies it."""
    left, right = first.candidate.precondition, second.candidate.precondition
    if not (left and right) or first.candidate.subject_tools != second.candidate.subject_tools:
        return first is second
    return left.implies_precondition(right)


def drop_implied_rules(selected: Sequence[Evidence]) -> list[Evidence]:
    kept = list(selected)
    for evidence in reversed(selected):
        if _is_implied(evidence, [other for other in kept if other is not evidence]):
            kept.remove(evidence)
    return kept


def _is_implied(evidence: Evidence, others: Sequence[Evidence]) -> bool:
    """Return whether a stricter precondition, or a chain of them, in `others` implies this one."""
    if (target := evidence.candidate.precondition) is None:
        return False
    (subject,) = evidence.candidate.subject_tools
    # Each entry is a tool that must have run, and its argument that equals the target's.
    stack, visited = [(subject, target.link and target.link[0])], set()
    while stack:
        tool, argument = entry = stack.pop()
        visited.add(entry)
        for other in others:
            earlier = other.candidate.precondition
            if earlier is None or other.candidate.subject_tools != (tool,):
                continue
            earlier_argument = (
                earlier.link[1] if earlier.link and earlier.link[0] == argument else None
            )
            link = (target.link[0], earlier_argument) if target.link and earlier_argument else None
            holds = earlier.holds if tool == subject else None
            if earlier._replace(link=link, holds=holds).implies_precondition(target):
                return True
            if len(earlier.tools) == 1 and (earlier.tools[0], earlier_argument) not in visited:
                stack.append((earlier.tools[0], earlier_argument))
    return False
