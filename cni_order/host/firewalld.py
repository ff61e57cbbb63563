"""firewalld's zones, through `firewall-cmd`. Its reload forgets the sources that the firewall plugin added."""

from __future__ import annotations

import os
from collections.abc import Iterable

from ..spec.errors import IO_FAILURE, CniError
from .process import Runner

_BUS = "/run/dbus/system_bus_socket"
_NO_BUS, _NOT_RUNNING = 36, 252


def zone_sources(runner: Runner) -> dict[str, str] | None:
    """The zone of each source. None if firewalld isn't running."""
    if not (program := os.path.exists(_BUS) and runner.which("firewall-cmd")):
        return None
    finished = runner.run([program, "--get-active-zones"])
    if finished.status in (_NO_BUS, _NOT_RUNNING):
        return None
    if finished.status:
        raise CniError(IO_FAILURE, f"firewall-cmd can't list the zones: {finished.complaint}")
    zones: dict[str, str] = {}
    zone = ""
    for line in finished.stdout.decode(errors="replace").splitlines():
        first, *rest = line.split() or [""]
        if not line.startswith(" "):
            zone = first
        elif first == "sources:":
            zones |= dict.fromkeys(rest, zone)
    return zones


def add_sources(runner: Runner, zone: str, sources: Iterable[str]) -> None:
    options = [f"--zone={zone}", *(f"--add-source={source}" for source in sources)]
    # firewalld commits each source by itself.
    finished = runner.run([runner.which("firewall-cmd") or "firewall-cmd", *options], grace=len(options))
    if finished.status:
        raise CniError(IO_FAILURE, f"firewall-cmd can't add to the zone {zone}: {finished.complaint}")
