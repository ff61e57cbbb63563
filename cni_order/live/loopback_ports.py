"""The rule that keeps a bridge's other ports away from a host port that is published on the loopback.

With br_netfilter, a packet that portmap translates to an address on the same bridge is bridged, not forwarded, so no
XFRM policy sees it. A firewall rule is enough here: a reload that takes it takes the mapping too.
"""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress

from ..context import Context
from ..host.nf_tables import nft_comments, nft_exists
from ..known import plugins as known
from ..records.cache import plugins_around_us
from ..records.model import Record
from ..spec.addresses import LOOPBACKS, Cidr
from ..spec.document import get

TABLE, _CHAIN = "cni_order_loopback", "prerouting"
_RULES = [
    f'iifname != "lo" {family} daddr {network} drop' for family, network in zip(("ip", "ip6"), LOOPBACKS, strict=True)
]


def publishes_on_loopback(record: Record) -> bool:
    """Whether one of an attachment's host ports is bound to the host's loopback.

    The runtime's cache tells of the ports that we weren't offered.
    """
    mappings = record.port_mappings
    if not mappings and not record.cache and (around := plugins_around_us(record.attachment, record.ips)):
        mappings = [mapping for plugins in around for plugin in plugins for mapping in plugin.port_mappings]
    for mapping in mappings:
        with suppress(ValueError):
            if Cidr.host(get(mapping, "hostIP")).is_within(LOOPBACKS):
                return True
    return False


def is_lacking(context: Context, records: Iterable[Record]) -> bool:
    """Whether one of these attachments needs the rule that guards its ports, and it is missing but writable."""
    on_bridges = (record for record in records if any(chain.may_have(known.ON_A_BRIDGE) for chain in record.chains))
    if not any(map(publishes_on_loopback, on_bridges)) or not context.runner.which("nft"):
        return False
    return len(nft_comments(context.host, "inet", TABLE, _CHAIN) or ()) < len(_RULES)


def write(context: Context) -> None:
    """Write the nftables rules that drop what comes to a loopback address from outside, replacing any earlier ones."""
    chain = f"inet {TABLE} {_CHAIN}"
    declarations = [f"add table inet {TABLE}", f"add chain {chain} {{ type filter hook prerouting priority raw; }}"]
    context.nft.load([*declarations, f"flush chain {chain}", *(f"add rule {chain} {rule}" for rule in _RULES)])


def exists(context: Context) -> bool:
    """Whether the nftables table that guards host ports on the loopback exists."""
    return nft_exists(context.host, "inet", TABLE)


def remove(context: Context) -> None:
    """Delete the nftables table that guards host ports on the loopback, if it exists."""
    context.nft.load([f"add table inet {TABLE}", f"delete table inet {TABLE}"])
