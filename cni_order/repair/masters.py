"""A macvlan, ipvlan or vlan goes with its master. This makes it again, and until then cuts the container's link."""

from __future__ import annotations

import time
from contextlib import closing, suppress

from ..config.chains import Chain, Delegate, secondary_args
from ..config.settings import read_settings
from ..context import Context
from ..history.repairs import log_health_checks
from ..host import lan
from ..host.netns import Netns
from ..host.rtmessages import IFF_UP, IFLA_ADDRESS, Link
from ..host.rtnetlink import Rtnetlink, delete_links
from ..hostlink.policy import Names
from ..known import plugins as known
from ..live import leases
from ..live.outcome import Obstacle, Outcome, outcome_for
from ..live.rivals import Lan, router_signs_in
from ..objects.owner import lease_folder
from ..objects.wanted import Wanted
from ..records.identity import Opener, gone_interfaces
from ..records.last_holders import as_last_holder
from ..records.model import Record
from ..spec.addresses import packed_mac
from ..spec.document import Json, without
from ..spec.errors import CniError, Failures
from ..spec.results import Result
from ..spec.value import replace
from .reporting import CUT


def restore(context: Context, record: Record, netns: Netns, *, dry_run: bool) -> tuple[Record, list[Outcome]]:
    """Make an attachment's lost interfaces again. If the primary one stays gone, set its host link down.

    Hold the container's lock. Returns the record as it is now, and an outcome for each interface that was gone.
    """
    gone, outcomes = gone_interfaces(record, netns), []
    for chain in [chain for chain in record.chains if chain.ifname in gone]:
        outcome = _prospect_of_remaking(context, record, chain, netns)
        if not outcome.obstacle and not dry_run:
            failures = Failures()
            with failures:
                record = _remake(context, record, chain, netns)
            if failures:
                record = replace(record, remaking=(*record.remaking, chain.ifname))  # A later save must not forget it.
                outcome = outcome.stopped_by(Obstacle.FAILED, failures[0].msg)
        outcomes.append(outcome)
    stays_gone = any(outcome.obstacle for outcome in outcomes) and record.primary in gone_interfaces(record, netns)
    if record.link and stays_gone and _has_master(record) and _link_is_up(context.host, record):
        if not dry_run:
            Rtnetlink(context.host).set_down(Names(record.attachment).host_end)
            log_health_checks(record, are_cut=True)
        what = f"its host link, so that its health checks fail while {record.primary} is gone"
        outcomes.append(Outcome(Wanted(what, kind=CUT)))
    return record, [replace(outcome, wanted=replace(outcome.wanted, record=record)) for outcome in outcomes]


def master_of(host: Netns, chain: Chain, netns: Netns | None) -> str | None:
    """The name of the host's interface on which a chain's is built. None if there is none, or nothing tells.

    If no config names it, the kernel is asked, for which the container's `netns` is needed.
    """
    for delegate in chain.delegates:
        if delegate.master:
            return delegate.master
    link = Rtnetlink(netns).link(chain.ifname) if netns and chain.may_have(known.ON_A_MASTER) else None
    if link and link.leads_to and known.has(link.kind, known.ON_A_MASTER):  # Its kind has its plugin's name.
        return host.name(link.peer)
    return None


def is_cut(host: Netns, record: Record, opener: Opener) -> bool:
    """Whether an attachment's host link is down, and is to stay so because its primary interface is gone."""
    if not host.index(Names(record.attachment).host_end) or _link_is_up(host, record):
        return False
    return _has_master(record) and record.primary in gone_interfaces(record, opener())


def _link_is_up(host: Netns, record: Record) -> bool:
    """Whether the host end of an attachment's host link exists and is up."""
    return bool((host.flags(Names(record.attachment).host_end) or 0) & IFF_UP)


def _has_master(record: Record) -> bool:
    """Whether an attachment's primary interface is built on a master, as a macvlan is."""
    return any(chain.ifname == record.primary and chain.has(known.ON_A_MASTER) for chain in record.chains)


def _maker(chain: Chain) -> Delegate | None:
    """The plugin that made a chain's interface on a master. None unless it and `tuning` can make that as it was."""
    makers = [delegate for delegate in chain.delegates if delegate.has(known.MAKES_INTERFACE)]
    simple = not (chain.inherited or chain.has_third_party or chain.moves_routes or chain.has(known.SHAPES))
    return makers[0] if simple and chain.result and len(makers) == 1 and makers[0].has(known.ON_A_MASTER) else None


def _prospect_of_remaking(context: Context, record: Record, chain: Chain, netns: Netns) -> Outcome:
    """The outcome for a lost interface. It has no obstacle if the interface can be made again now."""
    name, maker = chain.ifname, _maker(chain)
    with_its_address = {netns.name(index) for index, cidr in Rtnetlink(netns).addresses() if cidr.ip in chain.ips}
    with_its_address.discard(None)  # That interface has gone since the addresses were listed.
    our_names = {link.name for link in _half_made(record, chain, netns)}
    if record.link:
        our_names.add(record.link.ifname)
    taken = bool(netns.index(name) and name not in our_names) or bool(with_its_address - our_names)
    if not maker or not maker.master or taken or _has_passed_on(context, record, chain, maker):
        return outcome_for(f"{name} is gone, as when its master or host end is deleted", obstacle=Obstacle.RESTART)
    if not (context.host.flags(maker.master) or 0) & IFF_UP:
        return outcome_for(f"{name} is gone", obstacle=Obstacle.NO_MASTER, detail=maker.master)
    if rival := _rival_on_lan(context, record, chain, maker):
        return outcome_for(f"its interface {name}", obstacle=Obstacle.RIVAL, detail=rival)
    return outcome_for(f"its interface {name}")


def _rival_on_lan(context: Context, record: Record, chain: Chain, maker: Delegate) -> str | None:
    """Ask the LAN for a lost interface's addresses, and return in words who has taken one. None if nobody has.

    While the interface was gone, nothing answered another node's probe for them.
    """
    attachment = record.attachment
    seconds = read_settings(record.config, attachment.network, maker.version, attachment.ifname).probe_seconds
    master = context.host.name(context.host.index(maker.master or "") or 0)  # The config may give an alternative name.
    if not seconds or not master or not chain.result or not maker.is_on_masters_lan:
        return None
    addresses = [address.alone for address in chain.addresses]
    signs = router_signs_in(chain.result)
    with closing(Lan(context, master, seconds, signs, as_last_holder(record, chain))) as masters_lan:
        masters_lan.ask(addresses)
        for address in addresses:
            if mac := masters_lan.lasting_rival(address, time.monotonic()):
                return f"{mac} has {address.ip} on the LAN of {master} now"
    return None


def _half_made(record: Record, chain: Chain, netns: Netns) -> list[Link]:
    """What a killed repair has left of a lost interface. Its plugin makes it under a name like a veth's."""
    maker = _maker(chain)
    if not maker or chain.ifname not in record.remaking:
        return []
    of_its_kind = (link for link in Rtnetlink(netns).links("") if link.kind == maker.type)
    return [link for link in of_its_kind if link.name == chain.ifname or known.is_stock_veth(link.name)]


def _has_passed_on(context: Context, record: Record, chain: Chain, maker: Delegate) -> bool:
    """Whether another container may have been given one of a lost interface's addresses since."""
    if chain.has(known.LEASES_IN_FILES):
        for ip in chain.ips:
            lease = leases.read(lease_folder(chain), ip)
            if lease and lease.container_id not in ("", record.attachment.container_id):
                return True
    for claimant in context.store.claimants(*chain.ips, but=record.attachment):
        if not isinstance(claimant, Record):
            return True
        delegates = (delegate for their_chain in claimant.chains for delegate in their_chain.delegates)
        if any(_is_same_master(context.host, delegate, maker) for delegate in delegates):
            return True
    return False


def _is_same_master(host: Netns, first: Delegate, second: Delegate) -> bool:
    """Whether two delegates build on one interface, which they may know by different names."""
    if not first.master or not second.master:
        return False
    return (host.index(first.master) or first.master) == (host.index(second.master) or second.master)


def _remake(context: Context, record: Record, chain: Chain, netns: Netns) -> Record:
    """Make a lost interface again with its old addresses and MAC, and save and return the updated record.

    Its own plugin makes it, with `static` in its IPAM plugin's place. That one's lease still stands. The record
    says first that this has begun, so that the next repair may delete whatever a kill leaves.
    """
    name, maker = chain.ifname, _maker(chain)
    _, mac = record.inside[name]
    assert maker and chain.result
    path = netns.usable_path
    delegates = context.delegates(record)
    if half_made := _half_made(record, chain, netns):
        delete_links(netns, [link.index for link in half_made])
    others = tuple(ifname for ifname in record.remaking if ifname != name)
    context.store.save(replace(record, remaking=(*others, name)), lasting=False)
    config = without(maker.config, ("ipam", "args", "runtimeConfig")) | {"runtimeConfig": {"mac": mac}}
    if chain.addresses:
        config["ipam"] = _as_static(chain.result)
    without_requests = context.delegates(replace(record, cni_args=secondary_args(record.cni_args)))
    without_requests.add(replace(maker, config=config), replace(chain, result=None), path)
    with suppress(OSError):  # An ipvlan can't have another than its master's.
        if netns.mac(name) != mac:
            Rtnetlink(netns).set_link(netns.index(name) or 0, IFLA_ADDRESS, packed_mac(mac))
    for delegate in chain.delegates:
        if delegate.has(known.TUNES):
            delegates.add(delegate, chain, path)
    with suppress(CniError):  # The daemon still renews through the old interface. The next step has it start anew.
        if maker.has(known.NEEDS_DAEMON):
            delegates.release_lease(maker, chain)
    record = replace(record, inside=record.inside | netns.identities([name]), remaking=others)
    context.store.save(record)
    with suppress(OSError):
        lan.announce(netns, name, chain.addresses)
    return record


def _as_static(result: Result) -> Json:
    """The `ipam` config with which the static plugin gives a result's addresses and routes."""
    addresses = []
    for address in result.addresses:
        if address.interface[0] == "lo":
            continue
        entry = {"address": str(address.cidr)}
        if address.gateway:
            entry["gateway"] = address.gateway.ip
        addresses.append(entry)
    return {"type": known.STATIC_IPAM, "addresses": addresses, "routes": [route.fields for route in result.routes]}
