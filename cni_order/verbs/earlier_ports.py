"""The host ports that a portmap before us in the conflist has mapped.

A runtime tells cni-order of them only if its own entry declares `portMappings`. Without knowing them, an ADD couldn't
see that a dead container's mapping of the same port stands ahead of the new one. So they are read from the rules.
"""

from __future__ import annotations

import os

from ..config.portmappings import port_name
from ..context import Context
from ..host.netns import Netns
from ..host.nf_tables import nft_exists
from ..known import plugins as known
from ..records.model import Record
from ..spec.document import get
from ..spec.errors import Failures
from ..spec.value import replace


def with_earlier_ports(context: Context, record: Record) -> Record:
    """The record, with the host ports that an earlier portmap has mapped for this container in `seen_ports`.

    If the rules can't be read, that is only a warning.
    """
    if get(record.config, "capabilities", "portMappings") or not _may_have_mappings(context.host):
        return record
    from ..live.state import HostState  # These are slow to load, and many hosts have no port mapping.
    from ..objects.owner import owner_of

    state = HostState(context, whole=False)
    failures = Failures()
    ports: set[tuple[str, int]] = set()
    for chain in record.chains:
        if chain.inherited:
            # The plugins before us were called with the conflist's name, whatever our delegates have been given.
            owner = owner_of(record.attachment.container_id, replace(chain, network=record.attachment.network))
            with failures:
                ports.update(state.translations.host_ports_of(owner))
    for error in failures:
        context.log.warning(f"a dead container may keep this one's host ports, which can't be read: {error.msg}")
    names = (port_name({"protocol": protocol, "hostPort": number}) for protocol, number in sorted(ports))
    return replace(record, seen_ports=tuple(filter(None, names)))


def _may_have_mappings(host: Netns) -> bool:
    """Whether the host has a table of the kind that portmap writes to. This starts no program."""
    for family in ("ip", "ip6"):
        if nft_exists(host, family, "nat") or nft_exists(host, family, known.NATIVE_PORTS):
            return True
        if os.path.exists(path := f"/proc/thread-self/net/{family}_tables_names"):
            with open(path, "rb") as legacy_tables:
                if b"nat" in legacy_tables.read().split():
                    return True
    return False
