"""What delegates are sent, and in which order."""

import json
import shutil
from pathlib import Path

import pytest

from tests.lab.conflists import macvlan, scripted, wrapped
from tests.lab.host import HOME, wait_until
from tests.lab.processes import Failures


def making(ifname, address, **keys):
    result = {"interfaces": [{"name": ifname, "sandbox": "/ns"}], "ips": [{"address": address, "interface": 0}]}
    return scripted(**{"ifname": ifname, "ADD": {"stdout": result}, **keys})


def sent(lab, verb, *path):
    def follow(value):
        for key in path:
            value = value.get(key) if isinstance(value, dict) else value and value[key]
        return value

    return [follow(call) for call in lab.calls(verb)]


def test_the_cni_ifname_chain_runs_first_and_del_reverses_everything(lab):
    conflist = wrapped(
        making("aux0", "10.2.0.2/24", n=3),
        making("eth0", "10.0.0.2/24", n=1),
        scripted(ifname="aux0", n=4),
        scripted(n=2),
    )
    container = lab.attached(conflist)

    lab.check(conflist, container).ok()
    lab.delete(conflist, container).ok()

    assert [sent(lab, verb, "stdin", "n") for verb in ("ADD", "CHECK", "DEL")] == [
        [1, 2, 3, 4],
        [1, 2, 3, 4],
        [4, 3, 2, 1],
    ]
    assert sent(lab, "ADD", "env", "CNI_IFNAME") == ["eth0", "eth0", "aux0", "aux0"]
    assert sent(lab, "ADD", "stdin", "name") == ["net", "net", "net.aux0", "net.aux0"]
    assert sent(lab, "ADD", "stdin", "ifname") == [None] * 4
    own = ("stdin", "prevResult", "ips", 0, "address")
    assert sent(lab, "ADD", *own) == [None, "10.0.0.2/24", None, "10.2.0.2/24"]
    assert sent(lab, "CHECK", *own) == sent(lab, "DEL", *own)[::-1] == ["10.0.0.2/24"] * 2 + ["10.2.0.2/24"] * 2


def test_a_delegate_gets_what_it_declares_and_only_the_first_chain_gets_address_requests(lab):
    conflist = wrapped(
        scripted(capabilities={"ips": True, "mac": False}),
        scripted(ifname="aux0"),
        args={"cni": {"ips": ["10.0.0.9"], "labels": []}},
    )
    container = lab.container()

    lab.add(
        conflist,
        container,
        runtime={"ips": ["10.0.0.9/24"], "mac": "02:00"},
        CNI_ARGS="IP=10.0.0.9;K=$(v);MAC=02:00;GATEWAY=g",
    ).ok()
    lab.delete(conflist, container, runtime=None).ok()

    assert sent(lab, "ADD", "stdin", "runtimeConfig") == [{"ips": ["10.0.0.9/24"]}, None]
    assert sent(lab, "ADD", "stdin", "args", "cni") == [{"ips": ["10.0.0.9"], "labels": []}, {"labels": []}]
    assert sent(lab, "ADD", "env", "CNI_ARGS") == ["IP=10.0.0.9;K=$(v);MAC=02:00;GATEWAY=g", "K=$(v)"]
    for path in (("stdin", "runtimeConfig"), ("env", "CNI_ARGS")):
        assert sent(lab, "DEL", *path) == sent(lab, "ADD", *path)[::-1]


def test_what_the_first_chain_drops_from_prev_result_is_merged_back(lab):
    previous = making("net1", "10.1.0.2/24")["ADD"]["stdout"] | {"vendor": 1}

    result = lab.add(
        wrapped(making("eth0", "10.0.0.2/24"), secondaryAddresses="report"), lab.container(), previous=previous
    ).ok()

    assert sent(lab, "ADD", "stdin", "prevResult", "ips") == [previous["ips"]]
    assert ([ip["address"] for ip in result["ips"]], result["vendor"]) == (["10.0.0.2/24", "10.1.0.2/24"], 1)


def test_an_old_delegate_is_called_at_the_highest_common_version_and_spared_verbs_it_lacks(lab):
    lab.script_old_versions()
    conflist = wrapped(
        making("eth0", "10.0.0.2/24"), scripted("scripted-0.3.1"), scripted("scripted-0.2.0"), version="1.1.0"
    )
    container = lab.attached(conflist)

    lab.check(conflist, container).ok()
    lab.delete(conflist, container).ok()

    assert sent(lab, "ADD", "stdin", "cniVersion") == ["1.1.0", "1.1.0", "0.3.1", "1.1.0", "0.2.0"]
    assert sent(lab, "ADD", "stdin", "prevResult")[2]["ips"][0]["version"] == "4"
    assert sent(lab, "ADD", "stdin", "prevResult")[4]["ip4"] == {"ip": "10.0.0.2/24"}
    assert container.result["ips"] == [{"address": "10.0.0.2/24", "interface": 0}]
    assert sent(lab, "CHECK", "type") == ["scripted"]
    assert sent(lab, "DEL", "stdin", "cniVersion") == ["0.2.0", "0.3.1", "1.1.0"]


def test_a_pinned_version_is_not_negotiated(lab):
    lab.script_old_versions()

    assert "delegates[0]" in lab.add(wrapped(scripted("scripted-0.3.1", cniVersion="0.4.0")), lab.container()).error(1)


def test_a_failed_add_undoes_the_failed_delegate_and_those_before_it_and_no_other(lab):
    conflist = wrapped(scripted(n=1), scripted(n=2, ADD={"exit": 1}), scripted(n=3), scripted(n=4, ifname="aux0"))

    lab.add(conflist, lab.container()).error()

    assert (sent(lab, "DEL", "stdin", "n"), lab.records()) == ([2, 1], [])


def test_default_routes_that_only_the_results_reveal_fail_the_add(lab):
    default = {"stdout": {"routes": [{"dst": "::/0"}]}}

    assert "IPv6 default route" in lab.add(
        wrapped(scripted(ADD=default), scripted(ifname="aux0", ADD=default)), lab.container()
    ).error(7)
    assert len(lab.calls("DEL")) == 2


def test_the_record_is_there_before_the_first_delegate_and_is_private(lab):
    conflist, container = (wrapped(scripted(ADD={"wait_for": "/run/lab/go"}, password="secret")), lab.container())
    adding = lab.start([lab.executable], lab.environment("ADD", container), lab.netconf(conflist))
    wait_until(lambda: lab.calls("ADD"))

    (record,) = lab.records()
    assert (json.loads(record.read_text())["state"], record.stat().st_mode & 0o777) == ("adding", 0o600)
    Path("/run/lab/go").touch()
    lab.finish(adding).ok()
    assert json.loads(record.read_text())["state"] == "attached"


def test_a_gone_netns_is_an_empty_variable_and_only_failures_about_it_are_excused(lab):
    for message, status in (("failed to open netns", 0), ("the controller is down", 1)):
        conflist = wrapped(scripted(DEL={"exit": 1, "stdout": {"code": 999, "msg": message}}))
        container = lab.attached(conflist)
        container.destroy()

        assert lab.delete(conflist, container).status == status
    assert sent(lab, "DEL", "env", "CNI_NETNS") == ["", ""]


@pytest.mark.parametrize(
    ("args", "names", "granted"),
    [
        ("K8S_POD_NAME=web", ["eth0"], {"ips": ["10.0.0.2"]}),
        ("K8S_POD_NAME=web;K8S_POD_NAMESPACE=prod", ["eth0", "aux0"], None),
    ],
    ids=["podman", "Kubernetes"],
)
def test_podman_alone_sees_one_interface_and_has_ips_passed_on_undeclared(lab, args, names, granted):
    conflist = wrapped(making("eth0", "10.0.0.2/24"), making("aux0", "10.2.0.2/24"), capabilities={"ips": True})

    result = lab.add(conflist, lab.container(), runtime={"ips": ["10.0.0.2"]}, CNI_ARGS=args).ok()

    assert [item["name"] for item in result["interfaces"]] == names
    assert sent(lab, "ADD", "stdin", "runtimeConfig") == [granted, None]


def test_a_large_config_reaches_a_delegate_whole(lab):
    lab.attached(wrapped(scripted(padding="x" * 2**21, ADD={"stderr": "y" * 2**20})))

    assert sent(lab, "ADD", "stdin", "padding") == ["x" * 2**21]


def test_a_delegate_that_is_being_overwritten_is_tried_again(lab):
    shutil.copy(f"{lab.plugins}/loopback", HOME / "plugins/busy")
    refusals = Failures("execve", "ETXTBSY")
    with open(HOME / "plugins/busy", "ab"):
        adding = lab.start_call("ADD", wrapped({"type": "busy"}), lab.container(), prefix=refusals.prefix)
        wait_until(lambda: refusals.count() >= 3)

    assert lab.finish(adding).ok()["interfaces"][0]["name"] == "lo"


@pytest.mark.parametrize("exists", [True, False])
def test_an_address_that_names_no_interface_gets_one_only_with_its_real_mac(lab, exists):
    ips = [{"address": "10.0.0.2/24"}]
    maker = [macvlan(mac="02:00:00:00:00:07")] * exists
    container = lab.container()

    result = lab.add(wrapped(*maker, scripted(ADD={"stdout": {"ips": ips}}), scripted()), container).ok()

    assert sent(lab, "ADD", "stdin", "prevResult")[1] == {"cniVersion": "1.0.0", "ips": ips}
    listed = [{"name": "eth0", "mac": "02:00:00:00:00:07", "sandbox": container.netns}]
    assert result == {"cniVersion": "1.0.0"} | (
        {"interfaces": listed, "ips": [{**ips[0], "interface": 0}]} if exists else {"ips": ips}
    )
