"""A macvlan, ipvlan or vlan goes with its master. This makes it again, and until then cuts the container's link."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

from ..config.chains import Chain, Delegate, secondary_args
from ..context import Context
from ..host import lan
from ..host.netns import Netns
from ..host.rtmessages import IFF_UP, IFLA_ADDRESS, packed_mac
from ..host.rtnetlink import Rtnetlink
from ..hostlink.policy import Names
from ..known import plugins as known
from ..live import leases
from ..live.outcome import Obstacle, Outcome, outcome_for
from ..objects.owner import lease_folder
from ..records.identity import Opener, gone_interfaces
from ..records.model import Record
from ..spec.document import Json, without
from ..spec.errors import CniError, Failures
from ..spec.results import Result
from ..spec.value import replace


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
                outcome = outcome.stopped_by(Obstacle.FAILED, failures[0].msg)
        outcomes.append(outcome)
    stays_gone = any(outcome.obstacle for outcome in outcomes) and record.primary in gone_interfaces(record, netns)
    if record.link and stays_gone and _has_master(record) and _link_is_up(context.host, record):
        if not dry_run:
            Rtnetlink(context.host).set_down(Names(record.attachment).host_end)
        what = f"{record.primary} is gone, so its host link must be down, which makes its health checks fail"
        outcomes.append(outcome_for(what))
    return record, [outcome_for(outcome.what, record, outcome.obstacle, outcome.detail) for outcome in outcomes]


def is_cut(host: Netns, record: Record, opener: Opener) -> bool:
    """Whether its link is down, and is to stay so."""
    down = host.index(Names(record.attachment).host_end) and not _link_is_up(host, record)
    return bool(down) and _has_master(record) and record.primary in gone_interfaces(record, opener())


def _link_is_up(host: Netns, record: Record) -> bool:
    return bool((host.flags(Names(record.attachment).host_end) or 0) & IFF_UP)


def _has_master(record: Record) -> bool:
    return any(chain.ifname == record.primary and chain.has(known.ON_A_MASTER) for chain in record.chains)


def _maker(chain: Chain) -> Delegate | None:
    """None unless it, and `tuning`, are all that it takes to make the interface as it was."""
    makers = [one for one in chain.delegates if one.has(known.MAKES_INTERFACE)]
    simple = not (chain.inherited or chain.has_third_party or chain.moves_routes or chain.has(known.SHAPES))
    return makers[0] if simple and chain.result and len(makers) == 1 and makers[0].has(known.ON_A_MASTER) else None


def _prospect_of_remaking(context: Context, record: Record, chain: Chain, netns: Netns) -> Outcome:
    name, maker = chain.ifname, _maker(chain)
    others = {netns.name(index) for index, one in Rtnetlink(netns).addresses() if one.ip in chain.ips}
    # One with its name and its MAC is what a repair made, before it was killed.
    taken = netns.mac(name) not in (None, record.inside[name][1]) or others - {name, record.link and record.link.ifname}
    if not maker or not maker.master or taken or _has_passed_on(context, record, chain, maker):
        return outcome_for(f"{name} is gone, as when its master or host end is deleted", obstacle=Obstacle.RESTART)
    if not (context.host.flags(maker.master) or 0) & IFF_UP:
        return outcome_for(f"{name} is gone", obstacle=Obstacle.NO_MASTER, detail=maker.master)
    return outcome_for(f"its interface {name}")


def _has_passed_on(context: Context, record: Record, chain: Chain, maker: Delegate) -> bool:
    """Whether another container may have been given one of its addresses since."""
    found = (leases.read(lease_folder(chain), ip) for ip in chain.ips if chain.has(known.LEASES_IN_FILES))
    if any(lease and lease.container_id not in ("", record.attachment.container_id) for lease in found):
        return True
    return any(
        not isinstance(other, Record)
        or any(_is_same_master(context.host, one, maker) for its in other.chains for one in its.delegates)
        for other in context.store.claimants(*chain.ips, but=record.attachment)
    )


def _is_same_master(host: Netns, first: Delegate, second: Delegate) -> bool:
    """Whether two delegates build on one interface, which they may know by different names."""
    if not first.master or not second.master:
        return False
    return (host.index(first.master) or first.master) == (host.index(second.master) or second.master)


def _remake(context: Context, record: Record, chain: Chain, netns: Netns) -> Record:
    """By its own plugin, with `static` in its IPAM's place. That one's lease still stands."""
    name, maker, mac = chain.ifname, _maker(chain), record.inside[chain.ifname][1]
    assert maker and chain.result
    path, delegates = netns.path if netns.still_at_path else netns.held_path, context.delegates(record)
    if not netns.index(name):
        config = without(maker.config, ("ipam", "args", "runtimeConfig")) | {"runtimeConfig": {"mac": mac}}
        config |= {"ipam": _as_static(chain.result)} if chain.addresses else {}
        unasked = context.delegates(replace(record, cni_args=secondary_args(record.cni_args)))
        unasked.add(replace(maker, config=config), replace(chain, result=None), path)
    with suppress(OSError):  # An ipvlan can't have another than its master's.
        if netns.mac(name) != mac:
            Rtnetlink(netns).set_link(netns.index(name) or 0, IFLA_ADDRESS, packed_mac(mac))
    for delegate in (one for one in chain.delegates if one.has(known.TUNES)):
        delegates.add(delegate, chain, path)
    with suppress(CniError):  # The daemon still renews through the old interface. The next step has it start anew.
        if maker.has(known.NEEDS_DAEMON):
            delegates.release_lease(maker, chain)
    context.store.save(record := replace(record, inside=record.inside | netns.identities([name])))
    with suppress(OSError):
        lan.announce(netns, name, chain.addresses)
    return record


def _as_static(result: Result) -> Json:
    def addresses() -> Iterator[Json]:
        for one in (one for one in result.addresses if one.interface[0] != "lo"):
            yield {"address": str(one.cidr)} | ({"gateway": one.gateway.ip} if one.gateway else {})

    return {"type": known.STATIC_IPAM, "addresses": list(addresses()), "routes": [one.fields for one in result.routes]}
