"""Moving the calling thread, and all that it starts, between namespaces."""

import ctypes
import os
from contextlib import contextmanager

_libc = ctypes.CDLL(None, use_errno=True)
_FS, _MOUNT, _NET = 0x200, 0x20000, 0x40000000
# A prefix that runs a command where it sees neither the lab's processes nor its named network namespaces.
IN_A_CONTAINER = [
    "unshare",
    "--mount",
    "--pid",
    "--fork",
    "--mount-proc",
    "sh",
    "-c",
    'umount -R /run/netns; exec "$@"',
    "sh",
]


def _call(name, *args):
    """Call the libc function `name`, and raise OSError if it fails."""
    if getattr(_libc, name)(*args):
        raise OSError(ctypes.get_errno(), f"{name}{args}: {os.strerror(ctypes.get_errno())}")


def tmpfs(path, options=""):
    """Mount an empty tmpfs at `path`."""
    _call("mount", b"tmpfs", os.fsencode(path), b"tmpfs", ctypes.c_ulong(0), f"mode=755,{options}".encode())


def this_host():
    """Open the network and mount namespaces of the calling thread, and return their descriptors, for `go_to`."""
    return [os.open(path, os.O_RDONLY) for path in ("/proc/thread-self/ns/net", "/proc/thread-self/ns/mnt")]


def go_to(host):
    """Move the calling thread into the namespaces that `this_host` opened, keeping its working folder."""
    cwd = os.getcwd()
    _call("unshare", _FS)
    for fd in host:
        _call("setns", fd, 0)
    os.chdir(cwd)


@contextmanager
def throwaway_host():
    """Run the block in new network and mount namespaces, in which the machine's CNI state is hidden."""
    homes, cwd = this_host(), os.getcwd()
    _call("unshare", _MOUNT | _NET)
    try:
        _call("mount", b"none", b"/", None, ctypes.c_ulong(0x4000 | 0x40000), None)  # Recursively private.
        tmpfs("/run")
        if os.path.exists("/dev/log"):  # Usually it leads into /run, and is hidden by now.
            _call("mount", b"/dev/null", b"/dev/log", None, ctypes.c_ulong(0x1000), None)
        tmpfs("/var/lib/cni" if os.path.isdir("/var/lib/cni") else "/var/lib")
        os.makedirs("/var/lib/cni", exist_ok=True)
        yield
    finally:
        os.chdir(cwd)
        go_to(homes)
        for fd in homes:
            os.close(fd)


@contextmanager
def inside(netns):
    """Run the block in the network namespace at the path `netns`. None is the host."""
    with open("/proc/thread-self/ns/net") as home, open(netns or "/proc/thread-self/ns/net") as there:
        _call("setns", there.fileno(), _NET)
        try:
            yield
        finally:
            _call("setns", home.fileno(), _NET)
