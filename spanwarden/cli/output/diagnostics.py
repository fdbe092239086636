"""Terminal output of `doctor`."""

from typer import echo

from spanwarden.analysis.diagnostics import DiagnosticsReport, ServiceDiagnostics
from spanwarden.cli.output.terminal import apply_style, sanitize_text
from spanwarden.util.formatting import format_count

_MAX_PRINTED_NAMES = 40
_EVIDENCE_DESCRIPTIONS = {
    "dropped_attributes": "attributes that the SDK dropped",
    "definitions": "tool schemas",
}


def print_diagnostics(report: DiagnosticsReport) -> None:
    for service in report.services:
        _print_service(service)
        echo()
    if report.unobserved_tools and report.traces:
        echo(apply_style("Rules that name an unobserved tool", "bold"))
        for entry in report.unobserved_tools:
            hint = f"; the nearest is {entry.nearest}" if entry.nearest else ""
            echo(sanitize_text(f"  {entry.rule}: {entry.tool}{hint}"))
    if report.unmatched_rules:
        echo(apply_style("Rules whose applies_to matches no trace", "bold"))
        echo(sanitize_text(f"  {', '.join(report.unmatched_rules)}"))
    if report.rejected_events:
        echo(apply_style("Tool events that were rejected since the daemon started", "bold"))
        for events in report.rejected_events:
            echo(sanitize_text(f"  {events.describe_rejection()}"))


def _print_service(service: ServiceDiagnostics) -> None:
    name = sanitize_text(service.service or "(no service name)", max_length=100)
    echo(
        f"{apply_style(name, 'bold')}: {format_count(service.traces, 'trace')}, "
        f"{service.agent_traces:,} with agent steps"
    )
    if not service.agent_traces:
        for line in (
            "No rule applies. If these spans are an agent's, describe them with a `mapping`",
            "in the settings, or instrument it with a framework's OpenTelemetry support.",
        ):
            _print_field("", line)
        return
    environments = _format_counts(service.environments) or "not set: deployment.environment.name"
    _print_field("dialects", _format_counts(service.dialects))
    _print_field("environments", environments)
    _print_field("tools", _format_counts(service.tools) or "none seen")
    if not service.missing:
        _print_field("missing", "nothing")
    for evidence, gap in service.missing.items():
        description = _describe_evidence(evidence)
        _print_field("missing", f"{description}, in {gap.traces:,} of {service.agent_traces:,}")
        for remediation in gap.remediations:
            _print_field("", f"  fix: {remediation}")
    for rule_id, rule in service.unevaluable_rules.items():
        causes = []
        if rule.missing:
            causes.append(f"needs {' and '.join(map(_describe_evidence, rule.missing))}")
        if rule.unknown:
            causes.append(f"is unknown in {format_count(rule.unknown, 'trace')}")
        _print_field("unevaluable", f"{rule_id} {', and '.join(causes)}")
        if rule.example and not rule.missing:
            _print_field("", f"  {rule.example}")


def _print_field(heading: str, text: str) -> None:
    echo(f"  {heading:13} {sanitize_text(text)}")


def _describe_evidence(evidence: str) -> str:
    return _EVIDENCE_DESCRIPTIONS.get(evidence, evidence.replace("_", " "))


def _format_counts(counts: dict[str, int]) -> str:
    parts = [f"{sanitize_text(name, max_length=80)} ({count:,})" for name, count in counts.items()]
    if len(parts) > _MAX_PRINTED_NAMES:
        parts[_MAX_PRINTED_NAMES:] = [f"and {len(parts) - _MAX_PRINTED_NAMES:,} more"]
    return ", ".join(parts)
