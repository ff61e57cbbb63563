"""The firewall plugin's two rules for an address. They carry no mark, so they are whoever's the address is. Pure."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from ..config.chains import Delegate
from ..known import plugins as known
from ..ruleset import Rule, Table
from ..spec.addresses import Cidr
from ..spec.document import get
from .kind import Made, Mark, Need, Owner, Part, Rules, ZoneSource, commented, rule_in
from .native import NativeChain
from .sweep import Listings, Sweep, Wanted

NAME = "forwarding"
CHAIN = "CNI-FORWARD"
_STAGE_1, _STAGE_2 = "CNI-ISOLATION-STAGE-1", "CNI-ISOLATION-STAGE-2"


def wanted(owner: Owner) -> tuple[list[Wanted], list[NativeChain]]:
    return [("filter", CHAIN, "", 6 if ":" in ip else 4) for ip in owner.ips], []


def addresses(owner: Owner, listings: Listings) -> set[str]:
    return set()


def remove(owner: Owner, sweep: Sweep) -> None:
    for edit in sweep.holding(owner, "filter", CHAIN, "") if owner.free else ():
        for ip in owner.free:
            if rules := find(edit.table, [ip]):
                edit.delete(rules)
                sweep.found(owner).removed.add(ip)


def marks(listings: Listings) -> Iterator[tuple[Mark, str, str]]:
    return iter(())


def rules_for(ip: str) -> list[Rule]:
    host, established = _host(ip), ("-m", "conntrack", "--ctstate", "RELATED,ESTABLISHED")
    return [Rule(CHAIN, ("-d", host, *established, "-j", "ACCEPT")), Rule(CHAIN, ("-s", host, "-j", "ACCEPT"))]


def find(table: Table, ips: Collection[str]) -> list[Rule]:
    """Duplicates are listed as often as they stand."""
    return [rule for ip in sorted(ips) for rule in table.naming(_host(ip)) if rule in rules_for(ip)]


def _host(ip: str) -> str:
    return f"{ip}/{128 if ':' in ip else 32}"


def needs(made: Made) -> Iterator[Need]:
    result = made.chain.result
    addresses = [Cidr.host(ip) for ip in sorted(made.chain.ips)]
    for delegate in (one for one in made.chain.delegates if one.has(known.FORWARDS)):
        policy, backend = get(delegate.config, "ingressPolicy"), get(delegate.config, "backend")
        if policy not in (None, "", "open") and result and made.supports(delegate, known.INGRESS_POLICY):
            for bridge in (item.name for item in result.interfaces[:1]):
                for version in sorted({address.version for address in addresses}):
                    parts = _isolation(made, delegate, version, bridge, policy)
                    yield Need(f"the IPv{version} ingressPolicy of {bridge}", parts, guards=True)
        for address in addresses:
            if backend == "iptables" or (backend != "firewalld" and not made.firewalld_runs()):
                yield Need(f"the forwarding rules for {address.ip}", _parts(made, delegate, address), address.ip)
            else:
                zone = str(get(delegate.config, "firewalldZone") or "trusted")
                yield Need(f"{address.ip} in firewalld's zone {zone}", (ZoneSource(zone, str(address)),), address.ip)


def _parts(made: Made, delegate: Delegate, address: Cidr) -> tuple[Part, ...]:
    admin_chain = str(get(delegate.config, "iptablesAdminChainName") or "CNI-ADMIN")
    entry = rule_in("FORWARD", *commented("CNI firewall plugin rules"), "-j", CHAIN)
    admin = rule_in(CHAIN, *commented("CNI firewall plugin admin overrides"), "-j", admin_chain)
    version = address.version
    return (
        Rules(version, "filter", (admin,), at_top=True),
        # Any network's ingressPolicy, wrapped or not, is void behind this jump.
        Rules(version, "filter", (entry,), at_top=True, behind=_isolation_entry(made, delegate, version)),
        Rules(version, "filter", tuple(rules_for(address.ip))),
    )


def _isolation(made: Made, delegate: Delegate, version: int, bridge: str, policy: str) -> tuple[Part, ...]:
    own, common = _policy_comment(policy), _common_comment(made, delegate)
    leaving = rule_in(_STAGE_1, "-i", bridge, "!", "-o", bridge, *own, "-j", _STAGE_2)
    within = [rule_in(_STAGE_1, "-i", bridge, "-o", bridge, *own, "-j", "DROP")] if policy == "isolated" else []
    arriving = rule_in(_STAGE_2, "-o", bridge, *common, "-j", "DROP")
    return (
        Rules(version, "filter", (*within, leaving), at_top=True, identity=_without_comment),
        Rules(version, "filter", (arriving,), at_top=True, identity=_without_comment),
        *(
            Rules(version, "filter", (rule_in(chain, *common, "-j", "RETURN"),), identity=_without_comment)
            for chain in (_STAGE_1, _STAGE_2)
        ),
        _isolation_entry(made, delegate, version),
    )


def _isolation_entry(made: Made, delegate: Delegate, version: int) -> Rules:
    entry = rule_in("FORWARD", *_common_comment(made, delegate), "-j", _STAGE_1)
    return Rules(version, "filter", (entry,), at_top=True, identity=_without_comment)


def _common_comment(made: Made, delegate: Delegate) -> tuple[str, ...]:
    return _policy_comment("same-bridge|isolated" if made.supports(delegate, known.ISOLATED) else "same-bridge")


def _policy_comment(policy: str) -> tuple[str, ...]:
    return commented(f"CNI firewall plugin rules (ingressPolicy: {policy})")


def _without_comment(one: Rule) -> object:
    return tuple(word for word in one.words if word != one.comment)
