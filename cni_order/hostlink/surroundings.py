"""What host links need of the rest of the host: forwarding, a kernel with the guard, and no firewall in the way."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ..config.hostlink import NFTABLES
from ..context import Context
from ..findings import ERROR, NOTE, WARNING, Finding
from ..records.identity import Live
from ..records.link import LinkPlan
from . import mending, policy, probe
from .names import PREFIX
from .wire import View, Wire

_FORWARDING = {4: "net.ipv4.ip_forward", 6: "net.ipv6.conf.all.forwarding"}
_REMEDY = (
    f"Accept {PREFIX}* in the host's firewall: firewall-cmd --zone=trusted --add-interface={PREFIX}+ "
    f"(with --permanent too), or ufw allow in on {PREFIX}+."
)


def findings(context: Context, live: Live) -> Iterator[Finding]:
    """What is wrong around the links, and is not ours to restore."""
    wires = [Wire(record, opener) for record, opener in live if record.link]
    host = View(context.host)
    links = {wire: link for wire in wires if (link := host.netlink.link(wire.outer.name))}
    if unguarded := [wire for wire, link in links.items() if link.alias == wire.names.unguarded_mark]:
        message = f"a firewall reload opens every host port to {_some(unguarded)}: the kernel had no tc filters at ADD"
        remedy = "Load the modules sch_ingress and cls_bpf, and restart those containers."
        yield Finding("link-unguarded", WARNING, message, remedy)
    if older := [wire for wire in links if not wire.plan.backend]:
        message = f"a firewall reload opens every host port to {_some(older)}: release 0.1 made its link"
        yield Finding("link-unguarded", NOTE, message, "Run cni-order apply with the network's conflist.")
    for version in (4, 6):
        yield from _forwarding(context, [wire.plan for wire in links if _forwards(wire.plan, version)], version)
    # Links with the same settings meet the same rules, so one speaks for them all, unless it is damaged itself.
    samples = list({wire.outer.group: wire for wire in links}.values())
    damaged = {
        one.attachment for one in mending.differences(context, [(one.record, one.open_netns) for one in samples])
    }
    whole = [wire for wire in samples if not damaged & {None, wire.record.attachment}]
    for wire, blocked in probe.blocked(context.host, whole).items():
        message = f"{wire.record.attachment}: something else on the host blocks {', '.join(blocked)} on its link"
        yield Finding("link-blocked", ERROR, message, _REMEDY)


def _some(wires: Sequence[Wire]) -> str:
    return f"{wires[0].record.attachment}" + f" and {len(wires) - 1} more" * (len(wires) > 1)


def _forwards(plan: LinkPlan, version: int) -> bool:
    wanted = plan.maps_ports or policy.of_family(plan.routes + plan.clients, version)
    return bool(wanted) and version in policy.versions(plan)


def _forwarding(context: Context, plans: list[LinkPlan], version: int) -> Iterator[Finding]:
    if not plans:
        return
    with open("/proc/sys/" + _FORWARDING[version].replace(".", "/")) as file:
        if file.read().strip() == "0":
            message = f"host ports, routes and from of host links need IPv{version} forwarding"
            yield Finding("link-forwarding-off", WARNING, message, f"Set {_FORWARDING[version]}=1.")
    # An accept in our own table doesn't overrule iptables' policy.
    for tool in context.firewalls.all if any(plan.backend == NFTABLES for plan in plans) else ():
        table = tool.save("filter") if tool.version == version else None
        if table and ":FORWARD DROP" in table.text and f" {PREFIX}+ " not in table.text:
            message = f"the FORWARD policy of {tool.name} drops host ports, routes and from of host links"
            remedy = f'Accept -i and -o {PREFIX}+ there, or set "backend": "iptables".'
            yield Finding("link-blocked", ERROR, message, remedy)
