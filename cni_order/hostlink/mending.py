"""Live links against their records, for `repair` and `doctor`. Each function takes many links at once."""

from __future__ import annotations

from collections.abc import Sequence

from ..context import Context
from ..findings import WARNING, Finding
from ..host.netns import Netns
from ..records.model import Record
from ..spec.parameters import Attachment
from ..spec.value import comparable
from . import firewall, wire
from .plan import Names, of_family

# Attached records, each with its open netns. Those without a link are passed over.
Live = Sequence[tuple[Record, Netns]]


@comparable
class Difference:
    """Something that is not as recorded. `attachment` is None for what links share."""

    attachment: Attachment | None
    text: str
    restorable: bool = True  # If not, it takes a restart of the container.


def _links(live: Live) -> firewall.Links:
    return [(Names(record.attachment), record.link) for record, _ in live if record.link]


def _of_rules(changes: firewall.Changes) -> list[Difference]:
    return [
        Difference(None, f"{tool.name} rules differ in {change.table} {' '.join(change.chains)}")
        for tool, change in changes
    ]


def _of_wiring(context: Context, live: Live) -> list[Difference]:
    return [
        Difference(record.attachment, text, restorable=False)
        for record, netns in live
        if record.link
        for text in wire.differences(Names(record.attachment), record.link, context.host, netns)
    ]


def differences(context: Context, live: Live) -> list[Difference]:
    """Changes nothing, and needs no lock."""
    return _of_rules(firewall.differences(context.firewalls, _links(live))) + _of_wiring(context, live)


def restore(context: Context, live: Live) -> list[Difference]:
    """Returns what differed: all that is `restorable` has been restored. Hold the containers' locks."""
    linked = [(names, plan) for names, plan in _links(live) if context.host.index(names.host_end)]
    with context.locks.named([firewall.LOCK]):
        return _of_rules(firewall.ensure(context.firewalls, linked)) + _of_wiring(context, live)


def findings(context: Context, live: Live) -> list[Finding]:
    """What is wrong around the links, and is not ours to restore."""
    found = []
    for version, setting in ((4, "net.ipv4.ip_forward"), (6, "net.ipv6.conf.all.forwarding")):
        if any((plan.maps_ports or plan.routes) and of_family(plan.fixed, version) for _, plan in _links(live)):
            with open("/proc/sys/" + setting.replace(".", "/")) as file:
                if file.read().strip() == "0":
                    message = "host ports and routes of host links need forwarding"
                    found.append(Finding("link-forwarding-off", WARNING, message, f"Set {setting}=1."))
    return found
