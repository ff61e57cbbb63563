"""What a host link consists of: its names, and the routes of each end. Pure."""

from __future__ import annotations

from collections.abc import Iterable

from ..records.link import LinkPlan
from ..spec.addresses import Cidr
from ..spec.parameters import Attachment

PREFIX = "cnio-"
MARK = "cni-order "

# Destination, source and gateway.
PlannedRoute = tuple[Cidr, Cidr, Cidr | None]


class Names:
    """Everything here follows from the attachment, so a link can be removed even if its record is lost."""

    def __init__(self, attachment: Attachment) -> None:
        digest = attachment.digest
        self.host_end = PREFIX + digest[:10]
        # Explicit, because systemd rewrites generated MACs, which would break the permanent neighbours.
        self.host_mac = (b"\x02" + bytes.fromhex(digest[10:20])).hex(":")
        self.container_mac = (b"\x06" + bytes.fromhex(digest[10:20])).hex(":")
        self.input_chain = f"CNI-ORDER-I-{digest[:16]}"
        self.forward_chain = f"CNI-ORDER-F-{digest[:16]}"
        self.chains = (self.input_chain, self.forward_chain)
        # The link's alias and its rules' comment. The kernel counts the final NUL against its 255 bytes.
        self.mark = f"{MARK}{attachment}".encode()[:254].decode(errors="ignore")


def of_family(cidrs: Iterable[Cidr], version: int) -> list[Cidr]:
    return [cidr for cidr in cidrs if cidr.version == version]


def host_routes(plan: LinkPlan, fixed: Cidr) -> list[PlannedRoute]:
    return [(address, fixed, None) for address in of_family(plan.container, fixed.version)]


def container_routes(plan: LinkPlan, fixed: Cidr) -> list[PlannedRoute]:
    source = of_family(plan.container, fixed.version)[0]
    beyond = dict.fromkeys(of_family((*plan.host, *plan.routes), fixed.version))
    return [(fixed, source, None), *((cidr, source, fixed) for cidr in beyond if cidr != fixed)]


def host_sysctls(plan: LinkPlan) -> dict[str, str]:
    """Settings of the host end alone, by family and name."""
    settings = {"ipv6/addr_gen_mode": "1", "ipv6/accept_ra": "0"}
    # Without an IPv6 primary we write no IPv6 rules, so the link must not carry it.
    settings["ipv6/disable_ipv6"] = "0" if of_family(plan.fixed, 6) else "1"
    if plan.maps_ports:  # So that a host port answers on 127.0.0.1 too.
        settings["ipv4/route_localnet"] = "1"
    return settings


def container_sysctls(plan: LinkPlan) -> dict[str, str]:
    settings = {"ipv6/addr_gen_mode": "1", "ipv6/accept_ra": "0"}
    return {**settings, "ipv6/disable_ipv6": "0"} if of_family(plan.fixed, 6) else settings
