"""An open network namespace: who it is and which interfaces it has, and the system calls for namespaces.

These few questions are asked on every call, so they use ioctls, which need no netlink module loaded.
"""

from __future__ import annotations

import _socket
import errno
import fcntl
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, cached_property

from ..spec.errors import INVALID_NETNS, CniError

OWN = "/proc/thread-self/ns/net"
# O_SYNC means nothing for a namespace. By it, one cni-order's census knows that another is only looking.
OPEN_FLAGS = os.O_RDONLY | os.O_NONBLOCK | os.O_SYNC

# <linux/sockios.h>. Each takes a struct ifreq: an interface's name, and then the value that is asked or given.
_SIOCGIFNAME = 0x8910
_SIOCGIFFLAGS = 0x8913
_SIOCGIFMTU = 0x8921
_SIOCGIFHWADDR = 0x8927
_SIOCGIFINDEX = 0x8933
_IFNAMSIZ = 16
_IFREQ_SIZE = 40

# <linux/sched.h> and <linux/mount.h>
CLONE_NEWNS = 0x00020000
CLONE_NEWNET = 0x40000000
MS_BIND = 0x1000
MS_REC = 0x4000
MS_PRIVATE = 0x40000

# <linux/proc_ns.h>: the inode numbers of the namespaces that the machine boots with.
_FIRST_NAMESPACES = {"ipc": 0xEFFFFFFF, "pid": 0xEFFFFFFC}


def abi_numbers(machine: str) -> tuple[int, int, int]:
    """The values of NS_GET_NSTYPE, NS_GET_MNTNS_ID and SO_NETNS_COOKIE on an architecture, as `uname -m` names it."""
    ioc_none, ioc_read = 0, 0x8000_0000  # The bits of an ioctl's number that give its direction.
    if machine.startswith(("ppc", "powerpc", "mips", "sparc", "alpha")):
        ioc_none, ioc_read = 0x2000_0000, 0x4000_0000
    elif machine.startswith("parisc"):
        ioc_read = 0x4000_0000
    cookie = 71
    if machine.startswith("sparc"):
        cookie = 0x50
    elif machine.startswith("parisc"):
        cookie = 0x4045
    return ioc_none | 0xB703, ioc_read | 0x8_B705, cookie


_NS_GET_NSTYPE, _NS_GET_MNTNS_ID, _SO_NETNS_COOKIE = abi_numbers(os.uname().machine)


class Netns:
    """An open network namespace. While this object lives so does the netns, and no other gets its inode number."""

    def __init__(self, path: str, fd: int, own_inode: int | None = None) -> None:
        """Take over the descriptor `fd`, opened at `path`. `own_inode` is that of this thread's netns, if known."""
        self.path = path
        self.fd = fd
        self.inode = os.fstat(fd).st_ino
        self.is_own = self.inode == (own_inode or os.stat(OWN).st_ino)

    def __del__(self) -> None:
        os.close(self.fd)

    @classmethod
    def open(cls, path: str) -> Netns | None:
        """Open the netns at a path. None if the path is empty, missing or not a network namespace."""
        try:
            status = os.stat(path)
            ours = os.stat(OWN)
            if status.st_dev != ours.st_dev:
                return None
            _prepare_to_enter()
            netns = cls(path, os.open(path, OPEN_FLAGS), ours.st_ino)
            if fcntl.ioctl(netns.fd, _NS_GET_NSTYPE) != CLONE_NEWNET:
                return None
            # A file that was opened through a mount keeps `umount` from working, so open it again from inside.
            with suppress(CniError), netns.entered():
                again = cls(path, os.open(OWN, OPEN_FLAGS), ours.st_ino)
                again._socket = _new_socket()  # That spares another visit.
                return again
            return netns
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ESRCH, errno.ENOTTY, errno.ENAMETOOLONG):
                return None
            if error.errno == errno.EACCES and os.geteuid() == 0 and not os.path.lexists(path):
                return None  # /proc/PID/ns/net of a process that is exiting.
            raise CniError(INVALID_NETNS, f"can't open the netns {path}: {error.strerror}") from None

    @classmethod
    def own(cls) -> Netns:
        """Open the netns that this thread is in."""
        return cls(OWN, os.open(OWN, os.O_RDONLY))

    @contextmanager
    def entered(self) -> Iterator[None]:
        """A context in which this thread is inside the namespace. A socket made in there stays in it."""
        if self.is_own:
            yield
            return
        home = os.open(OWN, os.O_RDONLY)
        try:
            _enter_netns(self.fd)
        except OSError as error:
            os.close(home)
            raise CniError(INVALID_NETNS, f"can't enter the netns {self.path}: {error.strerror}") from None
        try:
            yield
        finally:
            _enter_netns(home)
            os.close(home)

    @property
    def held_path(self) -> str:
        """A path under /proc by which other programs can open this netns, for as long as this object lives."""
        return f"/proc/{os.readlink('/proc/self')}/fd/{self.fd}"

    @property
    def usable_path(self) -> str:
        """A path to give a plugin: where this netns was opened if that still leads to it, and else `held_path`."""
        with suppress(OSError):
            if os.path.samestat(os.stat(self.path), os.fstat(self.fd)):
                return self.path
        return self.held_path

    @cached_property
    def _socket(self) -> _socket.socket:
        """A socket inside the namespace, on which to make ioctls."""
        with self.entered():
            return _new_socket()

    @cached_property
    def cookie(self) -> int | None:
        """A number that no other namespace has during this boot. None before Linux 5.14."""
        try:
            return int.from_bytes(self._socket.getsockopt(_socket.SOL_SOCKET, _SO_NETNS_COOKIE, 8), sys.byteorder)
        except OSError as error:
            if error.errno != errno.ENOPROTOOPT:
                raise
            return None

    def names(self) -> list[str]:
        """The names of all interfaces in the namespace."""
        with self.entered():
            return [name for _, name in _socket.if_nameindex()]

    def name(self, index: int) -> str | None:
        """The name of the interface with this index. None if there is none."""
        answer = self._ioctl(_SIOCGIFNAME, bytes(_IFNAMSIZ) + index.to_bytes(4, sys.byteorder))
        return os.fsdecode(answer[:_IFNAMSIZ].partition(b"\0")[0]) if answer else None

    def index(self, name: str) -> int | None:
        """The index of the interface with this name. None if there is none."""
        answer = self._ask_about(_SIOCGIFINDEX, name)
        return int.from_bytes(answer[:4], sys.byteorder) if answer else None

    def identities(self, names: Iterable[str]) -> dict[str, tuple[int, str]]:
        """The index and MAC of each of these interfaces that exists, by its name."""
        return {name: (index, self.mac(name) or "") for name in names if (index := self.index(name))}

    def mtu(self, name: str) -> int | None:
        """The MTU of an interface. None if there is no such interface."""
        answer = self._ask_about(_SIOCGIFMTU, name)
        return int.from_bytes(answer[:4], sys.byteorder) if answer else None

    def flags(self, name: str) -> int | None:
        """The IFF_ flags of an interface. None if there is no such interface."""
        answer = self._ask_about(_SIOCGIFFLAGS, name)
        return int.from_bytes(answer[:2], sys.byteorder) if answer else None

    def mac(self, name: str) -> str | None:
        """The MAC of an interface, with colons. None if there is no such interface."""
        answer = self._ask_about(_SIOCGIFHWADDR, name)
        return answer[2:8].hex(":") if answer else None

    def _ask_about(self, request: int, name: str) -> bytes | None:
        """Make an ioctl about an interface by any of its names, and return the value. None if it doesn't exist."""
        raw = name.encode(errors="surrogateescape")
        if not raw or b"\0" in raw:
            return None
        if len(raw) >= _IFNAMSIZ or b":" in raw:  # An ioctl would cut such an alternative name short.
            from .link_lookup import find_link  # Most calls load netlink later, while their first delegate runs.
            from .netlink import NETLINK_ROUTE, NetlinkSocket

            link = find_link(NetlinkSocket(NETLINK_ROUTE, self), name)
            return self._ask_about(request, link.name) if link else None
        answer = self._ioctl(request, raw)
        return answer[_IFNAMSIZ:] if answer else None

    def _ioctl(self, request: int, start: bytes) -> bytes | None:
        """Make an ioctl with a struct ifreq that begins with `start`, and return it filled in. None for ENODEV."""
        try:
            return fcntl.ioctl(self._socket.fileno(), request, start.ljust(_IFREQ_SIZE, b"\0"))
        except OSError as error:
            if error.errno != errno.ENODEV:
                raise
            return None


def _new_socket() -> _socket.socket:
    """A UDP socket in the netns that this thread is in."""
    return _socket.socket(_socket.AF_INET, _socket.SOCK_DGRAM)


@cache
def boot_id() -> str:
    """The kernel's random ID for the present boot."""
    with open("/proc/sys/kernel/random/boot_id", "rb") as file:
        return file.read().decode().strip()


def uptime() -> float:
    """Seconds since the boot. Unlike the time of day, nobody sets it, so it gives the age of what this boot made."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def is_sysctl_on(interface: str, setting: str, family: str = "ipv4") -> bool:
    """Whether a sysctl of an interface, or of `all`, is other than 0. It is off if the interface is gone."""
    with suppress(FileNotFoundError), open(f"/proc/sys/net/{family}/conf/{interface}/{setting}", "rb") as file:
        return file.read().strip() != b"0"
    return False


def forwarding_off(version: int) -> str | None:
    """The name of the sysctl that turns on forwarding of this IP version if that is off, and else None."""
    setting = "net.ipv4.ip_forward" if version == 4 else "net.ipv6.conf.all.forwarding"
    with open("/proc/sys/" + setting.replace(".", "/")) as file:
        return setting if file.read().strip() == "0" else None


def namespace_of(kind: str, process: str = "self") -> int | None:
    """The inode number of a process's namespace. None if the process is gone or out of our sight."""
    try:
        return os.stat(f"/proc/{process}/ns/{kind}").st_ino
    except OSError:
        return None


def is_in_first(kind: str) -> bool:
    """Whether we run in the machine's first namespace of this kind, which is "ipc" or "pid"."""
    return namespace_of(kind) == _FIRST_NAMESPACES[kind]


def mount_namespace(process: str = "self") -> tuple[int, int | None]:
    """The inode number of a process's mount namespace, and from Linux 6.11 an ID that is never reused.

    The inode number is 0 if the process is gone or out of our sight.
    """
    inode = 0
    cookie = None
    with suppress(OSError), open(f"/proc/{process}/ns/mnt", "rb", buffering=0) as file:
        inode = os.fstat(file.fileno()).st_ino
        cookie = int.from_bytes(fcntl.ioctl(file, _NS_GET_MNTNS_ID, bytes(8)), sys.byteorder)
    return inode, cookie


@cache
def _libc_function(name: str) -> Callable[..., int]:
    """The C library's function of this name, for a system call that Python has no wrapper for."""
    import ctypes  # It takes 2 ms to load, and from Python 3.12 a call does without.

    function: Callable[..., int] = getattr(ctypes.CDLL(None, use_errno=True), name)
    return function


def _libc(name: str, *args: object) -> None:
    """Call a function of the C library that returns zero for success. A failure raises OSError."""
    if _libc_function(name)(*args) != 0:
        from ctypes import get_errno

        raise OSError(get_errno(), f"{name}: {os.strerror(get_errno())}")


def _prepare_to_enter() -> None:
    """Load the C library's `setns` now, if this Python has none of its own.

    Loading it takes long, and a netns file that is open meanwhile keeps `umount` from working.
    """
    if not hasattr(os, "setns"):
        _libc_function("setns")


def _enter_netns(fd: int) -> None:
    """Move this thread into the netns that the descriptor refers to."""
    if setns := getattr(os, "setns", None):
        setns(fd, CLONE_NEWNET)
    else:
        _libc("setns", fd, CLONE_NEWNET)


def unshare(flags: int) -> None:
    """Move this thread into new namespaces of the kinds that the CLONE_ flags name."""
    _libc("unshare", flags)


def mount(source: str, target: str, kind: str = "none", flags: int = 0) -> None:
    """Make the system call `mount`, with `kind` as the type of file system. A failure raises OSError."""
    from ctypes import c_ulong  # It takes 2 ms to load, and few calls mount anything.

    _libc("mount", os.fsencode(source), os.fsencode(target), kind.encode(), c_ulong(flags), None)
