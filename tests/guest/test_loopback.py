"""The safe defaults that rest on XFRM and eBPF, on Debian's kernels and beside an IPsec policy of the host's."""

from tests.guest.network import VLAN, macvlan, wrapped
from tests.lab.conflists import FIREWALL, PORTMAP, bridge, chained, ports
from tests.lab.host import sysctl
from tests.lab.loopback import aim_at_the_hosts_loopback, forged_datagram_arrives
from tests.lab.site import FAMILIES, V4, both
from tests.lab.traffic import is_refused, pass_ipsec, pings, reaches


def test_the_loopback_and_a_link_stay_shut_through_a_flush(guest, lab, servers):
    guest.call(pass_ipsec, 0)
    guest.call(sysctl, "net.ipv4.ip_forward", 1)
    on_loopback = {"portMappings": [{**one, "hostIP": "127.0.0.1"} for one in ports(8080)["portMappings"]]}
    web = lab.attached(wrapped(bridge(default=True), FIREWALL, PORTMAP), runtime=on_loopback)
    lab.attached(chained(macvlan(start=50), PORTMAP, name="chained"), runtime=ports(8081))
    assert guest.sh("cat", f"/proc/sys/net/ipv4/conf/{VLAN}/route_localnet") == "1\n"
    servers.listen(web.netns, 80)
    servers.listen(None, 8500, ["127.0.0.1"])
    guest.call(aim_at_the_hosts_loopback, web.netns, "10.88.0.1")
    guest.call(aim_at_the_hosts_loopback, lab.lan.netns, V4.host)

    def assert_loopback_is_shut():
        for netns in (web.netns, lab.lan.netns):
            assert guest.call(is_refused, servers, netns, "127.0.0.1", 8500)
            assert not guest.call(forged_datagram_arrives, netns, 9)
        for source in ("127.0.0.53", V4.host):
            assert guest.call(reaches, None, "127.0.0.1", 8500, source=source) == source

    for _ in ("without br_netfilter", "with it"):
        assert_loopback_is_shut()
        assert guest.call(is_refused, servers, lab.lan.netns, "127.0.0.1", 8080)
        assert guest.call(reaches, None, "127.0.0.1", 8080) == "10.88.0.1"
        guest.sh("modprobe br_netfilter")

    # systemd gave its services this little locked memory until version 253, and Linux 5.10 charges eBPF to it.
    conflist = wrapped(macvlan(dual=True), name="lan", hostLink={"allow": both(7000)})
    linked = lab.attached(conflist, prefix=["prlimit", "--memlock=1024:1024"])
    for port in (7000, 7001):
        servers.listen(None, port)

    guest.sh("nft flush ruleset")

    assert_loopback_is_shut()
    for family, address in zip(FAMILIES, linked.addresses(), strict=True):
        assert guest.call(reaches, linked.netns, family.fixed, 7000) == address
        assert guest.call(is_refused, servers, linked.netns, family.fixed, 7001)
        assert not guest.call(pings, linked.netns, family.fixed)
