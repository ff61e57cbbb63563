"""Restoring what keeps others away from the host's loopback: XFRM policies, and a rule for host ports there."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from ..context import Context
from ..findings import ERROR, Finding, Report
from ..history.repairs import LOOPBACK
from ..host import loopback
from ..live import localnet, loopback_ports
from ..records.model import Record
from ..spec.errors import CniError

POLICIES_IN_WORDS = "the XFRM policies that shut the host's loopback"
RULE_IN_WORDS = "the rule that shuts host ports on the loopback"


def is_ours_to_shut(context: Context, records: Sequence[Record]) -> bool:
    """Whether it falls to us to protect the host's loopback.

    It does if we look after a network here, or have done so and `route_localnet` has outlived its containers.
    """
    if records or context.store.adopted():
        return True
    return bool(context.store.last_change() and localnet.opened_interfaces(context.host))


def mend(context: Context, records: Sequence[Record], report: Report, *, dry_run: bool) -> None:
    """Put back whatever protection the host's loopback lacks, and report that. `records` are the live attachments."""
    verb = "would restore" if dry_run else "restored"
    with suppress(OSError):  # This kernel can't have them, which `doctor` reports.
        if not loopback.is_shut(context.host) and is_ours_to_shut(context, records):
            is_restored = True if dry_run else loopback.shut(context.host)
            if is_restored:
                report.changed.append((verb, POLICIES_IN_WORDS))
                report.restored.append((None, LOOPBACK))
    try:
        if loopback_ports.is_lacking(context, records):
            if not dry_run:
                loopback_ports.write(context)
            report.changed.append((verb, RULE_IN_WORDS))
            report.restored.append((None, LOOPBACK))
    except CniError as error:
        remedy = "Remove the cause, and run cni-order repair."
        report.findings.append(Finding("repair-failed", ERROR, f"can't restore {RULE_IN_WORDS}: {error.msg}", remedy))
