"""All that a target could have, and so all that must be observed. Pure."""

from __future__ import annotations

from ..config.chains import Chain
from ..known import plugins as known
from ..objects import forwarding, masquerade, ports, spoofcheck
from ..objects.kinds import KINDS
from ..objects.owner import Owner, lease_folder
from . import facts as why
from .facts import Facts, Leak

ALL_KINDS = frozenset(kind.NAME for kind in KINDS)


def chains_of(facts: Facts) -> tuple[Chain, ...]:
    """After a power loss, a record may be older than the last progress that was saved."""
    record = facts.target.record
    if not record or facts.target.only_link:
        return ()
    return record.started_chains if facts.same_boot and facts.target.source == why.RECORD else record.chains


def possible_kinds(chain: Chain) -> frozenset[str]:
    if chain.inherited:
        return ALL_KINDS
    # The firewall plugin's rules carry no mark, so without that plugin they are somebody else's.
    absent = {forwarding.NAME: not chain.has(known.FORWARDS)}
    if all(delegate.is_stock for delegate in chain.delegates):
        absent[masquerade.NAME] = not chain.masquerades
        absent[ports.NAME] = not chain.has(known.MAPS_PORTS)
        absent[spoofcheck.NAME] = not chain.has(known.ON_A_BRIDGE)
    return ALL_KINDS - {kind for kind, lacking in absent.items() if lacking}


def leased_ips(facts: Facts, chain: Chain) -> frozenset[str]:
    own = lease_folder(chain), facts.target.attachment.container_id
    return frozenset(
        one.ip for one in facts.leases if (one.folder, one.container_id) == own and one.ifname in (chain.ifname, "")
    )


def own_ips(facts: Facts, chain: Chain) -> frozenset[str]:
    return chain.ips | leased_ips(facts, chain)


def own_links(facts: Facts) -> dict[str, int]:
    """Those interfaces of the netns that may be the target's. An ADD can stop before it has noted an index."""
    record = facts.target.record
    assert record
    recorded = {index for index, _ in record.inside.values()}
    return {
        name: index
        for name, (index, mac) in (facts.inside or {}).items()
        if index in recorded
        or (name in record.ifnames and name not in record.inside)
        or (facts.host_end and mac == facts.host_end[2])
    }


def leak_owner(leak: Leak) -> Owner:
    return Owner(leak.mark.network, leak.mark.container_id, "", leak.mark.digest, leak.ips, veths=frozenset())


def leak_kinds(leak: Leak) -> frozenset[str]:
    if not leak.mark.network or not leak.mark.container_id:  # A lone native port mapping, or a lone lease.
        return frozenset([ports.NAME] if leak.chains else [])
    return ALL_KINDS - ({spoofcheck.NAME} if leak.mark.cut else set())
