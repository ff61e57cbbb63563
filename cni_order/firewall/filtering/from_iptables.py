"""The rules of iptables, as the steps of a `walk`. Pure."""

from __future__ import annotations

from collections.abc import Container, Sequence
from functools import partial

from ...spec.addresses import Cidr
from ..ruleset import Rule
from .walk import Action, Answer, Packet, Span, Step, addresses_of, all_of, matches_interface, opposite

_ACTIONS = {
    **dict.fromkeys(("ACCEPT", "QUEUE", "NFQUEUE"), Action.ACCEPT),  # Whoever reads a queue may accept.
    **dict.fromkeys(("DROP", "REJECT"), Action.REFUSE),
    "RETURN": Action.RETURN,
}
_PROTOCOLS = {"6": "tcp", "17": "udp", "132": "sctp", "0": "all"}
# An option, its arguments, and whether it is negated.
_Option = tuple[str, list[str], bool]


def step_of(rule: Rule, position: int, chains: Container[str]) -> Step | None:
    """The step for the rule at this position, counted from 1. None if it decides nothing, as one that logs.

    `chains` are the names of the table's chains.
    """
    if not rule.words:  # It couldn't be parsed.
        return Step(lambda _: None, Action.ACCEPT, position)
    matches = partial(_matches, rule.chain, _options(rule.words))
    if rule.target in _ACTIONS:
        return Step(matches, _ACTIONS[rule.target], position)
    if rule.target in chains:
        return Step(matches, Action.GOTO if rule.value("-g") else Action.JUMP, position, rule.target)
    return None


def _options(words: Sequence[str]) -> list[_Option]:
    """Each option of a rule that is a condition."""
    options: list[_Option] = []
    negated = False
    remaining = iter(words)
    for word in remaining:
        if word in ("-j", "-g"):
            break
        if word in ("-m", "--comment"):
            next(remaining, "")
        elif word.startswith("-"):
            options.append((word, [], negated))
        elif word != "!" and options:
            options[-1][1].append(word)
        negated = word == "!"
    return options


def _matches(chain: str, options: Sequence[_Option], packet: Packet) -> Answer:
    """Whether the packet meets all the options of a rule in this chain."""

    def meets(option: str, arguments: list[str], negated: bool) -> Answer:
        try:
            answer = _meets_option(chain, option, arguments, packet)
        except (ValueError, IndexError):  # Such as an address with a mask that is no prefix.
            return None
        return opposite(answer) if negated else answer

    return all_of(meets(*option) for option in options)


def _meets_option(chain: str, option: str, arguments: list[str], packet: Packet) -> Answer:
    """Whether the packet meets one option, leaving aside any `!` before it."""
    addresses = {"-s": packet.source, "-d": packet.destination, "--ctreplsrc": packet.server}
    if option in addresses:
        return addresses[option].is_among([_network(arguments[0])])
    ports = {"--sport": packet.source_port, "--dport": packet.destination_port, "--ctorigdstport": packet.dialled_port}
    if port := ports.get(option.removesuffix("s")):  # The match multiport has --sports and --dports.
        return port.is_among(_ports(arguments[0]))
    match option:
        case "-i":
            return matches_interface(packet.way_in, arguments[0], "+")
        case "-o":
            return matches_interface(packet.way_out, arguments[0], "+")
        case "-p" | "--ctproto":
            return _PROTOCOLS.get(arguments[0], arguments[0]) in (packet.protocol, "all")
        case "--ctstate" | "--state":
            states = arguments[0].lower().split(",")
            if packet.state in states or (packet.host_port and "dnat" in states):
                return True
            return None if "snat" in states and packet.is_reply else False
        case "--tcp-flags":
            looked_at, wanted = (set(flags.lower().split(",")) - {"none"} for flags in arguments)
            return packet.tcp_flags & looked_at == wanted
        case "--physdev-is-bridged" | "-f":
            return False
        case "--mark" if chain == "KUBE-FORWARD":  # kube-proxy marks only what is sent to a Service.
            return False
        case "--mark" if chain == "ts-forward":  # Tailscale marks what comes in by its interface.
            return packet.way_in.startswith("tailscale")
    return None


def _network(text: str) -> Span:
    """The addresses of `ADDRESS` or `ADDRESS/PREFIX`. Raises ValueError for any other text."""
    return addresses_of(Cidr.parse(text) if "/" in text else Cidr.host(text))


def _ports(text: str) -> list[Span]:
    """The ports of a list such as `80,8000:8080`. Raises ValueError for any other text."""
    ranges = (item.partition(":") for item in text.split(","))
    return [Span(int(first), int(last or first)) for first, _, last in ranges]
