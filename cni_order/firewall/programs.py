"""The firewall programs: iptables' two back ends, `nft` and firewalld. List as data, change in one run."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Collection, Iterable
from functools import cached_property

from ..host.netns import Netns
from ..host.nf_tables import nft_chains, nft_exists, nft_undecoded_rules
from ..host.process import Finished, Input, Runner
from ..spec.addresses import Cidr
from ..spec.document import Json, encode, parse
from ..spec.errors import IO_FAILURE, TRY_AGAIN_LATER, CniError, RefusedError
from .ruleset import Change, Rule, Table, listing_input, restore_input

# Up to this many chains are listed by name. Legacy reads its whole table for each, so one save soon wins.
_FEW_CHAINS = {"nft": 40, "legacy": 2}
_BUS = "/run/dbus/system_bus_socket"
FIREWALLD_FOLDER = "/run/firewalld"
_NO_BUS, _NOT_RUNNING = 36, 252  # Exit statuses of firewall-cmd.
# Called when the program has started and its input is ready. If it raises, the program ends without having had any.
LastLook = Callable[[], None] | None


class Iptables:
    """One back end, `nft` or `legacy`, in one family."""

    def __init__(self, runner: Runner, host: Netns, program: str, backend: str, version: int) -> None:
        self._runner = runner
        self._host = host
        self._program = program
        self.backend = backend
        self.version = version
        self.name = f"{_command(version)}-{backend}"

    def has_table(self, table: str) -> bool:
        if self.backend == "nft":
            return nft_exists(self._host, self._nft_family, table)
        # Naming a legacy table to iptables would create it.
        try:
            with open(f"/proc/thread-self/net/{self._nft_family}_tables_names", "rb") as names:
                return table.encode() in names.read().split()
        except FileNotFoundError:
            return False

    def chains(self, table: str) -> list[str]:
        if self.backend == "nft":
            return nft_chains(self._host, self._nft_family, table)
        return self.survey(table, (), whole=True).chains

    def read(self, table: str, chains: Collection[str]) -> Table:
        """Those of the chains that exist, and perhaps others."""
        if not chains or not self.has_table(table):
            return Table(table)
        if len(chains) > _FEW_CHAINS[self.backend] and (whole := self.save(table)):
            return whole
        chains = [chain for chain in chains if self.may_have(table, chain)]
        if self.backend == "nft" and len(chains) > 1 and (together := self._read_together(table, chains)):
            return together
        listing, unreadable = bytearray(), set()
        for chain in chains:
            finished = self._run("", [*self._wait, "-t", table, "-S", chain])
            if finished.status == 0:
                listing += finished.stdout
            elif self.backend == "nft" and "incompatible" in finished.complaint:
                unreadable |= {chain} if self.may_have(table, chain) else set()
            elif "No chain" not in finished.complaint:
                raise self._failure(f"can't list {table} {chain}", finished)
        return Table(table, bytes(listing), frozenset(unreadable))

    def _read_together(self, table: str, chains: Collection[str]) -> Table | None:
        """Starting iptables costs more than listing a chain. None if one of them has gone, or can't be read."""
        finished = self._run("-restore", ["--noflush", "--table", table], listing_input(table, chains))
        listed = Table(table, bytes(finished.stdout))
        return listed if finished.status == 0 and all(chain in listed for chain in chains) else None

    def has_rule(self, table: str, rule: Rule) -> bool:
        return self._run("", [*self._wait, "-t", table, "-C", rule.chain, *rule.words]).status == 0

    def save(self, table: str) -> Table | None:
        """The whole table. None if iptables can't read it, because a native nft rule is in it."""
        if not self.has_table(table):
            return Table(table)
        if self.backend == "nft" and table == "mangle":
            # iptables-nft-save reads all tables, and starts over whenever one changes, as kube-proxy's nat always does.
            listed = self._run("", ["-t", table, "-S"])
            if listed.status == 0 or "incompatible" in listed.complaint:
                return None if listed.status else Table(table, bytes(listed.stdout))
        finished = self._run("-save", ["-t", table])
        if finished.status != 0:
            raise self._failure(f"can't save {table}", finished)
        # An unreadable table gives a comment, and exit 0.
        return Table(table, bytes(finished.stdout)) if b"\nCOMMIT\n" in finished.stdout else None

    def apply(self, changes: list[Change], last_look: LastLook = None) -> None:
        """Atomic for each table. With no difference, nothing is run."""
        if any(changes):
            self.restore(_after(last_look, restore_input(changes)))

    def restore(self, stdin: Input) -> None:
        finished = self._run("-restore", ["--noflush", *self._wait], stdin)
        if finished.status != 0:
            error = self._failure("can't change the rules", finished)
            raise (error if error.code == TRY_AGAIN_LATER else RefusedError(error.code, error.msg, error.details))

    def drop_singly(self, table: str, chains: list[str]) -> list[str]:
        """Drop chains, halving the list around any that can't go. Returns those."""
        try:
            self.apply([Change(table, drop=chains)])
        except RefusedError:
            half = len(chains) // 2
            return self.drop_singly(table, chains[:half]) + self.drop_singly(table, chains[half:]) if half else chains
        return []

    def converge(self, difference: Callable[[bool], list[Change]], last_look: LastLook = None) -> list[Change]:
        """Apply a difference and return it, computing it anew while the rules change under us.

        Its argument says whether to look at whole tables, which is asked for after a refusal.
        """
        refused: list[bytes] = []
        while True:
            changes = difference(bool(refused))
            try:
                self.apply(changes, last_look)
                return changes
            except RefusedError:
                refused.append(restore_input(changes))
                if refused.count(refused[-1]) == 3 or len(refused) == 10:
                    raise

    def survey(self, table: str, chains: Collection[str], whole: bool) -> Table:
        """The whole table if that is wanted and it can be read, else the chains one by one."""
        return (self.save(table) if whole else None) or self.read(table, chains)

    @property
    def _nft_family(self) -> str:
        return "ip" if self.version == 4 else "ip6"

    @property
    def _wait(self) -> list[str]:
        return ["-w", str(math.ceil(self._runner.timeout))] if self.backend == "legacy" else []

    def may_have(self, table: str, chain: str) -> bool:
        return self.backend == "legacy" or nft_exists(self._host, self._nft_family, table, chain)

    def may_name(self, table: str, chain: str, address: Cidr) -> bool:
        """Whether a rule of a chain may be for this one address. Only for `nft`."""
        return bool(nft_undecoded_rules(self._host, self._nft_family, table, chain, holding=address.packed))

    def _run(self, suffix: str, words: list[str], stdin: Input = b"") -> Finished:
        program = self._runner.which(os.path.basename(self._program) + suffix) or self._program + suffix
        return self._runner.run([program, *words], stdin, grace=2)

    def _failure(self, what: str, finished: Finished) -> CniError:
        if "xtables lock" in finished.complaint:
            return CniError(TRY_AGAIN_LATER, f"{self.name}: {what}: another program holds the xtables lock")
        reason = " ".join(finished.complaint.split("\n")[:2]) or f"exit {finished.status}"
        return CniError(IO_FAILURE, f"{self.name}: {what}: {reason}", finished.complaint)


def _after(last_look: LastLook, data: bytes) -> Input:
    """The input for a program, which it is given only once the look has been taken."""

    def look_and_give() -> bytes:
        if last_look:
            last_look()
        return data

    return look_and_give


def _command(version: int) -> str:
    return "iptables" if version == 4 else "ip6tables"


def _backend_by_name(program: str) -> str | None:
    binary = os.path.basename(os.path.realpath(program))
    return {"xtables-nft-multi": "nft", "xtables-legacy-multi": "legacy"}.get(binary)


class Firewalls:
    """The iptables programs of this host, and firewalld. A host without one has none of its rules."""

    def __init__(self, runner: Runner, host: Netns) -> None:
        self._runner = runner
        self._host = host

    @cached_property
    def all(self) -> list[Iptables]:
        found = (self._find(backend, version) for version in (4, 6) for backend in ("nft", "legacy"))
        return list(filter(None, found))

    def prepare(self) -> None:
        """Find the programs, unless that takes running one."""
        if all(_backend_by_name(self._runner.which(_command(version)) or "") for version in (4, 6)):
            self.default(4)

    def named(self, name: str) -> Iptables:
        return next(tool for tool in self.all if tool.name == name)

    def default(self, version: int) -> Iptables | None:
        """The one that plain `iptables` is, and so the one that the stock plugins use."""
        backend = self._default_backends[version]
        return next((tool for tool in self.all if (tool.backend, tool.version) == (backend, version)), None)

    @cached_property
    def _default_backends(self) -> dict[int, str | None]:
        return {version: self._backend_of(self._runner.which(_command(version))) for version in (4, 6)}

    def _backend_of(self, program: str | None) -> str | None:
        if not program:
            return None
        if backend := _backend_by_name(program):
            return backend
        return "nft" if b"nf_tables" in self._runner.run([program, "--version"]).stdout else "legacy"

    def _find(self, backend: str, version: int) -> Iptables | None:
        program = self._runner.which(f"{_command(version)}-{backend}")
        if not program and self._default_backends[version] == backend:
            program = self._runner.which(_command(version))
        return Iptables(self._runner, self._host, program, backend, version) if program else None

    @property
    def may_have_firewalld(self) -> bool:
        """Asking it takes longer than an ADD."""
        return os.path.exists(FIREWALLD_FOLDER) or bool(os.path.exists(_BUS) and self._runner.which("firewall-cmd"))

    def zone_sources(self) -> dict[str, str] | None:
        """The zone of each source. None if firewalld isn't running. Its reload forgets those that plugins added."""
        if not (program := os.path.exists(_BUS) and self._runner.which("firewall-cmd")):
            return None
        finished = self._runner.run([program, "--get-active-zones"])
        if finished.status in (_NO_BUS, _NOT_RUNNING):
            return None
        if finished.status:
            raise CniError(IO_FAILURE, f"firewall-cmd can't list the zones: {finished.complaint}")
        zones: dict[str, str] = {}
        zone = ""
        for line in finished.stdout.decode(errors="replace").splitlines():
            first, *rest = line.split() or [""]
            if not line.startswith(" "):
                zone = first
            elif first == "sources:":
                zones |= dict.fromkeys(rest, zone)
        return zones

    def add_sources(self, zone: str, sources: Iterable[str]) -> None:
        options = [f"--zone={zone}", *(f"--add-source={source}" for source in sources)]
        # firewalld commits each source by itself.
        finished = self._runner.run(
            [self._runner.which("firewall-cmd") or "firewall-cmd", *options], grace=len(options)
        )
        if finished.status:
            raise CniError(IO_FAILURE, f"firewall-cmd can't add to the zone {zone}: {finished.complaint}")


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

    def apply(self, commands: list[Json], last_look: LastLook = None) -> None:
        """One transaction. As JSON, no name can be read as a command."""
        self._run(["-f", "-"], _after(last_look, encode({"nftables": commands})))

    def load(self, lines: list[str], *, only_check: bool = False) -> None:
        """One transaction in nft's own language, for lines that hold only our names, numbers and addresses."""
        self._run([*["-c"] * only_check, "-f", "-"], "".join(line + "\n" for line in lines).encode(), json=False)

    def describe(self, kind: str, family: str, table: str, name: str) -> list[str]:
        """The lines of a chain or a set, as an operator would see them."""
        listing = self._run(["list", kind, family, table, name], b"", json=False).decode()
        return [" ".join(line.split()) for line in listing.replace(",\n", ",").splitlines()[2:-2]]

    def _run(self, words: list[str], stdin: Input, *, json: bool = True) -> bytes:
        if not self._program:
            raise CniError(IO_FAILURE, "nft isn't installed")
        finished = self._runner.run([self._program, *["-j"] * json, *words], stdin)
        if finished.status != 0:
            reason = finished.complaint.partition("\n")[0]
            raise (RefusedError if stdin else CniError)(
                IO_FAILURE, f"nft {' '.join(words)}: {reason}", finished.complaint
            )
        return bytes(finished.stdout)
