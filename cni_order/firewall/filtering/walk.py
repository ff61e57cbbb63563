"""Walking a packet through the chains of a firewall, in one model for iptables and nftables. Pure.

Some things about the packet are open, such as a client's address, and some conditions can't be judged, such as a rate
limit. So a condition's `Answer` is yes, no or maybe. A packet counts as stopped only if it is stopped whichever way
each maybe falls: a ban of one client stops nothing, and a rule that accepts one client opens the way.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import Enum, auto

from ...spec.addresses import Cidr
from ...spec.value import value

FORWARD, INPUT, OUTPUT = "forward", "input", "output"
Answer = bool | None  # None is maybe.


@value
class Span:
    """The ports, or the addresses as numbers, from `first` to `last`. Those in `gaps` aren't among them."""

    first: int
    last: int
    gaps: Sequence[Span] = ()

    def is_among(self, spans: Iterable[Span]) -> Answer:
        """Whether the spans hold all of this one's numbers, none of them, or (maybe) some."""
        answer: Answer = False
        for span in spans:
            if span.holds(self):
                return True
            overlaps = span.first <= self.last and self.first <= span.last
            if overlaps and not any(gap.holds(span) for gap in self.gaps):
                answer = None
        return answer

    def holds(self, inner: Span) -> bool:
        """Whether another span lies between this one's first and last number."""
        return self.first <= inner.first and inner.last <= self.last


def addresses_of(network: Cidr, gaps: Sequence[Span] = ()) -> Span:
    """The span of a network's addresses."""
    first = int.from_bytes(network.network.packed, "big")
    return Span(first, first + 2 ** (network.alone.prefix - network.prefix) - 1, gaps)


ANY_PORT = Span(1, 65535)


@value
class Packet:
    """A connection's first packet, or the first reply, as a filter sees it: after DNAT, and before masquerade."""

    hook: str
    version: int
    protocol: str
    way_in: str  # An interface's name. It is empty for the host's own packet.
    way_out: str  # It is empty for a packet to the host.
    source: Span
    destination: Span
    source_port: Span
    destination_port: Span
    host_port: Span | None = None  # The port that the client dialled, if the connection was translated.
    is_reply: bool = False

    def reply(self) -> Packet:
        """The packet that answers this one."""
        hook = {FORWARD: FORWARD, OUTPUT: INPUT, INPUT: OUTPUT}[self.hook]
        ends = self.way_out, self.way_in, self.destination, self.source, self.destination_port, self.source_port
        return Packet(hook, self.version, self.protocol, *ends, self.host_port, is_reply=True)

    @property
    def state(self) -> str:
        """Its conntrack state."""
        return "established" if self.is_reply else "new"

    @property
    def tcp_flags(self) -> set[str]:
        return {"syn", "ack"} if self.is_reply else {"syn"}

    @property
    def server(self) -> Span:
        """The address that the connection leads to."""
        return self.source if self.is_reply else self.destination

    @property
    def dialled_port(self) -> Span:
        """The port that the client dialled, before any translation."""
        return self.host_port or (self.source_port if self.is_reply else self.destination_port)


Condition = Callable[[Packet], Answer]


def all_of(answers: Iterable[Answer]) -> Answer:
    """No if one answer is no, yes if all are yes, and otherwise maybe."""
    result: Answer = True
    for answer in answers:
        if answer is False:
            return False
        if answer is None:
            result = None
    return result


def any_of(answers: Iterable[Answer]) -> Answer:
    """Yes if one answer is yes, no if all are no, and otherwise maybe."""
    return opposite(all_of(map(opposite, answers)))


def opposite(answer: Answer) -> Answer:
    """No for yes, yes for no, and maybe for maybe."""
    return None if answer is None else not answer


def matches_interface(name: str, pattern: str, wildcard: str) -> bool:
    """Whether an interface's name fits a pattern, which may end in the `wildcard`."""
    return name.startswith(pattern[:-1]) if pattern.endswith(wildcard) else name == pattern


class Action(Enum):
    """What a rule does with a packet that it matches."""

    ACCEPT = auto()
    REFUSE = auto()
    RETURN = auto()
    JUMP = auto()
    GOTO = auto()


@value
class Step:
    """A rule that can decide a packet's fate. `number` is its position for iptables, and its handle for nftables."""

    matches: Condition
    action: Action
    number: int
    target: str = ""


@value
class Filter:
    """A base chain, with the chains of its table that it may lead to."""

    program: str  # The one that changes it: `nft`, or the likes of `iptables-legacy`.
    table: str  # For nftables, the family and the name.
    chain: str
    hook: str
    versions: tuple[int, ...]
    drops_by_default: bool
    chains: Mapping[str, Sequence[Step]]


@value
class Stop:
    """Where a packet is refused: by the rule `number` of a chain, or with no number by the base chain's policy."""

    filter: Filter
    chain: str
    number: int | None = None


@value
class _Fate:
    """What may become of a packet in one chain. If it is neither accepted nor returned, `stop` refuses it."""

    may_be_accepted: bool
    may_return: bool
    stop: Stop | None = None


def first_stop(filters: Iterable[Filter], packet: Packet) -> Stop | None:
    """The place in the first of the filters that is certain to refuse the packet. None if it may pass them all."""
    for base in filters:
        if base.hook != packet.hook or packet.version not in base.versions:
            continue
        fate = _walk(base, base.chain, packet, {})
        if fate.may_be_accepted:
            continue
        if not fate.may_return:
            return fate.stop
        if base.drops_by_default:
            return Stop(base, base.chain)
    return None


def _walk(base: Filter, chain: str, packet: Packet, walked: dict[str, _Fate]) -> _Fate:
    """What may become of the packet in a chain. `walked` remembers that for the chains that have been through this."""
    if chain not in walked:
        walked[chain] = _Fate(True, True)  # Listings of a table that changed meanwhile can show a circle.
        walked[chain] = _follow_steps(base, chain, packet, walked)
    return walked[chain]


def _follow_steps(base: Filter, chain: str, packet: Packet, walked: dict[str, _Fate]) -> _Fate:
    """Try a chain's rules in turn, up to the first that is certain to take the packet out of the chain."""
    may_return = False
    for step in base.chains.get(chain, ()):
        answer = step.matches(packet)
        if answer is False:
            continue
        if step.action is Action.ACCEPT:
            return _Fate(True, may_return)
        if step.action is Action.REFUSE:
            if answer:
                return _Fate(False, may_return, Stop(base, chain, step.number))
        elif step.action is Action.RETURN:
            may_return = True
            if answer:
                return _Fate(False, True)
        else:
            inner = _walk(base, step.target, packet, walked)
            if inner.may_be_accepted:
                return _Fate(True, may_return)
            if step.action is Action.GOTO and inner.may_return:
                may_return = True
            if answer and (step.action is Action.GOTO or not inner.may_return):
                return _Fate(False, may_return, inner.stop)
    return _Fate(False, True)
