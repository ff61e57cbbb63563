"""For `watch`: failing the health checks of a linked container that is cut off from its LAN.

The host reaches such a container over its link, so a check would pass while no client gets through.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from ...context import Context
from ...findings import ERROR, Finding, Report
from ...firewall.programs import Nftables
from ...history.repairs import log_health_checks
from ...host.process import Runner
from ...host.rtmessages import IFF_RUNNING, IFF_UP
from ...hostlink import withholding
from ...hostlink.removal import linked_attachments
from ...known import plugins as known
from ...known.runtimes import FIRST_IFNAME, is_pod
from ...records.identity import find_netns, gone_interfaces
from ...records.model import Record
from ...repair.comparison import exposure
from ...repair.masters import master_of
from ...spec.errors import Failures
from ...spec.parameters import Attachment
from ...spec.value import value
from .schedule import SETTLE

_GRACE = 3.0  # Seconds. A shorter outage, as when a switch port renegotiates, fails no check.
_REFRESH = 2.0  # Seconds between looks while a container is cut off. Well within `withholding.LIFETIME`.


@value
class _Outage:
    """A linked container that its LAN can't reach, and why, in words."""

    record: Record
    cause: str


class CutOff:
    """Which linked containers are cut off, since when, and when to look next. Times are of the monotonic clock."""

    def __init__(self, context: Context, now: float) -> None:
        """Make the first look due at `now`."""
        self.due = now
        self._context = context
        self._since: dict[Attachment, float] = {}
        self._withheld: set[Attachment] = set()
        self._last_failure = ""

    def disturbed(self, now: float) -> None:
        """A master, a link or the firewall may have changed: look once that has had a moment to settle."""
        self.due = min(self.due, now + SETTLE)

    def look(self, now: float) -> Report:
        """Withhold the containers that have been cut off for long enough, and no others, and report what is new."""
        report, failures = Report(), Failures()
        self.due = now + _REFRESH
        with failures:
            outages = {outage.record.attachment: outage for outage in self._outages()}
            self._since = {attachment: self._since.get(attachment, now) for attachment in outages}
            lasting = {attachment: outages[attachment] for attachment in outages if now >= self._due_for(attachment)}
            self._write(lasting)
            report.changed = self._news(lasting)
            self._log(lasting)
            self._withheld = set(lasting)
            waiting = [self._due_for(attachment) for attachment in outages.keys() - lasting.keys()]
            self.due = min([self.due, *waiting]) if outages else math.inf
        failure = failures[0].msg if failures else ""
        if failure and failure != self._last_failure:
            message = f"can't make the health checks of containers that are cut off from their LAN fail: {failure}"
            report.findings.append(Finding("watch-job-failed", ERROR, message))
        self._last_failure = failure
        return report

    def _due_for(self, attachment: Attachment) -> float:
        """The moment from which an attachment that is cut off is withheld."""
        return self._since[attachment] + _GRACE

    def _write(self, outages: dict[Attachment, _Outage]) -> None:
        """Make the firewall withhold the addresses of just these attachments."""
        plans = (outage.record.link for outage in outages.values())
        if addresses := [address for plan in plans if plan for address in plan.container]:
            withholding.withhold(_nft(self._context), addresses)
        else:
            withholding.remove(_nft(self._context))

    def _news(self, outages: dict[Attachment, _Outage]) -> list[tuple[str, str]]:
        """The changes to report, now that just these attachments are withheld."""
        changes = [
            ("cut", f"{attachment}: the host's new connections to it, so that its health checks fail: {outage.cause}")
            for attachment, outage in outages.items()
            if attachment not in self._withheld
        ]
        for attachment in sorted(self._withheld - outages.keys(), key=str):
            if self._context.store.load(attachment):
                changes.append(("reconnected", f"{attachment}: the host reaches it again"))
        return changes

    def _log(self, outages: dict[Attachment, _Outage]) -> None:
        """Tell syslog of each attachment that is newly withheld, or no longer is, now that just these are."""
        for attachment in self._withheld ^ outages.keys():
            if isinstance(record := self._context.store.load(attachment), Record):
                log_health_checks(record, are_cut=attachment in outages)

    def _outages(self) -> Iterator[_Outage]:
        """The linked containers that are cut off now. A pod's eth0 is left out: its liveness probe would restart it."""
        for attachment in linked_attachments(self._context):
            record = self._context.store.load(attachment)
            if not isinstance(record, Record) or (is_pod(record.cni_args) and record.primary == FIRST_IFNAME):
                continue
            if (cause := self._cause(record)) and not exposure(self._context, attachment):
                yield _Outage(record, cause)

    def _cause(self, record: Record) -> str | None:
        """Why the LAN can't reach an attachment's primary interface, in words. None if nothing says so."""
        chain = next((chain for chain in record.chains if chain.ifname == record.primary), None)
        if not chain or not chain.may_have(known.ON_A_MASTER):
            return None
        if chain.ifname in record.expired_leases:
            return "its DHCP lease has expired"
        host = self._context.host
        master = master_of(host, chain, None)
        if not master:  # No config names it, so ask the container's netns.
            netns = find_netns(record)
            if chain.ifname in gone_interfaces(record, netns):
                return f"{chain.ifname} is gone"
            master = master_of(host, chain, netns)
        if not master:
            return None
        flags = host.flags(master)
        if flags is None:
            return f"its master {master} is missing"
        if not flags & IFF_UP:
            return f"its master {master} is down"
        return None if flags & IFF_RUNNING else f"its master {master} has no carrier"


def release_all(context: Context) -> None:
    """Let the host reach every linked container again. If that fails, it comes about when the entries expire."""
    with Failures():
        withholding.remove(_nft(context))


def _nft(context: Context) -> Nftables:
    """The `nft` program. It isn't the context's own, whose cached answers every job of `watch` would inherit."""
    return Nftables(Runner(context.env, context.timeout), context.host)
