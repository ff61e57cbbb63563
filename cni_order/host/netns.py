"""An open network namespace: who it is and which interfaces it has, and the system calls for namespaces.

These few questions are asked on every call, so they use ioctls and don't load pyroute2.
"""

from __future__ import annotations

import _socket
import _thread
import errno
import fcntl
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, cached_property

from ..spec.errors import INVALID_NETNS, CniError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import TypeVar

    T = TypeVar("T")

OWN = "/proc/thread-self/ns/net"
# O_SYNC means nothing for a namespace. By it, one cni-order's census knows that another is only looking.
OPEN_FLAGS = os.O_RDONLY | os.O_NONBLOCK | os.O_SYNC
_SIOCGIFNAME, _SIOCGIFFLAGS, _SIOCGIFMTU, _SIOCGIFHWADDR, _SIOCGIFINDEX = 0x8910, 0x8913, 0x8921, 0x8927, 0x8933
CLONE_NEWNS = 0x00020000
CLONE_NEWNET = 0x40000000
MS_BIND, MS_REC, MS_PRIVATE = 0x1000, 0x4000, 0x40000


def abi_numbers(machine: str) -> tuple[int, int, int]:
    """NS_GET_NSTYPE, NS_GET_MNTNS_ID and SO_NETNS_COOKIE, which some architectures number in their own way."""
    none, read = 0, 0x8000_0000
    if machine.startswith(("ppc", "powerpc", "mips", "sparc", "alpha")):
        none, read = 0x2000_0000, 0x4000_0000
    elif machine.startswith("parisc"):
        read = 0x4000_0000
    cookie = 0x50 if machine.startswith("sparc") else 0x4045 if machine.startswith("parisc") else 71
    return none | 0xB703, read | 0x8_B705, cookie


_NS_GET_NSTYPE, _NS_GET_MNTNS_ID, _SO_NETNS_COOKIE = abi_numbers(os.uname().machine)


class Netns:
    """While this is open the namespace lives, so its inode number can't pass to another."""

    def __init__(self, path: str, fd: int, own_inode: int | None = None) -> None:
        self.path = path
        self.fd = fd
        self.inode = os.fstat(fd).st_ino
        self.is_own = self.inode == (own_inode or os.stat(OWN).st_ino)

    def __del__(self) -> None:
        os.close(self.fd)

    @classmethod
    def open(cls, path: str) -> Netns | None:
        """None if the path is empty, missing or not a network namespace."""
        try:
            if os.stat(path).st_dev != (own := os.stat(OWN)).st_dev:
                return None
            _prepare_to_enter()
            netns = cls(path, os.open(path, OPEN_FLAGS), own.st_ino)
            if fcntl.ioctl(netns.fd, _NS_GET_NSTYPE) != CLONE_NEWNET:
                return None
            # A file that was opened through a mount keeps `umount` from working, so open it again from inside.
            with suppress(CniError), netns.entered():
                again = cls(path, os.open(OWN, OPEN_FLAGS), own.st_ino)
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
        return cls(OWN, os.open(OWN, os.O_RDONLY))

    @contextmanager
    def entered(self) -> Iterator[None]:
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
        """A path for other programs, which leads here for as long as this is open."""
        return f"/proc/{os.readlink('/proc/self')}/fd/{self.fd}"

    @property
    def still_at_path(self) -> bool:
        try:
            return os.path.samestat(os.stat(self.path), os.fstat(self.fd))
        except OSError:
            return False

    @cached_property
    def _socket(self) -> _socket.socket:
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
        with self.entered():
            return [name for _, name in _socket.if_nameindex()]

    def name(self, index: int) -> str | None:
        answer = self._ioctl(_SIOCGIFNAME, bytes(16) + index.to_bytes(4, sys.byteorder))
        return os.fsdecode(answer[:16].partition(b"\0")[0]) if answer else None

    def index(self, name: str) -> int | None:
        answer = self._ask(_SIOCGIFINDEX, name)
        return int.from_bytes(answer[:4], sys.byteorder) if answer else None

    def identities(self, names: Iterable[str]) -> dict[str, tuple[int, str]]:
        """The index and MAC of each of these interfaces that exists."""
        return {name: (index, self.mac(name) or "") for name in names if (index := self.index(name))}

    def mtu(self, name: str) -> int | None:
        answer = self._ask(_SIOCGIFMTU, name)
        return int.from_bytes(answer[:4], sys.byteorder) if answer else None

    def flags(self, name: str) -> int | None:
        answer = self._ask(_SIOCGIFFLAGS, name)
        return int.from_bytes(answer[:2], sys.byteorder) if answer else None

    def mac(self, name: str) -> str | None:
        answer = self._ask(_SIOCGIFHWADDR, name)
        return answer[2:8].hex(":") if answer else None

    def _ask(self, request: int, name: str) -> bytes | None:
        raw = name.encode(errors="surrogateescape")
        if not raw or b"\0" in raw:
            return None
        if len(raw) > 15 or b":" in raw:  # An alternative name can be like that, and an ioctl would cut it short.
            from .rtnetlink import Rtnetlink  # That module imports this one.

            link = Rtnetlink(self).link(name)
            return self._ask(request, link.name) if link else None
        answer = self._ioctl(request, raw)
        return answer and answer[16:]

    def _ioctl(self, request: int, start: bytes) -> bytes | None:
        try:
            return fcntl.ioctl(self._socket.fileno(), request, start.ljust(40, b"\0"))
        except OSError as error:
            if error.errno != errno.ENODEV:
                raise
            return None


def _new_socket() -> _socket.socket:
    return _socket.socket(_socket.AF_INET, _socket.SOCK_DGRAM)


@cache
def boot_id() -> str:
    with open("/proc/sys/kernel/random/boot_id", "rb") as file:
        return file.read().decode().strip()


def uptime() -> float:
    """Seconds since the boot. Unlike the time of day, nobody sets it, so it gives the age of what this boot made."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def is_sysctl_on(interface: str, setting: str, family: str = "ipv4") -> bool:
    """Whether a setting of an interface, or of `all`, is on. It is off if the interface is gone."""
    with suppress(FileNotFoundError), open(f"/proc/sys/net/{family}/conf/{interface}/{setting}", "rb") as file:
        return file.read().strip() != b"0"
    return False


def forwarding_off(version: int) -> str | None:
    """The sysctl that would have this host forward that family, if it doesn't."""
    setting = "net.ipv4.ip_forward" if version == 4 else "net.ipv6.conf.all.forwarding"
    with open("/proc/sys/" + setting.replace(".", "/")) as file:
        return setting if file.read().strip() == "0" else None


def namespace_of(kind: str, process: str = "self") -> int | None:
    """The inode number of a process's namespace. None if the process is gone or out of our sight."""
    try:
        return os.stat(f"/proc/{process}/ns/{kind}").st_ino
    except OSError:
        return None


def mount_namespace(process: str = "self") -> tuple[int, int | None]:
    """Its inode number, and from Linux 6.11 a cookie that is never reused. Inode 0 is out of our sight."""
    inode, cookie = 0, None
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
    """Loading it takes long, and a file that is open meanwhile keeps `umount` from working."""
    if not hasattr(os, "setns"):
        _libc_function("setns")


def _enter_netns(fd: int) -> None:
    if setns := getattr(os, "setns", None):
        setns(fd, CLONE_NEWNET)
    else:
        _libc("setns", fd, CLONE_NEWNET)


def unshare(flags: int) -> None:
    _libc("unshare", flags)


def mount(source: str, target: str, kind: str = "none", flags: int = 0) -> None:
    from ctypes import c_ulong

    _libc("mount", os.fsencode(source), os.fsencode(target), kind.encode(), c_ulong(flags), None)


def with_hidden(folder: str, work: Callable[[], T]) -> T:
    """Run `work` where a folder under /proc is empty, for it and all that it starts. A kill leaves nothing of that.

    It takes a thread, as there is no way back. Where mounting is forbidden, it sees the real folder.
    """
    answers: list[T] = []
    errors: list[BaseException] = []
    running = _thread.allocate_lock()

    def run() -> None:
        try:
            with suppress(OSError):
                unshare(CLONE_NEWNS)
                mount("none", "/proc", flags=MS_REC | MS_PRIVATE)
                mount("tmpfs", folder, "tmpfs")
            answers.append(work())
        except BaseException as error:
            errors.append(error)
        running.release()

    running.acquire()
    _thread.start_new_thread(run, ())
    running.acquire()
    if errors:
        raise errors[0]
    return answers[0]
