"""Reading the machine into facts. A read that fails is unknown, never absent.

The order guards against an ADD that is running for another container. Each target's own netns, siblings and leases come
first, then the locks on its addresses, then the firewall, and last who else holds those addresses.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial

from ..config.chains import Chain
from ..context import Context
from ..firewall.programs import FIREWALLD_FOLDER
from ..host.netns import Netns, boot_id
from ..host.rtnetlink import Rtnetlink
from ..live import leases
from ..live.places import list_places
from ..objects.kind import Kind, Places
from ..objects.kinds import kinds
from ..objects.owner import Lease, Owner, lease_folder, owner_of
from ..records.identity import Opener
from ..records.model import ATTACHED, Record
from ..records.store import UnusableRecordError
from ..spec.addresses import Use
from ..spec.errors import CniError, Failures, as_cni_error
from ..spec.value import replace
from .facts import (
    RUNTIMES_OWN,
    Cause,
    Facts,
    Holders,
    HostEnd,
    Node,
    Source,
    State,
    Target,
    chains_of,
    inherited_folders,
    leak_kinds,
    leak_owner,
    named_addresses,
    own_ips,
    own_links,
    possible_kinds,
    unnoted_links,
)
from .liveness import NetnsSearch


class Observer:
    """One look at the machine, for targets whose containers' locks are held."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._kinds = tuple(kinds().values())
        self._search = NetnsSearch(context)
        self._leases: dict[str, dict[str | None, list[Lease]]] = {}  # By folder and ID.
        self._folders: dict[str, list[str]] = {}  # By root.
        self.namespaces: dict[Target, Opener] = {}  # For each target whose netns was found, how to open it.

    def observe(
        self, targets: Sequence[Target], locks: ExitStack, *, whole: bool, broken: Mapping[str, CniError]
    ) -> tuple[list[Facts], Node]:
        """Read the facts of each target, and of the node. `whole` and `broken` are as for `list_places`.

        The addresses' locks are entered into `locks`. An ADD claims under the same before it writes a rule.
        """
        context = self._context
        observed = [self._read_facts(target) for target in targets]
        owners = {facts: _owners(facts, self._kinds) for facts in observed}
        ips = {ip for facts in observed for owner in owners[facts] for ip in owner.ips}
        locks.enter_context(context.locks.named(ips.union(*(facts.claims for facts in observed))))

        places: list[Places] = []
        for facts in observed:
            places += [kind.places(owner) for owner, possible in owners[facts].items() for kind in possible]
        listing = list_places(context, places, whole=whole, broken=broken)

        named_by_rules: dict[Facts, set[str]] = {}
        for facts in observed:
            named = {ip for owner in owners[facts] for ip in named_addresses(owner, listing, self._kinds)}
            named_by_rules[facts] = named
            ips |= named | {lease.ip for lease in facts.leases}
            if facts.target.source == Source.DAMAGED:
                ips |= facts.claims

        # The census comes after the listings, since an ADD configures its address before it writes rules.
        needs_census = ips and any(target.cause in (Cause.UNLISTED, Cause.ABANDONED) for target in targets)
        uses = self._take_census() if needs_census else {}
        folders = {folder for facts in observed for folder in _lease_folders(facts)}
        lone_target = targets[0] if len(targets) == 1 else None
        holders = {ip: self._read_holders(ip, folders, frozenset(uses.get(ip, ())), lone_target) for ip in ips}
        existing = frozenset(filter(os.path.isdir, folders))
        node = Node(listing, holders, self._kinds, boot_id(), existing, os.path.exists(FIREWALLD_FOLDER))
        return [self._with_addresses(facts, named_by_rules[facts]) for facts in observed], node

    def _take_census(self) -> Mapping[str, set[Use]]:
        """Walk all network namespaces, and return for each address the interfaces that have it."""
        from ..host.census import Census  # A runtime's own call does without.

        return Census(self._context.host).uses()

    def _read_facts(self, target: Target) -> Facts:
        """Read all that concerns one target alone, and note in `namespaces` how to open its netns."""
        facts, netns = self._find_netns(target)
        if netns:
            if target.cause in RUNTIMES_OWN or not target.record:
                self.namespaces[target] = lambda: netns  # Held open: a runtime may take the path away at any moment.
            else:
                self.namespaces[target] = self._search.opener(target.record)  # Its turn may be long in coming.
            facts = replace(facts, inside=netns.identities(netns.names()), at_given_path=netns.path == target.netns)
        chains = chains_of(facts)
        container_id = target.attachment.container_id
        host_names = [name for chain in chains for name in (*chain.veths, owner_of(container_id, chain).ifb)]
        host_end = _host_end(target)
        if host_end:
            host_names.append(host_end.name)
        unknown = Failures()
        own_leases: list[Lease] = []
        if not _is_as_added(facts):
            for folder in set(map(lease_folder, chains)):
                with unknown:
                    own_leases += self._leases_of(folder, container_id)
        outside = self._context.host.identities(host_names)
        siblings, unreadable = self._read_siblings(target)
        return replace(
            facts,
            outside=outside,
            host_end=host_end,
            siblings=tuple(siblings),
            leases=tuple(own_leases),
            before_us=_before_us(target),
            claims=self._read_claims(target),
            unknown=(*unknown, *unreadable),
        )

    def _find_netns(self, target: Target) -> tuple[Facts, Netns | None]:
        """A target's first facts, which say whether it is alive, and its netns if that can be opened."""
        record = target.record
        if not record or target.source != Source.RECORD:
            return Facts(target, State.UNKNOWN), Netns.open(target.netns)
        given = Netns.open(target.netns) if target.cause == Cause.ROLLBACK else None
        # The ADD holds it open, so the number is proof even with no cookie.
        if given and record.origin.netns and given.inode == record.origin.netns[0]:
            return Facts(target, State.UNKNOWN), given
        # A runtime's word is enough, unless an interface would keep its address where the host can't reach it.
        if target.cause in RUNTIMES_OWN:
            liveness = self._search.look(
                record, target.netns, partial(self._search.may_be_out_of_reach, target.previous)
            )
        else:
            liveness = self._search.look(record, target.netns)
        same_boot = record.origin.boot_id == boot_id()
        same_host = self._search.shares_host(record)
        return Facts(target, liveness.state, same_boot=same_boot, same_host=same_host), liveness.netns

    def _read_siblings(self, target: Target) -> tuple[list[Chain], list[CniError]]:
        """The chains of the container's other attachments, and the errors of records for which nothing can stand in."""
        chains: list[Chain] = []
        errors: list[CniError] = []
        if not target.attachment.container_id:
            return chains, errors
        for sibling in self._context.store.of_container(target.attachment.container_id, but=target.attachment):
            if isinstance(sibling, Record):
                chains += sibling.chains
                if sibling.link:
                    chains.append(Chain(sibling.link.ifname, ""))
            elif sibling.attachment and not target.leak:  # The path of an unusable record still gives its names.
                chains.append(Chain(sibling.attachment.ifname, sibling.attachment.network))
            else:
                errors.append(sibling)
        return chains, errors

    def _read_claims(self, target: Target) -> frozenset[str]:
        """The addresses and host ports whose claims in the store are to be withdrawn with the target."""
        store = self._context.store
        record = target.record
        if not record:
            return frozenset()
        if target.source == Source.RECORD:
            # A record that stays keeps its addresses' claims, so that an address's next user meets it.
            return record.ports if target.only_rules else record.ips | record.ports
        stored = store.load(target.attachment)
        is_lost = not stored and any(store.has_claim(target.attachment, ip) for ip in record.ips)
        # A record of a newer release stays, but must not speak for an address.
        is_newer = isinstance(stored, UnusableRecordError) and stored.newer
        if is_lost or is_newer or target.source == Source.DAMAGED:
            return frozenset(store.claims_of(target.attachment))
        return frozenset()

    def _leases_of(self, folder: str, container_id: str) -> list[Lease]:
        """A container's leases in one folder, and those there that can't be read. A folder is read only once."""
        if folder not in self._leases:
            index: dict[str | None, list[Lease]] = {}
            for lease in leases.in_folder(folder):
                index.setdefault(lease.container_id, []).append(lease)
            self._leases[folder] = index
        return [*self._leases[folder].get(container_id, ()), *self._leases[folder].get(None, ())]

    def _read_holders(self, ip: str, folders: set[str], uses: frozenset[Use], lone_target: Target | None) -> Holders:
        """Read the claims to an address, and its leases in these folders and in every network beside them.

        If the teardown has a `lone_target`, its own record isn't read again.
        """
        try:
            for root in {os.path.dirname(folder) for folder in folders} - self._folders.keys():
                self._folders[root] = leases.folders_in(root)
            claimants = self._context.store.claimants(ip, but=lone_target.attachment if lone_target else None)
        except OSError as error:
            return Holders(ip, uses=uses, unknown=as_cni_error(error))
        everywhere = folders.union(*self._folders.values())
        return Holders(
            ip,
            tuple(claimant for claimant in claimants if isinstance(claimant, Record)),
            tuple(filter(None, (leases.read(folder, ip) for folder in sorted(everywhere)))),
            uses,
            next((claimant for claimant in claimants if not isinstance(claimant, Record)), None),
        )

    def _with_addresses(self, facts: Facts, named_by_rules: set[str]) -> Facts:
        """The facts with the addresses in the target's netns, which are read only if they may matter."""
        opener = self.namespaces.get(facts.target)
        if not opener or not _do_addresses_matter(facts, named_by_rules):
            return facts
        from ..host.census import usable_addresses  # A healthy DEL does without.

        netns = opener()
        if not netns:
            return facts
        return replace(facts, addresses_inside=tuple(usable_addresses(Rtnetlink(netns))))


def _do_addresses_matter(facts: Facts, named_by_rules: set[str]) -> bool:
    """Whether another interface in the netns may have an address that we act on, or no record says whose one is."""
    record = facts.target.record
    if not record or not facts.inside:
        return False
    if unnoted_links(facts):
        return True
    recorded = {index for index, _ in record.inside.values()} if facts.target.source == Source.RECORD else set()
    present = {index for index, _ in facts.inside.values()}
    if recorded and recorded <= present and named_by_rules <= record.ips:
        return False
    if facts.leases and not recorded:
        return True
    other_interfaces = facts.inside.keys() - own_links(facts).keys() - {"lo"}
    return bool(other_interfaces and (named_by_rules or record.ips or facts.leases))


def _host_end(target: Target) -> HostEnd | None:
    """The names that the target's host link would have. None if it is known to have no link."""
    if target.leak or (target.source == Source.RECORD and not (target.record and target.record.link)):
        return None
    from ..hostlink.policy import Names  # Most attachments have no host link.

    names = Names(target.attachment)
    return HostEnd(names.host_end, names.host_mac, names.container_mac)


def _owners(facts: Facts, all_kinds: Sequence[Kind]) -> dict[Owner, tuple[Kind, ...]]:
    """The owners under whose names a target may have objects, each with the kinds to list for it.

    Those are all the kinds that it may have, since those that it may not remove still show what is shared.
    """
    owners = {}
    if leak := facts.target.leak:
        owners[leak_owner(leak)] = leak_kinds(leak, all_kinds)
    for chain in chains_of(facts):
        owner = replace(owner_of(facts.target.attachment.container_id, chain), ips=own_ips(facts, chain))
        owners[owner] = possible_kinds(chain, all_kinds)
    return owners


def _lease_folders(facts: Facts) -> Sequence[str]:
    """The folders in which a target may have leases."""
    if facts.target.leak:
        return facts.target.leak.folders
    return [*map(lease_folder, chains_of(facts)), *inherited_folders(facts)]


def _before_us(target: Target) -> Chain | None:
    """The plugins that ran before cni-order for a target in chained mode, as far as the runtime's cache names them.

    Returns None if there are none, or if the runtime is calling and so will give them their DEL.
    """
    record = target.record
    if not record or target.source != Source.RECORD or target.cause in RUNTIMES_OWN:
        return None
    chain = next((chain for chain in record.chains if chain.inherited), None)
    if not chain:
        return None
    from ..records.cache import plugins_around_us  # No DEL comes here.

    around = plugins_around_us(record.attachment, chain.ips)
    return Chain(chain.ifname, record.attachment.network, tuple(around[0]) if around else ())


def _is_as_added(facts: Facts) -> bool:
    """Whether the netns has the interfaces that the ADD made and no others, so no lease can add to the record."""
    record = facts.target.record
    if not record or facts.inside is None or facts.target.source != Source.RECORD or record.state != ATTACHED:
        return False
    there = {name: index for name, (index, _) in facts.inside.items() if name != "lo"}
    return there == {name: index for name, (index, _) in record.inside.items() if name != "lo"}
