"""The names that a runtime sends choose an entry of `workloads` on purpose, or the ADD is refused."""

import pytest

from tests.lab.conflists import job, macvlan, wrapped
from tests.lab.host import HOME, saved
from tests.lab.reloads import troubles
from tests.lab.traffic import is_refused, reaches

FIXED = "169.254.1.1"
VAULT, CONSUL = ({"allow": [f"{port}/tcp", f"{port}/udp"]} for port in (8200, 8500))


def network(**match):
    """Every workload reaches Consul, but for the one that matches, which reaches Vault."""
    return wrapped(macvlan(), hostLink=CONSUL, workloads=[{"match": match, "hostLink": VAULT}])


@pytest.fixture
def listening(servers):
    servers.listen(None, 8200)
    servers.listen(None, 8500)
    return servers


def test_a_pod_whose_names_the_thin_multus_sends_twice_gets_its_own_policy(lab, listening):
    names = "IgnoreUnknown=true;K8S_POD_NAMESPACE=shop;K8S_POD_NAME=web"

    pod = lab.attached(network(namespace="shop", name="web"), CNI_ARGS=f"{names};{names}")

    assert reaches(pod.netns, FIXED, 8200) and is_refused(listening, pod.netns, FIXED, 8500)
    assert lab.cli("show", "shop/web", "--json").ok()["containerID"] == pod.id


@pytest.mark.parametrize("args", ["NOMAD_NAMESPACE=prod;{}", "{};NOMAD_NAMESPACE=prod"])
def test_contradicting_names_are_refused_only_where_an_entry_depends_on_them(lab, args):
    args = args.format(job("db")["CNI_ARGS"])
    conflist, container, before = network(namespace="prod"), lab.container(), lab.state()

    assert "gives NOMAD_NAMESPACE different values" in lab.add(conflist, container, CNI_ARGS=args).error(7)

    assert lab.state() == before
    lab.add(wrapped(macvlan()), container, CNI_ARGS=args).ok()
    lab.check(conflist, container, CNI_ARGS=args).ok()
    lab.delete(conflist, container, CNI_ARGS=args).ok()


def test_an_entry_with_no_namespace_serves_the_default_one_and_refuses_a_namesake_in_another(lab, listening):
    conflist, namesake, before = network(name="dns"), lab.container(), lab.state()

    message = lab.add(conflist, namesake, **job("dns", "dev")).error(7)

    assert message.startswith('workloads[0].match: has no namespace, and matches "dev/dns"') and lab.state() == before
    assert reaches(lab.attached(conflist, **job("dns")).netns, FIXED, 8200)
    assert reaches(lab.attached(conflist, **job("web", "dev")).netns, FIXED, 8500)
    lab.add(network(name="dns", namespace="*"), namesake, **job("dns", "dev")).ok()
    assert reaches(namesake.netns, FIXED, 8200)


def test_apply_gives_such_an_entry_to_no_running_namesake(lab, listening):
    meant, namesake = (lab.attached(network(name="other"), **job("dns", namespace)) for namespace in ("default", "dev"))

    reply = lab.cli("apply", "--json", saved(network(name="dns")))

    assert (reply.status, troubles(reply)) == (1, {"workload-refused"})
    assert f"dev/dns (net/{namesake.id[:12]}/eth0) keeps its settings" in lab.cli("doctor", "--conf-dir", HOME).stdout
    assert reaches(meant.netns, FIXED, 8200)
    assert reaches(namesake.netns, FIXED, 8500) and is_refused(listening, namesake.netns, FIXED, 8200)
    lab.check(network(name="dns"), namesake, **job("dns", "dev")).ok()
    lab.delete(network(name="dns"), namesake, **job("dns", "dev")).ok()


def test_validate_and_doctor_name_the_file_and_the_entry(lab):
    file = saved(network(group="db"))

    for command, severity in ((["validate", file], "warning"), (["doctor", "--conf-dir", HOME], "note")):
        findings = lab.cli(*command, "--json").json["findings"]

        (finding,) = (found for found in findings if found["id"] == "workload-namespace-missing")
        assert finding["severity"] == severity
        assert finding["message"].startswith(f"{file}: plugins[0].workloads[0].match: ")
