"""Putting the outcomes of a comparison into words for an operator."""

from __future__ import annotations

from collections.abc import Sequence

from ..findings import ERROR, NOTE, WARNING, Finding, Report
from ..history import repairs
from ..live.outcome import Obstacle, Outcome
from ..objects.owner import Lease
from ..objects.wanted import NEW_PLAN, Renewal

CUT = "cut"  # The `kind` of the outcome that a host link has been set down on purpose.
_RESTART = "Restart the container."


def add_to_report(report: Report, subject: str, outcomes: Sequence[Outcome], *, dry_run: bool = False) -> None:
    """Add each outcome to a report, as a change or as a finding. `subject` names what was compared."""
    unknown_plugins = {
        (outcome.record.attachment.network, outcome.what)
        for outcome in outcomes
        if outcome.record and outcome.obstacle == Obstacle.UNKNOWN_PLUGIN
    }
    for network, plugin in sorted(unknown_plugins):
        whose = f"the plugin {plugin}" if plugin else "the plugins before cni-order"
        message = f"{network}: what {whose} wrote isn't recorded, so it is neither checked nor restored"
        remedy = "If a firewall reload took it, restart the containers."
        report.findings.append(Finding("not-checked", NOTE, message, remedy, network=network))
    for outcome in outcomes:
        attachment = outcome.record.attachment if outcome.record else None
        if outcome.wanted.kind == CUT:
            report.changed.append(("would cut" if dry_run else "cut", f"{attachment}: {outcome.what}"))
        elif not outcome.obstacle:
            verb = "would restore" if dry_run else "restored"
            report.changed.append((verb, f"{attachment or 'host links'}: {outcome.what}"))
            report.restored.append((attachment, _sort_of(outcome)))
        elif outcome.obstacle != Obstacle.UNKNOWN_PLUGIN:
            finding = as_finding(outcome, attachment or subject)
            report.findings.append(finding.about(attachment) if attachment else finding)


def _sort_of(outcome: Outcome) -> str:
    """The word by which syslog names the sort of thing that an outcome is about."""
    parts = outcome.wanted.parts
    if outcome.wanted.kind == NEW_PLAN:
        return repairs.ROUTES
    if any(isinstance(part, Lease) for part in parts):
        return repairs.LEASE
    if any(isinstance(part, Renewal) for part in parts):
        return repairs.RENEWAL
    if parts or not outcome.record:  # What host links share is their rules.
        return repairs.RULES
    return repairs.INTERFACE


def as_finding(outcome: Outcome, whose: object) -> Finding:
    """The finding that explains an outcome's obstacle, and what to do about it. `whose` starts its message."""
    cant_restore = f"{whose}: can't restore {outcome.what}" if outcome.what else str(whose)
    match outcome.obstacle:
        case Obstacle.BUSY:
            return busy_finding(whose)
        case Obstacle.RESTART:
            return Finding("restart-needed", ERROR, f"{whose}: {outcome.what}", _RESTART)
        case Obstacle.NO_MASTER:
            message = f"{whose}: {outcome.what}, and its master {outcome.detail} is missing or down"
            return Finding("interface-down", ERROR, message, f"Bring {outcome.detail} back, and run cni-order repair.")
        case Obstacle.ADDRESS_TAKEN:
            remedy = "Restart one of the two containers, and run cni-order repair."
            message = f"{cant_restore}: the address is now leased to {outcome.detail}"
            return Finding("address-taken", ERROR, message, remedy)
        case Obstacle.RIVAL:
            remedy = "Restart or stop the container, or take the address from that machine and run cni-order repair."
            return Finding("address-taken", ERROR, f"{cant_restore}: {outcome.detail}", remedy)
        case Obstacle.PORT_TAKEN:
            remedy = (
                "Give one of the two containers another port. If none has that address, run repair on the host itself."
            )
            return Finding("port-taken", ERROR, f"{cant_restore}: the port now leads to {outcome.detail}", remedy)
        case Obstacle.UNDONE:
            remedy = "Find what flushes the firewall or resets the interfaces, and run cni-order repair."
            return Finding("repair-undone", WARNING, f"{cant_restore}: it is gone again after the repair", remedy)
        case Obstacle.UNRECORDED:
            message = f"{cant_restore}: nothing records how portmap was configured"
            return Finding("restart-needed", ERROR, message, _RESTART)
    remedy = "Remove the cause, and run cni-order repair."
    return Finding("repair-failed", ERROR, f"{cant_restore}: {outcome.detail}", remedy)


def busy_finding(whose: object) -> Finding:
    """The note that an attachment was passed over because another call is working on it."""
    return Finding("container-busy", NOTE, f"{whose}: another call is working on it")
