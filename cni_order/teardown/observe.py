"""Reading the machine into facts. A read that fails is unknown, never absent."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial

from ..config.chains import Chain
from ..context import Context, Request, new_record
from ..firewall.programs import FIREWALLD_FOLDER, Iptables
from ..firewall.ruleset import Table
from ..host.netns import Netns, boot_id
from ..host.rtnetlink import Rtnetlink
from ..objects import leases
from ..objects.kind import Places, kinds, named_addresses
from ..objects.owner import Lease, Owner, lease_folder, owner_of
from ..objects.sweep import Listings
from ..records.identity import Opener
from ..records.model import ATTACHED, Record
from ..records.store import UnusableRecordError
from ..spec.addresses import Use
from ..spec.errors import IO_FAILURE, CniError, Failures, as_cni_error
from ..spec.results import Result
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
    own_ips,
    own_links,
    possible_kinds,
    unnoted_links,
)
from .liveness import NetnsSearch

_WORTH_ASKING = 50  # With more chains than this, the whole table is about to be listed anyway.


class Observer:
    """One look at the machine, for targets whose containers' locks are held."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._search = NetnsSearch(context)
        self._leases: dict[str, dict[str | None, list[Lease]]] = {}  # By folder and ID.
        self._folders: dict[str, list[str]] = {}  # By root.
        self.namespaces: dict[Target, Opener] = {}

    def observe(
        self, targets: Sequence[Target], locks: ExitStack, *, whole: bool, broken: Mapping[str, CniError]
    ) -> tuple[list[Facts], Node]:
        """The addresses' locks are entered into `locks`. An ADD claims under the same before it writes a rule."""
        context, observed = self._context, [self._facts(target) for target in targets]
        owners = {facts: list(_owners(facts)) for facts in observed}
        ips = {ip for own in owners.values() for owner, _ in own for ip in owner.ips}
        locks.enter_context(context.locks.named(ips.union(*(facts.claims for facts in observed))))
        places = [kinds()[name].places(owner) for own in owners.values() for owner, names in own for name in names]
        listings = list_places(context, places, whole=whole, broken=broken)
        named = {
            facts: {ip for owner, _ in own for ip in named_addresses(owner, listings)} for facts, own in owners.items()
        }
        ips = ips.union(*named.values(), *({lease.ip for lease in facts.leases} for facts in observed))
        ips = ips.union(*(facts.claims for facts in observed if facts.target.source == Source.DAMAGED))
        # Last, since an ADD configures its address before it writes rules.
        counted = any(target.cause in (Cause.UNLISTED, Cause.ABANDONED) for target in targets) and ips
        uses = self._uses() if counted else {}
        folders = {folder for facts in observed for folder in _folders(facts)}
        but = targets[0] if len(targets) == 1 else None
        holders = {ip: self._holders(ip, folders, frozenset(uses.get(ip, ())), but) for ip in ips}
        existing = frozenset(filter(os.path.isdir, folders))
        node = Node(listings, holders, boot_id(), existing, os.path.exists(FIREWALLD_FOLDER))
        return [self._with_addresses(facts, named[facts]) for facts in observed], node

    def _uses(self) -> Mapping[str, set[Use]]:
        from ..host.census import Census  # A runtime's own call does without.

        return Census(self._context.host).uses()

    def _facts(self, target: Target) -> Facts:
        record, unknown = target.record, Failures()
        facts, netns = self._life(target)
        if netns:
            # A runtime may take the path away at any moment. Anybody else's turn may be long in coming.
            own = target.cause in RUNTIMES_OWN
            self.namespaces[target] = (lambda: netns) if own or not record else self._search.opener(record)
            inside = netns.identities(netns.names())
            facts = replace(facts, inside=inside, at_given_path=netns.path == target.netns)
        chains, container_id = chains_of(facts), target.attachment.container_id
        names = [name for chain in chains for name in (*chain.veths, owner_of(container_id, chain).ifb)]
        host_end = None
        if not target.leak and (target.source != Source.RECORD or (record and record.link)):
            from ..hostlink.policy import Names  # Most attachments have no host link.

            link = Names(target.attachment)
            host_end = HostEnd(link.host_end, link.host_mac, link.container_mac)
            names.append(link.host_end)
        found: list[Lease] = []
        for folder in () if _is_as_added(facts) else set(map(lease_folder, chains)):
            with unknown:
                found += self._leases_of(folder, container_id)
        return replace(
            facts,
            outside=self._context.host.identities(names),
            host_end=host_end,
            siblings=tuple(self._siblings(target, unknown)),
            leases=tuple(found),
            before_us=_before_us(target),
            claims=self._claims(target),
            unknown=tuple(unknown),
        )

    def _life(self, target: Target) -> tuple[Facts, Netns | None]:
        record = target.record
        if not record or target.source != Source.RECORD:
            return Facts(target, State.UNKNOWN), Netns.open(target.netns)
        given = Netns.open(target.netns) if target.cause == Cause.ROLLBACK else None
        # The ADD holds it open, so the number is proof even with no cookie.
        if given and record.origin.netns and given.inode == record.origin.netns[0]:
            return Facts(target, State.UNKNOWN), given
        # A runtime's word is enough, unless an interface would keep its address where the host can't reach it.
        further = partial(self._search.may_be_out_of_reach, target.previous)
        look = self._search.look(record, target.netns, further if target.cause in RUNTIMES_OWN else bool)
        same_boot, same_host = record.origin.boot_id == boot_id(), self._search.shares_host(record)
        return Facts(target, look.state, same_boot=same_boot, same_host=same_host), look.netns

    def _siblings(self, target: Target, unknown: Failures) -> Iterator[Chain]:
        container_id = target.attachment.container_id
        for found in self._context.store.of_container(container_id, but=target.attachment) if container_id else ():
            if isinstance(found, Record):
                yield from (*found.chains, *([Chain(found.link.ifname, "")] if found.link else []))
            elif found.attachment and not target.leak:
                yield Chain(found.attachment.ifname, found.attachment.network)
            else:
                unknown.append(found)

    def _claims(self, target: Target) -> frozenset[str]:
        store, record, attachment = self._context.store, target.record, target.attachment
        if not record:
            return frozenset()
        if target.source == Source.RECORD:
            return record.ports if target.only_rules else record.ips | record.ports  # An address's next user meets it.
        found = store.load(attachment)
        lost = not found and any(store.has_claim(attachment, ip) for ip in record.ips)
        newer = isinstance(found, UnusableRecordError) and found.newer  # It stays, but must not speak for an address.
        return frozenset(store.claims_of(attachment) if lost or newer or target.source == Source.DAMAGED else ())

    def _leases_of(self, folder: str, container_id: str) -> list[Lease]:
        if folder not in self._leases:
            index: dict[str | None, list[Lease]] = {}
            for lease in leases.in_folder(folder):
                index.setdefault(lease.container_id, []).append(lease)
            self._leases[folder] = index
        return [*self._leases[folder].get(container_id, ()), *self._leases[folder].get(None, ())]

    def _holders(self, ip: str, folders: set[str], uses: frozenset[Use], but: Target | None) -> Holders:
        """Leases count in every network beside those concerned. A lone target's own record isn't read again."""
        try:
            for root in {os.path.dirname(folder) for folder in folders} - self._folders.keys():
                self._folders[root] = leases.folders_in(root)
            found = self._context.store.claimants(ip, but=but.attachment if but else None)
        except OSError as error:
            return Holders(ip, uses=uses, unknown=as_cni_error(error))
        everywhere = folders.union(*self._folders.values())
        return Holders(
            ip,
            tuple(one for one in found if isinstance(one, Record)),
            tuple(filter(None, (leases.read(folder, ip) for folder in sorted(everywhere)))),
            uses,
            next((one for one in found if not isinstance(one, Record)), None),
        )

    def _with_addresses(self, facts: Facts, named: set[str]) -> Facts:
        """They matter where another interface may have an address that we act on, or no record says whose one is."""
        record, opener = facts.target.record, self.namespaces.get(facts.target)
        if not record or not opener or not facts.inside:
            return facts
        recorded = {index for index, _ in record.inside.values()} if facts.target.source == Source.RECORD else set()
        others = facts.inside.keys() - own_links(facts).keys() - {"lo"}
        intact = recorded and recorded <= {index for index, _ in facts.inside.values()} and named <= record.ips
        in_doubt = (others or (not recorded and facts.leases)) and not intact and (named or record.ips or facts.leases)
        if not (in_doubt or unnoted_links(facts)):
            return facts
        from ..host.census import usable_addresses  # A healthy DEL does without.

        return (
            replace(facts, addresses_inside=tuple(usable_addresses(Rtnetlink(netns)))) if (netns := opener()) else facts
        )


def _owners(facts: Facts) -> Iterator[tuple[Owner, frozenset[str]]]:
    """With all the kinds that each may have, since those that it may not remove still show what is shared."""
    if leak := facts.target.leak:
        yield leak_owner(leak), leak_kinds(leak)
    for chain in chains_of(facts):
        owner = owner_of(facts.target.attachment.container_id, chain)
        yield replace(owner, ips=own_ips(facts, chain)), possible_kinds(chain)


def _folders(facts: Facts) -> Sequence[str]:
    if facts.target.leak:
        return facts.target.leak.folders
    return [*map(lease_folder, chains_of(facts)), *inherited_folders(facts)]


def _before_us(target: Target) -> Chain | None:
    record = target.record
    if not record or target.source != Source.RECORD or target.cause in RUNTIMES_OWN:
        return None
    if not (chain := next((chain for chain in record.chains if chain.inherited), None)):
        return None
    from ..records.cache import plugins_around_us  # No DEL comes here.

    around = plugins_around_us(record.attachment, chain.ips)
    return Chain(chain.ifname, record.attachment.network, tuple(around[0]) if around else ())


def _is_as_added(facts: Facts) -> bool:
    """The netns has the interfaces that the ADD made, and no others. Then no lease can say more than the record."""
    record = facts.target.record
    if not record or facts.inside is None or facts.target.source != Source.RECORD or record.state != ATTACHED:
        return False
    there = {name: index for name, (index, _) in facts.inside.items() if name != "lo"}
    return there == {name: index for name, (index, _) in record.inside.items() if name != "lo"}


def own_part(previous: Result, chain: Chain, request: Request) -> Result:
    """A merged result without what belongs to the config's other interfaces."""
    link = request.settings.host_link
    names = {request.attachment.ifname, *(c.ifname for c in request.settings.chains), *([link.ifname] if link else [])}
    theirs = {(name, True) for name in names - {chain.ifname}}
    return replace(
        previous,
        interfaces=tuple(item for item in previous.interfaces if item.key not in theirs),
        addresses=tuple(address for address in previous.addresses if address.interface not in theirs),
    )


def usable_previous(context: Context, request: Request) -> Result | None:
    try:
        return request.previous()
    except CniError as error:
        context.log.warning(f"ignoring it: {error.msg}")
        return None


def from_config(context: Context, request: Request, cause: Cause, source: Source, previous: Result | None) -> Target:
    attachment, chains = request.attachment, request.settings.chains
    if problems := request.settings.delegate_problems:
        if source == Source.DAMAGED:
            problems.check()
        # Its ADD was refused for the same reason. A DEL that failed for ever would hold up the runtime.
        context.log.warning(f"calling no delegate: {problems.merged().msg}")
        chains = ()
    chains = tuple(
        replace(chain, result=own_part(previous, chain, request))
        if previous and (previous.interface(chain.ifname) or not previous.interfaces)
        else chain
        for chain in chains or (Chain(attachment.ifname, attachment.network, inherited=True),)
    )
    return Target(attachment, cause, source, new_record(context, request, chains, None), netns=request.parameters.netns)


def list_places(
    context: Context, places: Sequence[Places], *, whole: bool = False, broken: Mapping[str, CniError] = {}
) -> Listings:
    """As little as will do. `whole` also shows who else jumps to those chains.

    A program in `broken` has failed, and isn't asked again.
    """
    listings, wanted = Listings(), {chain for one in places for chain in one.chains}
    listings.errors.update(broken)
    for tool in context.firewalls.all if wanted else ():
        try:
            for name in () if tool.name in broken else sorted({table for table, *_ in wanted}):
                entries = {c: entry for table, c, entry, v in wanted if table == name and v in (0, tool.version)}
                _add_table(context, listings, tool, _read_table(tool, name, entries, whole))
        except (CniError, OSError) as error:
            listings.errors[tool.name] = as_cni_error(error)
    _add_native(context, listings, places)
    listings.devices = {name: index for one in places for name in one.devices if (index := context.host.index(name))}
    listings.files = {path for one in places for path in one.files if os.path.lexists(path)}
    return listings


def list_marks(context: Context) -> Listings:
    """All of the firewall that may have marks."""
    listings, places = Listings(), [kind.places(None) for kind in kinds().values()]
    wanted = [(table, chain) for one in places for table, chain, *_ in one.chains]
    for tool in context.firewalls.all:
        try:
            for name in dict(wanted):
                table = tool.survey(name, [chain for one, chain in wanted if one == name], whole=True)
                _add_table(context, listings, tool, table)
                if table.unreadable:
                    why = f"{tool.name}: a native nft rule makes {name} {min(table.unreadable)} unreadable"
                    raise CniError(IO_FAILURE, why)
        except (CniError, OSError) as error:
            listings.errors[tool.name] = as_cni_error(error)
    _add_native(context, listings, places)
    return listings


def _read_table(tool: Iptables, table: str, entries: dict[str, str], whole: bool) -> Table:
    """Where the kernel can say that a chain doesn't exist, the long chain that would jump to it isn't listed."""
    chains = [chain for chain in entries if len(entries) > _WORTH_ASKING or tool.may_have(table, chain)]
    return tool.survey(table, sorted({*chains, *map(entries.__getitem__, chains)} - {""}), whole and bool(chains))


def _add_table(context: Context, listings: Listings, tool: Iptables, table: Table) -> None:
    if table.text or table.unreadable:
        listings.tables[tool.name, table.name] = table
        if tool is context.firewalls.default(tool.version):
            listings.defaults.add(tool.name)


def _add_native(context: Context, listings: Listings, places: Sequence[Places]) -> None:
    wanted = {chain for one in places for chain in one.native}
    try:
        for chain in sorted(wanted.union(*(one.native_unread for one in places))):
            if context.nft.has(*chain):
                listings.native[chain] = context.nft.rules(*chain) if chain in wanted else []
        listings.links = frozenset(context.host.names() if listings.native else ())
    except (CniError, OSError) as error:
        listings.errors["nft"] = as_cni_error(error)
