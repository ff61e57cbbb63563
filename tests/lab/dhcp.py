"""A real DHCP server and a real IPv6 router on the LAN, and the dhcp plugin's daemon on the host."""

from pathlib import Path

from .host import HOME, sysctl, wait_until
from .namespaces import inside
from .tools import fetched

SOCKET = Path("/run/cni/dhcp.sock")


def serve_dhcp(lab, plugins, last=60):
    """Start a DHCP server for 192.168.50.60 to `last`, and the dhcp plugin's daemon. Returns both processes."""
    return start_server(lab, 60, last), start_daemon(lab, plugins)


def start_server(lab, first, last, seconds=86400):
    """Start a DHCP server on the LAN that leases host numbers `first` to `last`, and return its process."""
    (HOME / "leases").write_text("")
    (HOME / "udhcpd.conf").write_text(
        f"interface wire\nstart 192.168.50.{first}\nend 192.168.50.{last}\nlease_file {HOME}/leases\nmin_lease 1\n"
        f"option subnet 255.255.255.0\noption router 192.168.50.254\noption lease {seconds}\n"
    )
    with inside(lab.lan.netns):
        server = lab.start(["busybox", "udhcpd", "-f", "-a", "1", HOME / "udhcpd.conf"])
    wait_until(lambda: ":67 " in lab.lan.sh("ss -uln"))
    return server


def start_daemon(lab, plugins, *options):
    """Start the daemon of the dhcp plugin in the folder `plugins`, and return its process once it listens."""
    SOCKET.unlink(missing_ok=True)
    daemon = lab.start([f"{plugins}/dhcp", "daemon", *options])
    wait_until(SOCKET.exists)
    return daemon


def stop(lab, child):
    """Kill a server or a daemon, and return what it has logged."""
    child.kill()
    return lab.finish(child).stderr


def advertise(lab, prefix="fd00:50::/64"):
    """Make the LAN's far end an IPv6 router that advertises `prefix`."""
    config = HOME / "radvd.conf"
    config.write_text(f"interface wire {{ AdvSendAdvert on; MinDelayBetweenRAs 3; prefix {prefix} {{}}; }};\n")
    config.chmod(0o644)
    sysctl("net.ipv6.conf.all.forwarding", 1, lab.lan.netns)
    lab.wait_for_ipv6()
    with inside(lab.lan.netns):
        lab.start(
            [fetched("radvd-bookworm/usr/sbin/radvd"), "-n", "-C", config, "-m", "stderr", "-p", HOME / "radvd.pid"]
        )
