"""Spelling the rules that portmap writes, in either back end. This is part of the kind in `ports`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache, cached_property

from ..config.chains import Delegate
from ..firewall.native import NativeRules, base_chain, matching, matching_address
from ..firewall.ruleset import Rule, Rules, commented, rule_in
from ..known import plugins as known
from ..spec.addresses import Cidr
from ..spec.document import Json, get, without
from ..spec.results import Result
from ..spec.value import replace, value
from .owner import Owner
from .ports_listed import ENTRY, native_comment, native_table
from .wanted import Part, Port, PortmapRun, Wanted

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .questions import HostQuestions

_SET_MARK, _MASQUERADE = "CNI-HOSTPORT-SETMARK", "CNI-HOSTPORT-MASQ"
_DEFAULT_MARK_BIT = 13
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
        """The mapping in an entry of `portMappings`. Raises ValueError if its `hostIP` is no address."""
        host_ip = get(entry, "hostIP")
        protocol = str(get(entry, "protocol"))
        return cls(
            protocol, get(entry, "hostPort"), get(entry, "containerPort"), Cidr.host(host_ip) if host_ip else None
        )

    @property
    def protocol(self) -> str:
        return self.spelling.lower()

    @property
    def bound(self) -> Cidr | None:
        """The one host address that the mapping is limited to. None if it is for all, as with 0.0.0.0."""
        return self.host_ip if self.host_ip and any(self.host_ip.packed) else None

    def serves(self, target: Cidr) -> bool:
        """Whether the mapping applies to a container's address. A `hostIP` limits it to that family."""
        return not self.host_ip or self.host_ip.version == target.version

    def wanted(self, target: Cidr, parts: Sequence[Part]) -> Wanted:
        """This mapping to one of the container's addresses, as a wanted thing that is made of these parts."""
        port = Port(self.protocol, self.host_port, self.bound.ip if self.bound else "")
        what = f"the mapping of host port {self.host_port}/{self.protocol} to {target.ip}"
        return Wanted(what, parts, target.ip, port=port)


def wanted_mappings(owner: Owner, state: HostQuestions) -> Iterator[Wanted]:
    """All that the portmap plugins of an interface write, each in the back end that it uses."""
    for delegate in owner.chain.delegates:
        if not (delegate.has(known.MAPS_PORTS) and delegate.port_mappings):
            continue
        is_native = state.is_native(owner, delegate)
        for target in owner.chain.first_addresses:  # portmap takes no other.
            if is_native:
                yield from _InNftables(owner, state, delegate, target).wanted()
            else:
                yield from _InIptables(owner, state, delegate, target).wanted()


class _Portmap:
    """The settings of one call of portmap, for one of the container's addresses."""

    def __init__(self, owner: Owner, state: HostQuestions, delegate: Delegate, target: Cidr) -> None:
        """Read the delegate's port mappings and masquerade settings, for the container's address `target`."""
        self.owner = owner
        self.state = state
        self.delegate = delegate
        self.target = target
        self.mappings = [PortMapping.read(entry) for entry in delegate.port_mappings]
        self.snat = get(delegate.config, "snat") is not False
        self.masq_all = get(delegate.config, "masqAll") is True and state.supports(owner, delegate, known.MASQ_ALL)


class _InIptables(_Portmap):
    """What portmap writes to iptables for one address."""

    def wanted(self) -> Iterator[Wanted]:
        """One thing for each mapping. Its parts are the shared rules, then its jump, and last its translation."""
        shared, jumps = _shared_rules(self.target.version, self._mask), self._jumps()
        for mapping in self.mappings:
            parts = (*shared, jumps[mapping])
            if mapping.serves(self.target):
                yield mapping.wanted(self.target, (*parts, self._translation(mapping)))
            else:  # The jump leads to nothing in this family, but the plugin's CHECK asks for it.
                yield Wanted(f"the IPv{self.target.version} jump for host port {mapping.host_port}", parts)

    @cached_property
    def _masqueraded_clients(self) -> list[tuple[str, ...]]:
        """The iptables arguments that match each group of clients whose connections are masqueraded."""
        if not self.snat:
            return []
        if self.masq_all:
            return [()]  # With no arguments, a rule matches every client.
        clients: list[tuple[str, ...]] = [("-s", str(self.target.network))]
        if self.target.version == 4:
            clients.append(("-s", str(_LOCALHOST)))
        return clients

    @cached_property
    def _external_chain(self) -> str:
        """The `externalSetMarkChain` that marks connections for masquerading. Empty if portmap's own does, or none."""
        if not self.snat:
            return ""
        return str(get(self.delegate.config, "externalSetMarkChain") or "")

    @property
    def _mask(self) -> int:
        """The mark that asks portmap's own rules for a masquerade. It is 0 if the config has no use for those."""
        if not self.snat or self._external_chain:
            return 0
        bit = get(self.delegate.config, "markMasqBit")
        return 1 << int(_DEFAULT_MARK_BIT if bit is None else bit)

    def _jumps(self) -> dict[PortMapping, Rules]:
        """The jump to the owner's chain for each mapping. Up to 15 mappings of one protocol share a jump."""
        jumps: dict[PortMapping, Rules] = {}
        comment = commented(self.owner.dnat_comment)
        conditions = list(map(str, get(self.delegate.config, f"conditionsV{self.target.version}") or ()))
        identity = _jump_identity if conditions else None
        ending = (*conditions, "-j", self.owner.dnat_chain)
        for spelling in sorted({mapping.spelling for mapping in self.mappings}):
            alike = [mapping for mapping in self.mappings if mapping.spelling == spelling]
            for start in range(0, len(alike), _PORTS_IN_A_JUMP):
                group = alike[start : start + _PORTS_IN_A_JUMP]
                ports = ("-m", "multiport", "--dports", ",".join(str(mapping.host_port) for mapping in group))
                jump = rule_in(ENTRY, "-p", spelling.lower(), *comment, *ports, *ending)
                part = Rules(self.target.version, "nat", (jump,), identity=identity, order=len(jumps))
                jumps |= dict.fromkeys(group, part)
        return jumps

    @cached_property
    def _chain(self) -> str:
        """The name of the owner's chain."""
        return self.owner.dnat_chain

    def _translation(self, mapping: PortMapping) -> Rules:
        """One mapping's rules in the owner's chain: those that ask for a masquerade, and then the DNAT rule."""
        chain, target, protocol = self._chain, self.target, mapping.protocol
        bound = ("-d", str(mapping.bound)) if mapping.bound else ()
        match = (*bound, "-p", protocol, "-m", protocol, "--dport", str(mapping.host_port))
        marking_chain = self._external_chain or _SET_MARK
        marks = (rule_in(chain, *client, *match, "-j", marking_chain) for client in self._masqueraded_clients)
        address = target.ip if target.version == 4 else f"[{target.ip}]"
        dnat = rule_in(chain, *match, "-j", "DNAT", "--to-destination", f"{address}:{mapping.container_port}")
        return Rules(target.version, "nat", (*marks, dnat), foreign_chain=self._external_chain)


@cache
def _shared_rules(version: int, mask: int) -> tuple[Rules, ...]:
    """The rules that all containers' mappings share: those that masquerade by `mask`, if any, and the two hooks."""
    parts = []
    if mask:
        mark = f"{mask:#x}/{mask:#x}"
        marking = rule_in(_SET_MARK, *commented("CNI portfwd masquerade mark"), "-j", "MARK", "--set-xmark", mark)
        masquerade = rule_in(_MASQUERADE, "-m", "mark", "--mark", mark, "-j", "MASQUERADE")
        entry = rule_in("POSTROUTING", *commented("CNI portfwd requiring masquerade"), "-j", _MASQUERADE)
        parts += [Rules(version, "nat", (marking,)), Rules(version, "nat", (masquerade,))]
        parts.append(Rules(version, "nat", (entry,), at_top=True))
    for hook in ("PREROUTING", "OUTPUT"):
        parts.append(Rules(version, "nat", (rule_in(hook, "-m", "addrtype", "--dst-type", "LOCAL", "-j", ENTRY),)))
    return tuple(parts)


def _jump_identity(jump: Rule) -> object:
    """What tells one of portmap's jumps from another: its chain, comment, protocol and ports.

    The config's conditions are left out, since iptables prints those in an order and spelling of its own.
    """
    return jump.target, jump.comment, jump.value("-p"), jump.value("--dports")


class _InNftables(_Portmap):
    """What portmap writes to its own nftables table for one address."""

    def wanted(self) -> Iterator[Wanted]:
        """One thing for each mapping in this address's family, or if there is none, one for the rest of the rules."""
        has_one_chain = self.state.supports(self.owner, self.delegate, known.ONE_PORT_CHAIN)
        hooks = ("prerouting", "output", "hostports_all") if has_one_chain else ("prerouting", "output")
        # The hooks differ between releases, and hold the config's conditions as nft text.
        parts: list[Part] = [self._run_for(hooks, snat=False)]
        if self.snat:
            parts.append(self._masquerade())
        served = [mapping for mapping in self.mappings if mapping.serves(self.target)]
        for mapping in served:
            yield mapping.wanted(self.target, (*parts, self._translation(mapping, has_one_chain)))
        if not served:
            yield Wanted(f"the host ports' masquerade for {self.target.ip}", parts, self.target.ip)

    @property
    def _table(self) -> tuple[str, str]:
        """The family and name of portmap's table for this address."""
        return native_table(self.target.version)

    @property
    def _comment(self) -> str:
        """The comment on this container's rules."""
        return native_comment(self.owner.container_id)

    def _translation(self, mapping: PortMapping, has_one_chain: bool) -> NativeRules:
        """One mapping's DNAT rule. A release without `has_one_chain` keeps those for one host address apart."""
        bound = [matching_address("daddr", mapping.bound)] if mapping.bound else []
        dnat = {"dnat": {"addr": self.target.ip, "port": mapping.container_port}}
        expressions = [*bound, matching(mapping.protocol, "dport", mapping.host_port), dnat]
        if bound and not has_one_chain:
            chain, other_chain = "hostip_hostports", "hostports"
        else:
            chain, other_chain = "hostports", "hostip_hostports"
        return NativeRules(self._table, {"name": chain}, (expressions,), self._comment, other_chain)

    def _masquerade(self) -> NativeRules | PortmapRun:
        """The rules that masquerade the container's own connections to its host ports, and the loopback's."""
        if self.masq_all:  # Some releases ignore it here, and nothing tells which.
            return replace(self._run_for(("masquerading",), snat=True), comment=self._comment, ip=self.target.ip)
        address = self.target.alone
        clients = [address, _LOCALHOST] if address.version == 4 else [address]
        rules = tuple(
            [matching_address("saddr", client), matching_address("daddr", address), {"masquerade": None}]
            for client in clients
        )
        return NativeRules(self._table, base_chain("masquerading", "nat", "postrouting", 100), rules, self._comment)

    def _run_for(self, chains: tuple[str, ...], *, snat: bool) -> PortmapRun:
        """The call of portmap that fills these chains, and maps no port.

        Asked for a port of the other family alone, portmap writes all but a mapping.
        """
        other_family = "::" if self.target.version == 4 else "0.0.0.0"
        request = {"portMappings": [{"hostPort": 1, "containerPort": 1, "protocol": "tcp", "hostIP": other_family}]}
        overrides = {"backend": known.NFTABLES, "snat": snat, "runtimeConfig": request}
        delegate = replace(self.delegate, config={**without(self.delegate.config, overrides), **overrides})
        result = self.owner.chain.result
        assert result
        addresses = tuple(address for address in result.addresses if address.cidr == self.target)
        chain = replace(self.owner.chain, result=Result(result.interfaces, addresses))
        return PortmapRun(self._table, chains, self.state.record_of(self.owner), delegate, chain)
