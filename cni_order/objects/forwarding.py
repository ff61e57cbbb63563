"""The firewall plugin's two rules for an address. They carry no mark, so they are whoever's the address is.

With firewalld the plugin puts the address in a zone instead. An `ingressPolicy` adds rules for the whole bridge, which
outlive its containers, so those are restored but never swept.
"""

from __future__ import annotations

from collections.abc import Iterator

from ..config.chains import Chain, Delegate
from ..firewall.listing import ChainPlace, Listing
from ..firewall.ruleset import Rule, Rules, Table, commented, rule_in
from ..known import plugins as known
from ..known.runtimes import BUILT_IN_BRIDGES, NOMAD_ADMIN_CHAIN
from ..records.model import Record
from ..spec.addresses import Cidr
from ..spec.document import get
from .kind import FORWARDING, Kind, Places
from .owner import Owner
from .sweep import Sweep
from .wanted import Wanted, ZoneSource

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .questions import HostQuestions

CHAIN = "CNI-FORWARD"
_STAGE_1, _STAGE_2 = "CNI-ISOLATION-STAGE-1", "CNI-ISOLATION-STAGE-2"


class Forwarding(Kind):
    name = FORWARDING
    names_address = True
    leads_to_address = True

    def wanted(self, owner: Owner, state: HostQuestions) -> Iterator[Wanted]:
        """For each firewall plugin: its bridge's `ingressPolicy`, and each address's rules or place in a zone."""
        addresses = _forwarded_addresses(owner.chain)
        for delegate in owner.chain.delegates:
            if not delegate.has(known.FORWARDS):
                continue
            yield from _wanted_isolation(owner, state, delegate, addresses)
            backend = get(delegate.config, "backend")
            for address in addresses:
                if backend == "iptables" or (backend != "firewalld" and not state.firewalld_runs()):
                    parts = _forwarding_parts(owner, state, delegate, address)
                    parts += _nomad_parts(state.record_of(owner), delegate, address)
                    yield Wanted(f"the forwarding rules for {address.ip}", parts, address.ip)
                else:
                    zone = str(get(delegate.config, "firewalldZone") or "trusted")
                    source = ZoneSource(zone, str(address))
                    yield Wanted(f"{address.ip} in firewalld's zone {zone}", (source,), address.ip)

    def reason_to_run_plugin(self, delegate: Delegate, *, may_have_firewalld: bool) -> str:
        """Why ADD can't write the forwarding rules itself: the plugin may choose firewalld. Otherwise empty."""
        if not get(delegate.config, "backend") and may_have_firewalld:
            return 'firewalld may be running, and "backend" doesn\'t say iptables'
        return ""

    def may_have(self, chain: Chain) -> bool:
        """Whether the chain has the firewall plugin. The rules carry no mark, so otherwise they are somebody else's."""
        return chain.has(known.FORWARDS)

    def places(self, owner: Owner | None) -> Places:
        """The shared forwarding chain, in each family in which the owner has an address."""
        if not owner:
            return Places()
        return Places([ChainPlace("filter", CHAIN, version=Cidr.host(ip).version) for ip in owner.ips])

    def has_unmarked_rules(self, ip: str, listing: Listing) -> bool:
        """Whether forwarding rules are listed for an address."""
        return any(_listed_rules(table, ip) for table in listing.tables_named("filter"))

    def sweep(self, owner: Owner, sweep: Sweep) -> None:
        """Have the forwarding rules deleted for those of the owner's addresses that nobody else holds."""
        if not owner.free:
            return
        for edit in sweep.edits_with_chain(owner, "filter", CHAIN):
            for ip in owner.free:
                if rules := _listed_rules(edit.table, ip):
                    edit.delete(rules)
                    sweep.about(owner).unforwarded.add(ip)


def _forwarded_addresses(chain: Chain) -> list[Cidr]:
    """The chain's own addresses, without prefixes, each once and in the order of its result."""
    if not chain.result:
        return []
    addresses = dict.fromkeys(address.cidr.alone for address in chain.result.addresses)
    return [address for address in addresses if address.ip in chain.ips]


def _accept_rules(ip: str) -> tuple[Rule, ...]:
    """The plugin's two rules for an address: they accept the replies to it, and all that comes from it."""
    host = str(Cidr.host(ip))
    return (
        rule_in(CHAIN, "-d", host, "-m", "conntrack", "--ctstate", "RELATED,ESTABLISHED", "-j", "ACCEPT"),
        rule_in(CHAIN, "-s", host, "-j", "ACCEPT"),
    )


def _listed_rules(table: Table, ip: str) -> list[Rule]:
    """The forwarding rules for an address that stand in a table. A duplicate is listed as often as it stands."""
    accepts = _accept_rules(ip)
    return [rule for rule in table.naming(str(Cidr.host(ip))) if rule in accepts]


def _forwarding_parts(owner: Owner, state: HostQuestions, delegate: Delegate, address: Cidr) -> list[Rules]:
    """The iptables rules that forward one address: the two shared jumps, and then its own two rules."""
    version = address.version
    admin_chain = str(get(delegate.config, "iptablesAdminChainName") or "CNI-ADMIN")
    admin = rule_in(CHAIN, *commented("CNI firewall plugin admin overrides"), "-j", admin_chain)
    entry = rule_in("FORWARD", *commented("CNI firewall plugin rules"), "-j", CHAIN)

    def isolation_entry() -> Rules:
        """The jump to the isolation chains. Any network's ingressPolicy, wrapped or not, is void behind our entry."""
        return _isolation_entry(_shared_policy_name(owner, state, delegate), version)

    return [
        Rules(version, "filter", (admin,), at_top=True),
        Rules(version, "filter", (entry,), at_top=True, behind=(_STAGE_1, isolation_entry)),
        Rules(version, "filter", _accept_rules(address.ip)),
    ]


def _nomad_parts(record: Record, delegate: Delegate, address: Cidr) -> list[Rules]:
    """The rule with which Nomad itself accepts traffic to its built-in bridge. Empty on any other network.

    Behind a forwarding policy of DROP, its host ports need that.
    """
    is_built_in = record.cache and record.attachment.network in BUILT_IN_BRIDGES
    if not is_built_in or get(delegate.config, "iptablesAdminChainName") != NOMAD_ADMIN_CHAIN:
        return []
    (chain,) = record.chains
    bridges = [plugin.bridge for plugin in chain.delegates if plugin.bridge]
    networks = [cidr.network for cidr in chain.addresses if cidr.alone == address]
    parts = []
    for bridge in bridges:
        for network in networks:
            rule = rule_in(NOMAD_ADMIN_CHAIN, "-d", str(network), "-o", bridge, "-j", "ACCEPT")
            parts.append(Rules(address.version, "filter", (rule,)))
    return parts


def _wanted_isolation(
    owner: Owner, state: HostQuestions, delegate: Delegate, addresses: list[Cidr]
) -> Iterator[Wanted]:
    """The rules of the delegate's `ingressPolicy` in each family, if it has one and the installed plugin heeds it."""
    policy, result = get(delegate.config, "ingressPolicy"), owner.chain.result
    if policy in (None, "", "open") or not result or not state.supports(owner, delegate, known.INGRESS_POLICY):
        return
    if not result.interfaces:
        return
    bridge = result.interfaces[0].name
    for version in sorted({address.version for address in addresses}):
        parts = _isolation_parts(_shared_policy_name(owner, state, delegate), version, bridge, policy)
        yield Wanted(f"the IPv{version} ingressPolicy of {bridge}", parts, guards=True)


def _shared_policy_name(owner: Owner, state: HostQuestions, delegate: Delegate) -> str:
    """How this release of the plugin names the policy in the rules that all bridges share."""
    return "same-bridge|isolated" if state.supports(owner, delegate, known.ISOLATED) else "same-bridge"


def _isolation_parts(shared_name: str, version: int, bridge: str, policy: str) -> list[Rules]:
    """The iptables rules that enforce an `ingressPolicy` on one bridge, in one family."""
    comment, shared_comment = _policy_comment(policy), _policy_comment(shared_name)
    leaving = [rule_in(_STAGE_1, "-i", bridge, "!", "-o", bridge, *comment, "-j", _STAGE_2)]
    if policy == "isolated":
        leaving.insert(0, rule_in(_STAGE_1, "-i", bridge, "-o", bridge, *comment, "-j", "DROP"))
    arriving = rule_in(_STAGE_2, "-o", bridge, *shared_comment, "-j", "DROP")
    parts = [
        Rules(version, "filter", tuple(leaving), at_top=True, identity=_words_without_comment),
        Rules(version, "filter", (arriving,), at_top=True, identity=_words_without_comment),
    ]
    for chain in (_STAGE_1, _STAGE_2):
        last = rule_in(chain, *shared_comment, "-j", "RETURN")
        parts.append(Rules(version, "filter", (last,), identity=_words_without_comment))
    return [*parts, _isolation_entry(shared_name, version)]


def _isolation_entry(shared_name: str, version: int) -> Rules:
    """The jump from the top of FORWARD to the chains of `ingressPolicy`."""
    entry = rule_in("FORWARD", *_policy_comment(shared_name), "-j", _STAGE_1)
    return Rules(version, "filter", (entry,), at_top=True, identity=_words_without_comment)


def _policy_comment(policy: str) -> tuple[str, ...]:
    """The arguments that give a rule the plugin's comment for an `ingressPolicy`."""
    return commented(f"CNI firewall plugin rules (ingressPolicy: {policy})")


def _words_without_comment(rule: Rule) -> object:
    """A rule's words, less the text of its comment, which differs between releases of the plugin."""
    return tuple(word for word in rule.words if word != rule.comment)
