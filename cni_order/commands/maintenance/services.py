"""Whether anything repairs and cleans this node by itself."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress

from ...context import Context
from ...findings import NOTE, Finding
from ...host.netns import namespace_of

_WATCH, _TIMER = "cni-order-watch.service", "cni-order-maintenance.timer"


def check_watch(context: Context) -> Iterator[Finding]:
    """A note if neither `watch` nor the timer runs. `watch` counts whoever started it, such as the DaemonSet."""
    if not _is_watch_running(context.host.inode) and not _is_timer_active(context):
        message = "nothing runs repair and cleanup here, so what a firewall reload takes stays lost"
        remedy = f"Run systemctl enable --now {_WATCH}, or have another supervisor run cni-order watch."
        yield Finding("watch-off", NOTE, message, remedy)


def _is_watch_running(host_netns: int) -> bool:
    """Whether a `cni-order watch` process runs in the netns with this inode, or in one that we may not see."""
    for pid in filter(str.isdigit, os.listdir("/proc")):
        # The name comes first, since reading another program's arguments can hang.
        with suppress(OSError), open(f"/proc/{pid}/comm", "rb") as name:
            if name.read() != b"cni-order\n":
                continue
            with open(f"/proc/{pid}/cmdline", "rb") as arguments:
                is_watch = b"watch" in arguments.read().split(b"\0")
            # Only root is shown the netns of root's processes.
            if is_watch and namespace_of("net", pid) in (host_netns, None):
                return True
    return False


def _is_timer_active(context: Context) -> bool:
    """Whether systemd runs here and has the maintenance timer active."""
    systemctl = context.runner.which("systemctl")
    if not systemctl or not os.path.isdir("/run/systemd/system"):
        return False
    return context.runner.run([systemctl, "--quiet", "is-active", _TIMER]).status == 0
