"""Finding and removing the host ports that portmap's rules now map, whoever they were written for."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from functools import partial

from ..context import Context
from ..firewall.listing import Listing
from ..firewall.programs import Iptables
from ..firewall.reader import Reader
from ..firewall.ruleset import Change, Rule
from ..firewall.transaction import TableEdit, Transaction
from ..objects import ports_listed
from ..objects.owner import Owner, iptables_mark
from ..objects.ports_listed import ENTRY, Translation, port_of, ports_of_jump, translations_behind
from ..objects.wanted import Wanted
from ..spec.addresses import Cidr
from ..spec.errors import CniError

_ByPort = dict[tuple[str, int], list[Translation]]  # By protocol and host port.


class Translations:
    """portmap's translations, in every back end, as one reader lists them."""

    def __init__(self, reader: Reader, wanted_ports: Collection[tuple[str, str]]) -> None:
        """Read nothing yet. `wanted_ports` has the protocol and number of each host port that will be asked about."""
        self._reader = reader
        self._wanted_ports = wanted_ports
        self._by_version: dict[int, _ByPort | CniError] = {}

    def of_port(self, wanted: Wanted) -> list[Translation]:
        """The translations that now take a wanted mapping's host port, in the family of its address."""
        port = wanted.port
        if not port:
            return []
        candidates = self._index(Cidr.host(wanted.ip).version).get((port.protocol, port.number), ())
        if not port.host_ip:
            return list(candidates)
        return [translation for translation in candidates if translation.host_ip in ("", port.host_ip)]

    def host_ports_of(self, owner: Owner) -> Iterator[tuple[str, int]]:
        """The protocol and number of each host port that portmap's rules now map for an owner."""
        comment = ports_listed.native_comment(owner.container_id)
        for address in owner.chain.first_addresses:
            if tool := self._reader.firewalls.default(address.version):
                for rule in tool.read("nat", [owner.dnat_chain]).rules(owner.dnat_chain):
                    protocol, number = port_of(rule)
                    if rule.dnat_ip == address.ip and number.isdigit():
                        yield protocol, int(number)
            for translation in self._in_nftables(address.version):
                if translation.target == address.ip and translation.mark and translation.mark.container_id == comment:
                    yield translation.protocol, translation.host_port

    def other_than(self, owner_names: Collection[str]) -> Iterator[Translation]:
        """All marked translations, except those whose chain or native comment is among `owner_names`."""
        for tool in self._reader.firewalls.all:
            jumps = [jump for jump in tool.read("nat", [ENTRY]).rules(ENTRY) if jump.target not in owner_names]
            marked = [jump for jump in jumps if iptables_mark(jump.comment, jump.target)]
            yield from translations_behind(tool.name, tool.read("nat", {jump.target for jump in marked}), marked)
        for version in (4, 6):
            for translation in self._in_nftables(version):
                if translation.mark and translation.mark.container_id not in owner_names:
                    yield translation

    def _index(self, version: int) -> _ByPort:
        """One family's translations by host port. They are listed once, and a failure to do so is remembered."""
        if version not in self._by_version:
            index: _ByPort = {}
            try:
                for translation in (*self._in_iptables(version), *self._in_nftables(version)):
                    index.setdefault((translation.protocol, translation.host_port), []).append(translation)
                self._by_version[version] = index
            except CniError as error:
                self._by_version[version] = error
        answer = self._by_version[version]
        if isinstance(answer, CniError):
            raise answer.with_traceback(None)
        return answer

    def _in_iptables(self, version: int) -> Iterator[Translation]:
        """One family's translations in iptables.

        Where whole tables aren't listed, only those of the wanted ports, and only in the default back end.
        """
        reader = self._reader
        if reader.whole:
            for tool in reader.firewalls.all:
                if tool.version == version:
                    nat = reader.table(tool, "nat")
                    yield from translations_behind(tool.name, nat, nat.rules(ENTRY))
        elif default := reader.firewalls.default(version):
            nat = reader.table(default, "nat")
            jumps = [jump for jump in nat.rules(ENTRY) if jump.target in nat or self._has_wanted_port(jump)]
            if not all(jump.target in nat for jump in jumps):
                nat = default.read("nat", {jump.target for jump in jumps})
            yield from translations_behind(default.name, nat, jumps)

    def _has_wanted_port(self, jump: Rule) -> bool:
        """Whether a jump lists a host port that one of the live attachments wants."""
        return any(port in self._wanted_ports for port in ports_of_jump(jump))

    def _in_nftables(self, version: int) -> Iterator[Translation]:
        """One family's translations in portmap's own nftables table."""
        listing = self._reader.with_native_table(ports_listed.native_table(version))
        return ports_listed.native_translations(listing, version)


def remove_translations(context: Context, doomed: list[Translation]) -> None:
    """Delete these translations' own rules. Their chains and jumps stay, for a teardown to find by their marks."""
    for name in {translation.tool for translation in doomed} - {""}:
        tool = context.firewalls.named(name)
        rules = [rule for translation in doomed if translation.tool == name for rule in translation.rules]
        tool.converge(partial(_deleting_if_listed, tool, rules))
    transaction = Transaction(Listing())
    transaction.delete_native(translation.native for translation in doomed if translation.native)
    if commands := transaction.native_commands:
        context.nft.apply(commands)


def _deleting_if_listed(tool: Iptables, rules: list[Rule], _refused: bool) -> list[Change]:
    """List the nat chains of these rules afresh, and return the change that deletes those of them that still stand."""
    edit = TableEdit(tool.read("nat", {rule.chain for rule in rules}))
    edit.delete(rule for rule in dict.fromkeys(rules) if rule in edit.table.rules(rule.chain))
    return [edit.change]
