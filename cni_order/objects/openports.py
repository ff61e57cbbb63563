"""`openPorts`: rules that let the connections to mapped ports, and no others, pass a forwarding policy of DROP.

They stand at the end of FORWARD, so that any rule of the operator's, or of `ingressPolicy`, is heard first.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from itertools import pairwise

from ..config.chains import Chain
from ..config.portmappings import port_name
from ..firewall.ruleset import Change, Rule
from ..known import plugins as known
from ..records.model import Record
from ..spec.document import get
from ..spec.errors import IO_FAILURE, CniError
from ..spec.parameters import sha512
from ..spec.value import value
from .kind import Difference, Kind, Obstacle, Places, Rules, kinds_in, rule_in
from .owner import Owner
from .sweep import Sweep

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..context import Context
    from ..firewall.programs import Iptables
    from .state import HostState

_ENTRY, _PREFIX = "FORWARD", "CNI-OPEN-"
_NUMBERS = {"tcp": "6", "udp": "17", "sctp": "132"}


def opens_ports(record: Record) -> bool:
    return get(record.config, "openPorts") is True


def chain_of(owner: Owner) -> str:
    return _PREFIX + sha512(f"{owner.network}/{owner.container_id}")[:16]


def _address(jump: Rule) -> str:
    return dict(pairwise(jump.words)).get("--ctreplsrc", "").partition("/")[0]


def _identity(jump: Rule) -> object:
    return jump.target, _address(jump)


class OpenPorts(Kind):
    name, rank = "openPorts", 3

    def wanted(self, owner: Owner, state: HostState) -> Iterator[Difference]:
        if not opens_ports(state.record_of(owner)):
            return
        chain, names = chain_of(owner), dict.fromkeys(filter(None, map(port_name, owner.chain.port_mappings)))
        accepts = tuple(
            rule_in(chain, "-m", "conntrack", "--ctproto", _NUMBERS[protocol], "--ctorigdstport", port, "-j", "ACCEPT")
            for protocol, _, port in (name.partition("-") for name in names)
        )
        for address in owner.chain.first_addresses if accepts else ():
            if state.context.firewalls.default(address.version):  # Without iptables there is no such policy.
                # A neighbour can send to the host's 127.0.0.1, and portmap would translate that too.
                outside = ("!", "--ctorigdst", "127.0.0.0/8") if address.version == 4 else ()
                mapped = ("-m", "conntrack", "--ctstate", "DNAT", *outside, "--ctreplsrc", address.ip)
                jump = rule_in(_ENTRY, *mapped, "-j", chain)
                parts = (
                    Rules(address.version, "filter", accepts),
                    Rules(address.version, "filter", (jump,), identity=_identity),
                )
                yield Difference(f"the rules that open the host ports of {address.ip}", parts)

    def may_have(self, chain: Chain) -> bool:
        return chain.has(known.MAPS_PORTS)

    def places(self, owner: Owner | None) -> Places:
        return Places([("filter", chain_of(owner), _ENTRY, 0)] if owner else [])

    def sweep(self, owner: Owner, sweep: Sweep) -> None:
        chain = chain_of(owner)
        for edit in sweep.holding(owner, "filter", chain, _ENTRY):
            jumps = [jump for jump in edit.jumps_to(chain) if jump.chain == _ENTRY and _address(jump)]
            own = [jump for jump in jumps if not owner.shared or _address(jump) in owner.ips]
            edit.delete(own)
            if own == jumps:
                edit.delete(edit.rules(chain))
                sweep.close(owner, edit, chain, edit.jumps_to(chain))


def open_ports(context: Context, record: Record) -> None:
    """For ADD."""
    from .state import HostState  # A DEL loads this module too.

    state, kinds = HostState(context, [(record, lambda: None)], whole=False), kinds_in("openports")
    for one in state.write(kinds, [one for one in state.differences(kinds) if one.obstacle != Obstacle.UNKNOWN_PLUGIN]):
        if one.obstacle:
            raise one.error or CniError(IO_FAILURE, f"openPorts: can't write {one.what}: {one.detail}")


@value
class Opening:
    """A jump that lets mapped connections to one address pass, as it stands on the host."""

    tool: Iptables
    jump: Rule
    address: str


def openings(context: Context) -> Iterator[Opening]:
    for tool in context.firewalls.all:
        for jump in tool.read("filter", [_ENTRY]).rules(_ENTRY):
            if jump.target.startswith(_PREFIX) and (address := _address(jump)):
                yield Opening(tool, jump, address)


def remove_openings(context: Context, doomed: list[Opening]) -> None:
    """Remove the jumps, and each chain that nothing else in FORWARD jumps to."""
    for tool in context.firewalls.all:
        if jumps := {opening.jump for opening in doomed if opening.tool is tool}:
            tool.converge(partial(_removal, tool, jumps))


def _removal(tool: Iptables, jumps: set[Rule], _refused: bool) -> list[Change]:
    standing = tool.read("filter", [_ENTRY]).rules(_ENTRY)
    going = [rule for rule in standing if rule in jumps]
    unused = {rule.target for rule in going} - {rule.target for rule in standing if rule not in jumps}
    return [Change("filter", delete=going, drop=sorted(unused))]
