"""The difference between live attachments' records and what the stock plugins' objects on the host are now."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

from ...config.chains import Chain
from ...context import Context
from ...host import builds, libcni
from ...host.netns import boot_id
from ...host.process import find_program
from ...known import plugins as known
from ...records.model import Record
from ...ruleset import Table
from ...spec.document import objects
from ...spec.errors import Failures
from ...spec.value import replace, value
from .. import leases, masquerade, portmap, ports
from ..kinds import KINDS
from ..needs import Made, Mapped, Need, Part, Rules
from ..owner import Lease, owner_of
from .present import Present

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ...host.census import Census

# Why a gap can't be filled.
ADDRESS_TAKEN, PORT_TAKEN, UNPROVEN, FAILED = "address taken", "port taken", "unproven", "failed"


@value
class Gap:
    """A need that isn't met, or that can't be checked. `parts` are those that are missing."""

    record: Record
    need: Need
    parts: Sequence[Part] = ()
    obstacle: str = ""
    detail: str = ""


class Gaps:
    """One look at some records, oldest first: their rules then come back in the order in which they were made."""

    def __init__(self, context: Context, records: Sequence[Record], *, whole: bool = True) -> None:
        """Without `whole`, the only chains of others that are listed are those for the same host ports."""
        self._context = context
        self._holders = {ip: record.attachment.container_id for record in records for ip in record.ips}
        self.present = Present(context, whole=whole)
        self.unknown: list[tuple[Record, str]] = []  # Plugins whose objects we leave alone. "" is those before us.
        self.found: list[Gap] = []
        owners = [owner_of(one.attachment.container_id, c) for one in records for c in one.chains if c.inherited]
        self.present.nat_chains = [name for o in owners for name in (ports.ENTRY, o.masquerade_chain, o.dnat_chain)]
        wanted = []
        for record in sorted(records, key=lambda record: record.created):
            with self._noting(record, Need("the stock plugins' rules", (), guards=True)):
                wanted += [(record, need) for chain in record.chains for need in self._needs(record, chain)]
        self.present.expect(need for _, need in wanted)
        for record, need in wanted:
            with self._noting(record, need):
                self.found.extend(self._gap(record, need))

    @contextmanager
    def _noting(self, record: Record, need: Need) -> Iterator[None]:
        failures = Failures()
        with failures:
            yield
        self.found += [Gap(record, need, obstacle=FAILED, detail=error.msg) for error in failures]

    def _needs(self, record: Record, chain: Chain) -> Iterator[Need]:
        around = libcni.plugins_around_us(record.attachment, record.ips) if chain is record.chains[0] else None
        before, after = around or ((), ())
        earlier = before if chain.inherited else ()
        made = _made(self._context, self.present, record, replace(chain, delegates=(*earlier, *chain.delegates)))
        self.unknown += [(record, one.type) for one in made.chain.delegates if not one.is_stock]
        # The DEL of a later plugin comes before ours, so what it has removed would look lost.
        self.unknown += [(record, one.type) for one in after if one.has(known.FORWARDS) or one.port_mappings]
        yield from leases.needs(made)
        for kind in KINDS:
            yield from kind.needs(made)
        if chain.inherited and not around:
            self.unknown.append((record, ""))
            yield from self._inferred(record, made)

    def _inferred(self, record: Record, made: Made) -> Iterator[Need]:
        """What can be said of the plugins before us without their configs."""
        for target in portmap.targets(made):
            tool = self._context.firewalls.default(target.version)
            nat = self.present.table(tool, "nat").table if tool else Table("nat")
            if made.owner.masquerade_chain in nat and not made.chain.masquerades:  # It has no options.
                yield masquerade.need(made.owner, target)
            if made.chain.port_mappings:
                continue
            asked = [portmap.Mapping.read(entry) for entry in objects(record.config, "runtimeConfig", "portMappings")]
            for need in (mapping.need(target, ()) for mapping in asked if mapping.serves(target)):
                if all(one.target != target.ip for one in self._mappings(need)):
                    yield need
            if not asked and made.owner.dnat_chain in nat and not nat.jumps_to(made.owner.dnat_chain):
                yield Need(f"the port mappings to {target.ip}", ())

    def _gap(self, record: Record, need: Need) -> list[Gap]:
        if not need.parts:
            return [Gap(record, need, obstacle=UNPROVEN)]
        parts = self.present.lacking(need)
        mappings = self._mappings(need)
        stale = [one for one in mappings if self._is_stale(one, record, need)]
        targets = {one.target for one in mappings if one not in stale}
        if parts and targets and need.ip not in targets:
            return [Gap(record, need, parts, PORT_TAKEN, min(targets))]
        return [Gap(record, need, (*stale, *parts), *self._obstacle(parts))] if parts or stale else []

    def _mappings(self, need: Need) -> list[Mapped]:
        return self.present.mappings(need.port, need.ip) if need.port else []

    def _is_stale(self, mapped: Mapped, record: Record, need: Need) -> bool:
        """Whether it provably serves no container. One whose address has passed to another serves that one amiss."""
        if not mapped.mark or mapped.mark.names(self._holders.get(mapped.target)):
            return False
        seen = self._census.interfaces
        users = {netns for netns, _ in seen.uses.get(mapped.target, ())}
        claimants = self._context.store.claimants(mapped.target)
        holders = [one for one in claimants if isinstance(one, Record) and one.origin.boot_id == boot_id()]
        holders += [record] if mapped.target == need.ip else []
        users -= {one.origin.netns for one in holders if not mapped.mark.names(one.attachment.container_id)}
        return not users and not seen.gaps and self._census.has_view(record.origin.mount_ns, record.origin.pid_ns)

    @cached_property
    def _census(self) -> Census:
        """After the listings, since an ADD configures its address before it writes rules."""
        from ...host.census import settled_census  # Few host ports are contested.

        return settled_census(self._context.host)

    def _obstacle(self, parts: Sequence[Part]) -> tuple[str, str]:
        for part in parts:
            if isinstance(part, Lease) and (found := leases.read(part.folder, part.ip)) and found.container_id:
                return ADDRESS_TAKEN, f"{found.container_id} {found.ifname}".strip()
            if isinstance(part, Rules) and part.foreign_chain:
                table = self.present.table(self.present.default_tool(part.version), part.table).table
                if part.foreign_chain not in table:
                    return FAILED, f"its externalSetMarkChain {part.foreign_chain} doesn't exist"
        return "", ""


def lacks_ports(context: Context, record: Record, chain: Chain) -> bool:
    """For CHECK, which lists no more than it must."""
    present = Present(context, whole=False)
    needs = list(portmap.needs(_made(context, present, record, chain)))
    present.expect(needs)
    return any(map(present.lacking, needs))


def _made(context: Context, present: Present, record: Record, chain: Chain) -> Made:
    path = record.cni_path + context.path
    return Made(
        owner_of(record.attachment.container_id, chain),
        chain,
        has_iptables=bool(context.firewalls.default(4)),
        supports=lambda delegate, feature: builds.supports(find_program(delegate.type, path), feature),
        firewalld_runs=present.firewalld_runs,
    )
