"""The rules of `ipMasq`: a jump and a chain in iptables, or one native rule for each address.

In iptables the chain is named after a digest of network and container, so a container's interfaces on one network
share it, and each address has its own jump. A native rule's comment starts with two hashes, and then names its owner.
"""

from __future__ import annotations

from collections.abc import Iterator

from ..config.chains import Chain, Delegate
from ..firewall import native
from ..firewall.listing import ChainPlace, Listing
from ..firewall.native import NativeRules, base_chain, matching_address
from ..firewall.ruleset import Rules, Table, commented, rule_in
from ..firewall.transaction import TableEdit
from ..known import plugins as known
from ..spec.addresses import Cidr
from ..spec.document import Json, without
from ..spec.parameters import is_name, sha512
from ..spec.value import replace
from .kind import MASQUERADE, Kind, Places
from .owner import NATIVE_MASQUERADE_CHAIN as NATIVE
from .owner import Mark, Owner, iptables_mark, native_hashes, whole_mark
from .sweep import Sweep
from .wanted import Part, Wanted

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .questions import HostQuestions

ENTRY = "POSTROUTING"
_MULTICAST = {4: Cidr.parse("224.0.0.0/4"), 6: Cidr.parse("ff00::/8")}


class Masquerade(Kind):
    name = MASQUERADE
    names_address = True
    goes_with_interface = True
    marks_every_holder = True

    def wanted(self, owner: Owner, state: HostQuestions) -> Iterator[Wanted]:
        """The masquerade rules for each of the interface's addresses, in the back end that its plugin uses."""
        for delegate in owner.chain.delegates:
            if delegate.masquerades and delegate.has(known.MASQUERADES):
                is_native = state.is_native(owner, delegate)
                for address in owner.chain.addresses:
                    yield _wanted_for(owner, address, is_native=is_native)
        if owner.unseen_plugins and not owner.chain.masquerades:
            # Its chain shows that an unseen plugin masquerades, and there are no options to know.
            for address in owner.chain.first_addresses:
                if owner.masquerade_chain in state.default_nat(address.version):
                    yield _wanted_for(owner, address, is_native=False)

    def may_have(self, chain: Chain) -> bool:
        """Whether a plugin of the chain has `ipMasq`, or is one that we don't know."""
        return chain.masquerades or chain.has_third_party

    def places(self, owner: Owner | None) -> Places:
        """The chains that hold an owner's masquerade rules. With no owner, those that lead to everyone's."""
        chain = owner.masquerade_chain if owner else ENTRY
        return Places([ChainPlace("nat", chain, ENTRY)], [NATIVE])

    def marks(self, listing: Listing) -> Iterator[tuple[Mark, str, str]]:
        """For every listed masquerade rule: whom it names, its chain, and its source address if it has one."""
        for table in listing.tables_named("nat"):
            yield from _iptables_marks(table)
        for rule in listing.native.get(NATIVE, ()):
            if mark := _native_mark(rule):
                yield mark, NATIVE[2], native.matched(rule, "saddr")

    def addresses(self, owner: Owner, listing: Listing) -> set[str]:
        """The source addresses in an owner's listed masquerade rules."""
        addresses = {native.matched(rule, "saddr") for rule in _listed_native_rules(owner, listing)}
        for table in listing.tables_named("nat"):
            for jump in table.jumps_to(owner.masquerade_chain):
                if jump.chain == ENTRY and owner.wrote(jump.comment):
                    addresses.add(jump.source_ip)
        return addresses

    def sweep(self, owner: Owner, sweep: Sweep) -> None:
        """Have an owner's masquerade rules deleted from every back end."""
        for edit in sweep.edits_with_chain(owner, "nat", owner.masquerade_chain, ENTRY):
            _sweep_table(owner, sweep, edit)
        rules = _listed_native_rules(owner, sweep.listing)
        if owner.shared:
            rules = [rule for rule in rules if native.matched(rule, "saddr") in owner.ips]
        sweep.delete_native(owner, MASQUERADE, rules)

    def sweep_ahead_of_plugin(self, owner: Owner, sweep: Sweep) -> None:
        """Have an owner's rules deleted only from an iptables back end that the plugin's own DEL won't look in.

        That DEL fails without its chain.
        """
        for edit in sweep.edits_with_chain(owner, "nat", owner.masquerade_chain, ENTRY):
            if edit.tool not in sweep.listing.defaults:
                _sweep_table(owner, sweep, edit)

    def plugin_needs_interface(self, chain: Chain) -> bool:
        """Whether the chain has `ipMasq`, whose DEL finds the addresses to unmasquerade on the interface."""
        return chain.masquerades

    def without_request(self, delegate: Delegate) -> Delegate:
        """The delegate without `ipMasq` in its config."""
        if not delegate.masquerades:
            return delegate
        return replace(delegate, config=without(delegate.config, ["ipMasq"]))


def _sweep_table(owner: Owner, sweep: Sweep, edit: TableEdit) -> None:
    """Have an owner's jumps deleted from one nat table, and its chain too unless another interface needs that."""
    chain = owner.masquerade_chain
    jumps = [jump for jump in edit.jumps_to(chain) if jump.chain == ENTRY and owner.wrote(jump.comment)]
    doomed = [jump for jump in jumps if jump.source_ip in owner.ips or not owner.goes_by_address]
    edit.delete(doomed)
    if doomed == jumps and (doomed or not owner.shared):
        edit.delete(rule for rule in edit.rules(chain) if owner.wrote(rule.comment))
        sweep.drop_if_unused(owner, edit, chain, edit.jumps_to(chain) + edit.rules(chain))
    if chain in edit.dropped:
        sweep.about(owner).removed.add(MASQUERADE)
    else:
        sweep.about(owner).shared.add(MASQUERADE)


def _iptables_marks(table: Table) -> Iterator[tuple[Mark, str, str]]:
    """The mark, chain and address of each masquerade jump in a nat table, and of each chain that has lost its jumps."""
    for jump in table.rules(ENTRY):
        if mark := iptables_mark(jump.comment, jump.target):
            yield mark, jump.target, jump.source_ip
    for chain in table.chains:  # A firewall flush can take a jump and leave its chain.
        if chain.startswith("CNI-") and not table.jumps_to(chain):
            for rule in table.rules(chain):
                if mark := iptables_mark(rule.comment, chain):
                    yield mark, chain, ""


def _listed_native_rules(owner: Owner, listing: Listing) -> list[Json]:
    """An owner's native masquerade rules: those of its interface, or with no ifname all that have its mark."""
    if owner.ifname:
        return listing.find(NATIVE, _hashes_as_keys, native_hashes(owner.network, owner.container_id, owner.ifname))
    # IDs that are cut alike differ in their hashes, which are then the mark's digest.
    return listing.find(NATIVE, _mark_as_keys, (owner.network, owner.digest))


def _hashes_as_keys(rule: Json) -> list[str]:
    """For `Listing.find`: a rule's one key is the pair of hashes that its comment starts with."""
    return [native.comment(rule).partition(",")[0]]


def _mark_as_keys(rule: Json) -> list[tuple[str, str]]:
    """For `Listing.find`: a rule's key is the network and digest of its mark, if it has a mark."""
    mark = _native_mark(rule)
    return [(mark.network, mark.digest)] if mark else []


def _native_mark(rule: Json) -> Mark | None:
    """Whom a native masquerade rule's comment names. None unless its hashes bear that out."""
    comment = native.comment(rule)
    hashes, _, rest = comment.partition(", net: ")
    network, _, rest = rest.partition(", if: ")
    ifname, _, container_id = rest.partition(", id: ")
    if not (is_name(network) and is_name(container_id) and hashes.startswith(sha512(network)[:16])):
        return None
    if hashes == native_hashes(network, container_id, ifname):
        return whole_mark(network, container_id)
    if len(comment) == native.COMMENT_LIMIT:
        return Mark(network, container_id, sha512(hashes), cut=True)
    return None


def _wanted_for(owner: Owner, address: Cidr, *, is_native: bool) -> Wanted:
    """The masquerade of one address, in nftables or in iptables."""
    parts = _native_parts(owner, address) if is_native else _iptables_parts(owner, address)
    return Wanted(f"the masquerade rule for {address.ip}", parts, address.ip)


def _iptables_parts(owner: Owner, address: Cidr) -> list[Part]:
    """The iptables rules that masquerade one address: the owner's chain, and then the jump to it."""
    chain, comment = owner.masquerade_chain, commented(owner.comment)
    to_own_network = ("-d", str(address.network)) if address.prefix else ()
    body = (
        rule_in(chain, *to_own_network, *comment, "-j", "ACCEPT"),
        rule_in(chain, "!", "-d", str(_MULTICAST[address.version]), *comment, "-j", "MASQUERADE"),
    )
    jump = rule_in(ENTRY, "-s", str(address.alone), *comment, "-j", chain)
    return [Rules(address.version, "nat", body), Rules(address.version, "nat", (jump,))]


def _native_parts(owner: Owner, address: Cidr) -> list[Part]:
    """The nftables rules that masquerade one address: its own rule, and then the shared chain that leads there."""
    table, chain = NATIVE[:2], NATIVE[2]
    hashes = native_hashes(owner.network, owner.container_id, owner.ifname)
    comment = f"{hashes}, net: {owner.network}, if: {owner.ifname}, id: {owner.container_id}".replace('"', "")
    leaving = [matching_address("saddr", address.alone), matching_address("daddr", address.network, "!=")]
    multicast = ([matching_address("daddr", group), {"return": None}] for group in _MULTICAST.values())
    hook = base_chain("postrouting", "nat", "postrouting", 100)
    return [
        NativeRules(table, {"name": chain}, ([*leaving, {"masquerade": None}],), comment[: native.COMMENT_LIMIT]),
        NativeRules(table, hook, (*multicast, [{"goto": {"target": chain}}])),
    ]
