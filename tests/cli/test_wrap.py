"""wrap, and the networks that it prints."""

import json
import sys

from tests.lab.conflists import PORTMAP, bridge, macvlan, ports, stock
from tests.lab.host import saved
from tests.lab.traffic import is_refused, reaches

NOBODY = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]


def test_a_live_network_keeps_its_leases_though_its_plugin_has_a_name_of_its_own(lab):
    bare = stock(bridge(name="kubernetes"), PORTMAP)
    old = lab.attached(bare, runtime=ports(8080))
    path, before = saved(bare), lab.state()

    reply = lab.cli("wrap", path, prefix=NOBODY, CNI_PATH="/nowhere")

    assert (reply.stderr, lab.state(), json.loads(path.read_text())) == ("", before, bare)
    new = lab.attached(reply.ok(), runtime=ports(8081))
    assert (old.addresses(), new.addresses()) == (["10.88.0.2"], ["10.88.0.3"])
    assert any("--dport 8081" in rule for rule in lab.rules())
    assert {line.partition(":")[0] for line in lab.cli("validate", saved(reply.json)).ok().splitlines()} == {
        "note",
        "ok",
    }
    for container in (old, new):
        lab.delete(reply.json, container).ok()
    assert [line for line in lab.state() if "10.88." in line] == []


def test_advice_and_refusals_stay_out_of_the_new_file(lab):
    path = saved(stock(bridge(bridge="cni-podman0", note="\x9b2J")))

    advised, refused = lab.cli("wrap", path), lab.cli("wrap", "--host-link", path)

    assert "in chained mode" in advised.stderr and "\x9b" not in advised.stdout
    assert advised.ok()["plugins"][0]["note"] == "\x9b2J"
    assert (refused.status, refused.stdout) == (1, "") and "gateway" in refused.stderr
    assert lab.cli("wrap", "--host-link", "--chained", path).status == 2


def test_a_new_host_link_reaches_no_port_of_the_host_and_stderr_says_so(lab, servers):
    servers.listen(None, 22)

    reply = lab.cli("wrap", "--host-link", saved(stock(macvlan())))

    assert reply.ok()["plugins"] == [{"type": "cni-order", "hostLink": {"allow": []}, "delegates": [macvlan()]}]
    (line,) = reply.stderr.splitlines()
    assert "the link reaches no port of the host" in line
    container = lab.attached(reply.json)
    servers.listen(container.netns, 80)
    assert reaches(None, container.addresses()[0], 80)
    assert is_refused(servers, container.netns, "169.254.1.1", 22)


def test_the_new_file_is_json_in_any_locale(lab):
    path = saved(stock(bridge(note="Zoë 🔧")))

    reply = lab.cli("wrap", path, prefix=[sys.executable, "-X", "utf8=0", "-I"], LC_ALL="C", PYTHONCOERCECLOCALE="0")

    assert reply.stdout.isascii() and reply.ok()["plugins"][0]["delegates"][0]["note"] == "Zoë 🔧"
