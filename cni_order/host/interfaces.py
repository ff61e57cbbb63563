"""The interfaces and addresses that the census finds, and the signs on the host of those that it doesn't."""

from __future__ import annotations

from collections.abc import Iterable

from ..spec.errors import CniError, as_cni_error
from .netns import Netns
from .rtnetlink import Rtnetlink

# Where an address is: the inode and cookie of its netns, and the index of its interface.
Use = tuple[tuple[int, int | None], int]
_LO = 1


class Interfaces:
    """Only this host's containers count. One whose interfaces all lead to another netns has its own host there."""

    def __init__(self, host: Netns, namespaces: Iterable[tuple[Netns, bool, bool]]) -> None:
        """Each netns comes with whether it is mounted where we are, and whether it is alive."""
        self.uses: dict[str, set[Use]] = {}
        self.kinds: dict[str, str] = {}  # The kind of interface that has each address.
        self.gaps: list[str] = []  # Why there may be containers that weren't seen.
        self.unread: list[str] = []  # Those of the gaps that are failed reads.
        self._peers: set[int] = set()
        netlink = Rtnetlink(host)
        links = {link.index: link for link in netlink.links("")}
        self._macs = {link.mac for link in links.values()}
        listed = macs_on_masters(host)
        for netns, mounted_here, alive in namespaces:
            try:
                self._add(host, netns, mounted_here, alive)
            except (CniError, OSError) as error:
                self.unread.append(f"can't read the interfaces of a netns: {as_cni_error(error).msg}")
        self.gaps += self.unread
        for link in links.values():
            if link.kind == "veth" and link.leads_to and link.index not in self._peers and host.index(link.name):
                self.gaps.append(f"the other end of {link.name} can't be seen")
        for mac in sorted(listed.keys() & macs_on_masters(host).keys() - self._macs):
            self.gaps.append(f"{host.name(listed[mac])} has an interface, {mac}, that can't be seen")

    def _add(self, host: Netns, netns: Netns, mounted_here: bool, alive: bool) -> None:
        netlink = Rtnetlink(netns)
        links = {link.index: link for link in netlink.links("")}
        host_id = netlink.id_of(host)  # Listing the links is what makes the kernel number the namespaces.
        ours = {link: link.leads_to[1] for link in links.values() if link.leads_to and link.leads_to[0] == host_id}
        if not ours and not mounted_here and any(link.leads_to for link in links.values()):
            return
        self._peers.update(ours.values())
        self._macs |= {link.mac for link in links.values()}
        if not alive:
            return
        found = addresses(netlink)
        for ip, index in found:
            self.uses.setdefault(ip, set()).add(((netns.inode, netns.cookie), index))
            self.kinds.setdefault(ip, links[index].kind if index in links else "")
        if all(index == _LO for _, index in found):  # A sandbox such as gVisor takes the addresses for itself.
            self.gaps += [f"a container's {link.name} is up and has no address" for link in ours if link.up]


def macs_on_masters(host: Netns) -> dict[str, int]:
    """Those of the macvlans that are up, each with its master's index."""
    found = Rtnetlink(host).extra_macs()
    masters = {index for index in {index for index, _ in found} if lists_its_macvlans(host, host.name(index) or "lo")}
    return {mac: index for index, mac in found if index in masters}


def lists_its_macvlans(host: Netns, master: str) -> bool:
    """A vxlan lists other machines' MACs instead."""
    link = Rtnetlink(host).link(master)
    return not link or link.kind != "vxlan"


def addresses(netlink: Rtnetlink) -> list[tuple[str, int]]:
    """Those that a container can be given, each with its interface's index."""
    found = ((one.ip, index) for index, one in netlink.addresses() if not (one.version == 6 and one.is_link_local))
    return [(ip, index) for ip, index in found if ip not in ("127.0.0.1", "::1")]
