"""macvlan on a VLAN, portmap and a host link, on Debian's kernels, which load each module when it is first needed."""

from tests.guest.network import cli, macvlan, wrapped
from tests.lab.conflists import PORTMAP, ports
from tests.lab.host import sysctl
from tests.lab.site import FAMILIES, V4, both
from tests.lab.traffic import is_refused, reaches


def test_a_container_is_reached_and_confined_and_leaves_nothing(guest, lab, servers):
    services = dict.fromkeys(both(53), "127.0.0.1:8600")
    link = {"services": services, "allow": both(7000)}
    conflist = wrapped({"type": "loopback"}, macvlan(dual=True), PORTMAP, hostLink=link)
    for key in ("net.ipv4.ip_forward", "net.ipv6.conf.all.forwarding"):
        guest.call(sysctl, key, 1)
    at_first = lab.state()
    bystander = lab.attached(conflist, runtime=ports(8081))
    with_bystander = lab.state()

    web = lab.attached(conflist, runtime=ports(8080))

    primary = ["192.168.50.101", "fd00:50::101"]
    assert [ip["address"].partition("/")[0] for ip in web.result["ips"]] == web.addresses() == primary
    assert {web.result["interfaces"][ip["interface"]]["name"] for ip in web.result["ips"]} == {"eth0"}
    lan, inside = lab.lan.netns, web.netns
    for netns, port in ((inside, 80), (lan, 80), (None, 7000), (None, 7001)):
        servers.listen(netns, port)
    servers.listen(None, 8600, ["127.0.0.1"])
    for family, address in zip(FAMILIES, primary, strict=True):
        assert guest.call(reaches, None, address, 80) == family.fixed
        assert guest.call(reaches, lan, address, 80) == family.lan
        assert guest.call(reaches, lan, family.host, 8080) == family.fixed
        assert guest.call(reaches, inside, family.lan, 80) == address
        assert guest.call(reaches, lan, family.host, 7001) == family.lan
        for host in (family.fixed, family.host):
            assert guest.call(reaches, inside, host, 7000) == address
            assert guest.call(is_refused, servers, inside, host, 7001)
    assert guest.call(reaches, inside, V4.fixed, 53) == primary[0]
    assert guest.call(reaches, None, "127.0.0.1", 8080) == V4.fixed
    lab.check(conflist, web).ok()

    servers.close()
    web.destroy()
    lab.delete(conflist, web).ok()
    assert lab.state() == with_bystander
    lab.delete(conflist, bystander).ok()
    cli(lab, "cleanup", "--all")
    assert [item for item in lab.state() if "CNI-HOSTPORT-" not in item] == at_first  # portmap's shared chains stay.
