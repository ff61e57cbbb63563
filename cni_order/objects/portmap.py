"""What portmap writes for an address, rule for rule, in each of its back ends. Pure."""

from __future__ import annotations

from collections.abc import Iterator

from ..config.chains import Chain, Delegate
from ..known import plugins as known
from ..records.model import Record
from ..ruleset import Rule
from ..spec.addresses import Cidr
from ..spec.document import Json, get, without
from ..spec.results import Result
from ..spec.value import replace, value
from . import native
from .kind import Difference, Port, Rules, commented, rule_in
from .native import NativeRules, base_chain, family, matching, matching_address
from .owner import Owner

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .present import Present

ENTRY = "CNI-HOSTPORT-DNAT"
_SET_MARK, _MASQUERADE = "CNI-HOSTPORT-SETMARK", "CNI-HOSTPORT-MASQ"
_PORTS_IN_A_JUMP = 15
_LOCALHOST = Cidr.host("127.0.0.1")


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


def wanted(owner: Owner, present: Present) -> Iterator[Difference]:
    for delegate in owner.chain.delegates:
        if delegate.has(known.MAPS_PORTS) and delegate.port_mappings:
            is_native = present.is_native(owner, delegate, get(delegate.config, "backend"), known.NATIVE_PORTS)
            for target in owner.first_addresses:  # portmap takes no other.
                yield from (_InNftables if is_native else _InIptables)(owner, present, delegate, target).wanted()


class _Portmap:
    """What one call of portmap does for one address."""

    def __init__(self, owner: Owner, present: Present, delegate: Delegate, target: Cidr) -> None:
        self.owner = owner
        self.present = present
        self.delegate = delegate
        self.target = target
        self.mappings = [PortMapping.read(entry) for entry in delegate.port_mappings]
        self.snat = get(delegate.config, "snat") is not False
        self.masq_all = get(delegate.config, "masqAll") is True and present.supports(owner, delegate, known.MASQ_ALL)


class _InIptables(_Portmap):
    def wanted(self) -> Iterator[Difference]:
        shared, jumps = tuple(self._shared()), self._jumps()
        for mapping in self.mappings:
            parts = (*shared, jumps[mapping.spelling, mapping.host_port])
            if mapping.serves(self.target):
                yield mapping.wanted(self.target, (*parts, self._translation(mapping)))
            else:  # The jump leads to nothing in this family, but the plugin's CHECK asks for it.
                yield Difference(f"the IPv{self.target.version} jump for host port {mapping.host_port}", parts)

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
        owner = self.owner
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
        chain, target, protocol = self.owner.dnat_chain, self.target, mapping.protocol
        bound = ("-d", str(mapping.bound)) if mapping.bound else ()
        match = (*bound, "-p", protocol, "-m", protocol, "--dport", str(mapping.host_port))
        clients = [("-s", str(target.network)), *([("-s", str(_LOCALHOST))] if target.version == 4 else [])]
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


class _InNftables(_Portmap):
    def wanted(self) -> Iterator[Difference]:
        one_chain = self.present.supports(self.owner, self.delegate, known.ONE_PORT_CHAIN)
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
        return {"family": family(self.target), "name": "cni_hostport"}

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
        config = {**without(self.delegate.config, ("snat", "runtimeConfig")), "snat": snat, "runtimeConfig": request}
        whole = self.owner.chain.result
        assert whole
        result = Result(whole.interfaces, tuple(one for one in whole.addresses if one.cidr == self.target))
        delegate, chain = replace(self.delegate, config=config), replace(self.owner.chain, result=result)
        return PluginRun(self._table, chains, self.present.record_of(self.owner), delegate, chain)
