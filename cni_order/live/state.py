"""One look at the host on behalf of some live attachments. Kinds ask it whatever they need to say what is wanted."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property, partial

from ..config.chains import Delegate
from ..context import Context
from ..firewall.listing import Listing
from ..firewall.programs import Iptables
from ..firewall.reader import Reader
from ..firewall.ruleset import Table
from ..host import installed
from ..host.process import find_program
from ..objects.owner import Owner
from ..records.model import Record
from ..spec.errors import IO_FAILURE, CniError, asked_once
from . import backends

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..host.census import Census
    from ..objects.ports_listed import Translation
    from ..objects.wanted import Wanted
    from .translations import Translations


class HostState:
    """The host as it is now, for comparing. Each thing is read once, and only if it is asked for."""

    def __init__(self, context: Context, *, whole: bool = True) -> None:
        """Read nothing yet. Without `whole`, only the needed chains will be listed, and not whole tables."""
        self.context = context
        self.firewall = Reader(context.firewalls, context.nft, Listing(), whole=whole)
        self.records: dict[Owner, Record] = {}  # The live interfaces, as `Wants` has found them.
        self.wanted_ports: set[tuple[str, str]] = set()  # The protocol and number of each host port that they want.
        self._programs: dict[tuple[str, tuple[str, ...]], str | None] = {}
        self._test_iptables = asked_once(partial(backends.iptables_works, context))
        self._translations: Translations | None = None
        self._zones = asked_once(context.firewalls.zone_sources)

    def forget(self) -> None:
        """Have the rules read again when they are next asked for. firewalld's zones are kept: asking takes long."""
        self.firewall.forget()
        self._test_iptables = asked_once(partial(backends.iptables_works, self.context))
        self._translations = None

    # The attachments and their plugins.

    def record_of(self, owner: Owner) -> Record:
        """The record of the attachment that an interface belongs to."""
        return self.records[owner]

    @cached_property
    def holders(self) -> dict[str, str]:
        """The ID of the live container that has each address."""
        return {ip: owner.container_id for owner in self.records for ip in owner.ips}

    def supports(self, owner: Owner, delegate: Delegate, feature: str) -> bool:
        """Whether the installed plugin has one of the features in `known.plugins`. Older ones ignore newer keys."""
        key = delegate.type, self.records[owner].cni_path + self.context.path
        if key not in self._programs:
            self._programs[key] = find_program(*key)
        return installed.supports(self._programs[key], feature)

    def is_native(self, owner: Owner, delegate: Delegate) -> bool:
        """Whether a delegate's masquerade or port rules belong in its own nftables tables."""
        supports = partial(self.supports, owner, delegate)
        return backends.is_native(self.context, owner, delegate, supports, self._test_iptables)

    # The firewall.

    def has_iptables(self, version: int) -> bool:
        """Whether iptables is installed for IPv4 or IPv6."""
        return self.context.firewalls.default(version) is not None

    def default_tool(self, version: int) -> Iptables:
        """The program that plain iptables or ip6tables is. Raises CniError if it isn't installed."""
        if tool := self.context.firewalls.default(version):
            return tool
        raise CniError(IO_FAILURE, f"{'iptables' if version == 4 else 'ip6tables'} isn't installed")

    def default_nat(self, version: int) -> Table:
        """The nat table of plain iptables or ip6tables. Empty if that isn't installed."""
        tool = self.context.firewalls.default(version)
        return self.firewall.table(tool, "nat") if tool else Table("nat")

    def list_together(self, tool: Iptables, names: Sequence[str]) -> None:
        """List some tables, the last while the first is. Not in legacy, where it would wait for the other's lock."""
        if tool.backend == "nft" and len(names) > 1:
            self.context.runner.meanwhile.append(partial(self.firewall.table, tool, names[-1]))
        for name in names:
            self.firewall.table(tool, name)

    @property
    def translations(self) -> Translations:
        """Where portmap's rules send the host's ports now."""
        from .translations import Translations  # An ADD without host ports loads nothing of portmap's.

        if self._translations is None:
            self._translations = Translations(self.firewall, self.wanted_ports)
        return self._translations

    def translations_of(self, wanted: Wanted) -> Sequence[Translation]:
        """The rules of portmap that now take a wanted mapping's host port, whoever's they are."""
        return self.translations.of_port(wanted)

    def zones(self) -> dict[str, str] | None:
        """firewalld's zone for each source address. None if it isn't running."""
        return self._zones()

    def firewalld_runs(self) -> bool:
        """Whether firewalld is running, even if it answers with an error."""
        try:
            return self.zones() is not None
        except CniError:  # Only what needs it fails.
            return True

    @cached_property
    def census(self) -> Census:
        """The addresses in all namespaces. Take it after the listings: an ADD sets its address before its rules."""
        from ..host.census import settled_census  # Few host ports are contested.

        return settled_census(self.context.host)
