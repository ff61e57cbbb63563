"""`openPorts`: rules that let the connections to mapped ports, and no others, pass a forwarding policy of DROP.

Each owner has a chain that accepts its host ports, and each of its addresses a jump to that. The jumps stand at the end
of FORWARD, so that any rule of the operator's, or of `ingressPolicy`, is heard first.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise

from ..config.chains import Chain
from ..config.portmappings import port_name
from ..firewall.listing import ChainPlace
from ..firewall.ruleset import Rule, Rules, rule_in
from ..known import plugins as known
from ..records.model import Record
from ..spec.document import get
from ..spec.parameters import sha512
from .kind import Kind, Places
from .owner import Owner
from .sweep import Sweep
from .wanted import Wanted

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .questions import HostQuestions

ENTRY = "FORWARD"
CHAIN_PREFIX = "CNI-OPEN-"
_PROTOCOL_NUMBERS = {"tcp": "6", "udp": "17", "sctp": "132"}


class OpenPorts(Kind):
    name = "openPorts"

    def wanted(self, owner: Owner, state: HostQuestions) -> Iterator[Wanted]:
        """The rules that open the interface's host ports, for each address that portmap maps them to."""
        if not opens_ports(state.record_of(owner)):
            return
        accepts = _accept_rules(owner)
        if not accepts:
            return
        for address in owner.chain.first_addresses:
            if not state.has_iptables(address.version):  # Then there is no such policy.
                continue
            # A neighbour can send to the host's 127.0.0.1, and portmap would translate that too.
            not_to_loopback = ("!", "--ctorigdst", "127.0.0.0/8") if address.version == 4 else ()
            mapped = ("-m", "conntrack", "--ctstate", "DNAT", *not_to_loopback, "--ctreplsrc", address.ip)
            jump = rule_in(ENTRY, *mapped, "-j", chain_of(owner))
            parts = (
                Rules(address.version, "filter", accepts),
                Rules(address.version, "filter", (jump,), identity=_jump_identity),
            )
            yield Wanted(f"the rules that open the host ports of {address.ip}", parts)

    def may_have(self, chain: Chain) -> bool:
        """Whether the chain has portmap, without which no port is opened."""
        return chain.has(known.MAPS_PORTS)

    def places(self, owner: Owner | None) -> Places:
        """An owner's chain of open ports. It carries no mark, so with no owner there is nowhere to look."""
        return Places([ChainPlace("filter", chain_of(owner), ENTRY)]) if owner else Places()

    def sweep(self, owner: Owner, sweep: Sweep) -> None:
        """Have an owner's jumps deleted, and its chain too unless another interface's jump is left."""
        chain = chain_of(owner)
        for edit in sweep.edits_with_chain(owner, "filter", chain, ENTRY):
            jumps = [jump for jump in edit.jumps_to(chain) if jump.chain == ENTRY and opened_address(jump)]
            doomed = [jump for jump in jumps if not owner.shared or opened_address(jump) in owner.ips]
            edit.delete(doomed)
            if doomed == jumps:
                edit.delete(edit.rules(chain))
                sweep.drop_if_unused(owner, edit, chain, edit.jumps_to(chain))


def opens_ports(record: Record) -> bool:
    """Whether an attachment was added with `openPorts`."""
    return get(record.config, "openPorts") is True


def chain_of(owner: Owner) -> str:
    """The name of the chain that accepts an owner's host ports."""
    return CHAIN_PREFIX + sha512(f"{owner.network}/{owner.container_id}")[:16]


def opened_address(jump: Rule) -> str:
    """The container's address that a jump lets mapped connections reach. Empty if it is no such jump."""
    return dict(pairwise(jump.words)).get("--ctreplsrc", "").partition("/")[0]


def _jump_identity(jump: Rule) -> object:
    """What tells one of these jumps from another, however iptables prints it: its chain and its address."""
    return jump.target, opened_address(jump)


def _accept_rules(owner: Owner) -> tuple[Rule, ...]:
    """The rules of an owner's chain: one for each host port, which accepts the connections that dialled it."""
    chain, rules = chain_of(owner), []
    for name in dict.fromkeys(filter(None, map(port_name, owner.chain.port_mappings))):
        protocol, _, port = name.partition("-")
        dialled = ("-m", "conntrack", "--ctproto", _PROTOCOL_NUMBERS[protocol], "--ctorigdstport", port)
        rules.append(rule_in(chain, *dialled, "-j", "ACCEPT"))
    return tuple(rules)
