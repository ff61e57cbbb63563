"""The rules of `macspoofchk`: a native jump and two chains, named after container and ifname but no network."""

from __future__ import annotations

from collections.abc import Iterator

from ..config.chains import Chain
from ..firewall import native
from ..firewall.native import NativeRules, base_chain, matching
from ..known import plugins as known
from ..spec.document import Json, get
from .kind import SPOOFCHECK, Difference, Kind, Places
from .owner import Owner
from .sweep import Sweep

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .state import HostState

ENTRY = ("bridge", "nat", "PREROUTING")
_CHAIN = "cni-br-iface-"
_TABLE = {"family": ENTRY[0], "name": ENTRY[1]}


class SpoofCheck(Kind):
    name, rank = SPOOFCHECK, 5
    goes_with_interface = True
    named_after_ifname = True
    needs_whole_id = True

    def wanted(self, owner: Owner, state: HostState) -> Iterator[Difference]:
        result = owner.chain.result
        for delegate in owner.chain.delegates:
            asked = delegate.has(known.ON_A_BRIDGE) and get(delegate.config, "macspoofchk") is True
            if not (asked and result and state.supports(owner, delegate, known.SPOOF_CHECK)):
                continue
            what, inner = f"the macspoofchk rules for {owner.chain.ifname}", result.interface(owner.chain.ifname)
            if inner and (veth := next(iter(owner.chain.veths), None)):  # A result older than 0.3.0 names neither.
                yield Difference(what, _parts(owner, veth, inner.mac), guards=True)

    def may_have(self, chain: Chain) -> bool:
        return chain.has(known.ON_A_BRIDGE) or chain.has_third_party

    def places(self, owner: Owner | None) -> Places:
        own = chains(owner.container_id, owner.ifname) if owner and owner.ifname else []
        return Places(native=[ENTRY] if owner else [], native_unread=own)

    def sweep(self, owner: Owner, sweep: Sweep) -> None:
        listings = sweep.listings
        jumps = listings.find(ENTRY, _possible_ids, owner.container_id)
        ifnames = {owner.ifname} if owner.ifname else {_guarded(jump)[len(owner.container_id) + 1 :] for jump in jumps}
        for ifname in sorted(ifnames):
            own = [jump for jump in jumps if _guarded(jump) == f"{owner.container_id}-{ifname}"]
            # One that guards a veth which is there, and isn't the owner's, belongs to a later ADD.
            doomed = [
                jump
                for jump in own
                if owner.veths is None or native.matched(jump, "iifname") not in listings.links - owner.veths
            ]
            sweep.delete_native(owner, SPOOFCHECK, doomed)
            if doomed == own:
                existing = (c for c in chains(owner.container_id, ifname) if c in listings.native or not owner.ifname)
                sweep.native_chains |= dict.fromkeys(existing)


def mark(container_id: str, ifname: str) -> str:
    return f"macspoofchk-{container_id}-{ifname}"[: native.COMMENT_LIMIT]


def chains(container_id: str, ifname: str) -> list[native.NativeChain]:
    """The first jumps to the second."""
    return [(*ENTRY[:2], f"{_CHAIN}{container_id}-{ifname}{end}") for end in ("", "-mac")]


def _guarded(jump: Json) -> str:
    """`ID-IFNAME`, if the jump's target and its comment agree on it."""
    name = next((word for word in native.operands(jump.get("expr")) if word.startswith(_CHAIN)), "")[len(_CHAIN) :]
    limit = native.COMMENT_LIMIT
    return name if native.comment(jump)[:limit] == f"macspoofchk-{name}"[:limit] else ""


def _possible_ids(jump: Json) -> list[str]:
    """Both the ID and the ifname may hold a dash."""
    words = _guarded(jump).split("-")
    return ["-".join(words[:split]) for split in range(1, len(words))]


def _parts(owner: Owner, veth: str, mac: str) -> tuple[NativeRules, ...]:
    by_interface, by_mac = (name for *_, name in chains(owner.container_id, owner.ifname))
    comment = mark(owner.container_id, owner.ifname)
    from_veth = {"match": {"op": "==", "left": {"meta": {"key": "iifname"}}, "right": veth}}
    verdicts: tuple[list[Json], ...] = ([matching("ether", "saddr", mac), {"return": None}], [{"drop": None}])
    entry = base_chain(ENTRY[2], "filter", "prerouting", -300)
    return (
        NativeRules(_TABLE, {"name": by_mac}, verdicts, comment),
        NativeRules(_TABLE, {"name": by_interface}, ([{"jump": {"target": by_mac}}],), comment),
        NativeRules(_TABLE, entry, ([from_veth, {"jump": {"target": by_interface}}],), comment),
    )
