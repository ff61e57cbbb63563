"""Listing the filters of the host's firewalls: both back ends of iptables, and other programs' nftables tables."""

from __future__ import annotations

from collections.abc import Container, Iterator
from itertools import pairwise

from ...host.netns import Netns
from ...host.nf_tables import nft_filter_chains, nft_is_dormant
from ...spec.value import replace
from ..native import family as family_of
from ..programs import Firewalls, Iptables, Nftables
from ..ruleset import Rule, Table
from .from_iptables import step_of
from .from_nftables import filters_in
from .walk import FORWARD, INPUT, OUTPUT, Action, Filter, Step

_HOOKS = {"FORWARD": FORWARD, "INPUT": INPUT, "OUTPUT": OUTPUT}
_FILTERING_TABLES = ("mangle", "filter")
# These tables refuse only what their own program means them to: ours, the stock plugins' and kube-proxy's.
_PROGRAMS_TABLES = ("cni_", "kube-proxy")
# These chains can be huge and change every second, so they aren't read. kube-proxy's refuse only what is sent to a
# Service, and a network policy's may accept anything.
_SERVICE_CHAINS = ("KUBE-SERVICES", "KUBE-EXTERNAL-SERVICES", "KUBE-NODEPORTS", "KUBE-PROXY-FIREWALL")
_POLICY_CHAINS = ("cali-", "CILIUM_", "KUBE-ROUTER-")
_COMMON_TARGETS = ("", "ACCEPT", "DROP", "REJECT", "RETURN", "LOG", "MARK", "CONNMARK", "TCPMSS")  # No chains.
_ENTRY_OF_OPEN_PORTS = "CNI-OPEN-"
_FIREWALL_PLUGINS_CHAIN = "CNI-FORWARD"


def read_filters(host: Netns, firewalls: Firewalls, nft: Nftables, ips: Container[str]) -> list[Filter]:
    """Every filter that forwarded packets meet, and the host's own. `ips` are the containers that will be asked about.

    The rules that the firewall plugin and `openPorts` have for other containers are left out.
    """
    filters = []
    understood = set()
    for tool in firewalls.all:
        for name in filter(tool.has_table, _FILTERING_TABLES):
            listed, is_complete = _read_iptables(tool, name, ips)
            filters += listed
            if is_complete and tool.backend == "nft":
                understood |= {(family_of(tool.version), name, chain) for chain in _HOOKS}
    native_chains: dict[tuple[str, str], set[str]] = {}
    for family, table, chain, hook in nft_filter_chains(host):
        if hook in _HOOKS.values() and (family, table, chain) not in understood:
            native_chains.setdefault((family, table), set()).add(chain)
    for (family, table), chains in native_chains.items():
        if not table.startswith(_PROGRAMS_TABLES) and not nft_is_dormant(host, family, table):
            filters += [base for base in filters_in(nft.table(family, table)) if base.chain in chains]
    return filters


def _read_iptables(tool: Iptables, name: str, ips: Container[str]) -> tuple[list[Filter], bool]:
    """The filters of one table of iptables, and whether those are all, which is in doubt if nft has written to it.

    Only the chains that the built-in ones lead to are listed.
    """
    listed = built_in = tool.read(name, _HOOKS)
    rules: dict[str, dict[int, Rule]] = {}
    asked = set(_HOOKS)
    chains = set(_HOOKS)
    while chains:
        if listed.unreadable:
            return [], False
        rules |= {chain: dict(_relevant_rules(listed, chain, ips)) for chain in chains if chain in listed}
        targets = {rule.target for chain in chains for rule in rules.get(chain, {}).values()}
        chains = {target for target in targets - asked if _is_worth_listing(target)}
        asked |= chains
        if not all(chain in listed for chain in chains):
            listed = tool.read(name, chains)
    steps = {chain: list(_steps(numbered, rules)) for chain, numbered in rules.items()}
    filters = []
    for chain, hook in _HOOKS.items():
        drops = f"-P {chain} DROP" in built_in.text or f":{chain} DROP" in built_in.text
        filters.append(Filter(tool.name, name, chain, hook, (tool.version,), drops, steps))
    return filters, "incompatible base-chains" not in built_in.text


def _is_worth_listing(target: str) -> bool:
    """Whether a rule's target may be a chain whose rules are needed."""
    return target not in _COMMON_TARGETS and not target.startswith((*_SERVICE_CHAINS, *_POLICY_CHAINS))


def _relevant_rules(listed: Table, chain: str, ips: Container[str]) -> Iterator[tuple[int, Rule]]:
    """A chain's rules, each after its position, except those that only serve a container which isn't among `ips`."""
    for position, rule in enumerate(listed.rules(chain), 1):
        container = ""
        if chain == _FIREWALL_PLUGINS_CHAIN:
            container = rule.value("-s") or rule.value("-d")
        elif rule.target.startswith(_ENTRY_OF_OPEN_PORTS):
            container = dict(pairwise(rule.words)).get("--ctreplsrc", "")
        ip, _, prefix = container.partition("/")
        is_single_address = prefix in ("", "128" if ":" in ip else "32")
        if not container or ip in ips or not is_single_address:
            yield position, rule


def _steps(rules: dict[int, Rule], chains: Container[str]) -> Iterator[Step]:
    """The steps for a chain's rules, which are given by position. A jump to a network policy may accept."""
    for position, rule in rules.items():
        if not rule.target.startswith(_POLICY_CHAINS):
            if step := step_of(rule, position, chains):
                yield step
        elif step := step_of(rule, position, [rule.target]):
            yield replace(step, action=Action.ACCEPT)
