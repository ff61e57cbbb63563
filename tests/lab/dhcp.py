"""A real DHCP server and a real IPv6 router on the LAN, and the dhcp plugin's daemon on the host."""

from pathlib import Path

from .host import HOME, sysctl, wait_until
from .namespaces import inside
from .tools import fetched

SOCKET = Path("/run/cni/dhcp.sock")


def serve_dhcp(lab, plugins, last=60):
    """It hands out 192.168.50.60 and on. Returns the server and the daemon."""
    return start_server(lab, 60, last), start_daemon(lab, plugins)


def start_server(lab, first, last, seconds=86400):
    (HOME / "leases").write_text("")
    (HOME / "udhcpd.conf").write_text(
        f"interface wire\nstart 192.168.50.{first}\nend 192.168.50.{last}\nlease_file {HOME}/leases\nmin_lease 1\n"
        f"option subnet 255.255.255.0\noption router 192.168.50.254\noption lease {seconds}\n"
    )
    with inside(lab.lan.netns):
        server = lab.start(["busybox", "udhcpd", "-f", "-a", "1", HOME / "udhcpd.conf"])
    wait_until(lambda: ":67 " in lab.lan.sh("ss -uln"))
    return server


def start_daemon(lab, plugins):
    SOCKET.unlink(missing_ok=True)
    daemon = lab.start([f"{plugins}/dhcp", "daemon"])
    wait_until(SOCKET.exists)
    return daemon


def stop(lab, child):
    """Returns what it has logged."""
    child.kill()
    return lab.finish(child).stderr


def advertise(lab, prefix="fd00:50::/64"):
    """The LAN's far end becomes a router."""
    config = HOME / "radvd.conf"
    config.write_text(f"interface wire {{ AdvSendAdvert on; MinDelayBetweenRAs 3; prefix {prefix} {{}}; }};\n")
    config.chmod(0o644)
    sysctl("net.ipv6.conf.all.forwarding", 1, lab.lan.netns)
    lab.wait_for_ipv6()
    with inside(lab.lan.netns):
        lab.start(
            [fetched("radvd-bookworm/usr/sbin/radvd"), "-n", "-C", config, "-m", "stderr", "-p", HOME / "radvd.pid"]
        )
