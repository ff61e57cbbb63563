"""The rules of `ipMasq`: a jump and a chain in iptables, or one native rule for each address."""

from __future__ import annotations

from collections.abc import Iterator

from ..config.chains import Chain, Delegate
from ..firewall import native
from ..firewall.native import NativeRules, base_chain, matching_address
from ..known import plugins as known
from ..spec.addresses import Cidr
from ..spec.document import Json, without
from ..spec.parameters import is_name, sha512
from ..spec.value import replace
from .kind import MASQUERADE, Difference, Kind, Places, Rules, commented, rule_in
from .owner import Mark, Owner, iptables_mark, whole_mark

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .state import HostState
    from .sweep import Listings, Sweep

ENTRY = "POSTROUTING"
NATIVE = ("inet", "cni_plugins_masquerade", "masq_checks")
_MULTICAST = {4: Cidr.parse("224.0.0.0/4"), 6: Cidr.parse("ff00::/8")}
_NATIVE_TABLE = {"family": NATIVE[0], "name": NATIVE[1]}


class Masquerade(Kind):
    name, rank = MASQUERADE, 4
    names_address = True
    goes_with_interface = True
    marks_every_holder = True

    def wanted(self, owner: Owner, state: HostState) -> Iterator[Difference]:
        for delegate in owner.chain.delegates:
            if delegate.masquerades and delegate.has(known.MASQUERADES):
                is_native = state.is_native(owner, delegate)
                for address in owner.chain.addresses:
                    yield _wanted(owner, address, is_native=is_native)
        for address in owner.chain.first_addresses if owner.unseen_plugins and not owner.chain.masquerades else ():
            if owner.masquerade_chain in state.default_nat(address.version):  # It has no options to know.
                yield _wanted(owner, address)

    def may_have(self, chain: Chain) -> bool:
        return chain.masquerades or chain.has_third_party

    def places(self, owner: Owner | None) -> Places:
        return Places([("nat", owner.masquerade_chain if owner else ENTRY, ENTRY, 0)], [NATIVE])

    def marks(self, listings: Listings) -> Iterator[tuple[Mark, str, str]]:
        for _, table in listings.each("nat"):
            for jump in table.rules(ENTRY):
                if mark := iptables_mark(jump.comment, jump.target):
                    yield mark, jump.target, jump.source_ip
            for chain in table.chains:  # A firewall flush can take a jump and leave its chain.
                for rule in table.rules(chain) if chain.startswith("CNI-") and not table.jumps_to(chain) else ():
                    if mark := iptables_mark(rule.comment, chain):
                        yield mark, chain, ""
        for listed in listings.native.get(NATIVE, ()):
            if mark := _native_mark(listed):
                yield mark, NATIVE[2], native.matched(listed, "saddr")

    def addresses(self, owner: Owner, listings: Listings) -> set[str]:
        jumps = (jump for _, table in listings.each("nat") for jump in table.jumps_to(owner.masquerade_chain))
        found = {jump.source_ip for jump in jumps if jump.chain == ENTRY and owner.wrote(jump.comment)}
        return found | {native.matched(rule, "saddr") for rule in native_rules(owner, listings)}

    def sweep(self, owner: Owner, sweep: Sweep) -> None:
        sweep_rules(owner, sweep)

    def sweep_ahead_of_plugin(self, owner: Owner, sweep: Sweep) -> None:
        sweep_rules(owner, sweep, spare_default=True)

    def plugin_needs_interface(self, chain: Chain) -> bool:
        return chain.masquerades

    def without_request(self, delegate: Delegate) -> Delegate:
        if not delegate.masquerades:
            return delegate
        return replace(delegate, config=without(delegate.config, ["ipMasq"]))


def sweep_rules(owner: Owner, sweep: Sweep, *, spare_default: bool = False) -> None:
    """With `spare_default`, what the plugin's own DEL will find is left to it: it fails without its chain."""
    chain, found = owner.masquerade_chain, sweep.found(owner)
    for edit in sweep.holding(owner, "nat", chain, ENTRY):
        if spare_default and edit.tool in sweep.listings.defaults:
            continue
        own = [jump for jump in edit.jumps_to(chain) if jump.chain == ENTRY and owner.wrote(jump.comment)]
        doomed = [jump for jump in own if jump.source_ip in owner.ips or not owner.goes_by_address]
        edit.delete(doomed)
        if doomed == own and (doomed or not owner.shared):  # Else another interface needs the chain as it is.
            edit.delete(rule for rule in edit.rules(chain) if owner.wrote(rule.comment))
            sweep.close(owner, edit, chain, edit.jumps_to(chain) + edit.rules(chain))
        (found.removed if chain in edit.dropped else found.shared).add(MASQUERADE)
    if not spare_default:
        rules = native_rules(owner, sweep.listings)
        sweep.delete_native(
            owner,
            MASQUERADE,
            (rule for rule in rules if not owner.shared or native.matched(rule, "saddr") in owner.ips),
        )


def native_hashes(network: str, container_id: str, ifname: str) -> str:
    return f"{sha512(network)[:16]}-{sha512(f'{ifname}:{container_id}')[:16]}"


def native_rules(owner: Owner, listings: Listings) -> list[Json]:
    if owner.ifname:
        return listings.find(NATIVE, _hashes, native_hashes(owner.network, owner.container_id, owner.ifname))
    # IDs that are cut alike differ in their hashes, which are then the mark's digest.
    return listings.find(NATIVE, _digests, f"{owner.network} {owner.digest}")


def _hashes(rule: Json) -> list[str]:
    return [native.comment(rule).partition(",")[0]]


def _digests(rule: Json) -> list[str]:
    return [f"{mark.network} {mark.digest}"] if (mark := _native_mark(rule)) else []


def _native_mark(rule: Json) -> Mark | None:
    comment = native.comment(rule)
    hashes, _, rest = comment.partition(", net: ")
    network, _, rest = rest.partition(", if: ")
    ifname, _, container_id = rest.partition(", id: ")
    if not (is_name(network) and is_name(container_id) and hashes.startswith(sha512(network)[:16])):
        return None
    if hashes == native_hashes(network, container_id, ifname):
        return whole_mark(network, container_id)
    return Mark(network, container_id, sha512(hashes), cut=True) if len(comment) == native.COMMENT_LIMIT else None


def _wanted(owner: Owner, address: Cidr, *, is_native: bool = False) -> Difference:
    parts = (_native_parts if is_native else _iptables_parts)(owner, address)
    return Difference(f"the masquerade rule for {address.ip}", parts, address.ip)


def _iptables_parts(owner: Owner, address: Cidr) -> tuple[object, ...]:
    chain, comment = owner.masquerade_chain, commented(owner.comment)
    body = (
        rule_in(chain, *(("-d", str(address.network)) if address.prefix else ()), *comment, "-j", "ACCEPT"),
        rule_in(chain, "!", "-d", str(_MULTICAST[address.version]), *comment, "-j", "MASQUERADE"),
    )
    jump = rule_in(ENTRY, "-s", str(address.alone), *comment, "-j", chain)
    return Rules(address.version, "nat", body), Rules(address.version, "nat", (jump,))


def _native_parts(owner: Owner, address: Cidr) -> tuple[object, ...]:
    chain = NATIVE[2]
    mark = native_hashes(owner.network, owner.container_id, owner.ifname)
    comment = f"{mark}, net: {owner.network}, if: {owner.ifname}, id: {owner.container_id}".replace('"', "")
    own = [matching_address("saddr", address.alone), matching_address("daddr", address.network, "!=")]
    multicast = ([matching_address("daddr", group), {"return": None}] for group in _MULTICAST.values())
    return (
        NativeRules(_NATIVE_TABLE, {"name": chain}, ([*own, {"masquerade": None}],), comment[: native.COMMENT_LIMIT]),
        NativeRules(
            _NATIVE_TABLE,
            base_chain("postrouting", "nat", "postrouting", 100),
            (*multicast, [{"goto": {"target": chain}}]),
        ),
    )
