"""Reading host-local's leases, as evidence of who holds an address. Only host-local writes them."""

from __future__ import annotations

import os

from ..config.chains import Chain
from ..spec.document import get
from .folders import list_folder

DEFAULT_ROOT = "/var/lib/cni/networks"
LeaseIndexes = dict[str, dict[str, dict[str, str]]]


class Leases:
    """One network's. A lease is a file named after its address, holding a container ID and an ifname."""

    def __init__(self, network: str, root: str = DEFAULT_ROOT) -> None:
        self._root = root
        self._folder = os.path.join(root, network)

    @classmethod
    def of(cls, chain: Chain) -> Leases:
        roots = (get(d.config, "ipam", "dataDir") for d in chain.delegates if d.ipam_type == "host-local")
        usable = (root for root in roots if root and isinstance(root, str) and "\0" not in root)
        return cls(chain.network, next(usable, DEFAULT_ROOT))

    @property
    def in_use(self) -> bool:
        return os.path.isdir(self._folder)

    def holder(self, ip: str) -> tuple[str, str] | None:
        """The container ID and ifname. Very old leases have no ifname."""
        try:
            with open(os.path.join(self._folder, ip), "rb", buffering=0) as file:
                words = file.read(65536).decode(errors="replace").split()
        except OSError as error:
            if isinstance(error, PermissionError):
                raise
            return None
        return (*words, "", "")[0], (*words, "", "")[1]

    def holders_anywhere(self, ip: str) -> set[str]:
        """The IDs of the containers that hold an address, in this network or one beside it."""
        found = (Leases(network, self._root).holder(ip) for network in list_folder(self._root))
        return {holder[0] for holder in found if holder}

    def networks_of(self, container_id: str) -> list[str]:
        """Where a container has leases, in this network or one beside it. This reads every lease of them all."""
        return [network for network in list_folder(self._root) if Leases(network, self._root).held_by(container_id)]

    def all(self) -> dict[str, tuple[str, str]]:
        names = (name for name in list_folder(self._folder) if not name.strip("0123456789abcdef.:"))
        return {ip: holder for ip in names if (holder := self.holder(ip))}

    def held_by(self, container_id: str) -> dict[str, str]:
        """A container's addresses, each with its ifname. This reads every lease of the network."""
        return self.index({}).get(container_id, {})

    def index(self, known: LeaseIndexes) -> dict[str, dict[str, str]]:
        """`held_by` for every container at once. The network is read only if it isn't among those `known`."""
        if self._folder not in known:
            index: dict[str, dict[str, str]] = {}
            for ip, (holder, ifname) in self.all().items():
                index.setdefault(holder, {})[ip] = ifname
            known[self._folder] = index
        return known[self._folder]

    def granted(self, ip: str) -> float:
        """When, or 0 if it has been released."""
        try:
            return os.stat(os.path.join(self._folder, ip)).st_mtime
        except FileNotFoundError:
            return 0

    def granted_since(self, moment: float) -> set[str]:
        """The IDs of containers that got a lease after a moment."""
        return {holder for ip, (holder, _) in self.all().items() if self.granted(ip) > moment}
