"""The syslog lines and the counts for what a repair has restored."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from ..findings import Report
from ..log import send_to_syslog
from ..records.model import Record
from ..spec.parameters import Attachment
from . import counters
from .lines import send_about

# What a line's field `restored` can list.
RULES, LEASE, RENEWAL, INTERFACE, LOOPBACK = "rules", "lease", "renewal", "interface", "loopback"
ROUTES = "routes"  # A host link has followed the host's addresses.


def log_repairs(report: Report, records: Sequence[Record]) -> set[str]:
    """Send one line for each of these attachments for which the report has restored something, and one for the host.

    The rules that host links share count for every link, unless they have only changed with its routes. Returns the
    lines' networks, which is "" for the host's.
    """
    restored: dict[Attachment | None, set[str]] = defaultdict(set)
    for attachment, what in report.restored:
        restored[attachment].add(what)
    networks = set()
    if LOOPBACK in restored[None]:
        send_to_syslog({"verb": "REPAIR", "restored": LOOPBACK})
        networks.add("")
    for record in records:
        of_record = restored[record.attachment]
        if record.link and RULES in restored[None] and ROUTES not in of_record:
            of_record.add(RULES)
        if of_record:
            send_about(record, "REPAIR", {"restored": sorted(of_record)})
            networks.add(record.attachment.network)
    return networks


def log_and_count_repairs(report: Report, records: Sequence[Record]) -> None:
    """Send the lines for one run of a repair, and count it once for each network in which it restored something."""
    for network in log_repairs(report, records):
        counters.increment(counters.REPAIRS, network)


def log_health_checks(record: Record, *, are_cut: bool) -> None:
    """Send the line that the host's way to a container has been cut, so that health checks fail, or is open again."""
    send_about(record, "REPAIR", {"cut" if are_cut else "restored": "health-checks"})
