"""Finding all of the node's network namespaces, and who holds each.

A netns lives for as long as it is mounted somewhere, a thread is in it, or a process has it open. A census looks for
all three in /proc, and notes what it couldn't read, since only a complete census proves that a container is gone.
"""

from __future__ import annotations

import errno
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property

from ..known.plugins import is_dhcp_daemon
from ..known.runtimes import is_pause
from ..spec.addresses import Use
from ..spec.errors import IO_FAILURE, CniError, as_cni_error
from .netns import OPEN_FLAGS, Netns, is_in_first, mount_namespace, namespace_of
from .process import environment_of
from .rtnetlink import Rtnetlink

_NAMESPACE_INODES = range(0xE000_0000, 0x1_0000_0000)
_PF_EXITING = 0x4
_LO = 1  # The index of the loopback interface.


def sees_all_processes() -> bool:
    """Whether we run in the machine's first PID namespace, so that /proc shows every process."""
    return is_in_first("pid")


class Census:
    """The network namespaces that one walk of /proc found, each known by its inode number. Make a new one to look
    again.
    """

    def __init__(self, host: Netns) -> None:
        """Walk /proc now, and note each network namespace that a process is in, has open or has mounted."""
        self._host = host
        self._paths: dict[int, list[str]] = {}  # The ways to each netns, by inode number.
        self._mounted: dict[int, dict[str, int]] = {}  # The mount namespaces that have it, by a thread of each.
        self._inhabitants: dict[int, dict[str, str]] = {}  # The processes in each, with a thread that is there.
        self._openers: dict[int, set[str]] = {}  # The processes that have it open, other than cni-order.
        self._visitors: dict[int, set[str]] = {}  # The cni-order processes that have it open.
        self._views: set[tuple[int, str]] = set()  # Each mount namespace and root folder whose mounts were read.
        self._mount_namespaces: set[tuple[int, int | None]] = set()
        self._kept_mount_namespaces: set[int] = set()  # Those that are mounted or open, and so need no process.
        self.unread: list[str] = []  # What couldn't be read, and so may hold any netns.
        self.closed: set[int] = set()  # Namespaces that are there, but can't be opened.
        self._forbidden: list[str] = []  # The threads whose namespaces we may not look at.
        for pid in sorted(filter(str.isdigit, os.listdir("/proc")), key=int):
            with self._reading(pid):
                self._read_process(pid)
        if self._forbidden:
            self._account_for_forbidden()

    def _read_process(self, pid: str) -> None:
        """Note the namespaces that a process's threads are in, see mounted, or have open."""
        forbidden_before = len(self._forbidden)
        for thread in os.listdir(f"/proc/{pid}/task"):
            with self._reading(pid):
                self._read_thread(f"{pid}/task/{thread}")
        if len(self._forbidden) > forbidden_before:  # Then we may not look at its files either.
            return
        for fd in os.listdir(f"/proc/{pid}/fd"):
            with self._reading(pid):
                self._read_descriptor(pid, fd)

    @contextmanager
    def _reading(self, pid: str) -> Iterator[None]:
        """A context for reading about a process. An OSError ends it, and is noted unless the process is exiting."""
        try:
            yield
        except OSError as error:
            # A process that is exiting holds nothing, and answers in any of these ways.
            if error.errno not in (errno.ENOENT, errno.ESRCH, errno.EINVAL) and not _is_exiting(pid):
                self.unread.append(f"{error.filename or '/proc/' + pid}: {error.strerror}")

    def _read_thread(self, thread: str) -> None:
        """Note the netns that a thread is in, and the netns mounts that it sees. `thread` is "PID/task/TID"."""
        path = f"/proc/{thread}/ns/net"
        pid = thread.partition("/")[0]
        view = 0, pid
        try:
            inode = _inode(os.readlink(path))
            self._paths.setdefault(inode, []).append(path)
            self._inhabitants.setdefault(inode, {}).setdefault(pid, thread)
            # A process under chroot is shown only the mounts below its root.
            view = _inode(os.readlink(f"/proc/{thread}/ns/mnt")), os.readlink(f"/proc/{thread}/root")
        except PermissionError:
            self._forbidden.append(thread)
        if view not in self._views:
            for kind, inode, target in _mounts(thread):
                if kind == "net":
                    self._paths.setdefault(inode, []).append(f"/proc/{thread}/root{target}")
                    self._mounted.setdefault(inode, {})[thread] = view[0]
                elif kind == "mnt":
                    self._kept_mount_namespaces.add(inode)
            self._views.add(view)
            self._mount_namespaces.add(mount_namespace(thread))

    def _account_for_forbidden(self) -> None:
        """Note as unread each thread that we may not look at, unless it is in a netns that we have found.

        A process with more privileges than ours, often init, shows its mounts but not its netns or its files. But each
        netns has files of its own in /proc, so those say whether it shares one with a process that we can see.
        """
        seen = set()
        for threads in self._inhabitants.values():
            thread = next(iter(threads.values()))
            with suppress(OSError):
                seen.add(os.stat(f"/proc/{thread}/net/dev").st_ino)
        for thread in self._forbidden:
            with self._reading(thread):
                if os.stat(f"/proc/{thread}/net/dev").st_ino not in seen and not _is_exiting(thread):
                    self.unread.append(f"/proc/{thread}/ns/net: Permission denied")

    def _read_descriptor(self, pid: str, fd: str) -> None:
        """If a process's open file is a namespace, note that the process holds it, or is only a visitor."""
        path = f"/proc/{pid}/fd/{fd}"
        target = os.readlink(path)
        if target.startswith("mnt:["):
            self._kept_mount_namespaces.add(_inode(target))
        if target.startswith(("mnt:[", "socket:", "pipe:", "anon_inode:", "/dev/")):
            return
        # Asking the file itself could hang on a network file system, so rule out what can be ruled out first.
        with open(f"/proc/{pid}/fdinfo/{fd}", "rb", buffering=0) as file:
            info = dict(line.split(b":\t", 1) for line in file.read(200).split(b"\n")[:4] if b":\t" in line)
        if b"ino" in info and int(info[b"ino"]) not in _NAMESPACE_INODES:
            return
        status = os.stat(path)
        if status.st_dev != os.fstat(self._host.fd).st_dev:
            return
        if int(info[b"flags"], 8) & OPEN_FLAGS == OPEN_FLAGS:
            self._visitors.setdefault(status.st_ino, set()).add(pid)
        else:
            self._openers.setdefault(status.st_ino, set()).add(pid)
            self._paths.setdefault(status.st_ino, []).append(path)

    def has_view(self, mount_ns: tuple[int, int | None], pid_ns: int | None) -> bool:
        """Whether this census has seen all that a process in these mount and PID namespaces could see."""
        if pid_ns != namespace_of("pid") and not sees_all_processes():
            return False
        return mount_ns in self._mount_namespaces or self._has_ended(mount_ns)

    def _has_ended(self, mount_ns: tuple[int, int | None]) -> bool:
        """Whether a mount namespace in which no process was found is gone, and so hides nothing.

        The thick Multus runs plugins in its own pod's, which ends when that pod restarts.
        """
        inode, _ = mount_ns
        if any(inode == successor for successor, _ in self._mount_namespaces):  # Its number has passed to another.
            return bool(inode)
        return bool(inode) and inode not in self._kept_mount_namespaces and not self.unread

    def is_held(self, inode: int) -> bool:
        """Whether a netns is kept alive by a mount, or by any process other than dhcp's daemon."""
        return self.is_mounted(inode) or not all(map(self._is_daemon, self._holders(inode)))

    def _holders(self, inode: int) -> set[str]:
        """The PIDs of the processes that are in a netns, or that have it open and aren't cni-order."""
        return {*self._inhabitants.get(inode, ()), *self._openers.get(inode, ())}

    def lacks_daemon(self, inode: int) -> bool:
        """Whether dhcp's daemon provably doesn't hold a netns."""
        if any(map(self._is_daemon, self._holders(inode))):
            return False
        return sees_all_processes() or any(map(self._is_daemon, self._inhabitants.get(self._host.inode, ())))

    def is_mounted(self, inode: int) -> bool:
        """Whether a netns is mounted in any mount namespace that we have seen."""
        return inode in self._mounted

    def task(self, inode: int) -> str | None:
        """The name and PID of a process in a netns that would suffer from losing its network, in words, or None.

        A pause container, dhcp's daemon, cni-order and a process that is exiting don't count.
        """
        for pid, thread in self._inhabitants.get(inode, {}).items():  # Its main thread may have ended.
            argv = _arguments(thread)
            harmless = is_pause(argv) or self._is_daemon(pid) or pid in self._visitors.get(inode, ())
            if not harmless and (argv[0] or not _is_exiting(thread)):
                return f"{os.path.basename(argv[0])[:64] or 'a program'}, process {pid}"
        return None

    def _is_daemon(self, pid: str) -> bool:
        """Whether a process is the host's dhcp daemon. Unlike a container's own, that has a thread on the host."""
        return pid in self._inhabitants.get(self._host.inode, ()) and is_dhcp_daemon(_arguments(pid))

    def open(self, inode: int) -> Netns | None:
        """Open a netns by any path that led to it. If none works, return None, and note in `closed` if it lives."""
        for path in self._paths.get(inode, ()):
            try:
                netns = Netns.open(path)
            except CniError:
                self.closed.add(inode)
                continue
            if netns and netns.inode == inode:
                netns.path = netns.held_path  # The process that led us here may end at any time.
                self.closed.discard(inode)
                return netns
        for thread in self._mounted.get(inode, ()):  # A mount that is still there is covered by another.
            with suppress(OSError):
                if any(mounted == inode for _, mounted, _ in _mounts(thread)):
                    self.closed.add(inode)
        return None

    def uses(self) -> dict[str, set[Use]]:
        """For each IP address of a container, where it is in use.

        Raises CniError if a netns can't be read, since that may have any address.
        """
        if self.interfaces.unread:
            raise CniError(IO_FAILURE, self.interfaces.unread[0])
        return self.interfaces.uses

    @cached_property
    def interfaces(self) -> Interfaces:
        """The interfaces and addresses in the namespaces that were found, read when first asked for."""
        interfaces = Interfaces(self._host, self._open_all())
        interfaces.gaps += [f"can't read {what}" for what in self.unread]
        return interfaces

    def _open_all(self) -> Iterator[tuple[Netns, bool, bool]]:
        """Open each netns but the host's in turn, with whether it is mounted where we are, and whether it is held."""
        our_mounts, _ = mount_namespace()
        for inode in self._paths:
            if inode != self._host.inode and (netns := self.open(inode)):
                yield netns, our_mounts in self._mounted.get(inode, {}).values(), self.is_held(inode)


def settled_census(host: Netns) -> Census:
    """A census, which is taken again after a short pause if the first has gaps.

    A netns that has just been destroyed keeps its interfaces for a moment, and they look like a hidden one's.
    """
    census = Census(host)
    if not census.interfaces.gaps:
        return census
    time.sleep(0.3)
    return Census(host)


def containers_in_calls(host: Netns, plugins: Iterable[str]) -> set[str]:
    """The IDs of the containers that a plugin with one of these names is now running for on this host.

    No other process's environment is read, since that can hang. To walk thousands of processes takes as long as a
    plugin's DEL, so those that have started meanwhile are looked at in a second, short walk, which makes the answer
    fresh when it is given.
    """
    names = {os.fsencode(plugin)[:15] + b"\n" for plugin in plugins}  # As /proc/PID/comm has them.
    container_ids: set[str] = set()
    seen: set[str] = set()
    for _ in range(2):
        pids = [name for name in os.listdir("/proc") if name.isdigit() and name not in seen]
        seen.update(pids)
        for pid in pids:
            with suppress(OSError, KeyError), open(f"/proc/{pid}/comm", "rb", buffering=0) as file:
                if file.read(32) not in names:
                    continue
                threads = os.listdir(f"/proc/{pid}/task")  # Some of them may be in the container's netns.
                if any(namespace_of("net", f"{pid}/task/{thread}") == host.inode for thread in threads):
                    container_ids.add(os.fsdecode(environment_of(pid)[b"CNI_CONTAINERID"]))
    return container_ids


def _mounts(thread: str) -> list[tuple[str, int, str]]:
    """The kind, such as "net", the inode number and the mount point of each namespace that a thread sees mounted."""
    with open(f"/proc/{thread}/mountinfo", "rb") as file:
        lines = [line.split(b" ") for line in file if b" - nsfs " in line]
    names_and_targets = ((words[3].decode(), _unescape(words[4])) for words in lines if b":[" in words[3])
    return [(name.partition(":")[0], _inode(name), target) for name, target in names_and_targets]


def _arguments(pid: str) -> list[str]:
    """A process's command line. It is one empty string if the process has gone or is the kernel's."""
    with suppress(OSError), open(f"/proc/{pid}/cmdline", "rb") as file:
        return os.fsdecode(file.read(4096)).removesuffix("\0").split("\0")
    return [""]


def _inode(link: str) -> int:
    """The inode number in a namespace's name, such as "net:[4026531840]"."""
    return int(link.partition("[")[2].partition("]")[0])


def _unescape(path: bytes) -> str:
    """A path from mountinfo, with its octal escapes undone."""
    for code in (b"040", b"011", b"012", b"134"):
        path = path.replace(b"\\" + code, bytes([int(code, 8)]))
    return os.fsdecode(path)


def _is_exiting(pid: str) -> bool:
    """Whether a process is exiting, or has gone already."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            fields_after_name = file.read().rpartition(b")")[2].split()
        return bool(int(fields_after_name[6]) & _PF_EXITING)
    except OSError as error:
        return error.errno in (errno.ENOENT, errno.ESRCH)


class Interfaces:
    """The addresses that this host's containers have, and any signs of containers that couldn't be seen.

    A netns whose interfaces all lead to another netns has its own host there, and doesn't count.
    """

    def __init__(self, host: Netns, namespaces: Iterable[tuple[Netns, bool, bool]]) -> None:
        """Read the namespaces, each of which comes with whether it is mounted where we are, and whether it is alive."""
        self.uses: dict[str, set[Use]] = {}
        self.kinds: dict[str, str] = {}  # The kind of interface that has each address.
        self.gaps: list[str] = []  # Why there may be containers that weren't seen.
        self.unread: list[str] = []  # Those of the gaps that are failed reads.
        self._peers: set[int] = set()  # The indexes of the host's links that a container's interface leads to.
        netlink = Rtnetlink(host)
        links = {link.index: link for link in netlink.links("")}
        self._macs = {link.mac for link in links.values()}
        listed = macs_on_masters(host)
        for netns, mounted_here, alive in namespaces:
            try:
                self._add_netns(host, netns, mounted_here, alive)
            except (CniError, OSError) as error:
                self.unread.append(f"can't read the interfaces of a netns: {as_cni_error(error).msg}")
        self.gaps += self.unread
        for link in links.values():
            if link.kind == "veth" and link.leads_to and link.index not in self._peers and host.index(link.name):
                self.gaps.append(f"the other end of {link.name} can't be seen")
        throughout = listed.keys() & macs_on_masters(host).keys()  # Others came or went during the walk.
        for mac in sorted(throughout - self._macs):
            self.gaps.append(f"{host.name(listed[mac])} has an interface, {mac}, that can't be seen")

    def _add_netns(self, host: Netns, netns: Netns, mounted_here: bool, alive: bool) -> None:
        """Note which of the host's links a netns accounts for and, if it is alive, its addresses."""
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
        # A link that has come since the listing may lead to another host. It is as if it had come after the census.
        addresses = [(ip, index) for ip, index in usable_addresses(netlink) if index in links]
        for ip, index in addresses:
            self.uses.setdefault(ip, set()).add(((netns.inode, netns.cookie), index))
            self.kinds.setdefault(ip, links[index].kind)
        if all(index == _LO for _, index in addresses):  # A sandbox such as gVisor takes the addresses for itself.
            self.gaps += [f"a container's {link.name} is up and has no address" for link in ours if link.up]


def macs_on_masters(host: Netns) -> dict[str, int]:
    """The MAC of each macvlan that is up on a master of the host's, with that master's index."""
    extra_macs = Rtnetlink(host).extra_macs()
    indexes = {index for index, _ in extra_macs}
    masters = {index for index in indexes if lists_its_macvlans(host, host.name(index) or "lo")}
    return {mac: index for index, mac in extra_macs if index in masters}


def lists_its_macvlans(host: Netns, master: str) -> bool:
    """Whether the extra MACs that an interface lists are its macvlans'. A vxlan's are other machines'."""
    link = Rtnetlink(host).link(master)
    return not link or link.kind != "vxlan"


def usable_addresses(netlink: Rtnetlink) -> list[tuple[str, int]]:
    """A namespace's IP addresses, except 127.0.0.1, ::1 and IPv6 link-local ones, each with its link's index."""
    return [
        (address.ip, index)
        for index, address in netlink.addresses()
        if address.ip not in ("127.0.0.1", "::1") and not (address.version == 6 and address.is_link_local)
    ]
