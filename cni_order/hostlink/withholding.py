"""The nftables table with which `watch` makes the host's own new connections over some links fail.

It refuses them before any port is translated, so host ports go on working, as do open connections and all that a
container begins. An address stays in it for `LIFETIME` seconds, so a `watch` that is killed leaves none shut off.
"""

from __future__ import annotations

from collections.abc import Collection

from ..config.hostlink import PREFIX
from ..firewall.programs import Nftables
from ..spec.addresses import Cidr
from .nftrules import BEFORE_DNAT
from .policy import of_family

TABLE = "cni_order_withheld"
LIFETIME = 10
_DELETION = (f"add table inet {TABLE}", f"delete table inet {TABLE}")


def withhold(nft: Nftables, addresses: Collection[Cidr]) -> None:
    """Refuse the host's new connections to just these addresses, for the next `LIFETIME` seconds."""
    chain = f"inet {TABLE} output"
    script = [*_DELETION, f"add table inet {TABLE}"]
    script.append(f"add chain {chain} {{ type filter hook output priority {BEFORE_DNAT}; }}")
    for version, ip in ((4, "ip"), (6, "ip6")):
        if listed := ", ".join(address.ip for address in of_family(addresses, version)):
            name = f"addresses{version}"
            match = f'oifname "{PREFIX}*" ct state new {ip} daddr @{name}'
            script += [
                f"add set inet {TABLE} {name} {{ type ipv{version}_addr; timeout {LIFETIME}s; }}",
                f"add element inet {TABLE} {name} {{ {listed} }}",
                f"add rule {chain} {match} meta l4proto tcp reject with tcp reset",
                f"add rule {chain} {match} reject",
            ]
    nft.load(script)


def exists(nft: Nftables) -> bool:
    """Whether the table exists."""
    return nft.has("inet", TABLE)


def remove(nft: Nftables) -> None:
    """Delete the table if it exists, so that the host reaches every linked container again."""
    if exists(nft):
        nft.load(list(_DELETION))
