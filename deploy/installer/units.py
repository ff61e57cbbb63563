"""The systemd units, as a system-wide install.sh installs them.

They go under /usr/local/lib, which leaves /etc to the operator: `systemctl mask` refuses a unit whose file is there.
"""

from __future__ import annotations

import shutil
import subprocess
from pathlib import Path

from source import DEPLOY, INSTALLER, run

WATCH, TIMER = "cni-order-watch.service", "cni-order-maintenance.timer"
# Without it, the distributions whose default is "disable *" would leave watch off.
PRESET = INSTALLER / "distro/80-cni-order.preset"
_SYSTEMD = Path("/usr/local/lib/systemd")
_SOURCE_OF = {
    **{_SYSTEMD / "system" / unit.name: unit for unit in (DEPLOY / "systemd").iterdir()},
    _SYSTEMD / "system-preset" / PRESET.name: PRESET,
}


def _systemd_is_running() -> bool:
    """Whether systemd manages this machine now. While an image is built, it doesn't."""
    return Path("/run/systemd/system").is_dir()


def _state(unit: str) -> str:
    """What `systemctl is-enabled` says of a unit, such as enabled, disabled or masked.

    If unknown, not-found or nothing.
    """
    return subprocess.run(["systemctl", "is-enabled", unit], capture_output=True, text=True).stdout.strip()


def install() -> None:
    """Write the units. If watch is new to the node, enable and start it, unless the operator's presets say not to.

    If the node has the unit already, then whether it is on has been the operator's choice, and stays so.
    """
    if not shutil.which("systemctl"):
        return
    is_new = _state(WATCH) in ("", "not-found")
    outdated = [path for path, source in _SOURCE_OF.items() if not _is_copy(path, source)]
    for path in outdated:
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(_SOURCE_OF[path], path)
    if is_new:
        run("systemctl", "--no-reload", "preset", WATCH)
    if outdated and _systemd_is_running():
        run("systemctl", "daemon-reload")
        if is_new and _state(WATCH) == "enabled":
            run("systemctl", "--no-block", "start", WATCH)


def _is_copy(path: Path, source: Path) -> bool:
    """Whether `path` is a file with the same content as `source`."""
    return path.is_file() and path.read_bytes() == source.read_bytes()


def is_watching() -> bool:
    """Whether systemd is running the watch service now."""
    return _systemd_is_running() and subprocess.run(["systemctl", "--quiet", "is-active", WATCH]).returncode == 0


def restart_watch() -> None:
    """Restart the watch service if it runs, so that it moves to the release that is installed now."""
    run("systemctl", "--no-block", "try-restart", WATCH)


def uninstall(*, packaged: bool) -> None:
    """Stop and remove the units. If the package is installed, its units take their place, on or off as they were."""
    if not (written := [path for path in _SOURCE_OF if path.exists()]):
        return
    enabled = [unit for unit in (WATCH, TIMER) if _state(unit) == "enabled"]
    if not packaged and _systemd_is_running():
        run("systemctl", "stop", WATCH, TIMER)
    if enabled:
        run("systemctl", "--no-reload", "disable", *enabled)
    for path in written:
        path.unlink()
    if packaged and enabled:
        run("systemctl", "--no-reload", "enable", *enabled)
    if _systemd_is_running():
        run("systemctl", "daemon-reload")
