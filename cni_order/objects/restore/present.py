"""What stands on the host now, read once and only where it is asked for. Make a new one to look again."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

from ...context import Context
from ...host import firewalld
from ...host.iptables import Iptables
from ...ruleset import Rule, Table
from ...spec.document import Json, get
from ...spec.errors import IO_FAILURE, CniError
from .. import leases, native, ports
from ..needs import Mapped, Need, Part, Port, Rules, ZoneSource
from ..owner import Lease, iptables_mark
from .difference import Listed, ListedNative, chains_of

TYPE_CHECKING = False
if TYPE_CHECKING:  # CHECK loads this module, and `typing` is slow to load.
    from typing import Any, TypeVar

    T = TypeVar("T")


class Present:
    def __init__(self, context: Context, *, whole: bool = True) -> None:
        """Without `whole`, only the chains that are expected are listed."""
        self._context = context
        self._whole = whole
        self._expected: list[Need] = []
        self._known: dict[object, Any] = {}
        self.nat_chains: list[str] = []  # Expected too.

    def expect(self, needs: Iterable[Need]) -> None:
        """A table that can't be saved whole is listed by these needs' chains, so what was listed before won't do."""
        self._expected += needs
        self.forget()

    def forget(self) -> None:
        """The rules, that is: asking firewalld takes long."""
        self._known = {key: answer for key, answer in self._known.items() if key == "zones"}

    def _once(self, key: object, read: Callable[[], T]) -> T:
        """A failure is remembered too: asking again for each need would only repeat the wait."""
        if key not in self._known:
            try:
                self._known[key] = read()
            except CniError as error:
                self._known[key] = error
        answer: T | CniError = self._known[key]
        if isinstance(answer, CniError):
            raise answer.with_traceback(None)
        return answer

    def default_tool(self, version: int) -> Iptables:
        if tool := self._context.firewalls.default(version):
            return tool
        raise CniError(IO_FAILURE, f"{'iptables' if version == 4 else 'ip6tables'} isn't installed")

    def table(self, tool: Iptables, name: str) -> Listed:
        def read() -> Listed:
            return Listed((tool.save(name) if self._whole else None) or tool.read(name, self._chains(tool, name)))

        return self._once((tool.name, name), read)

    def _chains(self, tool: Iptables, name: str) -> set[str]:
        parts = [part for need in self._expected for part in need.parts if isinstance(part, Rules)]
        parts += [part.behind for part in parts if part.behind]
        here = (part for part in parts if (part.version, part.table) == (tool.version, name))
        return {chain for part in here for chain in chains_of(part)}.union(self.nat_chains if name == "nat" else ())

    def native(self, table: Json) -> ListedNative:
        key = table["family"], table["name"]
        return self._once(key, lambda: ListedNative(self._context.nft.table(*key)))

    @property
    def zones(self) -> dict[str, str] | None:
        return self._once("zones", lambda: firewalld.zone_sources(self._context.runner))

    def firewalld_runs(self) -> bool:
        try:
            return self.zones is not None
        except CniError:  # It is there, then. Only what needs it fails.
            return True

    def lacking(self, need: Need) -> list[Part]:
        """The parts that are missing. None are if all stand in a back end that the host has since switched from."""
        parts = [part for part in need.parts if self._lacks(part)]
        if parts and isinstance(parts[0], Rules):
            for tool in (one for one in self._context.firewalls.all if one.version == parts[0].version):
                if not any(self.table(tool, p.table).lacks(p) for p in need.parts if isinstance(p, Rules)):
                    return []
        return parts

    def _lacks(self, part: Part) -> bool:
        if isinstance(part, Rules):
            return self.table(self.default_tool(part.version), part.table).lacks(part)
        if isinstance(part, ZoneSource):  # An operator may have put the address in another zone.
            return self.zones is not None and part.source not in self.zones
        if isinstance(part, Lease):
            return not leases.is_same(leases.read(part.folder, part.ip), part)
        return isinstance(part, Mapped) or self.native(part.table).lacks(part)

    def mappings(self, port: Port, ip: str) -> list[Mapped]:
        """Where portmap's rules send a host port, in the family of this address."""
        found = self._once("ports", self._mapped).get((":" in ip, port.protocol, port.number), ())
        return [one for one in found if not one.host_ip or not port.host_ip or one.host_ip == port.host_ip]

    def _mapped(self) -> dict[tuple[bool, str, int], list[Mapped]]:
        index: dict[tuple[bool, str, int], list[Mapped]] = {}
        for protocol, number, one in (*self._mapped_by_iptables(), *self._mapped_natively()):
            index.setdefault((":" in one.target, protocol, number), []).append(one)
        return index

    def _mapped_by_iptables(self) -> Iterator[tuple[str, int, Mapped]]:
        firewalls = self._context.firewalls
        versions = {6 if ":" in need.ip else 4 for need in self._expected if need.port}
        for tool in firewalls.all if self._whole else filter(None, map(firewalls.default, versions)):
            table = self.table(tool, "nat").table
            if not self._whole and (rivals := self._rival_chains(table)):
                table = tool.read("nat", {*self._chains(tool, "nat"), *rivals})
            jumps = {(jump.target, jump.value("-p")): jump.comment for jump in table.rules(ports.ENTRY)}
            for (chain, protocol), comment in jumps.items():
                mark, before = iptables_mark(comment, chain), list[Rule]()
                for rule in (rule for rule in table.rules(chain) if rule.value("-p") == protocol):
                    if not rule.dnat_ip:  # It asks for the translation that follows it to be masqueraded.
                        before.append(rule)
                    elif (number := rule.value("--dport")).isdigit():
                        rules, before = (*(one for one in before if one.value("--dport") == number), rule), []
                        host_ip = rule.value("-d").partition("/")[0]
                        yield protocol, int(number), Mapped(host_ip, rule.dnat_ip, mark, tool.name, rules)

    def _rival_chains(self, nat: Table) -> set[str]:
        """Those that an expected host port leads to, and that haven't been listed."""
        wanted = {(need.port.protocol, str(need.port.number)) for need in self._expected if need.port}
        jumps = (jump for jump in nat.rules(ports.ENTRY) if not wanted.isdisjoint(ports.of_jump(jump)))
        return {jump.target for jump in jumps if jump.target not in nat}

    def _mapped_natively(self) -> Iterator[tuple[str, int, Mapped]]:
        for family in ("ip", "ip6"):
            for rule in self.native({"family": family, "name": "cni_hostport"}).rules:
                if len(expressions := rule.get("expr", ())) < 2:
                    continue
                match, last = expressions[-2:]
                protocol, number = get(match, "match", "left", "payload", "protocol"), get(match, "match", "right")
                if isinstance(target := get(last, "dnat", "addr"), str) and isinstance(number, int):
                    host_ip = native.matched(rule, "daddr")
                    yield protocol, number, Mapped(host_ip, target, ports.native_mark(rule), native=rule)
