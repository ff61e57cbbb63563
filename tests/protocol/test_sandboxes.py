"""An interface is known by its name and its sandbox. Those of a sandbox that isn't the container's pass through."""

import pytest

from tests.lab.conflists import chained, scripted, wrapped

ADDRESS = {"address": "192.168.1.2/24", "gateway": "192.168.1.1"}
SANDBOXES = pytest.mark.parametrize("sandbox", ["vm-1", "/run/netns/router"])


def redirected(container, sandbox):
    """The shape of what Firecracker's tc-redirect-tap makes of ptp's result."""
    return {
        "cniVersion": "1.0.0",
        "interfaces": [
            {"name": "veth0a1b2c3d", "mac": "02:00:00:00:00:01"},
            {"name": "eth0", "mac": "02:00:00:00:00:02", "sandbox": container.netns},
            {"name": "tap0", "mac": "02:00:00:00:00:03", "sandbox": container.netns},
            {"name": "tap0", "mac": "02:00:00:00:00:02", "sandbox": sandbox},
        ],
        "ips": [{**ADDRESS, "interface": 1}, {**ADDRESS, "interface": 3}],
        "routes": [{"dst": "0.0.0.0/0", "gw": "192.168.1.1"}],
    }


def without_order(result):
    """The interfaces, each with its addresses."""
    interfaces = [sorted(item.items()) for item in result["interfaces"]]
    addresses = [(interfaces[ip["interface"]], ip["address"]) for ip in result["ips"]]
    return sorted(interfaces), sorted(addresses), result["routes"]


@SANDBOXES
def test_a_vms_interface_and_address_are_kept_and_its_plugin_gets_them_back(lab, sandbox):
    container = lab.container()
    given = redirected(container, sandbox)
    conflist = wrapped(scripted(ADD={"stdout": given}), scripted())

    result = lab.add(conflist, container).ok()

    assert without_order(result) == without_order(given)
    assert result["interfaces"][result["ips"][0]["interface"]]["name"] == "eth0"
    lab.check(conflist, container).ok()
    lab.delete(conflist, container).ok()
    for verb in ("ADD", "CHECK", "DEL"):
        assert lab.calls(verb)[-1]["stdin"]["prevResult"] == given


@SANDBOXES
def test_chained_mode_keeps_them_too(lab, sandbox):
    container = lab.container()
    given = redirected(container, sandbox)

    assert without_order(lab.add(chained(), container, previous=given).ok()) == without_order(given)


def test_another_spelling_of_the_containers_path_is_no_other_sandbox(lab):
    container = lab.container()

    result = lab.add(chained(), container, previous=redirected(container, "/var" + container.netns)).ok()

    assert ([item["name"] for item in result["interfaces"]], len(result["ips"])) == (
        ["eth0", "tap0", "veth0a1b2c3d"],
        1,
    )
