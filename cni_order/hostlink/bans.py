"""Where in iptables' filter table connections to a linked container are accepted. Pure.

A *ban* is a rule of the operator's that refuses some such connections, such as those from one address. A *catch-all*
refuses whatever is left, as `-j REJECT` at the end of a chain does. Our rule belongs after every ban, so that those
hold, and before the first catch-all, or else at the end of FORWARD, so that everybody else gets in.

A ban may come after a chain that ends in a catch-all, as when it is appended to ufw's rules. Then such connections take
a *detour*: they return from that chain just before its catch-all, and go on to meet the ban.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from enum import Enum, auto

from ..config.hostlink import PREFIX
from ..firewall.ruleset import Rule
from ..spec.value import comparable, replace, value

ENTRY = "FORWARD"
# Programs keep these chains for their own containers. They can be huge, and change every second.
_PROGRAMS_CHAINS = ("CNI-", "KUBE-", "cali-", "CILIUM_", "DOCKER")
_OPERATORS_CHAINS = ("DOCKER-USER",)
_REFUSALS = ("DROP", "REJECT")
_EXITS = ("ACCEPT", "RETURN")
_KNOWN_OPTIONS = ("-m", "--comment", "-o", "-p", "--tcp-flags", "--ctstate", "--state")
Chains = Mapping[str, Sequence[Rule]]


class _Reach(Enum):
    """How many of the connections to linked containers a rule matches."""

    NONE = auto()
    SOME = auto()
    TCP = auto()  # All of that protocol.
    UDP = auto()
    ALL = auto()


class _Role(Enum):
    """What a rule is to the connections to linked containers."""

    BAN = auto()
    CATCH_ALL = auto()
    OURS = auto()


@comparable
class Place:
    """A position in a chain. The first rule has the index 0."""

    chain: str
    index: int


@value
class _Step:
    """A ban, a catch-all or our own rule, at its `place`.

    `before` is where a rule must go to be met just ahead of it: its own place, or that of the jump to its chain if it
    is the first step in there.
    """

    role: _Role
    place: Place
    before: Place


def better_places(chains: Chains, ours: Rule) -> tuple[Place | None, list[Place]]:
    """Where our accepting rule should be put, or None if it stands well, and the places that lack a detour.

    `chains` are FORWARD and those that it leads to.
    """
    end = Place(ENTRY, len(chains.get(ENTRY, ())))
    steps = [*_walk(chains, ENTRY, ours, ()), _Step(_Role.CATCH_ALL, end, end)]
    after_bans = max((number + 1 for number, step in enumerate(steps) if step.role is _Role.BAN), default=0)
    detours = dict.fromkeys(step.place for step in steps[:after_bans] if step.role is _Role.CATCH_ALL)
    is_too_early = any(step.role is _Role.OURS for step in steps[:after_bans])
    following = steps[after_bans]
    if is_too_early or following.role is not _Role.OURS:
        return next(step.before for step in steps[after_bans:] if step.role is _Role.CATCH_ALL), list(detours)
    return None, list(detours)


def may_hold_bans(chain: str) -> bool:
    """Whether a chain of this name may have the operator's rules, as it isn't one that a program keeps."""
    return chain in _OPERATORS_CHAINS or not chain.startswith(_PROGRAMS_CHAINS)


def chains_to_read(rules: Iterable[Rule]) -> set[str]:
    """The targets of these rules that may be chains with a ban or a catch-all in them."""
    targets = {rule.target for rule in rules if _reach(rule) is not _Reach.NONE}
    return set(filter(may_hold_bans, targets - {"", *_REFUSALS, *_EXITS}))


def _walk(chains: Chains, chain: str, ours: Rule, callers: tuple[str, ...]) -> Iterator[_Step]:
    """The bans, catch-alls and copies of our rule in a chain and in those it jumps to, as a connection meets them.

    A catch-all ends its own chain. `callers` are the chains that led to this one.
    """
    rules = chains.get(chain, ())
    has_exemptions = False  # Some connections have been sent back to the caller, so refusing the rest is a ban.
    for index, rule in enumerate(rules):
        here = Place(chain, index)
        reach = _reach(rule)
        if rule.words == ours.words:
            yield _Step(_Role.OURS, here, here)
        elif reach is _Reach.ALL and not callers and (rule.target in _EXITS or rule.value("-g")):
            yield _Step(_Role.CATCH_ALL, here, here)  # Nothing after it is reached.
            return
        elif rule.target == "RETURN" and (reach is _Reach.ALL or rule.words[:-1] == ours.words[:-1]):
            return
        elif reach is _Reach.NONE:
            continue
        elif rule.target == "RETURN":
            has_exemptions = bool(callers)
        elif not has_exemptions and _starts_catch_all(rules[index:]):
            yield _Step(_Role.CATCH_ALL, here, here)
            return
        elif rule.target in _REFUSALS:
            yield _Step(_Role.BAN, here, here)
        elif rule.target not in (*callers, chain):  # Listings of a table that changed meanwhile can show a circle.
            steps = list(_walk(chains, rule.target, ours, (*callers, chain)))
            yield from _seen_from_jump(steps, here, is_for_all=reach is _Reach.ALL and not has_exemptions)


def _seen_from_jump(steps: list[_Step], jump: Place, *, is_for_all: bool) -> list[_Step]:
    """The steps of a chain, as they count for the chain that jumps to it at `jump`.

    If only some connections take the jump, any refusal in there makes the jump one ban. If all do, the steps stay, but
    the place before the first is the jump's: our rule goes into another chain only for a ban in there.
    """
    if not is_for_all:
        refuses = any(step.role is not _Role.OURS for step in steps)
        return [_Step(_Role.BAN, jump, jump)] if refuses else []
    return [replace(steps[0], before=jump), *steps[1:]] if steps else []


def _starts_catch_all(rules: Sequence[Rule]) -> bool:
    """Whether the first rule refuses everything, or does so with the next ones, which each take one protocol."""
    refused = set()
    for rule in rules:
        if rule.target not in _REFUSALS or (reach := _reach(rule)) is _Reach.SOME:
            return False
        refused.add(reach)
        if _Reach.ALL in refused or {_Reach.TCP, _Reach.UDP} <= refused:
            return True
    return False


def _reach(rule: Rule) -> _Reach:
    """How many of the connections to linked containers a rule matches: as many as its narrowest option does."""
    reaches = {_reach_of_option(*option) for option in _options(rule)}
    for narrowest in (_Reach.NONE, _Reach.SOME, _Reach.TCP, _Reach.UDP):
        if narrowest in reaches:
            return narrowest
    return _Reach.ALL


def _options(rule: Rule) -> Iterator[tuple[str, str, bool]]:
    """Each option of a rule before its target, with its value if it is one that we know, and whether it is negated."""
    words = iter(rule.words)
    negated = False
    for word in words:
        if word in ("-j", "-g"):
            return
        if word == "--tcp-flags":  # The first of its two words only says which flags to look at.
            next(words, "")
        if word.startswith("-"):
            setting = next(words, "") if word in _KNOWN_OPTIONS else ""
            yield word, setting, negated
        negated = word == "!"


def _reach_of_option(option: str, setting: str, negated: bool) -> _Reach:
    """How many of the connections to linked containers one option of a rule matches."""
    if option in ("-m", "--comment"):
        return _Reach.ALL
    if option == "-o":
        names_links = setting.startswith(PREFIX) or (setting.endswith("+") and PREFIX.startswith(setting[:-1]))
        if names_links:
            return _Reach.SOME  # Whoever names the links means them, so this is never a catch-all.
        return _Reach.ALL if negated else _Reach.NONE
    if option in ("--ctstate", "--state"):
        return _reach_of_states(set(setting.split(",")), negated)
    whole_protocols = {("-p", "tcp"): _Reach.TCP, ("--tcp-flags", "SYN"): _Reach.TCP, ("-p", "udp"): _Reach.UDP}
    return _Reach.SOME if negated else whole_protocols.get((option, setting), _Reach.SOME)


def _reach_of_states(states: set[str], negated: bool) -> _Reach:
    """How many connections a match on these conntrack states takes in.

    It goes by a connection's first packet, which is NEW, and may have been translated.
    """
    if "NEW" in states:
        return _Reach.NONE if negated else _Reach.ALL
    if "DNAT" in states:
        return _Reach.SOME
    return _Reach.ALL if negated else _Reach.NONE
