import json

import pytest

from tests.lab.conflists import ports
from tests.lab.product import ROOT

EXAMPLES = sorted((ROOT / "netconf-examples").glob("*.conflist"))


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
@pytest.mark.parametrize("netns", ["alive", "destroyed"])
def test_an_example_reports_eth0_alone_and_leaves_nothing(lab, path, netns):
    conflist = json.loads(path.read_text())
    for delegate in conflist["plugins"][0].get("delegates", ()):
        if "master" in delegate:
            lab.uplink(delegate["master"])
    bystander = lab.attached(conflist, runtime=ports(8080))
    before = lab.state()

    container = lab.attached(conflist, runtime=ports(8081))

    interfaces = container.result["interfaces"]
    primary = next(item for item in interfaces if "sandbox" in item)
    assert primary["name"] == "eth0"
    assert {ip["interface"] for ip in container.result["ips"]} == {interfaces.index(primary)}
    assert {ip["address"].partition("/")[0] for ip in container.result["ips"]} == set(container.addresses())
    assert "LOOPBACK,UP" in container.sh("ip link show lo") and container.sh("ip route show default")
    lab.check(conflist, container).ok()
    if netns == "destroyed":
        container.destroy()
    lab.delete(conflist, container).ok()
    assert lab.state() == before
    lab.check(conflist, bystander).ok()
