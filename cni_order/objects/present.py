"""What stands on the host."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, partial

from ..config.chains import Chain
from ..context import Context
from ..host import installed, iptables, netlink
from ..host.iptables import Iptables
from ..host.netns import boot_id
from ..host.process import find_program
from ..known import plugins as known
from ..records.model import Record
from ..ruleset import Change, Rule, Table
from ..spec.document import Json, get, objects
from ..spec.errors import IO_FAILURE, TRY_AGAIN_LATER, CniError, Failures, as_cni_error
from ..spec.value import replace, value
from . import leases, masquerade, native, ports
from .kind import (
    Lease,
    Made,
    Mapped,
    NativeRules,
    Need,
    Owner,
    Part,
    PluginRun,
    Port,
    Rules,
    ZoneSource,
    iptables_mark,
    owner_of,
)
from .kinds import KINDS
from .localnet import add_portmap
from .native import NativeChain
from .sweep import Listed, ListedNative, Listings, Wanted, chains_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, TypeVar

    from .kinds import Kind

    T = TypeVar("T")
    from ..host.census import Census

_WORTH_ASKING = 50  # With more chains than this, the whole table is about to be listed anyway.


def list_owners(
    context: Context, owners: Iterable[tuple[Owner, Kind]], *, whole: bool = False, broken: Mapping[str, CniError] = {}
) -> Listings:
    """`whole` also shows who else jumps to their chains. A program in `broken` has failed, and isn't asked again."""
    wanted: set[Wanted] = set()
    native: set[NativeChain] = set()
    for owner, kind in owners:
        chains, native_chains = kind.wanted(owner)
        wanted.update(chains)
        native.update(native_chains)
    listings = Listings()
    listings.errors.update(broken)
    for tool in context.firewalls.all if wanted else ():
        try:
            for name in () if tool.name in broken else ("filter", "nat"):
                entries = {c: entry for table, c, entry, v in wanted if table == name and v in (0, tool.version)}
                _add(context, listings, tool, _read(tool, name, entries, whole))
        except (CniError, OSError) as error:
            listings.errors[tool.name] = as_cni_error(error)
    _add_native(context, listings, sorted(native))
    return listings


def list_marks(context: Context) -> Listings:
    listings = Listings()
    for tool in context.firewalls.all:
        try:
            _add(context, listings, tool, table := tool.survey("nat", [masquerade.ENTRY, ports.ENTRY], whole=True))
            if table.unreadable:
                raise CniError(
                    IO_FAILURE, f"{tool.name}: a native nft rule makes nat {min(table.unreadable)} unreadable"
                )
        except (CniError, OSError) as error:
            listings.errors[tool.name] = as_cni_error(error)
    _add_native(context, listings, [masquerade.NATIVE, *ports.NATIVE])
    return listings


def _read(tool: Iptables, table: str, entries: dict[str, str], whole: bool) -> Table:
    """Where the kernel can say that a chain doesn't exist, the long chain that would jump to it isn't listed."""
    chains = [chain for chain in entries if len(entries) > _WORTH_ASKING or tool.may_have(table, chain)]
    return tool.survey(table, sorted({*chains, *map(entries.__getitem__, chains)} - {""}), whole and bool(chains))


def _add(context: Context, listings: Listings, tool: Iptables, table: Table) -> None:
    if table.text or table.unreadable:
        listings.tables[tool.name, table.name] = table
        if tool is context.firewalls.default(tool.version):
            listings.defaults.add(tool.name)


def _add_native(context: Context, listings: Listings, chains: list[NativeChain]) -> None:
    try:
        for chain in chains:
            if context.nft.has(*chain):
                # Of a container's own chains it is enough to know that they exist.
                listings.native[chain] = [] if "-" in chain[2] else context.nft.rules(*chain)
        listings.links = frozenset(context.host.names() if listings.native else ())
    except (CniError, OSError) as error:
        listings.errors["nft"] = as_cni_error(error)


class Present:
    def __init__(self, context: Context, *, whole: bool = True) -> None:
        """Without `whole`, only the chains that are expected are listed."""
        self._context = context
        self._whole = whole
        self._expected: list[Need] = []
        self._known: dict[object, Any] = {}
        self.nat_chains: list[str] = []  # Expected too.

    def expect(self, needs: Iterable[Need]) -> None:
        """A table that can't be saved whole is listed by these needs' chains, so what was listed before won't do."""
        self._expected += needs
        self.forget()

    def forget(self) -> None:
        """The rules, that is: asking firewalld takes long."""
        self._known = {key: answer for key, answer in self._known.items() if key == "zones"}

    def _once(self, key: object, read: Callable[[], T]) -> T:
        """A failure is remembered too: asking again for each need would only repeat the wait."""
        if key not in self._known:
            try:
                self._known[key] = read()
            except CniError as error:
                self._known[key] = error
        answer: T | CniError = self._known[key]
        if isinstance(answer, CniError):
            raise answer.with_traceback(None)
        return answer

    def default_tool(self, version: int) -> Iptables:
        if tool := self._context.firewalls.default(version):
            return tool
        raise CniError(IO_FAILURE, f"{'iptables' if version == 4 else 'ip6tables'} isn't installed")

    def table(self, tool: Iptables, name: str) -> Listed:
        def read() -> Listed:
            return Listed((tool.save(name) if self._whole else None) or tool.read(name, self._chains(tool, name)))

        return self._once((tool.name, name), read)

    def _chains(self, tool: Iptables, name: str) -> set[str]:
        parts = [part for need in self._expected for part in need.parts if isinstance(part, Rules)]
        parts += [part.behind for part in parts if part.behind]
        here = (part for part in parts if (part.version, part.table) == (tool.version, name))
        return {chain for part in here for chain in chains_of(part)}.union(self.nat_chains if name == "nat" else ())

    def native(self, table: Json) -> ListedNative:
        key = table["family"], table["name"]
        return self._once(key, lambda: ListedNative(self._context.nft.table(*key)))

    @property
    def zones(self) -> dict[str, str] | None:
        return self._once("zones", lambda: iptables.zone_sources(self._context.runner))

    def firewalld_runs(self) -> bool:
        try:
            return self.zones is not None
        except CniError:  # It is there, then. Only what needs it fails.
            return True

    def lacking(self, need: Need) -> list[Part]:
        """The parts that are missing. None are if all stand in a back end that the host has since switched from."""
        parts = [part for part in need.parts if self._lacks(part)]
        if parts and isinstance(parts[0], Rules):
            for tool in (one for one in self._context.firewalls.all if one.version == parts[0].version):
                if not any(self.table(tool, p.table).lacks(p) for p in need.parts if isinstance(p, Rules)):
                    return []
        return parts

    def _lacks(self, part: Part) -> bool:
        if isinstance(part, Rules):
            return self.table(self.default_tool(part.version), part.table).lacks(part)
        if isinstance(part, ZoneSource):  # An operator may have put the address in another zone.
            return self.zones is not None and part.source not in self.zones
        if isinstance(part, Lease):
            return not leases.is_same(leases.read(part.folder, part.ip), part)
        return isinstance(part, Mapped) or self.native(part.table).lacks(part)

    def mappings(self, port: Port, ip: str) -> list[Mapped]:
        """Where portmap's rules send a host port, in the family of this address."""
        found = self._once("ports", self._mapped).get((":" in ip, port.protocol, port.number), ())
        return [one for one in found if not one.host_ip or not port.host_ip or one.host_ip == port.host_ip]

    def _mapped(self) -> dict[tuple[bool, str, int], list[Mapped]]:
        index: dict[tuple[bool, str, int], list[Mapped]] = {}
        for protocol, number, one in (*self._mapped_by_iptables(), *self._mapped_natively()):
            index.setdefault((":" in one.target, protocol, number), []).append(one)
        return index

    def _mapped_by_iptables(self) -> Iterator[tuple[str, int, Mapped]]:
        firewalls = self._context.firewalls
        versions = {6 if ":" in need.ip else 4 for need in self._expected if need.port}
        for tool in firewalls.all if self._whole else filter(None, map(firewalls.default, versions)):
            table = self.table(tool, "nat").table
            if not self._whole and (rivals := self._rival_chains(table)):
                table = tool.read("nat", {*self._chains(tool, "nat"), *rivals})
            jumps = {(jump.target, jump.value("-p")): jump.comment for jump in table.rules(ports.ENTRY)}
            for (chain, protocol), comment in jumps.items():
                mark, before = iptables_mark(comment, chain), list[Rule]()
                for rule in (rule for rule in table.rules(chain) if rule.value("-p") == protocol):
                    if not rule.dnat_ip:  # It asks for the translation that follows it to be masqueraded.
                        before.append(rule)
                    elif (number := rule.value("--dport")).isdigit():
                        rules, before = (*(one for one in before if one.value("--dport") == number), rule), []
                        host_ip = rule.value("-d").partition("/")[0]
                        yield protocol, int(number), Mapped(host_ip, rule.dnat_ip, mark, tool.name, rules)

    def _rival_chains(self, nat: Table) -> set[str]:
        """Those that an expected host port leads to, and that haven't been listed."""
        wanted = {(need.port.protocol, str(need.port.number)) for need in self._expected if need.port}
        jumps = (jump for jump in nat.rules(ports.ENTRY) if not wanted.isdisjoint(ports.of_jump(jump)))
        return {jump.target for jump in jumps if jump.target not in nat}

    def _mapped_natively(self) -> Iterator[tuple[str, int, Mapped]]:
        for family in ("ip", "ip6"):
            for rule in self.native({"family": family, "name": "cni_hostport"}).rules:
                if len(expressions := rule.get("expr", ())) < 2:
                    continue
                match, last = expressions[-2:]
                protocol, number = get(match, "match", "left", "payload", "protocol"), get(match, "match", "right")
                if isinstance(target := get(last, "dnat", "addr"), str) and isinstance(number, int):
                    host_ip = native.matched(rule, "daddr")
                    yield protocol, number, Mapped(host_ip, target, ports.native_mark(rule), native=rule)


# Why a gap can't be filled.
ADDRESS_TAKEN, PORT_TAKEN, UNPROVEN, FAILED = "address taken", "port taken", "unproven", "failed"


@value
class Gap:
    """A need that isn't met, or that can't be checked. `parts` are those that are missing."""

    record: Record
    need: Need
    parts: Sequence[Part] = ()
    obstacle: str = ""
    detail: str = ""


class Gaps:
    """One look at some records, oldest first: their rules then come back in the order in which they were made."""

    def __init__(self, context: Context, records: Sequence[Record], *, whole: bool = True) -> None:
        """Without `whole`, the only chains of others that are listed are those for the same host ports."""
        self._context = context
        self._holders = {ip: record.attachment.container_id for record in records for ip in record.ips}
        self.present = Present(context, whole=whole)
        self.unknown: list[tuple[Record, str]] = []  # Plugins whose objects we leave alone. "" is those before us.
        self.found: list[Gap] = []
        owners = [owner_of(one.attachment.container_id, c) for one in records for c in one.chains if c.inherited]
        self.present.nat_chains = [name for o in owners for name in (ports.ENTRY, o.masquerade_chain, o.dnat_chain)]
        wanted = []
        for record in sorted(records, key=lambda record: record.created):
            with self._noting(record, Need("the stock plugins' rules", (), guards=True)):
                wanted += [(record, need) for chain in record.chains for need in self._needs(record, chain)]
        self.present.expect(need for _, need in wanted)
        for record, need in wanted:
            with self._noting(record, need):
                self.found.extend(self._gap(record, need))

    @contextmanager
    def _noting(self, record: Record, need: Need) -> Iterator[None]:
        failures = Failures()
        with failures:
            yield
        self.found += [Gap(record, need, obstacle=FAILED, detail=error.msg) for error in failures]

    def _needs(self, record: Record, chain: Chain) -> Iterator[Need]:
        around = installed.plugins_around_us(record.attachment, record.ips) if chain is record.chains[0] else None
        before, after = around or ((), ())
        earlier = before if chain.inherited else ()
        made = _made(self._context, self.present, record, replace(chain, delegates=(*earlier, *chain.delegates)))
        self.unknown += [(record, one.type) for one in made.chain.delegates if not one.is_stock]
        # The DEL of a later plugin comes before ours, so what it has removed would look lost.
        self.unknown += [(record, one.type) for one in after if one.has(known.FORWARDS) or one.port_mappings]
        yield from leases.needs(made)
        for kind in KINDS:
            yield from kind.needs(made)
        if chain.inherited and not around:
            self.unknown.append((record, ""))
            yield from self._inferred(record, made)

    def _inferred(self, record: Record, made: Made) -> Iterator[Need]:
        """What can be said of the plugins before us without their configs."""
        for target in ports.targets(made):
            tool = self._context.firewalls.default(target.version)
            nat = self.present.table(tool, "nat").table if tool else Table("nat")
            if made.owner.masquerade_chain in nat and not made.chain.masquerades:  # It has no options.
                yield masquerade.need(made.owner, target)
            if made.chain.port_mappings:
                continue
            asked = [ports.PortMapping.read(entry) for entry in objects(record.config, "runtimeConfig", "portMappings")]
            for need in (mapping.need(target, ()) for mapping in asked if mapping.serves(target)):
                if all(one.target != target.ip for one in self._mappings(need)):
                    yield need
            if not asked and made.owner.dnat_chain in nat and not nat.jumps_to(made.owner.dnat_chain):
                yield Need(f"the port mappings to {target.ip}", ())

    def _gap(self, record: Record, need: Need) -> list[Gap]:
        if not need.parts:
            return [Gap(record, need, obstacle=UNPROVEN)]
        parts = self.present.lacking(need)
        mappings = self._mappings(need)
        stale = [one for one in mappings if self._is_stale(one, record, need)]
        targets = {one.target for one in mappings if one not in stale}
        if parts and targets and need.ip not in targets:
            return [Gap(record, need, parts, PORT_TAKEN, min(targets))]
        return [Gap(record, need, (*stale, *parts), *self._obstacle(parts))] if parts or stale else []

    def _mappings(self, need: Need) -> list[Mapped]:
        return self.present.mappings(need.port, need.ip) if need.port else []

    def _is_stale(self, mapped: Mapped, record: Record, need: Need) -> bool:
        """Whether it provably serves no container. One whose address has passed to another serves that one amiss."""
        if not mapped.mark or mapped.mark.names(self._holders.get(mapped.target)):
            return False
        seen = self._census.interfaces
        users = {netns for netns, _ in seen.uses.get(mapped.target, ())}
        claimants = self._context.store.claimants(mapped.target)
        holders = [one for one in claimants if isinstance(one, Record) and one.origin.boot_id == boot_id()]
        holders += [record] if mapped.target == need.ip else []
        users -= {one.origin.netns for one in holders if not mapped.mark.names(one.attachment.container_id)}
        return not users and not seen.gaps and self._census.has_view(record.origin.mount_ns, record.origin.pid_ns)

    @cached_property
    def _census(self) -> Census:
        """After the listings, since an ADD configures its address before it writes rules."""
        from ..host.census import settled_census  # Few host ports are contested.

        return settled_census(self._context.host)

    def _obstacle(self, parts: Sequence[Part]) -> tuple[str, str]:
        for part in parts:
            if isinstance(part, Lease) and (found := leases.read(part.folder, part.ip)) and found.container_id:
                return ADDRESS_TAKEN, f"{found.container_id} {found.ifname}".strip()
            if isinstance(part, Rules) and part.foreign_chain:
                table = self.present.table(self.present.default_tool(part.version), part.table).table
                if part.foreign_chain not in table:
                    return FAILED, f"its externalSetMarkChain {part.foreign_chain} doesn't exist"
        return "", ""


def lacks_ports(context: Context, record: Record, chain: Chain) -> bool:
    """For CHECK, which lists no more than it must."""
    present = Present(context, whole=False)
    needs = list(ports.port_needs(_made(context, present, record, chain)))
    present.expect(needs)
    return any(map(present.lacking, needs))


def _made(context: Context, present: Present, record: Record, chain: Chain) -> Made:
    path = record.cni_path + context.path
    return Made(
        owner_of(record.attachment.container_id, chain),
        chain,
        has_iptables=bool(context.firewalls.default(4)),
        supports=lambda delegate, feature: installed.supports(find_program(delegate.type, path), feature),
        firewalld_runs=present.firewalld_runs,
    )


_LOCK = "the stock plugins' shared chains"
_MOST_REFUSALS = 30


def withheld(gaps: Sequence[Gap]) -> list[Gap]:
    """The same gaps, where what grants shares the obstacle of a guard that it depends on."""
    stuck = {(gap.record, gap.need.ip): gap for gap in gaps if gap.need.guards and gap.obstacle}

    def checked(gap: Gap) -> Gap:
        guard = stuck.get((gap.record, gap.need.ip)) or stuck.get((gap.record, ""))
        if not guard or gap.obstacle or gap.need.guards:
            return gap
        detail = f"{guard.need.what} must come first" if guard.obstacle == FAILED else guard.detail
        return replace(gap, obstacle=guard.obstacle, detail=detail)

    return list(map(checked, gaps))


class Restorer:
    """The caller holds the locks of the gaps' containers."""

    def __init__(self, context: Context, present: Present) -> None:
        self._context = context
        self._present = present
        self._failed: dict[Gap, str] = {}
        self._refusals = 0

    def restore(self, gaps: Sequence[Gap]) -> list[Gap]:
        """Returns the gaps again. Those without an obstacle have been filled."""
        steps: list[tuple[Callable[[Part], bool], Callable[[list[Gap]], None]]] = [
            (lambda part: isinstance(part, Lease), self._leases),
            (lambda part: isinstance(part, Mapped), self._stale_mappings),
            (lambda part: isinstance(part, NativeRules), self._native_rules),
            (lambda part: isinstance(part, PluginRun), self._plugin_runs),
            (lambda part: isinstance(part, Rules) and part.version == 4, partial(self._iptables, 4)),
            (lambda part: isinstance(part, Rules) and part.version == 6, partial(self._iptables, 6)),
            (lambda part: isinstance(part, ZoneSource), self._zone_sources),
        ]
        gaps = withheld(gaps)
        with self._context.locks.node_wide(_LOCK):
            for concerns, write in steps:
                by_record: dict[Record, list[Gap]] = {}
                for gap in (gap for gap in gaps if not gap.obstacle and any(map(concerns, gap.parts))):
                    by_record.setdefault(gap.record, []).append(gap)
                self._write(write, list(by_record.values()))
                failed = self._failed
                gaps = withheld([replace(g, obstacle=FAILED, detail=failed[g]) if g in failed else g for g in gaps])
        self._forget_flows([gap for gap in gaps if not gap.obstacle])
        return gaps

    def _write(self, write: Callable[[list[Gap]], None], groups: list[list[Gap]]) -> None:
        """All at once. If that is refused, halve the list, so that one bad rule holds up no other attachment's."""
        failures, gaps = Failures(), [gap for group in groups for gap in group]
        with failures:
            if gaps:
                write(gaps)
        for error in failures:
            self._refusals += 1
            self._present.forget()
            if len(groups) == 1 or error.code == TRY_AGAIN_LATER or self._refusals > _MOST_REFUSALS:
                self._failed |= dict.fromkeys(gaps, error.msg)
            else:
                self._write(write, groups[: len(groups) // 2])
                self._write(write, groups[len(groups) // 2 :])

    def _leases(self, gaps: list[Gap]) -> None:
        for lease in (part for part in _parts(gaps) if isinstance(part, Lease)):
            leases.restore(lease, self._context.timeout)

    def _stale_mappings(self, gaps: list[Gap]) -> None:
        stale = list(dict.fromkeys(part for part in _parts(gaps) if isinstance(part, Mapped)))
        for name in {one.tool for one in stale} - {""}:
            tool = self._context.firewalls.named(name)
            tool.converge(partial(_removal, tool, [rule for one in stale if one.tool == name for rule in one.rules]))
        if commands := native.removal(filter(None, (one.native for one in stale)), ()):
            self._context.nft.apply(commands)
        self._present.forget()
        with suppress(OSError):
            netlink.forget_mapped_udp(self._context.host, {one.target for one in stale} - {g.need.ip for g in gaps})

    def _native_rules(self, gaps: list[Gap]) -> None:
        tables: dict[tuple[str, str], list[NativeRules]] = {}
        for part in (part for part in _parts(gaps) if isinstance(part, NativeRules)):
            tables.setdefault((part.table["family"], part.table["name"]), []).append(part)
        if commands := [c for parts in tables.values() for c in self._present.native(parts[0].table).commands(parts)]:
            self._context.nft.apply(commands)

    def _plugin_runs(self, gaps: list[Gap]) -> None:
        """Of runs that write the same shared chains, the newest attachment's stands, as it did."""
        runs = {
            (part.table["family"], part.comment, part.ip): (gap.record, part)
            for gap in gaps
            for part in gap.parts
            if isinstance(part, PluginRun)
        }
        for record, run in runs.values():
            add_portmap(self._context, record, run.delegate, run.chain, record.origin.path)

    def _iptables(self, version: int, gaps: list[Gap]) -> None:
        tool = self._present.default_tool(version)
        parts = [part for part in _parts(gaps) if isinstance(part, Rules) and part.version == version]
        tables = {name: [part for part in parts if part.table == name] for name in ("filter", "nat")}

        def difference(refused: bool) -> list[Change]:
            if refused:
                self._present.forget()
            return [self._present.table(tool, name).change(some) for name, some in tables.items() if some]

        tool.converge(difference)

    def _zone_sources(self, gaps: list[Gap]) -> None:
        zones: dict[str, list[str]] = {}
        for part in (part for part in _parts(gaps) if isinstance(part, ZoneSource)):
            zones.setdefault(part.zone, []).append(part.source)
        for zone, sources in zones.items():
            iptables.add_sources(self._context.runner, zone, dict.fromkeys(sources))

    def _forget_flows(self, gaps: list[Gap]) -> None:
        """A flow that began while the rules were gone would go on untranslated for as long as its client sends."""
        ports = {gap.need.port.number for gap in gaps if gap.need.port}
        if ips := {gap.need.ip for gap in gaps if gap.need.ip and not gap.need.guards}:
            with suppress(OSError):
                netlink.forget_unanswered(self._context.host, ips, ports)


def _removal(tool: Iptables, rules: list[Rule], _refused: bool) -> list[Change]:
    listed = tool.read("nat", {rule.chain for rule in rules})
    return [Change("nat", delete=[rule for rule in dict.fromkeys(rules) if rule in listed.rules(rule.chain)])]


def _parts(gaps: Iterable[Gap]) -> list[Part]:
    """Those of guards come first, and so stand first where both go to the top of a chain."""
    return [part for gap in sorted(gaps, key=lambda gap: not gap.need.guards) for part in gap.parts]
