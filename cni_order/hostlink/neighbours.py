"""Which of the host's daemons undoes the links: systemd-networkd, NetworkManager or udev. It only reads files."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from glob import glob

from ..findings import WARNING, Finding
from ..host.rtnetlink import Link
from .names import PREFIX

_SYSCTL_FOLDERS = ("/lib", "/usr/lib", "/usr/local/lib", "/run", "/etc")  # A later one's file hides its namesake.
_LOOSE = "2"


def findings(links: Sequence[Link]) -> Iterator[Finding]:
    """`links` are the live host ends."""
    for neighbour in (_networkd, _network_manager, _udev):
        if disturbed := [(link, found) for link in links if (found := neighbour(link))]:
            link, (deed, remedy) = disturbed[0]
            message = f"{deed} {link.name}" + f" and {len(disturbed) - 1} more" * (len(disturbed) > 1)
            yield Finding("link-disturbed", WARNING, message, f"{remedy} Then run cni-order repair.")


def _networkd(link: Link) -> tuple[str, str] | None:
    state = _state("systemd-networkd", f"/run/systemd/netif/links/{link.index}")
    if state.get("ADMIN_STATE") == "unmanaged" or not (file := state.get("NETWORK_FILE")):
        return None
    return (
        f"systemd-networkd, by {file}, manages",
        f"Put Name={PREFIX}* under [Match] and Unmanaged=yes under [Link] in a new .network file in "
        f"/etc/systemd/network that sorts before {os.path.basename(file)}, and run networkctl reload.",
    )


def _network_manager(link: Link) -> tuple[str, str] | None:
    """The remedy leaves unmanaged-devices alone: adding to a list that has exceptions may do nothing, or invert it."""
    if _state("NetworkManager", f"/run/NetworkManager/devices/{link.index}").get("managed") != "true":
        return None
    return (
        "NetworkManager manages",
        f"Put match-device=interface-name:{PREFIX}* and managed=0 under [device-cnio] in a new .conf file that "
        "sorts last in /etc/NetworkManager/conf.d, and run nmcli general reload conf. "
        f"For each such link, run nmcli device set {link.name} managed no.",
    )


def _udev(link: Link) -> tuple[str, str] | None:
    """udev has sysctl.d applied to each new interface. A link of release 0.1 is in no group, and sets no rp_filter."""
    if not link.group or not os.path.exists(f"/run/udev/data/n{link.index}"):
        return None
    key = f"net/ipv4/conf/{link.name}/rp_filter"
    if (now := _read(f"/proc/sys/{key}").strip()) == _LOOSE:
        return None
    for file, setting in _in_sysctl_d(key)[-1:]:
        if setting == now:
            return (
                f"udev, by {file}, has set rp_filter={now} on",
                f"Put net.ipv4.conf.{PREFIX}*.rp_filter = {_LOOSE} in a new .conf file in /etc/sysctl.d "
                f"that sorts after {os.path.basename(file)}.",
            )
    return None


def _in_sysctl_d(key: str) -> list[tuple[str, str]]:
    """The file and value of each line that sets it, in the order in which they are applied."""
    files = {os.path.basename(path): path for top in _SYSCTL_FOLDERS for path in glob(f"{top}/sysctl.d/*.conf")}
    return [
        (path, setting)
        for _, path in sorted(files.items())
        for pattern, setting in _settings(path)
        if fnmatchcase(key, pattern.lstrip("-/").replace(".", "/"))
    ]


def _state(service: str, path: str) -> dict[str, str]:
    """NetworkManager leaves its files behind when it stops."""
    return dict(_settings(path)) if os.path.lexists(f"/run/systemd/units/invocation:{service}.service") else {}


def _settings(path: str) -> list[tuple[str, str]]:
    lines = (line.partition("=") for line in _read(path).splitlines())
    return [(key.strip(), setting.strip()) for key, equals, setting in lines if equals]


def _read(path: str) -> str:
    with suppress(OSError), open(path, errors="replace") as file:
        return file.read()
    return ""
