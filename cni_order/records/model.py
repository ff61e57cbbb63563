"""What is remembered about an attachment."""

from __future__ import annotations

from ..config.chains import Chain
from ..spec.document import Json, get, objects
from ..spec.parameters import Attachment
from ..spec.results import Result
from ..spec.value import replace, value

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .link import LinkPlan

ADDING, ATTACHED, DELETING = "adding", "attached", "deleting"


def port_name(mapping: Json) -> str | None:
    protocol, port = str(get(mapping, "protocol") or "tcp").lower(), get(mapping, "hostPort")
    return f"{protocol}-{port}" if protocol in ("tcp", "udp", "sctp") and type(port) is int and port > 0 else None


def reservation_name(reserved: str) -> str:
    return f"reserved-{reserved}"


@value
class Origin:
    """The container's netns, and where the ADD saw it from. A namespace is known by inode and cookie."""

    path: str
    boot_id: str
    netns: tuple[int, int | None] | None
    host_netns: tuple[int, int | None]
    mount_ns: tuple[int, int | None]
    pid_ns: int | None


@value
class Record:
    """Enough to undo an ADD, wherever it stopped, without the conflist."""

    attachment: Attachment
    state: str
    created: float
    origin: Origin
    cni_path: tuple[str, ...]
    cni_args: str
    config: Json
    timeout: float
    chains: tuple[Chain, ...]
    # The index and MAC of each interface, by name: in the container, and on the host.
    inside: dict[str, tuple[int, str]]
    outside: dict[str, tuple[int, str]]
    finished: float | None = None  # When the ADD ended, if it did.
    # The host's uptime when the ADD began and ended. Records of earlier releases lack them, as do cache entries.
    created_uptime: float | None = None
    finished_uptime: float | None = None
    result: Result | None = None
    primary: str | None = None
    reason: str = ""
    link: LinkPlan | None = None
    failure: str = ""  # Why its last teardown failed.
    reserved: tuple[str, ...] = ()  # The addresses and the MAC of its workload's entry.
    lost_leases: tuple[str, ...] = ()  # The interfaces whose address the DHCP server no longer gives them.
    seen_ports: tuple[str, ...] = ()  # The host ports that a portmap before us was found to map, each as `tcp-8080`.
    cache: str = ""  # The entry of the runtime's cache that it was read from. Such a one is never saved.

    @property
    def chained(self) -> bool:
        return not any(chain.delegates for chain in self.chains)

    @property
    def seniority(self) -> tuple[float, float]:
        """Sorts the records of one boot from the oldest. One that has no uptime is from before the upgrade."""
        return self.created_uptime or 0, self.created

    @property
    def started_chains(self) -> tuple[Chain, ...]:
        """Progress is saved before each delegate, so at most one more than are known to have worked was started."""
        for number, chain in enumerate(self.chains):
            if chain.added < len(chain.delegates):
                return (*self.chains[:number], replace(chain, delegates=chain.delegates[: chain.added + 1]))
        return self.chains

    @property
    def ips(self) -> frozenset[str]:
        return frozenset(ip for chain in self.chains for ip in chain.ips)

    @property
    def port_mappings(self) -> list[Json]:
        """Those of its delegates, and those that the plugins before us were offered as we were."""
        offered = objects(self.config, "runtimeConfig", "portMappings") if any(c.inherited for c in self.chains) else []
        return [mapping for chain in self.chains for mapping in chain.port_mappings] or offered

    @property
    def ports(self) -> frozenset[str]:
        """Its host ports, each as `tcp-8080`."""
        return frozenset(filter(None, map(port_name, self.port_mappings))).union(self.seen_ports)

    @property
    def reservations(self) -> frozenset[str]:
        """Their claims stand from before its first delegate until its lease is free, so a successor always finds it."""
        return frozenset(map(reservation_name, self.reserved))

    @property
    def claims(self) -> frozenset[str]:
        return self.ips | self.ports | self.reservations

    @property
    def ifnames(self) -> list[str]:
        return [chain.ifname for chain in self.chains] + ([self.link.ifname] if self.link else [])

    @property
    def primary_ip(self) -> str | None:
        first = self.result.addresses[0] if self.result and self.result.addresses else None
        return first.cidr.ip if first and first.interface[0] == self.primary else None
