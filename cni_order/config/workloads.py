"""The `workloads` section: its entries, and which of them a container gets. Pure."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache

from ..known.runtimes import DEFAULT_NAMESPACE, Workload, contradicted_arg, identify, parent_name
from ..spec.document import describe, encode
from ..spec.errors import ConfigError
from ..spec.value import value
from .hostlink import LIVE_KEY_NAMES, HostLink, with_workload_keys
from .reader import Reader
from .reservations import Reservation, Reservations

MAX_ENTRIES = 1024
_KEYS = ("match", "ips", "mac", "hostLink")
_MATCH_KEYS = ("namespace", "name", "group")
_LONGEST_GLOB = 256
NAMESPACE_REMEDY = 'add the "namespace" that is meant, or "namespace": "*" for every one'


@value
class Entry:
    """One entry of `workloads`: which containers it is for, and what they get."""

    path: str
    match: dict[str, str]
    reservation: Reservation
    host_link: HostLink | None  # The network's, with the entry's keys in place of its own.

    @property
    def lacks_namespace(self) -> bool:
        """Whether it goes by a name or a group alone, which anyone may choose in a namespace of their own."""
        return bool(self.match) and "namespace" not in self.match

    def matches(self, workload: Workload) -> bool:
        """Whether each glob of its `match` fits the workload. A key for which the runtime has no name
        matches nothing.
        """
        for key, glob in self.match.items():
            name = getattr(workload, key)
            if not name or not _matches_glob(name, glob):
                return False
        return True

    def hides(self, later: Entry) -> bool:
        """Whether it provably matches every workload that the later entry does."""
        matches = [later.match]
        start = _literal_start(later.match.get("name", ""))
        if parent_name(start) != start:  # All that it matches are one job's children.
            matches.append({**later.match, "name": parent_name(start)})
        return any(
            all(key in match and _covers(glob, match[key]) for key, glob in self.match.items()) for match in matches
        )


@value
class Workloads:
    """A network's entries, in the order in which they are tried, and all that they reserve."""

    entries: Sequence[Entry]
    reservations: Reservations

    def entry_for(self, cni_args: str) -> Entry | None:
        """The first entry that matches the container with these CNI_ARGS, by its name or its parent job's, or None."""
        if not (workload := identify(cni_args)):
            return None
        aliases = workload.aliases
        return next((entry for entry in self.entries if any(map(entry.matches, aliases))), None)

    def refusal(self, cni_args: str) -> ConfigError | None:
        """The error that refuses a container whose entry is in doubt, or None if there is no doubt.

        Its CNI_ARGS may contradict each other, or it may match an entry with no namespace from outside the default one.
        """
        if not (workload := identify(cni_args)):
            fault = f"no entry can be chosen, as CNI_ARGS gives {contradicted_arg(cni_args)} different values"
            return ConfigError("workloads", fault, "remove it from the job's own arguments")
        if workload.namespace in ("", DEFAULT_NAMESPACE):
            return None
        if (entry := self.entry_for(cni_args)) and entry.lacks_namespace:
            fault = f"has no namespace, and matches {describe(str(workload))}, which is not in {DEFAULT_NAMESPACE}"
            return ConfigError(f"{entry.path}.match", fault, NAMESPACE_REMEDY)
        return None

    def hidden(self) -> Iterator[tuple[Entry, Entry]]:
        """Each entry that can never apply, with the one that hides it."""
        for number, entry in enumerate(self.entries):
            for earlier in self.entries[:number]:
                if earlier.hides(entry):
                    yield entry, earlier
                    break


@cache
def _literal_start(glob: str) -> str:
    """The part of the glob before its first wildcard."""
    return glob.partition("*")[0].partition("?")[0].partition("[")[0]


def _matches_glob(name: str, glob: str) -> bool:
    start = _literal_start(glob)
    if start == glob:
        return name == glob
    if not name.startswith(start):
        return False
    if glob == start + "*":
        return True
    from fnmatch import fnmatchcase  # It loads `re`, and compiles each glob. Most are a name, or the start of one.

    return fnmatchcase(name, glob)


def _covers(glob: str, narrower: str) -> bool:
    """Whether `glob` provably matches every name that the glob `narrower` does."""
    if glob == narrower:
        return True
    start = _literal_start(narrower)
    if start == narrower:
        return _matches_glob(narrower, glob)
    # A star stands for the other glob's wildcards as it does for letters. No other wildcard need do so.
    if "?" in glob or "[" in glob:
        return False
    return _matches_glob(start + "*" if "[" in narrower else narrower, glob)


def read_workloads(top: Reader, reservations: Reservations, link: HostLink | None) -> Workloads:
    """Read the entries of `workloads`, leaving out each that has a problem. Adds what they reserve to
    `reservations`.
    """
    links: dict[bytes, HostLink] = {}  # Many entries have the same policy.
    entries = []
    for where, item in top.items("workloads", MAX_ENTRIES) or ():
        if not isinstance(item, dict):
            top.invalid(where, f"must be an object, not {describe(item)}")
            continue
        problems_before = len(top.problems)
        reader = Reader(item, top.where(where), _KEYS, top.problems)
        reader.refuse_unknown_keys()
        entry = Entry(
            reader.path, _read_match(reader), reservations.read(reader), _read_workload_link(reader, link, links)
        )
        if len(top.problems) == problems_before:
            entries.append(entry)
    return Workloads(entries, reservations)


def _read_match(entry: Reader) -> dict[str, str]:
    """Read an entry's `match`, as a glob for each of the keys that it gives."""
    if "match" not in entry.fields:
        entry.invalid("match", "is missing", "name the workload, or write {} for every one")
    if not (reader := entry.section("match", _MATCH_KEYS)):
        return {}
    rule = f"must be a name or a glob, of 1 to {_LONGEST_GLOB} characters"
    return {key: glob for key in _MATCH_KEYS if (glob := reader.string(key, _is_glob, rule))}


def _is_glob(text: str) -> bool:
    """Whether the text has a length that a glob may have."""
    return 0 < len(text) <= _LONGEST_GLOB


def _read_workload_link(entry: Reader, link: HostLink | None, already_read: dict[bytes, HostLink]) -> HostLink | None:
    """The link settings of one entry: the network's `link`, with the entry's own `hostLink` keys on top.

    `already_read` keeps each result by the JSON that it came from, since many entries have the same.
    """
    if "hostLink" not in entry.fields:
        return link
    if not link:
        entry.invalid("hostLink", "the network has no hostLink", 'add one beside "workloads"')
        return None
    text = encode(entry.fields["hostLink"])
    if text not in already_read:
        if not (reader := entry.section("hostLink", LIVE_KEY_NAMES)):
            return link
        already_read[text] = with_workload_keys(link, reader)
    return already_read[text]
