"""nf_tables: quick questions to the kernel, and everything else through `nft`."""

from __future__ import annotations

import errno
import struct

from ..spec.document import Json, encode, parse
from ..spec.errors import IO_FAILURE, CniError, RefusedError
from .netns import Netns
from .nlattr import attribute, attributes, text, values
from .nlsocket import DUMP, HEADER, NETFILTER, NetlinkSocket
from .process import Runner

_FAMILIES = {"inet": 1, "ip": 2, "bridge": 7, "ip6": 10}
_GETTABLE, _GETCHAIN, _GETRULE, _GETSET, _GETELEMENT = 0xA01, 0xA04, 0xA07, 0xA0A, 0xA0D
_TABLE_NAME, _TABLE_FLAGS, _CHAIN_NAME, _RULE_CHAIN, _RULE_NOTES, _SET_NAME = 1, 2, 3, 2, 7, 2
_ELEMENTS, _KEY, _DATA, _FLAGS, _VERDICT, _CHAIN = 3, 1, 2, 3, 2, 2
_DORMANT = 1
_ABSENT = (errno.ENOENT, errno.ERANGE, errno.EPROTONOSUPPORT, errno.EINVAL, errno.EOPNOTSUPP, errno.EAFNOSUPPORT)


def exists(host: Netns, family: str, table: str, chain: str | None = None) -> bool:
    """Ask the kernel directly, which takes the same few microseconds whatever the ruleset's size.

    iptables-nft 1.8.9 can't be asked: it calls a missing chain "incompatible", just like one that it can't read.
    """
    if chain:
        return bool(_ask(host, _GETCHAIN, 0, family, table, attribute(_CHAIN_NAME, chain[:256])))
    return bool(_ask(host, _GETTABLE, 0, family, table))


def is_dormant(host: Netns, family: str, table: str) -> bool:
    return any(found[_TABLE_FLAGS][-1] & _DORMANT for found in _ask(host, _GETTABLE, 0, family, table))


def comments(host: Netns, family: str, table: str) -> dict[str, list[str]]:
    """A table's chains, each with the comments of its rules."""
    if not exists(host, family, table):
        return {}
    chains = (found for found in _ask(host, _GETCHAIN, DUMP, family, table) if text(found[_TABLE_NAME]) == table)
    listed: dict[str, list[str]] = {text(found[_CHAIN_NAME]): [] for found in chains}
    for rule in _ask(host, _GETRULE, DUMP, family, table):
        listed.setdefault(text(rule[_RULE_CHAIN]), []).append(text(rule.get(_RULE_NOTES, b"")[2:]))
    return listed


def undecoded_rules(host: Netns, family: str, table: str) -> bytes:
    """Their comments are in there, in whichever way iptables-nft stored them."""
    return b"".join(value for found in _ask(host, _GETRULE, DUMP, family, table) for value in found.values())


def elements(host: Netns, family: str, table: str, name: str) -> list[tuple[bytes, bool, str]]:
    """Those of a set or map: each key, whether it is the first past a range, and the chain that it leads to."""
    found = []
    for reply in _ask(host, _GETELEMENT, DUMP, family, table, attribute(_SET_NAME, name)):
        for fields in map(attributes, values(reply.get(_ELEMENTS, b""))):
            verdict = attributes(attributes(fields.get(_DATA, b"")).get(_VERDICT, b""))
            past_range = bool(fields.get(_FLAGS, b"\0")[-1] & 1)
            found.append((attributes(fields.get(_KEY, b"")).get(1, b""), past_range, text(verdict.get(_CHAIN))))
    return found


def sets(host: Netns, family: str, table: str) -> set[str]:
    return {text(found[_SET_NAME]) for found in _ask(host, _GETSET, DUMP, family, table)}


def _ask(host: Netns, verb: int, flags: int, family: str, table: str, more: bytes = b"") -> list[dict[int, bytes]]:
    payload = struct.pack("=B3x", _FAMILIES[family]) + attribute(_TABLE_NAME, table) + more
    try:
        return [
            attributes(data, HEADER.size + 4) for data in NetlinkSocket(NETFILTER, host).request(verb, flags, payload)
        ]
    except OSError as error:
        if error.errno in _ABSENT:
            return []
        raise CniError(IO_FAILURE, f"can't read the nftables ruleset: {error.strerror}") from None


class Nftables:
    def __init__(self, runner: Runner, host: Netns) -> None:
        self._runner = runner
        self._host = host
        self._program = runner.which("nft")

    def has(self, family: str, table: str, chain: str | None = None) -> bool:
        """A host without `nft` has none of these rules."""
        return bool(self._program) and exists(self._host, family, table, chain)

    def rules(self, family: str, table: str, chain: str) -> list[Json]:
        return [item["rule"] for item in self._list("chain", family, table, chain) if "rule" in item]

    def table(self, family: str, table: str) -> list[Json]:
        """The table itself, its chains and its rules."""
        return self._list("table", family, table)

    def _list(self, kind: str, *name: str) -> list[Json]:
        if not self.has(*name):
            return []
        listing = self._run(["list", kind, *name], b"")
        try:
            return list(parse(listing)["nftables"])
        except (ValueError, KeyError, TypeError):
            raise CniError(IO_FAILURE, f"nft: can't read its listing of {' '.join(name)}") from None

    def apply(self, commands: list[Json]) -> None:
        """One transaction. As JSON, no name can be read as a command."""
        self._run(["-f", "-"], encode({"nftables": commands}))

    def load(self, lines: list[str], *, only_check: bool = False) -> None:
        """One transaction in nft's own language, for lines that hold only our names, numbers and addresses."""
        self._run([*["-c"] * only_check, "-f", "-"], "".join(line + "\n" for line in lines).encode(), json=False)

    def describe(self, kind: str, family: str, table: str, name: str) -> list[str]:
        """The lines of a chain or a set, as an operator would see them."""
        listing = self._run(["list", kind, family, table, name], b"", json=False).decode()
        return [" ".join(line.split()) for line in listing.replace(",\n", ",").splitlines()[2:-2]]

    def _run(self, words: list[str], stdin: bytes, *, json: bool = True) -> bytes:
        if not self._program:
            raise CniError(IO_FAILURE, "nft isn't installed")
        finished = self._runner.run([self._program, *["-j"] * json, *words], stdin)
        if finished.status != 0:
            reason = finished.complaint.partition("\n")[0]
            raise (RefusedError if stdin else CniError)(
                IO_FAILURE, f"nft {' '.join(words)}: {reason}", finished.complaint
            )
        return bytes(finished.stdout)
