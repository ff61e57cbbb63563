"""The rules that recorded attachments have, and the stock plugins' rules that they should have but lack."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from functools import cached_property

from ..config.chains import Chain
from ..context import Context
from ..host.iptables import Iptables
from ..objects.owner import Owner, rule_digest
from ..records.model import Record
from ..ruleset import Table
from ..spec.addresses import Cidr
from ..spec.document import Json, encode, get
from . import masquerade, native, ports, spoofcheck
from .forwarding import CHAIN as FORWARD_CHAIN
from .forwarding import find as find_forward_rules
from .forwarding import rules_for as forward_rules
from .masquerade import ENTRY as MASQUERADE_ENTRY
from .ports import ENTRY as DNAT_ENTRY


def owner_of(record: Record, chain: Chain) -> Owner:
    container_id = record.attachment.container_id
    return Owner(chain.network, container_id, chain.ifname, rule_digest(chain.network, container_id), chain.ips)


class Inventory:
    """One listing serves all of the records."""

    def __init__(self, context: Context, records: Sequence[Record]) -> None:
        self._context = context
        self._owners = [owner_of(record, chain) for record in records for chain in record.chains]

    @cached_property
    def _nat(self) -> list[tuple[Iptables, Table]]:
        chains = [
            "PREROUTING",
            MASQUERADE_ENTRY,
            DNAT_ENTRY,
            *(c for owner in self._owners for c in (owner.masquerade_chain, owner.dnat_chain)),
        ]
        return [(tool, tool.read("nat", chains)) for tool in self._context.firewalls.all]

    @cached_property
    def _filter(self) -> list[tuple[Iptables, Table]]:
        return [(tool, tool.read("filter", ["FORWARD", FORWARD_CHAIN])) for tool in self._context.firewalls.all]

    @cached_property
    def _native(self) -> dict[str, list[Json]]:
        """By the first field of their comments, which is the mark."""
        found: dict[str, list[Json]] = {}
        for chain in (masquerade.NATIVE, spoofcheck.ENTRY, *ports.NATIVE):
            for rule in self._context.nft.rules(*chain):
                found.setdefault(native.comment(rule).partition(",")[0], []).append(rule)
        return found

    def rules(self, record: Record) -> Iterator[str]:
        owners = [owner_of(record, chain) for chain in record.chains]
        forwarded = {ip for chain in record.chains if chain.may_use("firewall") for ip in chain.ips}
        for tool, table in self._nat:
            chains = (chain for owner in owners for chain in (owner.masquerade_chain, owner.dnat_chain))
            own = (rule for chain in chains for rule in table.jumps_to(chain) + table.rules(chain))
            yield from (f"{tool.name} -t nat {rule.line()}" for rule in own)
        for tool, table in self._filter:
            yield from (f"{tool.name} -t filter {rule.line()}" for rule in find_forward_rules(table, forwarded))
        for owner in owners:
            rules = (
                self._native_masquerades(owner)
                + self._native_ports(owner)
                + self._native.get(spoofcheck.mark(owner.container_id, owner.ifname), [])
            )
            yield from (f"nft {r['family']} {r['table']} {r['chain']} {encode(r.get('expr')).decode()}" for r in rules)

    def _native_masquerades(self, owner: Owner) -> list[Json]:
        return self._native.get(masquerade.native_hashes(owner.network, owner.container_id, str(owner.ifname)), [])

    def _native_ports(self, owner: Owner) -> list[Json]:
        marked = self._native.get(owner.container_id[: native.COMMENT_LIMIT], [])
        return [rule for rule in marked if ports.native_target(rule) in owner.ips]

    def missing(self, record: Record) -> Iterator[str]:
        """In chained mode we don't know what the other plugins were asked for, so nothing is missing."""
        for chain in record.chains:
            owner = owner_of(record, chain)
            for ip in sorted(chain.ips):
                if chain.masquerades and not self._masquerades(owner, ip):
                    yield f"the masquerade rule for {ip}"
                if _forwards_by_iptables(chain) and not self._forwards(ip):
                    yield f"the forwarding rules for {ip}"
            yield from self.missing_ports(record, chain)
            if (
                any(get(d.config, "macspoofchk") for d in chain.delegates)
                and spoofcheck.mark(owner.container_id, owner.ifname) not in self._native
            ):
                yield f"the macspoofchk rules for {chain.ifname}"

    def _masquerades(self, owner: Owner, ip: str) -> bool:
        chain = owner.masquerade_chain
        return any(
            jump.source_ip == ip and table.rules(chain) for _, table in self._nat for jump in table.jumps_to(chain)
        ) or any(ip in native.operands(rule.get("expr")) for rule in self._native_masquerades(owner))

    def _forwards(self, ip: str) -> bool:
        wanted = set(forward_rules(ip))
        return any(
            table.jumps_to(FORWARD_CHAIN) and wanted <= set(table.naming(str(Cidr.host(ip))))
            for _, table in self._filter
        )

    def missing_ports(self, record: Record, chain: Chain) -> Iterator[str]:
        owner = owner_of(record, chain)
        own = [a.cidr for a in (chain.result.addresses if chain.result else ()) if a.interface == (chain.ifname, True)]
        targets = {cidr.version: cidr.ip for cidr in reversed(own)}  # portmap takes the first of each family.
        for mapping in chain.port_mappings if chain.uses("portmap") else ():
            protocol, port = str(get(mapping, "protocol")).lower(), str(get(mapping, "hostPort"))
            host_ip = str(get(mapping, "hostIP") or "")
            for version, ip in sorted(targets.items()):
                if (not host_ip or (":" in host_ip) == (version == 6)) and not self._maps(owner, protocol, port, ip):
                    yield f"the mapping of host port {port}/{protocol} to {ip}"

    def _maps(self, owner: Owner, protocol: str, port: str, ip: str) -> bool:
        for _, table in self._nat:
            jumps = (j for j in table.jumps_to(owner.dnat_chain) if j.value("-p") == protocol)
            if table.jumps_to(DNAT_ENTRY) and any(port in jump.value("--dports").split(",") for jump in jumps):
                rules = table.rules(owner.dnat_chain)
                if any((r.value("-p"), r.value("--dport"), r.dnat_ip) == (protocol, port, ip) for r in rules):
                    return True
        return any({ip, protocol} <= native.operands(rule.get("expr")) for rule in self._native_ports(owner))


def _forwards_by_iptables(chain: Chain) -> bool:
    """Left to itself, the firewall plugin uses firewalld where that runs."""
    backends = (get(delegate.config, "backend") for delegate in chain.delegates if delegate.type == "firewall")
    return any(backend == "iptables" or (not backend and not os.path.exists("/run/firewalld")) for backend in backends)
