"""nf_tables: whether a chain exists, and the plugins' native tables through `nft`'s JSON."""

from __future__ import annotations

import errno
import struct

from ..spec.document import Json, encode, parse
from ..spec.errors import IO_FAILURE, CniError
from .netns import Netns
from .nlsocket import NETFILTER, NetlinkSocket
from .process import Runner

_FAMILIES = {"inet": 1, "ip": 2, "bridge": 7, "ip6": 10}
_GETTABLE, _GETCHAIN = 0xA01, 0xA04
_TABLE_NAME, _CHAIN_NAME = 1, 3
_ABSENT = (errno.ENOENT, errno.ERANGE, errno.EPROTONOSUPPORT, errno.EINVAL, errno.EOPNOTSUPP, errno.EAFNOSUPPORT)


def exists(host: Netns, family: str, table: str, chain: str | None = None) -> bool:
    """Ask the kernel directly, which takes the same few microseconds whatever the ruleset's size.

    iptables-nft 1.8.9 can't be asked: it calls a missing chain "incompatible", just like one that it can't read.
    """
    payload = struct.pack("=B3x", _FAMILIES[family]) + _attribute(_TABLE_NAME, table)
    if chain:
        payload += _attribute(_CHAIN_NAME, chain[:256])
    try:
        NetlinkSocket(NETFILTER, host).request(_GETCHAIN if chain else _GETTABLE, 0, payload)
    except OSError as error:
        if error.errno in _ABSENT:
            return False
        raise CniError(IO_FAILURE, f"can't read the nftables ruleset: {error.strerror}") from None
    return True


def _attribute(kind: int, text: str) -> bytes:
    value = text.encode() + b"\0"
    return struct.pack("=HH", 4 + len(value), kind) + value + bytes(-len(value) % 4)


class Nftables:
    def __init__(self, runner: Runner, host: Netns) -> None:
        self._runner = runner
        self._host = host
        self._program = runner.which("nft")

    def has(self, family: str, table: str, chain: str | None = None) -> bool:
        """A host without `nft` has none of these rules."""
        return bool(self._program) and exists(self._host, family, table, chain)

    def rules(self, family: str, table: str, chain: str) -> list[Json]:
        if not self.has(family, table, chain):
            return []
        listing = self._run(["list", "chain", family, table, chain], b"")
        try:
            return [item["rule"] for item in parse(listing)["nftables"] if "rule" in item]
        except (ValueError, KeyError, TypeError):
            raise CniError(IO_FAILURE, f"nft: can't read its listing of {family} {table} {chain}") from None

    def apply(self, commands: list[Json]) -> None:
        """One transaction. As JSON, no name can be read as a command."""
        self._run(["-f", "-"], encode({"nftables": commands}))

    def _run(self, words: list[str], stdin: bytes) -> bytes:
        finished = self._runner.run([str(self._program), "-j", *words], stdin)
        if finished.status != 0:
            reason = finished.complaint.partition("\n")[0]
            raise CniError(IO_FAILURE, f"nft {' '.join(words)}: {reason}", finished.complaint)
        return bytes(finished.stdout)
