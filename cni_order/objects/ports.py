"""portmap's rules: jumps and a chain in iptables, or native rules that name the container but no network."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cached_property, partial

from ..config.chains import Chain, Delegate
from ..config.portmappings import is_plain_mapping
from ..context import Context
from ..firewall import native
from ..firewall.native import NativeRules, base_chain, matching, matching_address
from ..firewall.programs import Iptables
from ..firewall.ruleset import Change, Rule, Table
from ..host.conntrack import forget_mapped_udp, forget_udp_to
from ..host.netns import boot_id
from ..known import plugins as known
from ..records.model import Record
from ..spec.addresses import Cidr
from ..spec.document import Json, get, objects, without
from ..spec.parameters import is_name
from ..spec.results import Result
from ..spec.value import replace, value
from .kind import PORTS, Difference, Kind, Obstacle, Places, Port, Rules, commented, kinds, rule_in
from .localnet import add_portmap, open_localnet
from .owner import Mark, Owner, iptables_mark, is_marked, rule_digest
from .sweep import Listings, Sweep

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .state import HostState

ENTRY = "CNI-HOSTPORT-DNAT"
_SET_MARK, _MASQUERADE = "CNI-HOSTPORT-SETMARK", "CNI-HOSTPORT-MASQ"
_PORTS_IN_A_JUMP = 15
_LOCALHOST = Cidr.host("127.0.0.1")
NATIVE = [
    (family, known.NATIVE_PORTS, chain)
    for family in ("ip", "ip6")
    for chain in ("hostports", "hostip_hostports", "masquerading")
]


@value
class PluginRun:
    """Native rules that only the plugin can spell. They stand if a rule of each chain has the comment and address."""

    table: Json
    chains: tuple[str, ...]
    record: Record
    delegate: Delegate
    chain: Chain
    comment: str = ""
    ip: str = ""


@value
class PortMapping:
    """One entry of `portMappings`."""

    spelling: str  # The protocol as given. portmap makes one jump for `tcp` and another for `TCP`.
    host_port: int
    container_port: int
    host_ip: Cidr | None

    @classmethod
    def read(cls, entry: Json) -> PortMapping:
        host_ip = get(entry, "hostIP")
        protocol, numbers = str(get(entry, "protocol")), (get(entry, "hostPort"), get(entry, "containerPort"))
        return cls(protocol, *numbers, Cidr.host(host_ip) if host_ip else None)

    @property
    def protocol(self) -> str:
        return self.spelling.lower()

    @property
    def bound(self) -> Cidr | None:
        """The one host address that it is limited to."""
        return self.host_ip if self.host_ip and any(self.host_ip.packed) else None

    def serves(self, target: Cidr) -> bool:
        return not self.host_ip or self.host_ip.version == target.version

    def wanted(self, target: Cidr, parts: tuple[object, ...]) -> Difference:
        port = Port(self.protocol, self.host_port, self.bound.ip if self.bound else "")
        what = f"the mapping of host port {self.host_port}/{self.protocol} to {target.ip}"
        return Difference(what, parts, target.ip, port=port)


def _of_portmap(owner: Owner, state: HostState) -> Iterator[Difference]:
    for delegate in owner.chain.delegates:
        if delegate.has(known.MAPS_PORTS) and delegate.port_mappings:
            is_native = state.is_native(owner, delegate)
            for target in owner.chain.first_addresses:  # portmap takes no other.
                yield from (_InNftables if is_native else _InIptables)(owner, state, delegate, target).wanted()


class _Portmap:
    """What one call of portmap does for one address."""

    def __init__(self, owner: Owner, state: HostState, delegate: Delegate, target: Cidr) -> None:
        self.owner = owner
        self.state = state
        self.delegate = delegate
        self.target = target
        self.mappings = [PortMapping.read(entry) for entry in delegate.port_mappings]
        self.snat = get(delegate.config, "snat") is not False
        self.masq_all = get(delegate.config, "masqAll") is True and state.supports(owner, delegate, known.MASQ_ALL)


class _InIptables(_Portmap):
    def wanted(self) -> Iterator[Difference]:
        shared, jumps = tuple(self._shared()), self._jumps()
        for mapping in self.mappings:
            parts = (*shared, jumps[mapping])
            if mapping.serves(self.target):
                yield mapping.wanted(self.target, (*parts, self._translation(mapping)))
            else:  # The jump leads to nothing in this family, but the plugin's CHECK asks for it.
                yield Difference(f"the IPv{self.target.version} jump for host port {mapping.host_port}", parts)

    @cached_property
    def _chain(self) -> str:
        return self.owner.dnat_chain

    @cached_property
    def _clients(self) -> list[tuple[str, ...]]:
        """The matches for those that are masqueraded."""
        near = (self.target.network, _LOCALHOST) if self.target.version == 4 else (self.target.network,)
        return [] if not self.snat else [()] if self.masq_all else [("-s", str(one)) for one in near]

    @cached_property
    def _external_chain(self) -> str:
        return str(get(self.delegate.config, "externalSetMarkChain") or "") if self.snat else ""

    def _nat(self, *rules: Rule) -> Rules:
        return Rules(self.target.version, "nat", rules)

    def _shared(self) -> Iterator[Rules]:
        if self.snat and not self._external_chain:
            bit = get(self.delegate.config, "markMasqBit")
            mark = "{0:#x}/{0:#x}".format(1 << (13 if bit is None else bit))
            yield self._nat(
                rule_in(_SET_MARK, *commented("CNI portfwd masquerade mark"), "-j", "MARK", "--set-xmark", mark)
            )
            yield self._nat(rule_in(_MASQUERADE, "-m", "mark", "--mark", mark, "-j", "MASQUERADE"))
            entry = rule_in("POSTROUTING", *commented("CNI portfwd requiring masquerade"), "-j", _MASQUERADE)
            yield replace(self._nat(entry), at_top=True)
        for hook in ("PREROUTING", "OUTPUT"):
            yield self._nat(rule_in(hook, "-m", "addrtype", "--dst-type", "LOCAL", "-j", ENTRY))

    def _jumps(self) -> dict[PortMapping, Rules]:
        owner = self.owner
        jumps: dict[PortMapping, Rules] = {}
        comment = commented(owner.dnat_comment)
        conditions = map(str, get(self.delegate.config, f"conditionsV{self.target.version}") or ())
        rest = (*conditions, "-j", owner.dnat_chain)
        for protocol in sorted({mapping.spelling for mapping in self.mappings}):
            alike = [mapping for mapping in self.mappings if mapping.spelling == protocol]
            for start in range(0, len(alike), _PORTS_IN_A_JUMP):
                some = alike[start : start + _PORTS_IN_A_JUMP]
                ports = ("-m", "multiport", "--dports", ",".join(str(mapping.host_port) for mapping in some))
                jump = self._nat(rule_in(ENTRY, "-p", protocol.lower(), *comment, *ports, *rest))
                jumps |= dict.fromkeys(some, replace(jump, identity=_leads_to, order=len(jumps)))
        return jumps

    def _translation(self, mapping: PortMapping) -> Rules:
        chain, target, protocol = self._chain, self.target, mapping.protocol
        bound = ("-d", str(mapping.bound)) if mapping.bound else ()
        match = (*bound, "-p", protocol, "-m", protocol, "--dport", str(mapping.host_port))
        marks = (rule_in(chain, *client, *match, "-j", self._external_chain or _SET_MARK) for client in self._clients)
        destination = f"{target.ip if target.version == 4 else f'[{target.ip}]'}:{mapping.container_port}"
        dnat = rule_in(chain, *match, "-j", "DNAT", "--to-destination", destination)
        return Rules(target.version, "nat", (*marks, dnat), foreign_chain=self._external_chain)


def _native_table(version: int) -> Json:
    return {"family": "ip" if version == 4 else "ip6", "name": known.NATIVE_PORTS}


def _leads_to(jump: Rule) -> object:
    """iptables prints the config's conditions in an order and spelling of its own."""
    return jump.target, jump.comment, jump.value("-p"), jump.value("--dports")


class _InNftables(_Portmap):
    def wanted(self) -> Iterator[Difference]:
        one_chain = self.state.supports(self.owner, self.delegate, known.ONE_PORT_CHAIN)
        # The hooks differ between releases, and hold the config's conditions as nft text.
        hooks = self._run(("prerouting", "output", *(["hostports_all"] if one_chain else [])), snat=False)
        parts = (hooks, *([self._masquerade()] if self.snat else []))
        served = [mapping for mapping in self.mappings if mapping.serves(self.target)]
        for mapping in served:
            yield mapping.wanted(self.target, (*parts, self._translation(mapping, one_chain)))
        if not served:
            yield Difference(f"the host ports' masquerade for {self.target.ip}", parts, self.target.ip)

    @property
    def _table(self) -> Json:
        return _native_table(self.target.version)

    @property
    def _comment(self) -> str:
        return self.owner.container_id[: native.COMMENT_LIMIT]

    def _translation(self, mapping: PortMapping, one_chain: bool) -> NativeRules:
        bound = [matching_address("daddr", mapping.bound)] if mapping.bound else []
        dnat = {"dnat": {"addr": self.target.ip, "port": mapping.container_port}}
        expressions = [*bound, matching(mapping.protocol, "dport", mapping.host_port), dnat]
        chain, other = ("hostports", "hostip_hostports")[:: -1 if bound and not one_chain else 1]
        return NativeRules(self._table, {"name": chain}, (expressions,), self._comment, other)

    def _masquerade(self) -> NativeRules | PluginRun:
        if self.masq_all:  # Some releases ignore it here, and nothing tells which.
            return replace(self._run(("masquerading",), snat=True), comment=self._comment, ip=self.target.ip)
        own = self.target.alone
        rules = tuple(
            [matching_address("saddr", client), matching_address("daddr", own), {"masquerade": None}]
            for client in ([own, _LOCALHOST] if own.version == 4 else [own])
        )
        return NativeRules(self._table, base_chain("masquerading", "nat", "postrouting", 100), rules, self._comment)

    def _run(self, chains: tuple[str, ...], *, snat: bool) -> PluginRun:
        """Asked for a port of the other family alone, portmap writes all but a mapping."""
        other_family = "::" if self.target.version == 4 else "0.0.0.0"
        request = {"portMappings": [{"hostPort": 1, "containerPort": 1, "protocol": "tcp", "hostIP": other_family}]}
        own = {"backend": known.NFTABLES, "snat": snat, "runtimeConfig": request}
        config = {**without(self.delegate.config, own), **own}
        whole = self.owner.chain.result
        assert whole
        result = Result(whole.interfaces, tuple(one for one in whole.addresses if one.cidr == self.target))
        delegate, chain = replace(self.delegate, config=config), replace(self.owner.chain, result=result)
        return PluginRun(self._table, chains, self.state.record_of(self.owner), delegate, chain)


@value
class Mapped:
    """One of portmap's translations, as it stands on the host. As a part of a difference, it is in the way."""

    host_ip: str
    target: str
    mark: Mark | None
    tool: str = ""  # The iptables program that has `rules`, the translation last. Otherwise it is `native`.
    rules: tuple[Rule, ...] = ()
    native: Json | None = None


class Ports(Kind):
    name, rank = PORTS, 2
    names_address = True
    leads_to_address = True
    translates_flows = True
    mark_may_lack_network = True

    def wanted(self, owner: Owner, state: HostState) -> Iterator[Difference]:
        yield from _of_portmap(owner, state)
        if owner.unseen_plugins and not owner.chain.port_mappings:
            yield from _inferred(owner, state)

    def compare(self, wanted: Difference, state: HostState) -> Difference | None:
        if not wanted.parts:
            return replace(wanted, obstacle=Obstacle.UNRECORDED)
        parts, mappings = lacking(wanted, state), _mappings(wanted, state)
        stale = [one for one in mappings if _is_stale(one, wanted, state)]
        targets = {one.target for one in mappings if one not in stale}
        if parts and targets and wanted.ip not in targets:
            return replace(wanted, parts=parts, obstacle=Obstacle.PORT_TAKEN, detail=min(targets))
        going = {rule for one in stale for rule in one.rules}  # An earlier life's may include our masquerade marks.
        parts += [one for one in wanted.parts if isinstance(one, Rules) and not going.isdisjoint(one.rules)]
        parts += _kept_with_jump(wanted, parts)
        found = replace(wanted, parts=(*stale, *dict.fromkeys(parts)))
        for part in (part for part in parts if isinstance(part, Rules) and part.foreign_chain):
            if part.foreign_chain not in state.default_nat(part.version):
                detail = f"its externalSetMarkChain {part.foreign_chain} doesn't exist"
                return replace(found, obstacle=Obstacle.FAILED, detail=detail)
        return found if found.parts else None

    def write_first(self, state: HostState, differences: list[Difference]) -> list[Difference]:
        served = {one.ip for one in differences if not one.obstacle and any(isinstance(p, Mapped) for p in one.parts)}
        return state.write_parts(differences, Mapped, partial(_remove_stale, state, served))

    def write(self, state: HostState, differences: list[Difference]) -> list[Difference]:
        return state.write_parts(differences, PluginRun, partial(_run_portmap, state))

    def objection(self, delegate: Delegate, context: Context) -> str:
        for number, entry in enumerate(get(delegate.config, "runtimeConfig", "portMappings")):
            if not is_plain_mapping(entry):
                return f"portMappings[{number}] has a key or a value that cni-order doesn't know"
        return ""

    def variant(self, delegate: Delegate) -> object:
        """Releases differ in what they make of a host address."""
        addresses = {get(entry, "hostIP") for entry in delegate.port_mappings}
        hosts = (Cidr.host(one) if one else None for one in addresses)
        return sorted({(host.version, any(host.packed)) if host else (0, False) for host in hosts})

    def finish(self, context: Context, record: Record, chain: Chain) -> None:
        (delegate,) = chain.delegates
        open_localnet(context, record, delegate, chain)
        entries = (entry for entry in delegate.port_mappings if get(entry, "protocol").lower() == "udp")
        if ports := {get(entry, "hostPort") for entry in entries}:
            try:
                forget_udp_to(context.host, ports, [one.version for one in chain.first_addresses])
            except OSError as error:  # To portmap, too, that is no reason to fail.
                context.log.warning(f"can't forget the UDP flows to the host ports: {error.strerror}")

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
            if (mark := _native_mark(rule)) and (ip := _native_target(rule)):
                yield mark, rule["table"], ip

    def addresses(self, owner: Owner, listings: Listings) -> set[str]:
        """Native rules don't count: they may be those of the container's other network."""
        return {rule.dnat_ip for _, table in listings.each("nat") for rule in table.rules(owner.dnat_chain)}

    def without_request(self, delegate: Delegate) -> Delegate:
        if not delegate.port_mappings:
            return delegate
        runtime_config = without(get(delegate.config, "runtimeConfig"), ["portMappings"])
        return replace(delegate, config={**delegate.config, "runtimeConfig": runtime_config})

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
        doomed = [rule for rule in rules if _native_target(rule) in owner.ips - owner.elsewhere]
        sweep.delete_native(owner, PORTS, doomed)
        found.udp_targets |= {_native_target(rule) for rule in doomed if "udp" in native.operands(rule.get("expr"))}
        if len(doomed) < len(rules):  # portmap's DEL takes the container's mappings on every network.
            found.shared.add(PORTS)


def _kept_with_jump(wanted: Difference, missing: list[object]) -> list[Rules]:
    """The translation of an unwrapped container that lacks only the jump to it, marked to be written anew.

    portmap's DEL empties its chain, removes the jumps that it lists, and fails if there is another when it deletes the
    chain. So the kernel must refuse our jump once the chain has been emptied, however late our write comes.
    """
    rules = [part for part in wanted.parts if isinstance(part, Rules)]
    if not (wanted.record and wanted.record.cache and wanted.port and rules):
        return []
    *_, jump, translation = rules
    return [replace(translation, standing=True)] if jump in missing and translation not in missing else []


def _native_mark(rule: Json) -> Mark | None:
    comment = native.comment(rule)
    return Mark("", comment, "", cut=len(comment) == native.COMMENT_LIMIT) if is_name(comment) else None


def native_rules(container_id: str, listings: Listings) -> list[Json]:
    """A container's, on all of its networks."""
    return [rule for chain in NATIVE for rule in listings.find(chain, _comments, container_id[: native.COMMENT_LIMIT])]


def _native_target(rule: Json) -> str:
    """The container's address: where a mapping leads, or what a masquerade rule is for."""
    mapped = (expression["dnat"].get("addr") for expression in rule.get("expr", ()) if "dnat" in expression)
    return str(next(mapped, None) or native.matched(rule, "daddr"))


def _comments(rule: Json) -> list[str]:
    return [native.comment(rule)]


def _port(rule: Rule) -> tuple[str, str]:
    return rule.value("-p"), rule.value("--dport")


def _ports(jump: Rule) -> list[tuple[str, str]]:
    return [(jump.value("-p"), port) for port in jump.value("--dports").split(",")]


def lacking(wanted: Difference, state: HostState) -> list[object]:
    runs = [part for part in wanted.parts if isinstance(part, PluginRun) and not _has_run(part, state)]
    return [*runs, *state.lacking(wanted.parts)]


def _has_run(run: PluginRun, state: HostState) -> bool:
    found = (state.native(run.table).commented(chain, run.comment) for chain in run.chains)
    return all(any(not run.ip or run.ip in native.operands(rule) for rule in rules) for rules in found)


def _run_portmap(state: HostState, runs: list[PluginRun]) -> None:
    """Of runs that write the same shared chains, the newest attachment's stands, as it did."""
    for run in {(run.table["family"], run.comment, run.ip): run for run in runs}.values():
        add_portmap(state.context, run.record, run.delegate, run.chain)
    state.forget()


def _inferred(owner: Owner, state: HostState) -> Iterator[Difference]:
    """What can be said of a portmap before us without its config."""
    offered = objects(state.record_of(owner).config, "runtimeConfig", "portMappings")
    for target in owner.chain.first_addresses:
        for mapping in (one for one in map(PortMapping.read, offered) if one.serves(target)):
            wanted = mapping.wanted(target, ())
            if all(one.target != target.ip for one in _mappings(wanted, state)):
                yield wanted
        nat = state.default_nat(target.version)
        if not offered and owner.dnat_chain in nat and not nat.jumps_to(owner.dnat_chain):
            yield Difference(f"the port mappings to {target.ip}")


def _mappings(wanted: Difference, state: HostState) -> list[Mapped]:
    """Where portmap's rules send its host port now, in the family of its address."""
    if not (port := wanted.port):
        return []
    version = Cidr.host(wanted.ip).version
    index = state.once((PORTS, version), partial(_index, state, version))
    found = index.get((port.protocol, port.number), ())
    return [one for one in found if not one.host_ip or not port.host_ip or one.host_ip == port.host_ip]


def _index(state: HostState, version: int) -> dict[tuple[str, int], list[Mapped]]:
    index: dict[tuple[str, int], list[Mapped]] = {}
    for protocol, number, one in (*_mapped_by_iptables(state, version), *_mapped_natively(state, version)):
        index.setdefault((protocol, number), []).append(one)
    return index


def _mapped_by_iptables(state: HostState, version: int) -> Iterator[tuple[str, int, Mapped]]:
    """Where whole tables aren't listed, only those of the wanted ports, and only in the default back end."""
    firewalls = state.context.firewalls
    for tool in firewalls.all if state.whole else [firewalls.default(version)]:
        if not tool or tool.version != version:
            continue
        nat = state.table(tool, "nat").table
        jumps = nat.rules(ENTRY)
        if not state.whole:
            ports = {(one.port.protocol, str(one.port.number)) for one in state.wanted(kinds()[PORTS]) if one.port}
            jumps = [jump for jump in jumps if jump.target in nat or not ports.isdisjoint(_ports(jump))]
            nat = nat if all(jump.target in nat for jump in jumps) else tool.read("nat", {j.target for j in jumps})
        yield from _mapped_behind(tool, nat, jumps)


def _mapped_behind(tool: Iptables, nat: Table, jumps: list[Rule]) -> Iterator[tuple[str, int, Mapped]]:
    """The translations that these jumps lead to, each with its protocol and host port."""
    for (chain, protocol), comment in {(jump.target, jump.value("-p")): jump.comment for jump in jumps}.items():
        mark, before = iptables_mark(comment, chain), list[Rule]()
        for rule in (rule for rule in nat.rules(chain) if rule.value("-p") == protocol):
            if not rule.dnat_ip:  # It asks for the translation that follows it to be masqueraded.
                before.append(rule)
            elif (number := rule.value("--dport")).isdigit():
                rules, before = (*(one for one in before if one.value("--dport") == number), rule), []
                host_ip = rule.value("-d").partition("/")[0]
                yield protocol, int(number), Mapped(host_ip, rule.dnat_ip, mark, tool.name, rules)


def host_ports_of(owner: Owner, state: HostState) -> Iterator[tuple[str, int]]:
    """The protocol and number of each host port that portmap's rules now map for an owner."""
    comment = owner.container_id[: native.COMMENT_LIMIT]
    for address in owner.chain.first_addresses:
        if tool := state.context.firewalls.default(address.version):
            for rule in tool.read("nat", [owner.dnat_chain]).rules(owner.dnat_chain):
                protocol, number = _port(rule)
                if rule.dnat_ip == address.ip and number.isdigit():
                    yield protocol, int(number)
        for protocol, port, mapped in _mapped_natively(state, address.version):
            if mapped.target == address.ip and mapped.mark and mapped.mark.container_id == comment:
                yield protocol, port


def mappings_other_than(state: HostState, owners: Collection[str]) -> Iterator[tuple[str, int, Mapped]]:
    """All of portmap's translations, except those in the chains, or with the native comments, that `owners` names."""
    for tool in state.context.firewalls.all:
        jumps = [jump for jump in tool.read("nat", [ENTRY]).rules(ENTRY) if jump.target not in owners]
        marked = [jump for jump in jumps if iptables_mark(jump.comment, jump.target)]
        yield from _mapped_behind(tool, tool.read("nat", {jump.target for jump in marked}), marked)
    for version in (4, 6):
        for protocol, number, mapped in _mapped_natively(state, version):
            if mapped.mark and mapped.mark.container_id not in owners:
                yield protocol, number, mapped


def _mapped_natively(state: HostState, version: int) -> Iterator[tuple[str, int, Mapped]]:
    for rule in state.native(_native_table(version)).rules:
        if len(expressions := rule.get("expr", ())) < 2:
            continue
        match, last = expressions[-2:]
        protocol, number = get(match, "match", "left", "payload", "protocol"), get(match, "match", "right")
        if isinstance(target := get(last, "dnat", "addr"), str) and isinstance(number, int):
            yield protocol, number, Mapped(native.matched(rule, "daddr"), target, _native_mark(rule), native=rule)


def _is_stale(mapped: Mapped, wanted: Difference, state: HostState) -> bool:
    """Whether it provably serves no container. One whose address has passed to another serves that one amiss."""
    record, mark = wanted.record, mapped.mark
    if not record or not mark or mark.names(state.holders.get(mapped.target)):
        return False
    claimants = state.context.store.claimants(mapped.target)
    holders = [one for one in claimants if isinstance(one, Record) and one.origin.boot_id == boot_id()]
    holders += [record] if mapped.target == wanted.ip else []
    census, seen = state.census, state.census.interfaces
    users = {netns for netns, _ in seen.uses.get(mapped.target, ())}
    users -= {one.origin.netns for one in holders if not _may_be_of(one, mark)}
    return not users and not seen.gaps and census.has_view(record.origin.mount_ns, record.origin.pid_ns)


def _may_be_of(record: Record, mark: Mark) -> bool:
    """Two containers' chains can have one name. Then the mark on the jump may be either's."""
    container_id = record.attachment.container_id
    digests = (rule_digest(chain.network, container_id) for chain in record.chains)
    return mark.names(container_id) or bool(mark.digest and any(one.startswith(mark.digest) for one in digests))


def remove_mappings(context: Context, stale: list[Mapped]) -> None:
    """Remove the translations themselves. Their chains and jumps stay, for a teardown to find by their marks."""
    stale = list(dict.fromkeys(stale))
    for name in {one.tool for one in stale} - {""}:
        tool = context.firewalls.named(name)
        tool.converge(partial(_removal, tool, [rule for one in stale if one.tool == name for rule in one.rules]))
    if commands := native.removal(filter(None, (one.native for one in stale)), ()):
        context.nft.apply(commands)


def _remove_stale(state: HostState, served: set[str], stale: list[Mapped]) -> None:
    """The flows to the addresses that are to be `served` are left."""
    remove_mappings(state.context, stale)
    state.forget()
    with suppress(OSError):
        forget_mapped_udp(state.context.host, {one.target for one in stale} - served)


def _removal(tool: Iptables, rules: list[Rule], _refused: bool) -> list[Change]:
    listed = tool.read("nat", {rule.chain for rule in rules})
    return [Change("nat", delete=[rule for rule in dict.fromkeys(rules) if rule in listed.rules(rule.chain)])]
