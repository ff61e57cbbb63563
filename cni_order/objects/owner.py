"""One chain's share of the host, and the names that the stock plugins give to it. Pure."""

from __future__ import annotations

from ..spec.digest import sha512
from ..spec.value import value

# The kinds of object that a sweep may be allowed to remove.
MASQUERADE, PORTS, FORWARD, SPOOF_CHECK, TUNING, IFB = (
    "masquerade",
    "ports",
    "forward",
    "macspoofchk",
    "tuning",
    "ifb",
)
BY_INTERFACE = frozenset((SPOOF_CHECK, TUNING))  # Named after container and ifname, whatever the network.
BEFORE_LEASE = frozenset((PORTS, FORWARD))  # These would serve the address's next holder.
EVERYTHING = BY_INTERFACE | BEFORE_LEASE | {MASQUERADE, IFB}

MASQUERADE_PREFIX, DNAT_PREFIX = "CNI-", "CNI-DN-"
DEFAULT_TUNING_DIR = "/run/cni/tuning"


@value
class Owner:
    """`ifname` is None for an owner known from its marks alone, whose `container_id` may be cut short."""

    network: str
    container_id: str
    ifname: str | None
    digest: str
    ips: frozenset[str]
    kinds: frozenset[str]
    # Another attachment has the same marks, so only what names one of `ips` is this one's.
    shared: bool = False
    tuning_dir: str = DEFAULT_TUNING_DIR

    @property
    def masquerade_chain(self) -> str:
        return MASQUERADE_PREFIX + self.digest[:24]

    @property
    def dnat_chain(self) -> str:
        return DNAT_PREFIX + self.digest[:21]

    @property
    def nat_chains(self) -> list[str]:
        chains = ((MASQUERADE, self.masquerade_chain), (PORTS, self.dnat_chain))
        return [chain for kind, chain in chains if kind in self.kinds]

    @property
    def goes_by_address(self) -> bool:
        # A comment that is cut inside the network's name says nothing about the container.
        return self.shared or (len(self.network) > 240 and bool(self.ips))

    def wrote(self, comment: str) -> bool:
        """Whether an iptables comment is this owner's. Those past 255 characters are cut."""
        full = f'name: "{self.network}" id: "{self.container_id}"'
        dnat = f"dnat {full}"
        return comment in (full[:255], dnat, dnat[:253] + "..")


def rule_digest(network: str, container_id: str) -> str:
    """There is no separator, so ("net1", "23") and ("net", "123") get the same names."""
    return sha512(network + container_id)


def ifb_name(digest: str) -> str:
    return "bwp" + digest[:12]
