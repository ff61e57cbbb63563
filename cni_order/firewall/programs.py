"""Running the firewall's programs: iptables' two back ends, `nft` and firewalld.

Starting one costs more than anything that it does for a container. So the kernel is asked first whether a table or
chain exists at all, several chains are listed in one run, and a change is one run however large it is.
"""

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
_MOST_REFUSALS, _MOST_EQUAL_REFUSALS = 10, 3  # `converge` gives up after so many in all, or of one same change.
_BUS = "/run/dbus/system_bus_socket"
FIREWALLD_FOLDER = "/run/firewalld"
_NO_BUS, _NOT_RUNNING = 36, 252  # Exit statuses of firewall-cmd.
# Called when the program has started and its input is ready. If it raises, the program ends without having had any.
LastLook = Callable[[], None] | None


class Iptables:
    """The iptables programs of one back end, `nft` or `legacy`, in one family."""

    def __init__(self, runner: Runner, host: Netns, program: str, backend: str, version: int) -> None:
        self._runner = runner
        self._host = host
        self._program = program
        self.backend = backend
        self.version = version
        self.name = f"{_command(version)}-{backend}"

    def has_table(self, table: str) -> bool:
        """Whether the kernel has a table in this back end and family. It starts no program."""
        if self.backend == "nft":
            return nft_exists(self._host, self._nft_family, table)
        # Naming a legacy table to iptables would create it.
        try:
            with open(f"/proc/thread-self/net/{self._nft_family}_tables_names", "rb") as names:
                return table.encode() in names.read().split()
        except FileNotFoundError:
            return False

    def chains(self, table: str) -> list[str]:
        """The names of all chains of a table."""
        if self.backend == "nft":
            return nft_chains(self._host, self._nft_family, table)
        return self.survey(table, (), whole=True).chains

    def read(self, table: str, chains: Collection[str]) -> Table:
        """List those of the chains that exist. The table that is returned may have others too."""
        if not chains or not self.has_table(table):
            return Table(table)
        if len(chains) > _FEW_CHAINS[self.backend] and (whole := self.save(table)):
            return whole
        chains = [chain for chain in chains if self.may_have(table, chain)]
        if self.backend == "nft" and len(chains) > 1 and (together := self._read_together(table, chains)):
            return together
        listing, unreadable = bytearray(), set()
        for chain in chains:
            finished = self._run("", [*self._wait_options, "-t", table, "-S", chain])
            if finished.status == 0:
                listing += finished.stdout
            elif self.backend == "nft" and "incompatible" in finished.complaint:
                if self.may_have(table, chain):
                    unreadable.add(chain)
            elif "No chain" not in finished.complaint:
                raise self._failure(f"can't list {table} {chain}", finished)
        return Table(table, bytes(listing), frozenset(unreadable))

    def _read_together(self, table: str, chains: Collection[str]) -> Table | None:
        """List several chains in one run of iptables-restore. None if one of them has gone, or can't be read."""
        finished = self._run("-restore", ["--noflush", "--table", table], listing_input(table, chains))
        listed = Table(table, bytes(finished.stdout))
        return listed if finished.status == 0 and all(chain in listed for chain in chains) else None

    def has_rule(self, table: str, rule: Rule) -> bool:
        """Whether iptables itself finds this rule in a table, however it would print it."""
        return self._run("", [*self._wait_options, "-t", table, "-C", rule.chain, *rule.words]).status == 0

    def save(self, table: str) -> Table | None:
        """List a whole table. None if iptables can't read it, because a native nft rule is in it."""
        if not self.has_table(table):
            return Table(table)
        if self.backend == "nft" and table == "mangle":
            # iptables-nft-save reads all tables, and starts over whenever one changes, as kube-proxy's nat always does.
            listed = self._run("", ["-t", table, "-S"])
            if listed.status == 0:
                return Table(table, bytes(listed.stdout))
            if "incompatible" in listed.complaint:
                return None
        finished = self._run("-save", ["-t", table])
        if finished.status != 0:
            raise self._failure(f"can't save {table}", finished)
        # An unreadable table gives a comment, and exit 0.
        return Table(table, bytes(finished.stdout)) if b"\nCOMMIT\n" in finished.stdout else None

    def apply(self, changes: list[Change], last_look: LastLook = None) -> None:
        """Make these changes in one run, each table's all or nothing. If they are empty, nothing is run."""
        if any(changes):
            self.restore(_input_after(last_look, restore_input(changes)))

    def restore(self, stdin: Input) -> None:
        """Run iptables-restore on this input, without flushing.

        Raises RefusedError if it fails, unless that is for the xtables lock, which is worth trying again.
        """
        finished = self._run("-restore", ["--noflush", *self._wait_options], stdin)
        if finished.status != 0:
            error = self._failure("can't change the rules", finished)
            if error.code == TRY_AGAIN_LATER:
                raise error
            raise RefusedError(error.code, error.msg, error.details)

    def drop_singly(self, table: str, chains: list[str]) -> list[str]:
        """Delete as many of these chains as can go, and return those that can't. A refused list is halved."""
        try:
            self.apply([Change(table, drop=chains)])
        except RefusedError:
            if len(chains) == 1:
                return chains
            half = len(chains) // 2
            return self.drop_singly(table, chains[:half]) + self.drop_singly(table, chains[half:])
        return []

    def converge(self, difference: Callable[[bool], list[Change]], last_look: LastLook = None) -> list[Change]:
        """Apply the changes that `difference` computes, and return them. While they are refused, compute them anew.

        Its argument says whether an attempt has been refused, after which it should list the rules afresh.
        """
        refused: list[bytes] = []
        while True:
            changes = difference(bool(refused))
            try:
                self.apply(changes, last_look)
                return changes
            except RefusedError:
                refused.append(restore_input(changes))
                if refused.count(refused[-1]) == _MOST_EQUAL_REFUSALS or len(refused) == _MOST_REFUSALS:
                    raise

    def survey(self, table: str, chains: Collection[str], whole: bool) -> Table:
        """List the whole table if `whole` asks for that and it can be read, and otherwise only these chains."""
        if whole and (saved := self.save(table)):
            return saved
        return self.read(table, chains)

    @property
    def _nft_family(self) -> str:
        """This family's name in nftables and in /proc: `ip` or `ip6`."""
        return "ip" if self.version == 4 else "ip6"

    @property
    def _wait_options(self) -> list[str]:
        """The options that make legacy iptables wait for the xtables lock. The nft back end needs none."""
        return ["-w", str(math.ceil(self._runner.timeout))] if self.backend == "legacy" else []

    def may_have(self, table: str, chain: str) -> bool:
        """Whether a chain may exist. It runs no program, and so under `legacy` the answer is always yes."""
        return self.backend == "legacy" or nft_exists(self._host, self._nft_family, table, chain)

    def may_name(self, table: str, chain: str, address: Cidr) -> bool:
        """Whether a rule of a chain may be for this one address, going by its undecoded bytes. Only for `nft`."""
        return bool(nft_undecoded_rules(self._host, self._nft_family, table, chain, holding=address.packed))

    def _run(self, suffix: str, words: list[str], stdin: Input = b"") -> Finished:
        """Run this back end's iptables, or with a `suffix` such as `-save` that sibling. A bad status isn't raised."""
        program = self._runner.which(os.path.basename(self._program) + suffix) or self._program + suffix
        return self._runner.run([program, *words], stdin, grace=2)

    def _failure(self, what: str, finished: Finished) -> CniError:
        """The error for a run of iptables that failed. `what` says what couldn't be done."""
        if "xtables lock" in finished.complaint:
            return CniError(TRY_AGAIN_LATER, f"{self.name}: {what}: another program holds the xtables lock")
        reason = " ".join(finished.complaint.split("\n")[:2]) or f"exit {finished.status}"
        return CniError(IO_FAILURE, f"{self.name}: {what}: {reason}", finished.complaint)


def _input_after(last_look: LastLook, data: bytes) -> Input:
    """The input for a program, which it is given only once `last_look` has been called."""

    def look_and_give() -> bytes:
        """Take the last look, and return the input."""
        if last_look:
            last_look()
        return data

    return look_and_give


def _command(version: int) -> str:
    """The name of the iptables command for IPv4 or IPv6."""
    return "iptables" if version == 4 else "ip6tables"


def _backend_by_name(program: str) -> str | None:
    """`nft` or `legacy`, if the name of the binary that a program links to says which. Otherwise None."""
    binary = os.path.basename(os.path.realpath(program))
    return {"xtables-nft-multi": "nft", "xtables-legacy-multi": "legacy"}.get(binary)


class Firewalls:
    """The iptables programs of this host, and firewalld. A host without one has none of its rules."""

    def __init__(self, runner: Runner, host: Netns) -> None:
        self._runner = runner
        self._host = host

    @cached_property
    def all(self) -> list[Iptables]:
        """Every installed iptables back end, in both families."""
        tools = (self._find(backend, version) for version in (4, 6) for backend in ("nft", "legacy"))
        return list(filter(None, tools))

    def prepare(self) -> None:
        """Find the iptables programs now, to save time later, unless that takes running one."""
        if all(_backend_by_name(self._runner.which(_command(version)) or "") for version in (4, 6)):
            self.default(4)

    def named(self, name: str) -> Iptables:
        """The installed back end of this name, such as `ip6tables-nft`."""
        return next(tool for tool in self.all if tool.name == name)

    def default(self, version: int) -> Iptables | None:
        """The back end that plain `iptables` or `ip6tables` is, which the stock plugins use. None if there is none."""
        backend = self._default_backends[version]
        return next((tool for tool in self.all if (tool.backend, tool.version) == (backend, version)), None)

    @cached_property
    def _default_backends(self) -> dict[int, str | None]:
        """Whether plain iptables is `nft` or `legacy`, or None if it isn't installed, for each IP version."""
        return {version: self._backend_of(self._runner.which(_command(version))) for version in (4, 6)}

    def _backend_of(self, program: str | None) -> str | None:
        """Whether an iptables program is `nft` or `legacy`. It is run if its name doesn't tell. None for no program."""
        if not program:
            return None
        if backend := _backend_by_name(program):
            return backend
        return "nft" if b"nf_tables" in self._runner.run([program, "--version"]).stdout else "legacy"

    def _find(self, backend: str, version: int) -> Iptables | None:
        """One back end in one family, if it is installed under its own name or as plain iptables."""
        program = self._runner.which(f"{_command(version)}-{backend}")
        if not program and self._default_backends[version] == backend:
            program = self._runner.which(_command(version))
        return Iptables(self._runner, self._host, program, backend, version) if program else None

    @property
    def may_have_firewalld(self) -> bool:
        """Whether there is any sign of firewalld on this host. To ask it would take longer than an ADD."""
        return os.path.exists(FIREWALLD_FOLDER) or bool(os.path.exists(_BUS) and self._runner.which("firewall-cmd"))

    def zone_sources(self) -> dict[str, str] | None:
        """Ask firewalld for the zone of each source address. None if it isn't running.

        Its reload forgets the sources that plugins added.
        """
        program = self._runner.which("firewall-cmd") if os.path.exists(_BUS) else None
        if not program:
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
        """Put source addresses in one of firewalld's zones, until its next reload."""
        options = [f"--zone={zone}", *(f"--add-source={source}" for source in sources)]
        # firewalld commits each source by itself.
        finished = self._runner.run(
            [self._runner.which("firewall-cmd") or "firewall-cmd", *options], grace=len(options)
        )
        if finished.status:
            raise CniError(IO_FAILURE, f"firewall-cmd can't add to the zone {zone}: {finished.complaint}")


class Nftables:
    """The `nft` program, for the plugins' own nftables tables and for ours."""

    def __init__(self, runner: Runner, host: Netns) -> None:
        self._runner = runner
        self._host = host
        self._program = runner.which("nft")

    def has(self, family: str, table: str, chain: str | None = None) -> bool:
        """Whether the kernel has a table, or a chain of it. A host without `nft` counts as having none."""
        return bool(self._program) and nft_exists(self._host, family, table, chain)

    def rules(self, family: str, table: str, chain: str) -> list[Json]:
        """List the rules of one chain. Empty if it doesn't exist."""
        return [item["rule"] for item in self._list("chain", family, table, chain) if "rule" in item]

    def table(self, family: str, table: str) -> list[Json]:
        """List a table as `nft -j` does: an item for itself, and for each chain and rule. Empty if it doesn't exist."""
        return self._list("table", family, table)

    def _list(self, kind: str, *name: str) -> list[Json]:
        """The items that `nft -j list` prints for a `table` or a `chain`. Empty if it doesn't exist."""
        if not self.has(*name):
            return []
        listing = self._run(["list", kind, *name], b"")
        try:
            return list(parse(listing)["nftables"])
        except (ValueError, KeyError, TypeError):
            raise CniError(IO_FAILURE, f"nft: can't read its listing of {' '.join(name)}") from None

    def apply(self, commands: list[Json], last_look: LastLook = None) -> None:
        """Run JSON commands as one transaction. As JSON, no name can be read as a command."""
        self._run(["-f", "-"], _input_after(last_look, encode({"nftables": commands})))

    def load(self, lines: list[str], *, only_check: bool = False) -> None:
        """Run lines of nft's own language as one transaction, or with `only_check` see whether they would be taken.

        They must hold only our names, numbers and addresses.
        """
        words = ["-c", "-f", "-"] if only_check else ["-f", "-"]
        self._run(words, "".join(line + "\n" for line in lines).encode(), json=False)

    def describe(self, kind: str, family: str, table: str, name: str) -> list[str]:
        """List the contents of a chain or a set as lines of text, as an operator would see them."""
        listing = self._run(["list", kind, family, table, name], b"", json=False).decode()
        return [" ".join(line.split()) for line in listing.replace(",\n", ",").splitlines()[2:-2]]

    def _run(self, words: list[str], stdin: Input, *, json: bool = True) -> bytes:
        """Run `nft` and return what it prints. If it fails, the error is a RefusedError when it was given input."""
        if not self._program:
            raise CniError(IO_FAILURE, "nft isn't installed")
        options = ["-j"] if json else []
        finished = self._runner.run([self._program, *options, *words], stdin)
        if finished.status != 0:
            reason = finished.complaint.partition("\n")[0]
            error_type = RefusedError if stdin else CniError
            raise error_type(IO_FAILURE, f"nft {' '.join(words)}: {reason}", finished.complaint)
        return bytes(finished.stdout)
