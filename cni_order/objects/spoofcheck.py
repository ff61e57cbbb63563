"""The rules of `macspoofchk`: a native jump and two chains, named after container and ifname but no network."""

from __future__ import annotations

from collections.abc import Iterator

from ..config.chains import Chain
from ..firewall import native
from ..firewall.native import NativeChain, NativeRules, base_chain, matching
from ..known import plugins as known
from ..spec.document import Json, get
from .kind import Kind, Places
from .owner import Owner
from .sweep import Sweep
from .wanted import Wanted

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .questions import HostQuestions

_TABLE = ("bridge", "nat")
ENTRY = (*_TABLE, "PREROUTING")
_CHAIN_PREFIX = "cni-br-iface-"


class SpoofCheck(Kind):
    name = "macspoofchk"
    goes_with_interface = True
    named_after_ifname = True
    needs_whole_id = True

    def wanted(self, owner: Owner, state: HostQuestions) -> Iterator[Wanted]:
        """The rules that hold the interface to its MAC, if its bridge plugin asks for them and can write them."""
        result = owner.chain.result
        for delegate in owner.chain.delegates:
            asked = delegate.has(known.ON_A_BRIDGE) and get(delegate.config, "macspoofchk") is True
            if not (asked and result and state.supports(owner, delegate, known.SPOOF_CHECK)):
                continue
            interface = result.interface(owner.chain.ifname)
            veth = next(iter(owner.chain.veths), None)
            if interface and veth:  # A result older than 0.3.0 names neither.
                parts = _spoof_check_parts(owner, veth, interface.mac)
                yield Wanted(f"the macspoofchk rules for {owner.chain.ifname}", parts, guards=True)

    def may_have(self, chain: Chain) -> bool:
        """Whether the chain has the bridge plugin, or one that we don't know."""
        return chain.has(known.ON_A_BRIDGE) or chain.has_third_party

    def places(self, owner: Owner | None) -> Places:
        """The shared chain that holds an owner's jump, and its own two chains if its ifname is known."""
        if not owner:
            return Places()
        if not owner.ifname:
            return Places(native=[ENTRY])
        return Places(native=[ENTRY], native_unread=_chains_of(owner.container_id, owner.ifname))

    def sweep(self, owner: Owner, sweep: Sweep) -> None:
        """Have the jumps and chains of an owner's interface deleted, or with no ifname those of all its interfaces."""
        jumps = sweep.listing.find(ENTRY, _possible_container_ids, owner.container_id)
        if owner.ifname:
            ifnames = {owner.ifname}
        else:
            ifnames = {_guarded_name(jump).removeprefix(f"{owner.container_id}-") for jump in jumps}
        for ifname in sorted(ifnames):
            of_interface = [jump for jump in jumps if _guarded_name(jump) == f"{owner.container_id}-{ifname}"]
            _sweep_interface(owner, sweep, ifname, of_interface)


def _sweep_interface(owner: Owner, sweep: Sweep, ifname: str, jumps: list[Json]) -> None:
    """Have those of one interface's jumps deleted that are the owner's, and its chains if no jump is left."""
    doomed = jumps
    if owner.veths is not None:  # One that guards a veth which is there, and isn't the owner's, is a later ADD's.
        later_veths = sweep.listing.links - owner.veths
        doomed = [jump for jump in jumps if native.matched(jump, "iifname") not in later_veths]
    sweep.delete_native(owner, SpoofCheck.name, doomed)
    if doomed != jumps:
        return
    for chain in _chains_of(owner.container_id, ifname):
        # With no ifname, the chains weren't looked for. The jump shows that they exist.
        if chain in sweep.listing.native or not owner.ifname:
            sweep.transaction.drop_native(chain)


def _chains_of(container_id: str, ifname: str) -> list[NativeChain]:
    """An interface's two chains. The first jumps to the second, which checks the MAC."""
    name = f"{_CHAIN_PREFIX}{container_id}-{ifname}"
    return [(*_TABLE, name), (*_TABLE, f"{name}-mac")]


def _guarded_name(jump: Json) -> str:
    """The `ID-IFNAME` that a jump is for. Empty unless its target and its comment agree on that."""
    target = next((word for word in native.operands(jump.get("expr")) if word.startswith(_CHAIN_PREFIX)), "")
    name, limit = target.removeprefix(_CHAIN_PREFIX), native.COMMENT_LIMIT
    return name if native.comment(jump)[:limit] == f"macspoofchk-{name}"[:limit] else ""


def _possible_container_ids(jump: Json) -> list[str]:
    """Each container ID that a jump may be for. Both the ID and the ifname may hold a dash, so there can be several."""
    words = _guarded_name(jump).split("-")
    return ["-".join(words[:split]) for split in range(1, len(words))]


def _spoof_check_parts(owner: Owner, veth: str, mac: str) -> list[NativeRules]:
    """The rules that drop what comes from a veth with any other MAC, from the innermost chain out to the jump."""
    interface_chain, mac_chain = (name for *_, name in _chains_of(owner.container_id, owner.ifname))
    comment = f"macspoofchk-{owner.container_id}-{owner.ifname}"[: native.COMMENT_LIMIT]
    from_veth = {"match": {"op": "==", "left": {"meta": {"key": "iifname"}}, "right": veth}}
    verdicts: tuple[list[Json], ...] = ([matching("ether", "saddr", mac), {"return": None}], [{"drop": None}])
    entry = base_chain(ENTRY[2], "filter", "prerouting", -300)
    return [
        NativeRules(_TABLE, {"name": mac_chain}, verdicts, comment),
        NativeRules(_TABLE, {"name": interface_chain}, ([{"jump": {"target": mac_chain}}],), comment),
        NativeRules(_TABLE, entry, ([from_veth, {"jump": {"target": interface_chain}}],), comment),
    ]
