"""Finding out, for `doctor`, whether systemd-networkd, NetworkManager or udev interferes with the host ends."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from glob import glob

from ..config.hostlink import PREFIX
from ..findings import WARNING, Finding, first_of
from ..host.rtmessages import Link
from .policy import attachment_of_link

_SYSCTL_FOLDERS = ("/lib", "/usr/lib", "/usr/local/lib", "/run", "/etc")  # A later one's file hides its namesake.
_LOOSE = "2"  # The value of rp_filter that a host end needs.

# What a daemon does, as the start of a sentence that ends with a link's name, and the remedy for that.
_Interference = tuple[str, str]


def disturbances(links: Sequence[Link]) -> Iterator[Finding]:
    """A warning for each daemon that interferes with any of these host ends."""
    for interference_with in (_by_networkd, _by_network_manager, _by_udev):
        disturbed = {link.name: interference for link in links if (interference := interference_with(link))}
        if disturbed:
            deed, remedy = next(iter(disturbed.values()))
            message = f"{deed} {first_of(list(disturbed))}"
            finding = Finding("link-disturbed", WARNING, message, f"{remedy} Then run cni-order repair.")
            owners = [attachment_of_link(link.name, link.alias) for link in links if link.name in disturbed]
            yield finding.about(*filter(None, owners)) if all(owners) else finding


def _by_networkd(link: Link) -> _Interference | None:
    """If systemd-networkd manages this host end, those words and their remedy."""
    state = _read_state("systemd-networkd", f"/run/systemd/netif/links/{link.index}")
    if state.get("ADMIN_STATE") == "unmanaged" or not (file := state.get("NETWORK_FILE")):
        return None
    return (
        f"systemd-networkd, by {file}, manages",
        f"Put Name={PREFIX}* under [Match] and Unmanaged=yes under [Link] in a new .network file in "
        f"/etc/systemd/network that sorts before {os.path.basename(file)}, and run networkctl reload.",
    )


def _by_network_manager(link: Link) -> _Interference | None:
    """If NetworkManager manages this host end, those words and their remedy.

    The remedy leaves unmanaged-devices alone: adding to a list that has exceptions may do nothing, or invert it.
    """
    if _read_state("NetworkManager", f"/run/NetworkManager/devices/{link.index}").get("managed") != "true":
        return None
    return (
        "NetworkManager manages",
        f"Put match-device=interface-name:{PREFIX}* and managed=0 under [device-cnio] in a new .conf file that "
        "sorts last in /etc/NetworkManager/conf.d, and run nmcli general reload conf. "
        f"For each such link, run nmcli device set {link.name} managed no.",
    )


def _by_udev(link: Link) -> _Interference | None:
    """If udev has changed this host end's rp_filter, those words and their remedy.

    udev has the files in sysctl.d applied to each new interface.
    """
    if not os.path.exists(f"/run/udev/data/n{link.index}"):
        return None
    key = f"net/ipv4/conf/{link.name}/rp_filter"
    if (now := _read_text(f"/proc/sys/{key}").strip()) == _LOOSE:
        return None
    assignments = _in_sysctl_d(key)
    if not assignments:
        return None
    file, setting = assignments[-1]
    if setting != now:
        return None
    return (
        f"udev, by {file}, has set rp_filter={now} on",
        f"Put net.ipv4.conf.{PREFIX}*.rp_filter = {_LOOSE} in a new .conf file in /etc/sysctl.d "
        f"that sorts after {os.path.basename(file)}.",
    )


def _in_sysctl_d(key: str) -> list[tuple[str, str]]:
    """The file and the value of each line in sysctl.d that sets a key, in the order in which they are applied."""
    files = {os.path.basename(path): path for top in _SYSCTL_FOLDERS for path in glob(f"{top}/sysctl.d/*.conf")}
    return [
        (path, setting)
        for _, path in sorted(files.items())
        for pattern, setting in _read_assignments(path)
        if fnmatchcase(key, pattern.lstrip("-/").replace(".", "/"))
    ]


def _read_state(service: str, path: str) -> dict[str, str]:
    """The keys and values in a daemon's state file, or none if its service isn't running.

    NetworkManager leaves its files behind when it stops.
    """
    return dict(_read_assignments(path)) if os.path.lexists(f"/run/systemd/units/invocation:{service}.service") else {}


def _read_assignments(path: str) -> list[tuple[str, str]]:
    """The key and the value of each `key = value` line of a file, in order."""
    lines = (line.partition("=") for line in _read_text(path).splitlines())
    return [(key.strip(), setting.strip()) for key, equals, setting in lines if equals]


def _read_text(path: str) -> str:
    """A file's text, or an empty string if it can't be read."""
    with suppress(OSError), open(path, errors="replace") as file:
        return file.read()
    return ""
