"""The syslog lines for teardowns that no runtime's DEL has asked for."""

from __future__ import annotations

from collections.abc import Sequence

from ..history import departed
from ..history.lines import attachment_fields, send_about
from ..log import Fields, failure_fields, send_to_syslog
from .execute import TargetOutcome
from .facts import Source


def log_teardowns(outcomes: Sequence[TargetOutcome], verb: str = "CLEANUP", fields: Fields | None = None) -> None:
    """Send a line, with these further fields, for each target that was changed or has failed.

    The workloads of the records that are gone are remembered for their DELs.
    """
    removed = []
    for outcome in outcomes:
        target = outcome.target
        if not (outcome.has_acted or outcome.failures) or (outcome.spared and not target.only_rules):
            continue
        line = {**(fields or {}), **(failure_fields(outcome.failures.merged()) if outcome.failures else {})}
        is_partial = target.only_link or target.only_rules
        if is_partial:  # It keeps its addresses, so the line must not seem to free them.
            line |= {"removed": "link" if target.only_link else "rules", "address": None, "addresses": None}
        if target.source == Source.RECORD and target.record:
            send_about(target.record, verb, line)
            if not (is_partial or outcome.failures):
                removed.append(target.record)
        else:
            addresses = sorted(target.leak.alone) if target.leak else None
            send_to_syslog({"verb": verb, **attachment_fields(target.attachment), "addresses": addresses, **line})
    departed.remember(removed)
