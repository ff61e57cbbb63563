"""What links need of the rest of the host, for the commands: forwarding, the guard, and nothing in their way."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from ..config.hostlink import PREFIX
from ..context import Context
from ..findings import ERROR, NOTE, WARNING, Finding, first_of
from ..host import ebpf
from ..host.lan import forwarding_remedy
from ..host.netns import Netns, forwarding_off, is_sysctl_on
from ..host.rtmessages import Link
from ..records.identity import Live
from ..records.link import LinkPlan
from ..spec.parameters import Attachment
from . import barrier, mending, nftables, policy
from .daemons import disturbances
from .probes import blocked_connections
from .wire import VethPair, View

BLOCKED_REMEDY = (
    f"Accept {PREFIX}* in the host's firewall: firewall-cmd --zone=trusted --add-interface={PREFIX}+ "
    f"(with --permanent too), or ufw allow in on {PREFIX}+. First give every link a list in allow: "
    'one with "any" would then reach every port of the host.'
)


def findings(context: Context, live: Live) -> Iterator[Finding]:
    """The findings of `doctor` about what is wrong around the host links, and is not ours to restore."""
    host = View(context.host)
    links = _present_links(host, live)
    if unguarded := [wire.record.attachment for wire, link in links.items() if link.alias == wire.names.unguarded_mark]:
        message = (
            f"a firewall reload opens every host port to {first_of(unguarded)}: the kernel had no tc filters at ADD"
        )
        remedy = "Load the modules sch_ingress and cls_bpf, and restart those containers."
        yield Finding("link-unguarded", WARNING, message, remedy).about(*unguarded)
    if restricted := [wire.record.attachment for wire in links if wire.plan.allow is not None]:
        yield from _without_barrier(context.host, restricted)
    yield from _unrecorded(context, host)
    yield from disturbances(list(links.values()))
    yield from obstructions(context, live)


def _present_links(host: View, live: Live) -> dict[VethPair, Link]:
    """The host end of each of these attachments' links, unless that is missing or outdated."""
    current = ((record, opener) for record, opener in live if record.link and not record.link.is_outdated)
    wires = (VethPair(host.netlink.netns, record, opener) for record, opener in current)
    return {wire: link for wire in wires if (link := host.netlink.link(wire.outer.name))}


def obstructions(context: Context, live: Live) -> Iterator[Finding]:
    """Findings for what stops the traffic that the host links grant: a lack of forwarding, or another firewall."""
    links = _present_links(View(context.host), live)
    for version in (4, 6):
        if any(_needs_forwarding(wire.plan, version) for wire in links):
            yield from _forwarding_obstacles(context, version)
    for wire in links:
        name, attachment = wire.outer.name, wire.record.attachment
        if _needs_forwarding(wire.plan, 4) and not forwarding_off(4) and not is_sysctl_on(name, "forwarding"):
            message = f"{attachment}: its host ports, routes and from need the host to forward from {name}"
            remedy = f"Set net.ipv4.conf.{name}.forwarding=1."
            yield Finding("link-forwarding-off", WARNING, message, remedy).about(attachment)
    for wire, blocked in blocked_connections(context.host, _intact_samples(context, links)).items():
        message = f"{wire.record.attachment}: something else on the host blocks {', '.join(blocked)} on its link"
        yield Finding("link-blocked", ERROR, message, BLOCKED_REMEDY).about(wire.record.attachment)


def _intact_samples(context: Context, wires: Iterable[VethPair]) -> list[VethPair]:
    """One link of each policy, to probe in place of all, since they meet the same rules.

    A sample that is damaged is left out, and all are if the rules that they share are damaged.
    """
    samples = list({wire.outer.group: wire for wire in wires}.values())
    differences = list(mending.differences(context, [(wire.record, wire.open_netns) for wire in samples]))
    if any(not difference.record for difference in differences):
        return []
    damaged = {difference.record.attachment for difference in differences if difference.record}
    return [wire for wire in samples if wire.record.attachment not in damaged]


def _without_barrier(host: Netns, attachments: Sequence[Attachment]) -> Iterator[Finding]:
    """A warning if this host can't have the barrier, so that a reload opens UDP ports to these attachments."""
    if ebpf.marking_program(policy.UNJUDGED) is None:
        cause = "eBPF programs can't be loaded"
        remedy = "Let root use the system call bpf, and run cni-order repair."
    elif not barrier.is_possible(host):
        cause = "the kernel has no XFRM"
        remedy = "Load the module xfrm_user, and run cni-order repair."
    elif exempt := [family for family in ("ipv4", "ipv6") if is_sysctl_on("all", "disable_policy", family)]:
        setting = f"net.{exempt[0]}.conf.all.disable_policy"
        cause = f"{setting} is on"
        remedy = f"Run sysctl -w {setting}=0."
    else:
        return
    message = f"a firewall reload opens the host's UDP ports to {first_of(attachments)}: {cause}"
    yield Finding("link-unguarded", WARNING, message, remedy).about(*attachments)


def _unrecorded(context: Context, host: View) -> Iterator[Finding]:
    """A finding for each host link that has no record.

    A DEL deletes the link before the record, so a link that outlasts the look at its record isn't being torn down.
    """
    lost = []
    for link in host.netlink.links(PREFIX):
        attachment = policy.attachment_of_link(link.name, link.alias)
        if not attachment:
            continue
        if not context.store.load(attachment) and context.host.index(link.name):
            lost.append((link, attachment))
    if not lost:
        return
    judged = nftables.numbers_in_force(context)
    for link, attachment in lost:
        remedy = "If its network has another dataDir, run repair with that. Otherwise restart the container."
        message = f"{attachment} has a host link and no record in {context.store.data_dir}"
        if link.group in judged:
            finding = Finding("link-unrecorded", NOTE, f"{message}, so repair can't look after it", remedy)
        else:
            message += "; its rules are gone, so only allow still works"
            finding = Finding("link-unrecorded", ERROR, message, remedy)
        yield finding.about(attachment)


def _needs_forwarding(plan: LinkPlan, version: int) -> bool:
    """Whether a link has host ports, `routes` or `from` for which the host must forward this IP version."""
    wanted = plan.maps_ports or policy.of_family(plan.routes + plan.clients, version)
    return bool(wanted) and version in policy.versions(plan)


def _forwarding_obstacles(context: Context, version: int) -> Iterator[Finding]:
    """Findings for what keeps the host from forwarding an IP version: its sysctl, or a DROP policy."""
    if setting := forwarding_off(version):
        message = f"host ports, routes and from of host links need IPv{version} forwarding"
        yield Finding("link-forwarding-off", WARNING, message, forwarding_remedy(context.host, version, setting))
    for tool in context.firewalls.all:  # Our rules that accept are in the default one alone.
        if tool.version != version:
            continue
        listing = tool.read("filter", ["FORWARD"]).text
        drops = "-P FORWARD DROP" in listing or ":FORWARD DROP" in listing
        if drops and tool is not context.firewalls.default(version) and f" {PREFIX}+ " not in listing:
            message = f"the FORWARD policy of {tool.name} drops host ports, routes and from of host links"
            yield Finding("link-blocked", ERROR, message, f"Accept -i and -o {PREFIX}+ there.")
