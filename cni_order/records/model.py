"""What is remembered about an attachment.

A record is written before the first delegate runs, as `adding`. It becomes `attached` when the ADD has worked, and
`deleting` when a teardown begins. The addresses, host ports and reservations that it holds are its *claims*, by which
the store finds it.
"""

from __future__ import annotations

from ..config.chains import Chain
from ..config.portmappings import port_name
from ..spec.document import Json, objects
from ..spec.parameters import Attachment
from ..spec.results import Result
from ..spec.value import replace, value

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .link import LinkPlan

ADDING, ATTACHED, DELETING = "adding", "attached", "deleting"


def reservation_name(reserved: str) -> str:
    """The name under which a workload's reserved address or MAC is claimed."""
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
    primary: str | None = None  # The name of the primary interface.
    reason: str = ""  # Why that one was chosen.
    link: LinkPlan | None = None
    failure: str = ""  # Why its last teardown failed.
    reserved: tuple[str, ...] = ()  # The addresses and the MAC of its workload's entry.
    lost_leases: tuple[str, ...] = ()  # The interfaces whose address the DHCP server no longer gives them.
    # Work that a repair has begun and not finished, each as the names of the interfaces that it concerns.
    remaking: tuple[str, ...] = ()  # They are being made again.
    pending_leases: tuple[str, ...] = ()  # dhcp's daemon was asked for their lease, and its answer isn't known.
    expired_leases: tuple[str, ...] = ()  # Their lease has expired, which took their routes.
    seen_ports: tuple[str, ...] = ()  # The host ports that a portmap before us was found to map, each as `tcp-8080`.
    cache: str = ""  # The entry of the runtime's cache that it was read from. Such a one is never saved.

    @property
    def chained(self) -> bool:
        """Whether it was added in chained mode: other plugins made its interface, and it has no delegates."""
        return not any(chain.delegates for chain in self.chains)

    @property
    def seniority(self) -> tuple[float, float]:
        """A key that sorts one boot's records from the oldest. One with no uptime is from before the upgrade."""
        return self.created_uptime or 0, self.created

    @property
    def started_chains(self) -> tuple[Chain, ...]:
        """Its chains, cut off after the last delegate that its ADD may have started.

        Progress is saved before each delegate, so at most one more than are known to have worked was started.
        """
        for number, chain in enumerate(self.chains):
            if chain.added < len(chain.delegates):
                return (*self.chains[:number], replace(chain, delegates=chain.delegates[: chain.added + 1]))
        return self.chains

    @property
    def ips(self) -> frozenset[str]:
        """The addresses of all its chains."""
        return frozenset(ip for chain in self.chains for ip in chain.ips)

    @property
    def port_mappings(self) -> list[Json]:
        """The port mappings of its delegates, or else those that the runtime offered to the plugins before us."""
        mappings = [mapping for chain in self.chains for mapping in chain.port_mappings]
        if not mappings and any(chain.inherited for chain in self.chains):
            return objects(self.config, "runtimeConfig", "portMappings")
        return mappings

    @property
    def ports(self) -> frozenset[str]:
        """Its host ports, each as `tcp-8080`."""
        return frozenset(filter(None, map(port_name, self.port_mappings))).union(self.seen_ports)

    @property
    def reservations(self) -> frozenset[str]:
        """The names under which its reserved addresses and MAC are claimed.

        Those claims stand from before its first delegate until its lease is free, so a successor always finds it.
        """
        return frozenset(map(reservation_name, self.reserved))

    @property
    def claims(self) -> frozenset[str]:
        """All the names that it claims in the store: addresses, host ports and reservations."""
        return self.ips | self.ports | self.reservations

    @property
    def ifnames(self) -> list[str]:
        """The names of its interfaces in the container, the host link's included."""
        names = [chain.ifname for chain in self.chains]
        if self.link:
            names.append(self.link.ifname)
        return names

    @property
    def primary_ip(self) -> str | None:
        """The first address of its result, if that is on the primary interface."""
        if not self.result or not self.result.addresses:
            return None
        first = self.result.addresses[0]
        return first.cidr.ip if first.interface[0] == self.primary else None
