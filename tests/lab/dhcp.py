"""A real DHCP server on the LAN, and the dhcp plugin's daemon on the host."""

from pathlib import Path

from .host import HOME, wait_until
from .namespaces import inside


def serve_dhcp(lab, plugins, last=60):
    """It hands out 192.168.50.60 and on."""
    (HOME / "leases").touch()
    (HOME / "udhcpd.conf").write_text(
        f"interface wire\nstart 192.168.50.60\nend 192.168.50.{last}\nlease_file {HOME}/leases\n"
        "option subnet 255.255.255.0\noption router 192.168.50.254\n"
    )
    with inside(lab.lan.netns):
        lab.start(["busybox", "udhcpd", "-f", "-a", "1", HOME / "udhcpd.conf"])
    lab.start([f"{plugins}/dhcp", "daemon"])
    wait_until(lambda: Path("/run/cni/dhcp.sock").exists() and ":67 " in lab.lan.sh("ss -uln"))
