"""portmap's rules: jumps and a chain in iptables, or native rules that name the container but no network."""

from __future__ import annotations

from collections.abc import Iterator

from ..config.chains import Delegate
from ..known import plugins as known
from ..ruleset import Rule
from ..spec.addresses import Cidr
from ..spec.document import Json, get, without
from ..spec.parameters import is_name
from ..spec.results import Result
from ..spec.value import replace, value
from . import native
from .kind import (
    Made,
    Mark,
    NativeRules,
    Need,
    Owner,
    Part,
    PluginRun,
    Port,
    Rules,
    base_chain,
    commented,
    family,
    iptables_mark,
    is_marked,
    matching,
    matching_address,
    rule_in,
    subnet,
)
from .sweep import Listings, Sweep, Wanted

NAME = "ports"
ENTRY = "CNI-HOSTPORT-DNAT"
NATIVE = [
    (family, "cni_hostport", chain)
    for family in ("ip", "ip6")
    for chain in ("hostports", "hostip_hostports", "masquerading")
]


def wanted(owner: Owner) -> tuple[list[Wanted], list[native.NativeChain]]:
    return [("nat", owner.dnat_chain, ENTRY, 0)], NATIVE


def addresses(owner: Owner, listings: Listings) -> set[str]:
    """Native rules don't count: they may be those of the container's other network."""
    return {rule.dnat_ip for _, table in listings.each("nat") for rule in table.rules(owner.dnat_chain)}


def remove(owner: Owner, sweep: Sweep) -> None:
    chain, found = owner.dnat_chain, sweep.found(owner)
    for edit in sweep.holding(owner, "nat", chain, ENTRY):
        body = edit.rules(chain)
        marked = [jump for jump in edit.jumps_to(chain) if jump.chain == ENTRY and is_marked(jump.comment)]
        ours = [jump for jump in marked if owner.wrote(jump.comment)]
        if owner.shared or (marked and (owner.goes_by_address or ours != marked)):
            # The rules inside carry no mark, so tell them apart by address, and the rest by port.
            theirs = {rule for rule in body if rule.target == "DNAT" and rule.dnat_ip not in owner.ips}
            # Where another container with this chain has the address now, its jumps say which ports are its own.
            listed = {port for jump in marked if jump not in ours for port in of_jump(jump)} - set(map(_port, theirs))
            theirs |= {rule for rule in body if rule.target == "DNAT" and _port(rule) in listed}
            served = set(map(_port, theirs))
            body = [r for r in body if r.words and r not in theirs and (r.target == "DNAT" or _port(r) not in served)]
            ours = [jump for jump in ours if not owner.goes_by_address or served.isdisjoint(of_jump(jump))]
            found.shared |= {NAME} if theirs or not all(owner.wrote(jump.comment) for jump in marked) else set()
        found.udp_targets |= {rule.dnat_ip for rule in body if rule.target == "DNAT" and _port(rule)[0] == "udp"}
        found.removed |= {NAME} if body else set()
        edit.delete(ours + body)
        if NAME not in found.shared:
            sweep.close(owner, edit, chain, edit.jumps_to(chain))
    rules = native_rules(owner.container_id, sweep.listings)
    doomed = [rule for rule in rules if native_target(rule) in owner.ips - owner.elsewhere]
    sweep.delete_native(owner, NAME, doomed)
    found.udp_targets |= {native_target(rule) for rule in doomed if "udp" in native.operands(rule.get("expr"))}
    if len(doomed) < len(rules):  # portmap's DEL takes the container's mappings on every network.
        found.shared.add(NAME)


def marks(listings: Listings) -> Iterator[tuple[Mark, str, str]]:
    for _, table in listings.each("nat"):
        for comment, chain in dict.fromkeys((jump.comment, jump.target) for jump in table.rules(ENTRY)):
            if mark := iptables_mark(comment, chain):
                yield from ((mark, chain, ip) for ip in {"", *(rule.dnat_ip for rule in table.rules(chain))})
    for rule in (rule for where in NATIVE for rule in listings.native.get(where, ())):
        if (mark := native_mark(rule)) and (ip := native_target(rule)):
            yield mark, rule["table"], ip


def native_mark(rule: Json) -> Mark | None:
    comment = native.comment(rule)
    return Mark("", comment, "", cut=len(comment) == native.COMMENT_LIMIT) if is_name(comment) else None


def needs(made: Made) -> Iterator[Need]:

    return port_needs(made)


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


def of_jump(jump: Rule) -> list[tuple[str, str]]:
    return [(jump.value("-p"), port) for port in jump.value("--dports").split(",")]


_SET_MARK, _MASQUERADE = "CNI-HOSTPORT-SETMARK", "CNI-HOSTPORT-MASQ"
_PORTS_IN_A_JUMP = 15
_LOCALHOST = Cidr.host("127.0.0.1")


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

    def need(self, target: Cidr, parts: tuple[Part, ...]) -> Need:
        port = Port(self.protocol, self.host_port, self.bound.ip if self.bound else "")
        what = f"the mapping of host port {self.host_port}/{self.protocol} to {target.ip}"
        return Need(what, parts, target.ip, port=port)


def targets(made: Made) -> list[Cidr]:
    """portmap takes the first address of each family."""
    return sorted({cidr.version: cidr for cidr in reversed(made.addresses)}.values(), key=lambda cidr: cidr.version)


def port_needs(made: Made) -> Iterator[Need]:
    for delegate in made.chain.delegates:
        if delegate.has(known.MAPS_PORTS) and delegate.port_mappings:
            is_native = made.is_native(delegate, get(delegate.config, "backend"), known.NATIVE_PORTS)
            for target in targets(made):
                yield from (_Native if is_native else _Iptables)(made, delegate, target).needs()


class _Portmap:
    """What one call of portmap does for one address."""

    def __init__(self, made: Made, delegate: Delegate, target: Cidr) -> None:
        self.made = made
        self.delegate = delegate
        self.target = target
        self.mappings = [PortMapping.read(entry) for entry in delegate.port_mappings]
        self.snat = get(delegate.config, "snat") is not False
        self.masq_all = get(delegate.config, "masqAll") is True and made.supports(delegate, known.MASQ_ALL)


class _Iptables(_Portmap):
    def needs(self) -> Iterator[Need]:
        shared, jumps = tuple(self._shared()), self._jumps()
        for mapping in self.mappings:
            parts = (*shared, jumps[mapping.spelling, mapping.host_port])
            if mapping.serves(self.target):
                yield mapping.need(self.target, (*parts, self._translation(mapping)))
            else:  # The jump leads to nothing in this family, but the plugin's CHECK asks for it.
                yield Need(f"the IPv{self.target.version} jump for host port {mapping.host_port}", parts)

    @property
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

    def _jumps(self) -> dict[tuple[str, int], Rules]:
        owner = self.made.owner
        jumps: dict[tuple[str, int], Rules] = {}
        comment = commented(owner.dnat_comment)
        conditions = map(str, get(self.delegate.config, f"conditionsV{self.target.version}") or ())
        rest = (*conditions, "-j", owner.dnat_chain)
        for protocol in {mapping.spelling for mapping in self.mappings}:
            numbers = [mapping.host_port for mapping in self.mappings if mapping.spelling == protocol]
            for start in range(0, len(numbers), _PORTS_IN_A_JUMP):
                some = numbers[start : start + _PORTS_IN_A_JUMP]
                ports = ("-m", "multiport", "--dports", ",".join(map(str, some)))
                jump = replace(
                    self._nat(rule_in(ENTRY, "-p", protocol.lower(), *comment, *ports, *rest)), identity=_leads_to
                )
                jumps |= {(protocol, number): jump for number in some}
        return jumps

    def _translation(self, mapping: PortMapping) -> Rules:
        chain, target, protocol = self.made.owner.dnat_chain, self.target, mapping.protocol
        bound = ("-d", str(mapping.bound)) if mapping.bound else ()
        match = (*bound, "-p", protocol, "-m", protocol, "--dport", str(mapping.host_port))
        clients = [("-s", str(subnet(target))), *([("-s", str(_LOCALHOST))] if target.version == 4 else [])]
        marks = (
            rule_in(chain, *client, *match, "-j", self._external_chain or _SET_MARK)
            for client in ([] if not self.snat else [()] if self.masq_all else clients)
        )
        destination = f"{target.ip if target.version == 4 else f'[{target.ip}]'}:{mapping.container_port}"
        dnat = rule_in(chain, *match, "-j", "DNAT", "--to-destination", destination)
        return replace(self._nat(*marks, dnat), foreign_chain=self._external_chain)


def _leads_to(jump: Rule) -> object:
    """iptables prints the config's conditions in an order and spelling of its own."""
    return jump.target, jump.comment, jump.value("-p"), jump.value("--dports")


class _Native(_Portmap):
    def needs(self) -> Iterator[Need]:
        one_chain = self.made.supports(self.delegate, known.ONE_PORT_CHAIN)
        # The hooks differ between releases, and hold the config's conditions as nft text.
        hooks = self._run(("prerouting", "output", *(["hostports_all"] if one_chain else [])), snat=False)
        parts = (hooks, *([self._masquerade()] if self.snat else []))
        served = [mapping for mapping in self.mappings if mapping.serves(self.target)]
        for mapping in served:
            yield mapping.need(self.target, (*parts, self._translation(mapping, one_chain)))
        if not served:
            yield Need(f"the host ports' masquerade for {self.target.ip}", parts, self.target.ip)

    @property
    def _table(self) -> Json:
        return {"family": family(self.target), "name": "cni_hostport"}

    @property
    def _comment(self) -> str:
        return self.made.owner.container_id[: native.COMMENT_LIMIT]

    def _translation(self, mapping: PortMapping, one_chain: bool) -> NativeRules:
        bound = [matching_address("daddr", mapping.bound)] if mapping.bound else []
        dnat = {"dnat": {"addr": self.target.ip, "port": mapping.container_port}}
        expressions = [*bound, matching(mapping.protocol, "dport", mapping.host_port), dnat]
        chain, other = ("hostports", "hostip_hostports")[:: -1 if bound and not one_chain else 1]
        return NativeRules(self._table, {"name": chain}, (expressions,), self._comment, other)

    def _masquerade(self) -> Part:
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
        config = {**without(self.delegate.config, ("snat", "runtimeConfig")), "snat": snat, "runtimeConfig": request}
        whole = self.made.chain.result
        assert whole
        result = Result(whole.interfaces, tuple(one for one in whole.addresses if one.cidr == self.target))
        return PluginRun(
            self._table, chains, replace(self.delegate, config=config), replace(self.made.chain, result=result)
        )
