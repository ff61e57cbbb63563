"""The node's network namespaces, found through mounts, threads and open files, and the addresses in use in them."""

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
from .netns import OPEN_FLAGS, Netns, mount_namespace, namespace_of
from .process import environment_of
from .rtnetlink import Rtnetlink

_FIRST_PID_NAMESPACE = 0xEFFFFFFC
_FIRST_NAMESPACE_INODE = 0xE0000000
_LO = 1


def sees_all_processes() -> bool:
    return namespace_of("pid") == _FIRST_PID_NAMESPACE


class Census:
    """One walk of /proc. Make a new one to look again."""

    def __init__(self, host: Netns) -> None:
        self._host = host
        self._paths: dict[int, list[str]] = {}  # The ways to each netns, by inode number.
        self._mounted: dict[int, dict[str, int]] = {}  # The mount namespaces that have it, by a thread of each.
        self._inhabitants: dict[int, dict[str, str]] = {}  # The processes in each, with a thread that is there.
        self._openers: dict[int, set[str]] = {}  # The processes that have it open,
        self._visitors: dict[int, set[str]] = {}  # and apart from those, the ones that are cni-order.
        self._views: set[tuple[int, str]] = set()
        self._mount_namespaces: set[tuple[int, int | None]] = set()
        self.unread: list[str] = []  # What couldn't be read, and so may hold any netns.
        self.closed: set[int] = set()  # Namespaces that are there, but can't be opened.
        self._forbidden: list[str] = []
        for pid in sorted(filter(str.isdigit, os.listdir("/proc")), key=int):
            with self._reading(pid):
                self._process(pid)
        if self._forbidden:
            self._place_forbidden()

    def _process(self, pid: str) -> None:
        before = len(self._forbidden)
        for thread in os.listdir(f"/proc/{pid}/task"):
            with self._reading(pid):
                self._thread(f"{pid}/task/{thread}")
        for fd in os.listdir(f"/proc/{pid}/fd") if len(self._forbidden) == before else ():
            with self._reading(pid):
                self._open_file(pid, fd)

    @contextmanager
    def _reading(self, pid: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            # A process that is exiting holds nothing, and answers in any of these ways.
            if error.errno not in (errno.ENOENT, errno.ESRCH, errno.EINVAL) and not _is_exiting(pid):
                self.unread.append(f"{error.filename or '/proc/' + pid}: {error.strerror}")

    def _thread(self, thread: str) -> None:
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
            for inode, target in _mounts(thread):
                self._paths.setdefault(inode, []).append(f"/proc/{thread}/root{target}")
                self._mounted.setdefault(inode, {})[thread] = view[0]
            self._views.add(view)
            self._mount_namespaces.add(mount_namespace(thread))

    def _place_forbidden(self) -> None:
        """A process with more privileges than ours, often init, shows its mounts but not its netns or its files.

        Each netns has files of its own in /proc, so those say whether it shares one with a process that we can see.
        """
        seen = set()
        for thread in (next(iter(inside.values())) for inside in self._inhabitants.values()):
            with suppress(OSError):
                seen.add(os.stat(f"/proc/{thread}/net/dev").st_ino)
        for thread in self._forbidden:
            with self._reading(thread):
                if os.stat(f"/proc/{thread}/net/dev").st_ino not in seen and not _is_exiting(thread):
                    self.unread.append(f"/proc/{thread}/ns/net: Permission denied")

    def _open_file(self, pid: str, fd: str) -> None:
        path = f"/proc/{pid}/fd/{fd}"
        if os.readlink(path).startswith(("socket:", "pipe:", "anon_inode:", "/dev/")):
            return
        # Asking the file itself could hang on a network file system, so rule out what can be ruled out first.
        with open(f"/proc/{pid}/fdinfo/{fd}", "rb", buffering=0) as file:
            info = dict(line.split(b":\t", 1) for line in file.read(200).split(b"\n")[:4] if b":\t" in line)
        if int(info.get(b"ino", _FIRST_NAMESPACE_INODE)) >> 29 != _FIRST_NAMESPACE_INODE >> 29:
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
        """Whether it has seen all that a process in these namespaces could."""
        return mount_ns in self._mount_namespaces and (pid_ns == namespace_of("pid") or sees_all_processes())

    def is_held(self, inode: int) -> bool:
        """Whether anything but dhcp's daemon keeps a netns."""
        holders = {*self._inhabitants.get(inode, ()), *self._openers.get(inode, ())}
        return self.is_mounted(inode) or not all(map(self._is_daemon, holders))

    def lacks_daemon(self, inode: int) -> bool:
        """Whether dhcp's daemon provably doesn't hold a netns."""
        if any(map(self._is_daemon, {*self._inhabitants.get(inode, ()), *self._openers.get(inode, ())})):
            return False
        return sees_all_processes() or any(map(self._is_daemon, self._inhabitants.get(self._host.inode, ())))

    def is_mounted(self, inode: int) -> bool:
        return inode in self._mounted

    def task(self, inode: int) -> str | None:
        """In words, a process in a netns that would lose by losing its network."""
        for pid, thread in self._inhabitants.get(inode, {}).items():  # Its main thread may have ended.
            argv = _arguments(thread)
            harmless = is_pause(argv) or self._is_daemon(pid) or pid in self._visitors.get(inode, ())
            if not harmless and (argv[0] or not _is_exiting(thread)):
                return f"{os.path.basename(argv[0])[:64] or 'a program'}, process {pid}"
        return None

    def _is_daemon(self, pid: str) -> bool:
        """Unlike a container's own, the host's has a thread on the host."""
        return pid in self._inhabitants.get(self._host.inode, ()) and is_dhcp_daemon(_arguments(pid))

    def open(self, inode: int) -> Netns | None:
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
                self.closed |= {inode} & {mounted for mounted, _ in _mounts(thread)}
        return None

    def uses(self) -> dict[str, set[Use]]:
        """Where each address is. A netns that can't be read may have any, so that is an error."""
        if self.interfaces.unread:
            raise CniError(IO_FAILURE, self.interfaces.unread[0])
        return self.interfaces.uses

    @cached_property
    def interfaces(self) -> Interfaces:
        own = mount_namespace()[0]
        namespaces = filter(None, (self.open(inode) for inode in self._paths if inode != self._host.inode))
        found = Interfaces(
            self._host,
            ((one, own in self._mounted.get(one.inode, {}).values(), self.is_held(one.inode)) for one in namespaces),
        )
        found.gaps += [f"can't read {what}" for what in self.unread]
        return found


def settled_census(host: Netns) -> Census:
    """A netns that has just been destroyed keeps its interfaces for a moment, and they look like a hidden one's."""
    if not (census := Census(host)).interfaces.gaps:
        return census
    time.sleep(0.3)
    return Census(host)


def containers_in_calls(host: Netns, plugins: Iterable[str]) -> set[str]:
    """The IDs that these plugins are running for on this host. No other's environment is read, since that can hang.

    To walk thousands of processes takes as long as a plugin's DEL. So those that have started meanwhile are looked at
    in a second, short walk, which makes the answer fresh when it is given.
    """
    names = {os.fsencode(plugin)[:15] + b"\n" for plugin in plugins}
    found: set[str] = set()
    seen: set[str] = set()
    for _ in range(2):
        pids = [name for name in os.listdir("/proc") if name.isdigit() and name not in seen]
        seen.update(pids)
        for pid in pids:
            with suppress(OSError, KeyError), open(f"/proc/{pid}/comm", "rb", buffering=0) as file:
                # Some of a plugin's threads may be in the container's netns.
                threads = os.listdir(f"/proc/{pid}/task") if file.read(32) in names else ()
                if any(namespace_of("net", f"{pid}/task/{thread}") == host.inode for thread in threads):
                    found.add(os.fsdecode(environment_of(pid)[b"CNI_CONTAINERID"]))
    return found


def _mounts(thread: str) -> list[tuple[int, str]]:
    with open(f"/proc/{thread}/mountinfo", "rb") as file:
        lines = [line.split(b" ") for line in file if b" - nsfs " in line]
    return [(_inode(words[3].decode()), _unescape(words[4])) for words in lines if words[3].startswith(b"net:[")]


def _arguments(pid: str) -> list[str]:
    """One that is empty, if the process has gone or is the kernel's."""
    with suppress(OSError), open(f"/proc/{pid}/cmdline", "rb") as file:
        return os.fsdecode(file.read(4096)).removesuffix("\0").split("\0")
    return [""]


def _inode(link: str) -> int:
    return int(link.partition("[")[2].partition("]")[0])


def _unescape(path: bytes) -> str:
    for code in (b"040", b"011", b"012", b"134"):
        path = path.replace(b"\\" + code, bytes([int(code, 8)]))
    return os.fsdecode(path)


def _is_exiting(pid: str) -> bool:
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            return bool(int(file.read().rpartition(b")")[2].split()[6]) & 0x4)  # PF_EXITING
    except OSError as error:
        return error.errno in (errno.ENOENT, errno.ESRCH)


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
        found = usable_addresses(netlink)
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


def usable_addresses(netlink: Rtnetlink) -> list[tuple[str, int]]:
    """Those that a container can be given, each with its interface's index."""
    found = ((one.ip, index) for index, one in netlink.addresses() if not (one.version == 6 and one.is_link_local))
    return [(ip, index) for ip, index in found if ip not in ("127.0.0.1", "::1")]
