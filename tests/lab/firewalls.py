"""firewalld and ufw, laid over the lab's own view of /usr and /etc. They see only the lab's network and D-Bus."""

import shutil
from pathlib import Path

from .host import HOME, sh, wait_until
from .tools import fetched

_BUS = """<busconfig>
  <type>system</type>
  <listen>unix:path=/run/dbus/system_bus_socket</listen>
  <policy context="default"><allow own="*"/><allow send_destination="*"/><allow receive_sender="*"/></policy>
</busconfig>"""


def _unpack(name, *packages):
    """Lay the fetched packages over the lab's /usr and /etc, and return the folder of the first.

    What the firewall writes under /etc goes with the lab.
    """
    roots = [fetched(f"{package}-bookworm/fetched").parent.resolve() for package in packages]
    for folder in ("usr", "etc"):
        upper, work = (HOME / name / f"{kind}-{folder}" for kind in ("upper", "work"))
        upper.mkdir(parents=True)
        work.mkdir()
        lower = ":".join(str(root / folder) for root in (*roots, Path("/")) if (root / folder).exists())
        sh(f"mount -t overlay -o lowerdir={lower},upperdir={upper},workdir={work} overlay /{folder}")
    return roots[0]


class Firewalld:
    """A firewalld that runs in the lab, with a D-Bus of its own."""

    def __init__(self, lab):
        _unpack("firewalld", "firewalld", "python3-firewall")
        Path("/run/dbus").mkdir()
        (HOME / "bus.conf").write_text(_BUS)
        lab.start(["dbus-daemon", f"--config-file={HOME}/bus.conf", "--nofork", "--nosyslog"])
        wait_until(Path("/run/dbus/system_bus_socket").exists)
        lab.start(["firewalld", "--nofork", "--nopid", "--log-target", "file", "--log-file", HOME / "firewalld.log"])
        wait_until(lambda: sh("firewall-cmd --state", check=False).strip() == "running", 120, pause=0.2)

    def reload(self):
        sh("firewall-cmd --reload")


class Ufw:
    """A ufw that is enabled in the lab, with its default rules."""

    def __init__(self, lab):
        root = _unpack("ufw", "ufw")
        shutil.copytree(root / "lib/ufw", "/usr/lib/ufw", dirs_exist_ok=True)
        for path in (*Path("/usr/share/ufw/iptables").iterdir(), Path("/usr/share/ufw/ufw.conf")):
            shutil.copy(path, "/etc/ufw")
        sh("ufw --force enable")

    def reload(self):
        sh("ufw reload")
