"""The `nft` program. Whether something exists is asked of the kernel, in `netlink`."""

from __future__ import annotations

from ..spec.document import Json, encode, parse
from ..spec.errors import IO_FAILURE, CniError, RefusedError
from .netlink import nft_exists
from .netns import Netns
from .process import Runner


class Nftables:
    def __init__(self, runner: Runner, host: Netns) -> None:
        self._runner = runner
        self._host = host
        self._program = runner.which("nft")

    def has(self, family: str, table: str, chain: str | None = None) -> bool:
        """A host without `nft` has none of these rules."""
        return bool(self._program) and nft_exists(self._host, family, table, chain)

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
