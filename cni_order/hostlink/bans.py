"""Where in iptables' filter table connections to a linked container are accepted. Pure.

A *ban* is a rule of the operator's that refuses some such connections, such as those from one address. A *catch-all*
refuses whatever is left, as `-j REJECT` at the end of a chain does. Our rule belongs after every ban, so that those
hold, and before the first catch-all, or else at the end of FORWARD, so that everybody else gets in.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence

from ..config.hostlink import PREFIX
from ..ruleset import Rule
from ..spec.value import Enum, auto, value

ENTRY = "FORWARD"
# Programs keep these chains for their own containers. They can be huge, and change every second.
_PROGRAMS_CHAINS = ("CNI-", "KUBE-", "cali-", "CILIUM_", "DOCKER")
_OPERATORS_CHAINS = ("DOCKER-USER",)
_REFUSALS, _EXITS = ("DROP", "REJECT"), ("ACCEPT", "RETURN")
_SOURCE_OPTIONS = frozenset(("-s", "-i", "--src-range", "--match-set", "--mac-source", "--ctorigsrc"))
_KNOWN_OPTIONS = ("-m", "--comment", "-o", "-p", "--tcp-flags", "--ctstate", "--state")
Chains = Mapping[str, Sequence[Rule]]


class _Reach(Enum):
    """How many of the connections to linked containers a rule matches."""

    NONE = auto()
    SOME = auto()
    ALL = auto()


class _Role(Enum):
    BAN = auto()
    CATCH_ALL = auto()
    OURS = auto()


@value
class Place:
    """A position in a chain. The first rule has the index 0."""

    chain: str
    index: int


def better_place(chains: Chains, ours: Rule) -> Place | None:
    """Where our rule should be put, or None if it stands well. `chains` are FORWARD and those that it leads to."""
    steps = list(_walk(chains, ENTRY, ours, ()))
    roles = [role for role, _ in steps]
    if _Role.OURS in roles and _Role.BAN not in roles[roles.index(_Role.OURS) :]:
        return None
    if roles and roles[-1] is _Role.CATCH_ALL:
        return steps[-1][1]
    return Place(ENTRY, len(chains.get(ENTRY, ())))


def may_hold_bans(chain: str) -> bool:
    return chain in _OPERATORS_CHAINS or not chain.startswith(_PROGRAMS_CHAINS)


def chains_to_read(rules: Iterable[Rule]) -> set[str]:
    """The targets of these rules that may be chains with a ban or a catch-all in them."""
    targets = {rule.target for rule in rules if _reach(rule) is not _Reach.NONE}
    return set(filter(may_hold_bans, targets - {"", *_REFUSALS, *_EXITS}))


def _walk(chains: Chains, chain: str, ours: Rule, callers: tuple[str, ...]) -> Iterator[tuple[_Role, Place]]:
    """The rules that matter, in the order in which a connection meets them. A catch-all is the last."""
    has_exemptions = False  # Some clients have been sent back to the caller, so refusing the rest is a ban.
    for index, rule in enumerate(chains.get(chain, ())):
        here, reach = Place(chain, index), _reach(rule)
        if rule.words == ours.words:
            yield _Role.OURS, here
        elif reach is _Reach.ALL and not callers and (rule.target in _EXITS or rule.value("-g")):
            yield _Role.CATCH_ALL, here  # Nothing after it is reached.
            return
        elif reach is _Reach.ALL and rule.target in _EXITS:
            return
        elif reach is _Reach.SOME and rule.target == "RETURN":
            has_exemptions |= bool(callers) and not _SOURCE_OPTIONS.isdisjoint(rule.words)
        elif reach is not _Reach.NONE:
            steps = _steps_of(chains, rule, here, ours, (*callers, chain))
            if reach is _Reach.ALL and not has_exemptions:
                yield from steps
                if steps and steps[-1][0] is _Role.CATCH_ALL:
                    return
            elif any(role is not _Role.OURS for role, _ in steps):
                yield _Role.BAN, here


def _steps_of(
    chains: Chains, rule: Rule, here: Place, ours: Rule, callers: tuple[str, ...]
) -> list[tuple[_Role, Place]]:
    """What a connection meets once a rule has matched it. Ours goes into another chain only for a ban in there."""
    if rule.target in _REFUSALS:
        return [(_Role.CATCH_ALL, here)]
    if rule.target in callers:  # Listings of a table that changed meanwhile can show a circle.
        return []
    steps = list(_walk(chains, rule.target, ours, callers))
    return [(_Role.CATCH_ALL, here)] if [role for role, _ in steps] == [_Role.CATCH_ALL] else steps


def _reach(rule: Rule) -> _Reach:
    found = {_reach_of_option(*option) for option in _options(rule)}
    return next((reach for reach in (_Reach.NONE, _Reach.SOME) if reach in found), _Reach.ALL)


def _options(rule: Rule) -> Iterator[tuple[str, str, bool]]:
    """Each option before the target, with the word after it and whether it is negated."""
    words, negated = iter(rule.words), False
    for word in words:
        if word in ("-j", "-g"):
            return
        if word == "--tcp-flags":  # The first of its two words only says which flags to look at.
            next(words, "")
        if word.startswith("-"):
            yield word, next(words, "") if word in _KNOWN_OPTIONS else "", negated
        negated = word == "!"


def _reach_of_option(option: str, setting: str, negated: bool) -> _Reach:
    if option in ("-m", "--comment"):
        return _Reach.ALL
    if option == "-o":
        names_links = setting.startswith(PREFIX) or (setting.endswith("+") and PREFIX.startswith(setting[:-1]))
        if names_links:
            return _Reach.SOME  # Whoever names the links means them, so this is never a catch-all.
        return _Reach.ALL if negated else _Reach.NONE
    if option in ("--ctstate", "--state"):
        return _reach_of_states(set(setting.split(",")), negated)
    # A catch-all often comes in parts, to give each protocol its own kind of refusal.
    is_part = (option, setting) in (("-p", "tcp"), ("-p", "udp"), ("--tcp-flags", "SYN"))
    return _Reach.ALL if is_part and not negated else _Reach.SOME


def _reach_of_states(states: set[str], negated: bool) -> _Reach:
    """By a connection's first packet, which is NEW, and may have been translated."""
    if "NEW" in states:
        return _Reach.NONE if negated else _Reach.ALL
    if "DNAT" in states:
        return _Reach.SOME
    return _Reach.ALL if negated else _Reach.NONE
