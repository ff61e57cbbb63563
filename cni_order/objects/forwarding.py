"""The firewall plugin's two rules for an address. They carry no mark, so they are whoever's the address is."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from functools import partial

from ..config.chains import Chain, Delegate
from ..firewall.ruleset import Rule, Table
from ..known import plugins as known
from ..known.runtimes import BUILT_IN_BRIDGES, NOMAD_ADMIN_CHAIN
from ..records.model import Record
from ..spec.addresses import Cidr
from ..spec.document import get
from ..spec.value import value
from .kind import FORWARDING, Difference, Kind, Places, Rules, commented, rule_in
from .owner import Owner
from .sweep import Listings, Sweep

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..context import Context
    from .state import HostState

CHAIN = "CNI-FORWARD"
_STAGE_1, _STAGE_2 = "CNI-ISOLATION-STAGE-1", "CNI-ISOLATION-STAGE-2"


@value
class _ZoneSource:
    """An address in a firewalld zone."""

    zone: str
    source: str


class Forwarding(Kind):
    name, rank = FORWARDING, 3
    names_address = True
    leads_to_address = True

    def wanted(self, owner: Owner, state: HostState) -> Iterator[Difference]:
        result = owner.chain.result
        listed = (one.cidr.alone for one in result.addresses) if result else ()
        addresses = [address for address in dict.fromkeys(listed) if address.ip in owner.chain.ips]
        for delegate in (one for one in owner.chain.delegates if one.has(known.FORWARDS)):
            policy, backend = get(delegate.config, "ingressPolicy"), get(delegate.config, "backend")
            common = partial(_common_policy, state, owner, delegate)
            if policy not in (None, "", "open") and result and state.supports(owner, delegate, known.INGRESS_POLICY):
                for bridge in (item.name for item in result.interfaces[:1]):
                    for version in sorted({address.version for address in addresses}):
                        parts = _isolation(common(), version, bridge, policy)
                        yield Difference(f"the IPv{version} ingressPolicy of {bridge}", parts, guards=True)
            for address in addresses:
                if backend == "iptables" or (backend != "firewalld" and not state.firewalld_runs()):
                    parts = _parts(common, delegate, address) + _of_nomad(state.record_of(owner), delegate, address)
                    yield Difference(f"the forwarding rules for {address.ip}", parts, address.ip)
                else:
                    zone = str(get(delegate.config, "firewalldZone") or "trusted")
                    yield Difference(
                        f"{address.ip} in firewalld's zone {zone}", (_ZoneSource(zone, str(address)),), address.ip
                    )

    def compare(self, wanted: Difference, state: HostState) -> Difference | None:
        if not isinstance(part := wanted.parts[0], _ZoneSource):
            return super().compare(wanted, state)
        # An operator may have put the address in another zone.
        return wanted if state.zones is not None and part.source not in state.zones else None

    def write(self, state: HostState, differences: list[Difference]) -> list[Difference]:
        def add_sources(parts: list[_ZoneSource]) -> None:
            for zone in dict.fromkeys(part.zone for part in parts):
                sources = dict.fromkeys(part.source for part in parts if part.zone == zone)
                state.context.firewalls.add_sources(zone, sources)

        return state.write_parts(differences, _ZoneSource, add_sources)

    def objection(self, delegate: Delegate, context: Context) -> str:
        if not get(delegate.config, "backend") and context.firewalls.may_have_firewalld:
            return 'firewalld may be running, and "backend" doesn\'t say iptables'
        return ""

    def may_have(self, chain: Chain) -> bool:
        """The rules carry no mark, so without that plugin they are somebody else's."""
        return chain.has(known.FORWARDS)

    def places(self, owner: Owner | None) -> Places:
        return Places([("filter", CHAIN, "", Cidr.host(ip).version) for ip in (owner.ips if owner else ())])

    def has_unmarked_rules(self, ip: str, listings: Listings) -> bool:
        return any(rules_in(table, [ip]) for _, table in listings.each("filter"))

    def sweep(self, owner: Owner, sweep: Sweep) -> None:
        for edit in sweep.holding(owner, "filter", CHAIN, "") if owner.free else ():
            for ip in owner.free:
                if rules := rules_in(edit.table, [ip]):
                    edit.delete(rules)
                    sweep.found(owner).unforwarded.add(ip)


def _rules_for(ip: str) -> list[Rule]:
    host, established = str(Cidr.host(ip)), ("-m", "conntrack", "--ctstate", "RELATED,ESTABLISHED")
    return [Rule(CHAIN, ("-d", host, *established, "-j", "ACCEPT")), Rule(CHAIN, ("-s", host, "-j", "ACCEPT"))]


def rules_in(table: Table, ips: Collection[str]) -> list[Rule]:
    """Duplicates are listed as often as they stand."""
    return [rule for ip in sorted(ips) for rule in table.naming(str(Cidr.host(ip))) if rule in _rules_for(ip)]


def _common_policy(state: HostState, owner: Owner, delegate: Delegate) -> str:
    """How this release of the plugin names the policy in the rules that all bridges share."""
    return "same-bridge|isolated" if state.supports(owner, delegate, known.ISOLATED) else "same-bridge"


def _parts(common: Callable[[], str], delegate: Delegate, address: Cidr) -> tuple[object, ...]:
    admin_chain = str(get(delegate.config, "iptablesAdminChainName") or "CNI-ADMIN")
    entry = rule_in("FORWARD", *commented("CNI firewall plugin rules"), "-j", CHAIN)
    admin = rule_in(CHAIN, *commented("CNI firewall plugin admin overrides"), "-j", admin_chain)
    version = address.version
    return (
        Rules(version, "filter", (admin,), at_top=True),
        # Any network's ingressPolicy, wrapped or not, is void behind this jump.
        Rules(version, "filter", (entry,), at_top=True, behind=(_STAGE_1, lambda: _isolation_entry(common(), version))),
        Rules(version, "filter", tuple(_rules_for(address.ip))),
    )


def _of_nomad(record: Record, delegate: Delegate, address: Cidr) -> tuple[object, ...]:
    """What Nomad itself accepts for its built-in bridge. Behind a policy of DROP, its host ports need that."""
    built_in = record.cache and record.attachment.network in BUILT_IN_BRIDGES
    if not built_in or get(delegate.config, "iptablesAdminChainName") != NOMAD_ADMIN_CHAIN:
        return ()
    (chain,) = record.chains
    return tuple(
        Rules(
            own.version, "filter", (rule_in(NOMAD_ADMIN_CHAIN, "-d", str(own.network), "-o", bridge, "-j", "ACCEPT"),)
        )
        for bridge in filter(None, (one.bridge for one in chain.delegates))
        for own in chain.addresses
        if own.alone == address
    )


def _isolation(common: str, version: int, bridge: str, policy: str) -> tuple[object, ...]:
    own, shared = _policy_comment(policy), _policy_comment(common)
    leaving = rule_in(_STAGE_1, "-i", bridge, "!", "-o", bridge, *own, "-j", _STAGE_2)
    within = [rule_in(_STAGE_1, "-i", bridge, "-o", bridge, *own, "-j", "DROP")] if policy == "isolated" else []
    arriving = rule_in(_STAGE_2, "-o", bridge, *shared, "-j", "DROP")
    return (
        Rules(version, "filter", (*within, leaving), at_top=True, identity=_without_comment),
        Rules(version, "filter", (arriving,), at_top=True, identity=_without_comment),
        *(
            Rules(version, "filter", (rule_in(chain, *shared, "-j", "RETURN"),), identity=_without_comment)
            for chain in (_STAGE_1, _STAGE_2)
        ),
        _isolation_entry(common, version),
    )


def _isolation_entry(common: str, version: int) -> Rules:
    entry = rule_in("FORWARD", *_policy_comment(common), "-j", _STAGE_1)
    return Rules(version, "filter", (entry,), at_top=True, identity=_without_comment)


def _policy_comment(policy: str) -> tuple[str, ...]:
    return commented(f"CNI firewall plugin rules (ingressPolicy: {policy})")


def _without_comment(one: Rule) -> object:
    return tuple(word for word in one.words if word != one.comment)
