"""Ports as `hostLink` spells them: ranges in `allow`, and a port with its destination in `services`."""

from __future__ import annotations

from ..spec.addresses import Cidr
from ..spec.document import describe
from ..spec.value import comparable

ANY_PORT = "any"
ALLOW_FORMS = '"8500/tcp", "53/udp", "20000-32000/tcp" or "icmp", with ports from 1 to 65535'
RESOLVED_STUBS = ("127.0.0.53", "127.0.0.54")  # systemd-resolved binds these to the device lo.
RESOLVED_REMEDY = (
    "For systemd-resolved, set DNSStubListenerExtra=127.0.0.1:5300 in resolved.conf, and use that address."
)


@comparable
class Service:
    """A port at the link's fixed address, and where the host sends it."""

    port: int
    protocol: str
    target: Cidr
    target_port: int

    @property
    def offered(self) -> str:
        """The port that the container connects to, as `8500/tcp`."""
        return f"{self.port}/{self.protocol}"

    @property
    def destination(self) -> str:
        """Where the host sends it, as `127.0.0.1:8500` or `[fd00::1]:8500`."""
        address = self.target.ip if self.target.version == 4 else f"[{self.target.ip}]"
        return f"{address}:{self.target_port}"

    @property
    def on_loopback(self) -> bool:
        """Whether the destination is in 127.0.0.0/8."""
        return self.target.version == 4 and self.target.packed[0] == 127


def _parse_port(text: str) -> int | None:
    """The text as a number from 1 to 65535, or None if it is anything else."""
    if text.isascii() and text.isdigit() and len(text) <= 5 and 1 <= int(text) <= 65535:
        return int(text)
    return None


def port_range(entry: str) -> tuple[str, int, int] | None:
    """The protocol and the first and last port of `80/tcp` or `80-90/tcp`, or None for any other text."""
    ports, _, protocol = entry.lower().partition("/")
    low, dash, high = ports.partition("-")
    first = _parse_port(low)
    last = _parse_port(high) if dash else first
    if protocol in ("tcp", "udp") and first and last and first <= last:
        return protocol, first, last
    return None


def normal_allow_entry(text: str) -> str | None:
    """An entry of `allow` in its one normal spelling, as `80/tcp` for `080-80/TCP`. None if it is invalid."""
    if text.lower() == "icmp":
        return "icmp"
    if not (ports := port_range(text)):
        return None
    protocol, first, last = ports
    return f"{first}/{protocol}" if first == last else f"{first}-{last}/{protocol}"


def read_service(offered: str, destination: object) -> Service:
    """Parse one key of `services` and its value. Raises ValueError, with a reason that is meant for the operator."""
    ports = port_range(offered)
    if not ports or "-" in offered:
        raise ValueError(f'the key {describe(offered)} must be one port, like "8500/tcp" or "53/udp"')
    if not (target := _parse_destination(destination)):
        raise ValueError(f'{describe(destination)} must be like "127.0.0.1:8500" or "[fd00::1]:8500"')
    protocol, port, _ = ports
    return Service(port, protocol, *target)


def _parse_destination(destination: object) -> tuple[Cidr, int] | None:
    """The address and port of `127.0.0.1:8500` or `[fd00::1]:8500`, or None for anything else."""
    if not isinstance(destination, str):
        return None
    host, _, port_text = destination.rpartition(":")
    bracketed = host.startswith("[") and host.endswith("]")
    try:
        address = Cidr.host(host[1:-1] if bracketed else host)
    except ValueError:
        return None
    port = _parse_port(port_text)
    if not port or bracketed != (address.version == 6):
        return None
    return address, port
