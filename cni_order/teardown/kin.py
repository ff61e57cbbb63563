"""The addresses that the same container has through another ADD, whose rules may have the same marks. Pure."""

from __future__ import annotations

from ..config.chains import Chain
from ..known import plugins as known
from ..objects.owner import lease_folder
from . import facts as why
from .facts import Facts, Node
from .holders import is_in_use_by, lease_in
from .scope import leased_ips, own_links
from .shares import Share


def in_later_use(facts: Facts, chain: Chain, ips: frozenset[str], node: Node) -> frozenset[str]:
    """The addresses that the census found to be this container's, in a later life or on another interface."""
    record = facts.target.record
    assert record
    folder, container_id = lease_folder(chain), record.attachment.container_id
    own = {(record.origin.netns, index) for index in own_links(facts).values() if record.origin.netns}
    unread = {lease.ip for lease in facts.leases if lease.folder == folder and lease.container_id is None}
    candidates = ips | unread | (facts.claims if facts.target.source == why.DAMAGED else frozenset())
    return frozenset(
        ip
        for ip in candidates
        if is_in_use_by(facts, node, ip, [folder], lambda one: one == container_id, own)
        and not _is_given_to_sibling(facts, chain, ip)
    )


def is_siblings(facts: Facts, share: Share, ip: str, node: Node) -> bool:
    """Whether the container has an address through another attachment."""
    target, chain = facts.target, share.chain
    if target.cause == why.REPLACED and chain.inherited and target.previous and ip in target.previous.ips:
        return True
    if _is_given_to_sibling(facts, chain, ip):
        return True
    lease = lease_in(node.of(ip), [lease_folder(chain)])
    doubtful = facts.unknown or (lease and lease.container_id is None)
    return ip not in share.owner.ips and bool(doubtful or any(one.network == chain.network for one in facts.siblings))


def _is_given_to_sibling(facts: Facts, chain: Chain, ip: str) -> bool:
    own = (lease_folder(chain), ip, facts.target.attachment.container_id)
    return any(ip in other.ips for other in facts.siblings) or any(
        (one.folder, one.ip, one.container_id) == own and one.ifname not in (chain.ifname, "") for one in facts.leases
    )


def inside_elsewhere(facts: Facts, chain: Chain) -> frozenset[str]:
    """The addresses that other ADDs gave to the netns's other interfaces.

    A container may move its address, as to a bridge of its own. Only an ADD of the same ifname can have the same lease.
    """
    ours, leased = set(own_links(facts).values()), leased_ips(facts, chain)
    namesake, _ = (facts.inside or {}).get(chain.ifname, (0, ""))
    return frozenset(
        ip for ip, index in facts.addresses_inside if index not in ours and (index == namesake or ip not in leased)
    )


def leased_elsewhere(share: Share, node: Node) -> frozenset[str]:
    """Those of a chain's addresses that the container has leased on another network too."""
    chain, owner = share.chain, share.owner
    if not (chain.is_stock or chain.has(known.LEASES_IN_FILES)):
        return frozenset()  # A plugin that we don't know may lease under another network's name.
    leases = (lease for ip in owner.ips for lease in node.of(ip).leases if lease.folder != lease_folder(chain))
    return frozenset(lease.ip for lease in leases if lease.container_id == owner.container_id)
