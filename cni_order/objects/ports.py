"""portmap's rules: jumps and a chain in iptables, or native rules that name the container but no network."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from ..config.chains import Chain
from ..host.iptables import Iptables
from ..host.netlink import forget_mapped_udp
from ..host.netns import boot_id
from ..known import plugins as known
from ..records.model import Record
from ..ruleset import Change, Rule
from ..spec.document import Json, get, objects
from ..spec.parameters import is_name
from ..spec.value import replace, value
from . import native, portmap
from .kind import PORTS, Difference, Kind, Obstacle, Places, Rules
from .localnet import add_portmap
from .owner import Mark, Owner, iptables_mark, is_marked
from .portmap import ENTRY
from .sweep import Listings, Sweep

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .present import Present

NATIVE = [
    (family, "cni_hostport", chain)
    for family in ("ip", "ip6")
    for chain in ("hostports", "hostip_hostports", "masquerading")
]


@value
class _Mapped:
    """One of portmap's translations, as it stands on the host. As a part of a difference, it is in the way."""

    host_ip: str
    target: str
    mark: Mark | None
    tool: str = ""  # The iptables program that has `rules`, the translation last. Otherwise it is `native`.
    rules: tuple[Rule, ...] = ()
    native: Json | None = None


class Ports(Kind):
    name, rank = PORTS, 2

    def wanted(self, owner: Owner, present: Present) -> Iterator[Difference]:
        yield from portmap.wanted(owner, present)
        if owner.unseen_plugins and not owner.chain.port_mappings:
            yield from _inferred(owner, present)

    def compare(self, wanted: Difference, present: Present) -> Difference | None:
        if not wanted.parts:
            return replace(wanted, obstacle=Obstacle.UNRECORDED)
        parts, mappings = lacking(wanted, present), _mappings(wanted, present)
        stale = [one for one in mappings if _is_stale(one, wanted, present)]
        targets = {one.target for one in mappings if one not in stale}
        if parts and targets and wanted.ip not in targets:
            return replace(wanted, parts=parts, obstacle=Obstacle.PORT_TAKEN, detail=min(targets))
        found = replace(wanted, parts=(*stale, *parts))
        for part in (part for part in parts if isinstance(part, Rules) and part.foreign_chain):
            if part.foreign_chain not in present.default_nat(part.version):
                detail = f"its externalSetMarkChain {part.foreign_chain} doesn't exist"
                return replace(found, obstacle=Obstacle.FAILED, detail=detail)
        return found if found.parts else None

    def write(self, present: Present, differences: list[Difference]) -> list[Difference]:
        served = {one.ip for one in differences}
        differences = present.write_parts(differences, _Mapped, partial(_remove_stale, present, served))
        return present.write_parts(differences, portmap.PluginRun, partial(_run_portmap, present))

    def may_have(self, chain: Chain) -> bool:
        return chain.has(known.MAPS_PORTS) or chain.has_third_party

    def places(self, owner: Owner | None) -> Places:
        return Places([("nat", owner.dnat_chain if owner else ENTRY, ENTRY, 0)], NATIVE)

    def marks(self, listings: Listings) -> Iterator[tuple[Mark, str, str]]:
        for _, table in listings.each("nat"):
            for comment, chain in dict.fromkeys((jump.comment, jump.target) for jump in table.rules(ENTRY)):
                if mark := iptables_mark(comment, chain):
                    yield from ((mark, chain, ip) for ip in {"", *(rule.dnat_ip for rule in table.rules(chain))})
        for rule in (rule for where in NATIVE for rule in listings.native.get(where, ())):
            if (mark := native_mark(rule)) and (ip := native_target(rule)):
                yield mark, rule["table"], ip

    def addresses(self, owner: Owner, listings: Listings) -> set[str]:
        """Native rules don't count: they may be those of the container's other network."""
        return {rule.dnat_ip for _, table in listings.each("nat") for rule in table.rules(owner.dnat_chain)}

    def sweep(self, owner: Owner, sweep: Sweep) -> None:
        chain, found = owner.dnat_chain, sweep.found(owner)
        for edit in sweep.holding(owner, "nat", chain, ENTRY):
            body = edit.rules(chain)
            marked = [jump for jump in edit.jumps_to(chain) if jump.chain == ENTRY and is_marked(jump.comment)]
            ours = [jump for jump in marked if owner.wrote(jump.comment)]
            if owner.shared or (marked and (owner.goes_by_address or ours != marked)):
                # The rules inside carry no mark, so tell them apart by address, and the rest by port.
                theirs = {rule for rule in body if rule.target == "DNAT" and rule.dnat_ip not in owner.ips}
                # Where another container with this chain has the address now, its jumps say which ports are its own.
                listed = {port for jump in marked if jump not in ours for port in _ports(jump)} - set(
                    map(_port, theirs)
                )
                theirs |= {rule for rule in body if rule.target == "DNAT" and _port(rule) in listed}
                served = set(map(_port, theirs))
                body = [
                    r for r in body if r.words and r not in theirs and (r.target == "DNAT" or _port(r) not in served)
                ]
                ours = [jump for jump in ours if not owner.goes_by_address or served.isdisjoint(_ports(jump))]
                found.shared |= {PORTS} if theirs or not all(owner.wrote(jump.comment) for jump in marked) else set()
            found.udp_targets |= {rule.dnat_ip for rule in body if rule.target == "DNAT" and _port(rule)[0] == "udp"}
            found.removed |= {PORTS} if body else set()
            edit.delete(ours + body)
            if PORTS not in found.shared:
                sweep.close(owner, edit, chain, edit.jumps_to(chain))
        rules = native_rules(owner.container_id, sweep.listings)
        doomed = [rule for rule in rules if native_target(rule) in owner.ips - owner.elsewhere]
        sweep.delete_native(owner, PORTS, doomed)
        found.udp_targets |= {native_target(rule) for rule in doomed if "udp" in native.operands(rule.get("expr"))}
        if len(doomed) < len(rules):  # portmap's DEL takes the container's mappings on every network.
            found.shared.add(PORTS)


KIND = Ports()


def native_mark(rule: Json) -> Mark | None:
    comment = native.comment(rule)
    return Mark("", comment, "", cut=len(comment) == native.COMMENT_LIMIT) if is_name(comment) else None


def native_rules(container_id: str, listings: Listings) -> list[Json]:
    """A container's, on all of its networks."""
    return [rule for chain in NATIVE for rule in listings.find(chain, _comments, container_id[: native.COMMENT_LIMIT])]


def native_target(rule: Json) -> str:
    """The container's address: where a mapping leads, or what a masquerade rule is for."""
    mapped = (expression["dnat"].get("addr") for expression in rule.get("expr", ()) if "dnat" in expression)
    return str(next(mapped, None) or native.matched(rule, "daddr"))


def _comments(rule: Json) -> list[str]:
    return [native.comment(rule)]


def _port(rule: Rule) -> tuple[str, str]:
    return rule.value("-p"), rule.value("--dport")


def _ports(jump: Rule) -> list[tuple[str, str]]:
    return [(jump.value("-p"), port) for port in jump.value("--dports").split(",")]


def lacking(wanted: Difference, present: Present) -> list[object]:
    runs = [part for part in wanted.parts if isinstance(part, portmap.PluginRun) and not _has_run(part, present)]
    return [*runs, *present.lacking(wanted.parts)]


def _has_run(run: portmap.PluginRun, present: Present) -> bool:
    found = (present.native(run.table).commented(chain, run.comment) for chain in run.chains)
    return all(any(not run.ip or run.ip in native.operands(rule) for rule in rules) for rules in found)


def _run_portmap(present: Present, runs: list[portmap.PluginRun]) -> None:
    """Of runs that write the same shared chains, the newest attachment's stands, as it did."""
    for run in {(run.table["family"], run.comment, run.ip): run for run in runs}.values():
        add_portmap(present.context, run.record, run.delegate, run.chain, run.record.origin.path)
    present.forget()


def _inferred(owner: Owner, present: Present) -> Iterator[Difference]:
    """What can be said of a portmap before us without its config."""
    offered = objects(present.record_of(owner).config, "runtimeConfig", "portMappings")
    for target in owner.first_addresses:
        for mapping in (one for one in map(portmap.PortMapping.read, offered) if one.serves(target)):
            wanted = mapping.wanted(target, ())
            if all(one.target != target.ip for one in _mappings(wanted, present)):
                yield wanted
        nat = present.default_nat(target.version)
        if not offered and owner.dnat_chain in nat and not nat.jumps_to(owner.dnat_chain):
            yield Difference(f"the port mappings to {target.ip}")


def _mappings(wanted: Difference, present: Present) -> list[_Mapped]:
    """Where portmap's rules send its host port now, in the family of its address."""
    if not (port := wanted.port):
        return []
    version = 6 if ":" in wanted.ip else 4
    index = present.once((PORTS, version), partial(_index, present, version))
    found = index.get((port.protocol, port.number), ())
    return [one for one in found if not one.host_ip or not port.host_ip or one.host_ip == port.host_ip]


def _index(present: Present, version: int) -> dict[tuple[str, int], list[_Mapped]]:
    index: dict[tuple[str, int], list[_Mapped]] = {}
    for protocol, number, one in (*_mapped_by_iptables(present, version), *_mapped_natively(present, version)):
        index.setdefault((protocol, number), []).append(one)
    return index


def _mapped_by_iptables(present: Present, version: int) -> Iterator[tuple[str, int, _Mapped]]:
    """Where whole tables aren't listed, only those of the wanted ports, and only in the default back end."""
    firewalls = present.context.firewalls
    for tool in firewalls.all if present.whole else [firewalls.default(version)]:
        if not tool or tool.version != version:
            continue
        nat = present.table(tool, "nat").table
        jumps = nat.rules(ENTRY)
        if not present.whole:
            ports = {(one.port.protocol, str(one.port.number)) for one in present.wanted(KIND) if one.port}
            jumps = [jump for jump in jumps if jump.target in nat or not ports.isdisjoint(_ports(jump))]
            nat = nat if all(jump.target in nat for jump in jumps) else tool.read("nat", {j.target for j in jumps})
        for (chain, protocol), comment in {(jump.target, jump.value("-p")): jump.comment for jump in jumps}.items():
            mark, before = iptables_mark(comment, chain), list[Rule]()
            for rule in (rule for rule in nat.rules(chain) if rule.value("-p") == protocol):
                if not rule.dnat_ip:  # It asks for the translation that follows it to be masqueraded.
                    before.append(rule)
                elif (number := rule.value("--dport")).isdigit():
                    rules, before = (*(one for one in before if one.value("--dport") == number), rule), []
                    host_ip = rule.value("-d").partition("/")[0]
                    yield protocol, int(number), _Mapped(host_ip, rule.dnat_ip, mark, tool.name, rules)


def _mapped_natively(present: Present, version: int) -> Iterator[tuple[str, int, _Mapped]]:
    for rule in present.native({"family": "ip" if version == 4 else "ip6", "name": "cni_hostport"}).rules:
        if len(expressions := rule.get("expr", ())) < 2:
            continue
        match, last = expressions[-2:]
        protocol, number = get(match, "match", "left", "payload", "protocol"), get(match, "match", "right")
        if isinstance(target := get(last, "dnat", "addr"), str) and isinstance(number, int):
            yield protocol, number, _Mapped(native.matched(rule, "daddr"), target, native_mark(rule), native=rule)


def _is_stale(mapped: _Mapped, wanted: Difference, present: Present) -> bool:
    """Whether it provably serves no container. One whose address has passed to another serves that one amiss."""
    record, mark = wanted.record, mapped.mark
    if not record or not mark or mark.names(present.holders.get(mapped.target)):
        return False
    claimants = present.context.store.claimants(mapped.target)
    holders = [one for one in claimants if isinstance(one, Record) and one.origin.boot_id == boot_id()]
    holders += [record] if mapped.target == wanted.ip else []
    census, seen = present.census, present.census.interfaces
    users = {netns for netns, _ in seen.uses.get(mapped.target, ())}
    users -= {one.origin.netns for one in holders if not mark.names(one.attachment.container_id)}
    return not users and not seen.gaps and census.has_view(record.origin.mount_ns, record.origin.pid_ns)


def _remove_stale(present: Present, served: set[str], stale: list[_Mapped]) -> None:
    """The flows to the addresses that are to be `served` are left."""
    context, stale = present.context, list(dict.fromkeys(stale))
    for name in {one.tool for one in stale} - {""}:
        tool = context.firewalls.named(name)
        tool.converge(partial(_removal, tool, [rule for one in stale if one.tool == name for rule in one.rules]))
    if commands := native.removal(filter(None, (one.native for one in stale)), ()):
        context.nft.apply(commands)
    present.forget()
    with suppress(OSError):
        forget_mapped_udp(context.host, {one.target for one in stale} - served)


def _removal(tool: Iptables, rules: list[Rule], _refused: bool) -> list[Change]:
    listed = tool.read("nat", {rule.chain for rule in rules})
    return [Change("nat", delete=[rule for rule in dict.fromkeys(rules) if rule in listed.rules(rule.chain)])]
