"""Whether the host's interfaces can have IPv6 addresses."""

from __future__ import annotations

import os

from .netns import is_sysctl_on

_SETTINGS = "/proc/sys/net/ipv6/conf"


def why_disabled(interface: str | None) -> tuple[str, str] | None:
    """What keeps IPv6 addresses off an interface of the host, and the remedy. None if nothing does.

    An interface that doesn't exist yet, or isn't named, will have the settings of `default`.
    """
    if not os.path.isdir(_SETTINGS):
        return "this kernel has no IPv6", "boot it without ipv6.disable=1"
    name = interface if interface and interface in os.listdir(_SETTINGS) else "default"
    if not is_sysctl_on(name, "disable_ipv6", "ipv6"):
        return None
    setting = f"net/ipv6/conf/{name}/disable_ipv6"
    return f"{setting} is on", f"set {setting} = 0, with sysctl and in /etc/sysctl.d"
