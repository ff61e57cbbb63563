"""The `workloads` section: its entries, and which of them a container gets. Pure."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache

from ..known.runtimes import DEFAULT_NAMESPACE, Workload, contradicted_arg, identify
from ..spec.document import describe, encode
from ..spec.errors import ConfigError
from ..spec.value import value
from .hostlink import LIVE_KEY_NAMES, HostLink, overridden
from .reader import Reader
from .reservations import Reservation, Reservations

MAX_ENTRIES = 1024
_KEYS, _MATCH_KEYS = ("match", "ips", "mac", "hostLink"), ("namespace", "name", "group")
_LONGEST_GLOB = 256
NAMESPACE_REMEDY = 'add the "namespace" that is meant, or "namespace": "*" for every one'


@value
class Entry:
    path: str
    match: dict[str, str]
    reservation: Reservation
    host_link: HostLink | None  # The network's, with the entry's keys in place of its own.

    @property
    def lacks_namespace(self) -> bool:
        """Whether it goes by a name or a group alone, which anyone may choose in a namespace of their own."""
        return bool(self.match) and "namespace" not in self.match

    def matches(self, workload: Workload) -> bool:
        """A key for which the runtime has no name matches nothing."""
        return all((name := getattr(workload, key)) and _fits(name, glob) for key, glob in self.match.items())

    def hides(self, later: Entry) -> bool:
        """Whether it provably matches all that the other does."""
        return all(key in later.match and _covers(glob, later.match[key]) for key, glob in self.match.items())


@value
class Workloads:
    entries: Sequence[Entry]
    reservations: Reservations

    def entry_for(self, cni_args: str) -> Entry | None:
        workload = identify(cni_args)
        return next((entry for entry in self.entries if entry.matches(workload)), None) if workload else None

    def refusal(self, cni_args: str) -> ConfigError | None:
        """Why it isn't clear which entry is meant for a container, if it isn't."""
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
            if earlier := next((one for one in self.entries[:number] if one.hides(entry)), None):
                yield entry, earlier


@cache
def _literal_start(glob: str) -> str:
    return glob.partition("*")[0].partition("?")[0].partition("[")[0]


def _fits(name: str, glob: str) -> bool:
    start = _literal_start(glob)
    if start == glob or not name.startswith(start) or glob == start + "*":
        return name == glob if start == glob else name.startswith(start)
    from fnmatch import fnmatchcase  # It loads `re`, and compiles each glob. Most are a name, or the start of one.

    return fnmatchcase(name, glob)


def _covers(glob: str, other: str) -> bool:
    """A star stands for the other's wildcards as it does for letters. No other wildcard need do so."""
    if (start := _literal_start(other)) == other or glob == other:
        return glob == other or _fits(other, glob)
    return not {"?", "["} & set(glob) and _fits(start + "*" if "[" in other else other, glob)


def read_workloads(top: Reader, reservations: Reservations, link: HostLink | None) -> Workloads:
    links: dict[bytes, HostLink] = {}  # Many entries have the same policy.
    entries = []
    for where, item in top.items("workloads", MAX_ENTRIES) or ():
        if not isinstance(item, dict):
            top.invalid(where, f"must be an object, not {describe(item)}")
            continue
        before, reader = len(top.problems), Reader(item, top.where(where), _KEYS, top.problems)
        reader.refuse_unknown_keys()
        entry = Entry(reader.path, _match(reader), reservations.read(reader), _host_link(reader, link, links))
        entries += [entry] if len(top.problems) == before else []
    return Workloads(entries, reservations)


def _match(entry: Reader) -> dict[str, str]:
    if "match" not in entry.fields:
        entry.invalid("match", "is missing", "name the workload, or write {} for every one")
    if not (reader := entry.section("match", _MATCH_KEYS)):
        return {}
    rule = f"must be a name or a glob, of 1 to {_LONGEST_GLOB} characters"
    given = (key for key in _MATCH_KEYS if key in reader.fields)
    return {key: glob for key in given if (glob := reader.string(key, _is_glob, rule))}


def _is_glob(text: str) -> bool:
    return 0 < len(text) <= _LONGEST_GLOB


def _host_link(entry: Reader, link: HostLink | None, known: dict[bytes, HostLink]) -> HostLink | None:
    if "hostLink" not in entry.fields:
        return link
    if not link:
        entry.invalid("hostLink", "the network has no hostLink", 'add one beside "workloads"')
        return None
    if (text := encode(entry.fields["hostLink"])) not in known:
        if not (reader := entry.section("hostLink", LIVE_KEY_NAMES)):
            return link
        known[text] = overridden(link, reader)
    return known[text]
