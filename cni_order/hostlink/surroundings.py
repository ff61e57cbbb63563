"""What host links need of the rest of the host: forwarding, a kernel with the guard, and no firewall in the way."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from ..config.hostlink import IPTABLES, NFTABLES
from ..context import Context
from ..findings import ERROR, NOTE, WARNING, Finding
from ..records.identity import Live
from ..records.link import LinkPlan
from ..records.model import Record
from . import backends, mending, neighbours, policy, probe
from .backends import released
from .names import PREFIX, Names, attachment_of
from .wire import View, Wire

_FORWARDING = {4: "net.ipv4.ip_forward", 6: "net.ipv6.conf.all.forwarding"}
_REMEDY = (
    f"Accept {PREFIX}* in the host's firewall: firewall-cmd --zone=trusted --add-interface={PREFIX}+ "
    f"(with --permanent too), or ufw allow in on {PREFIX}+."
)


def unconverted(context: Context, live: Live) -> list[Record]:
    """Those whose link has the rules of release 0.1, or of 0.2 on nftables. It works, and `repair` converts it."""
    older = {
        record: link for record, _ in live if (link := record.link) and not link.group and link.backend != IPTABLES
    }
    if not older:
        return []
    marked, in_force = released.marked(context), backends.named(NFTABLES).in_force(context)
    numbers = Counter(map(policy.number, {policy.settings(link): link for link in older.values()}.values()))
    judged = {number for number in in_force if numbers[number] == 1}  # Release 0.2 could give two policies one.
    return [
        record
        for record, link in older.items()
        if (policy.number(link) in judged if link.backend else record.attachment in marked)
    ]


def findings(context: Context, live: Live) -> Iterator[Finding]:
    """What is wrong around the links, and is not ours to restore."""
    wires = [Wire(context.host, record, opener) for record, opener in live if record.link and record.link.backend]
    host = View(context.host)
    links = {wire: link for wire in wires if (link := host.netlink.link(wire.outer.name))}
    if unguarded := [wire.record for wire, link in links.items() if link.alias == wire.names.unguarded_mark]:
        message = f"a firewall reload opens every host port to {_some(unguarded)}: the kernel had no tc filters at ADD"
        remedy = "Load the modules sch_ingress and cls_bpf, and restart those containers."
        yield Finding("link-unguarded", WARNING, message, remedy)
    waiting = unconverted(context, live)
    if older := [record for record in waiting if record.link and not record.link.backend]:
        message = f"a firewall reload opens every host port to {_some(older)}: release 0.1 made its link"
        yield Finding("link-unguarded", NOTE, message, "Run cni-order repair.")
    if older := [wire.record for wire in links if wire.record in waiting]:
        message = f"the link of {_some(older)} marks other programs' packets too: release 0.2 made it"
        yield Finding("link-marks-others", NOTE, message, "Run cni-order repair.")
    if on_iptables := [wire.record for wire in links if wire.plan.backend == IPTABLES]:
        message = f"the link of {_some(on_iptables)} is on iptables, which marks other programs' packets too"
        remedy = 'If that disturbs them, install nft, leave "backend" out, and restart those containers.'
        yield Finding("link-marks-others", NOTE, message, remedy)
    yield from _unrecorded(context, host)
    yield from neighbours.findings(list(links.values()))
    for version in (4, 6):
        yield from _forwarding(context, [wire.plan for wire in links if _forwards(wire.plan, version)], version)
    # Links with the same settings meet the same rules, so one speaks for them all, unless it is damaged itself.
    samples = list({wire.outer.group: wire for wire in links}.values())
    current = [(one.record, one.open_netns) for one in samples if one.record not in waiting]
    damaged = {one.attachment for one in mending.differences(context, current)}
    whole = [wire for wire in samples if not damaged & {None, wire.record.attachment}]
    for wire, blocked in probe.blocked(context.host, whole).items():
        message = f"{wire.record.attachment}: something else on the host blocks {', '.join(blocked)} on its link"
        yield Finding("link-blocked", ERROR, message, _REMEDY)


def _unrecorded(context: Context, host: View) -> Iterator[Finding]:
    """A DEL deletes the link before the record, so one that outlasts the look at its record isn't being torn down."""
    named = ((link, attachment_of(link.alias)) for link in host.netlink.links(PREFIX))
    lost = [
        (link, one)
        for link, one in named
        if one and Names(one).host_end == link.name and not context.store.load(one) and context.host.index(link.name)
    ]
    judged = set[int]().union(*(backends.named(name).in_force(context) for name in backends.NAMES)) if lost else ()
    for link, attachment in lost:
        remedy = "If its network has another dataDir, run repair with that. Otherwise restart the container."
        message = f"{attachment} has a host link and no record in {context.store.data_dir}"
        if link.group in judged or attachment in released.marked(context):
            yield Finding("link-unrecorded", NOTE, f"{message}, so repair can't look after it", remedy)
        else:
            yield Finding(
                "link-unrecorded", ERROR, f"{message}; its rules are gone, so UDP ports are open to it", remedy
            )


def _some(records: Sequence[Record]) -> str:
    return f"{records[0].attachment}" + f" and {len(records) - 1} more" * (len(records) > 1)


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
    for tool in context.firewalls.all:  # Our rules that accept are in the default one alone.
        table = tool.read("filter", ["FORWARD"]) if tool.version == version else None
        drops = table and ("-P FORWARD DROP" in table.text or ":FORWARD DROP" in table.text)
        if table and drops and tool is not context.firewalls.default(version) and f" {PREFIX}+ " not in table.text:
            message = f"the FORWARD policy of {tool.name} drops host ports, routes and from of host links"
            yield Finding("link-blocked", ERROR, message, f"Accept -i and -o {PREFIX}+ there.")
