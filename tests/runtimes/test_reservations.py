"""`workloads` under the real runtimes, which name their containers themselves."""

from functools import partial

import pytest

from tests.lab.conflists import PORTMAP, macvlan, wrapped
from tests.lab.host import sh
from tests.lab.traffic import is_refused, reaches
from tests.runtimes.harness.images import browse
from tests.runtimes.harness.node import eventually

ADDRESS, MAC, FIXED = "192.168.50.53", "02:00:5e:10:00:53", "169.254.1.1"


def network(**match):
    reserved = {"match": match, "ips": [ADDRESS], "mac": MAC}
    database = {"match": {"namespace": "prod", "name": "db*"}, "hostLink": {"allow": ["8200/tcp", "8200/udp"]}}
    capabilities = {"portMappings": True, "ips": True}
    return wrapped(
        macvlan(), PORTMAP, capabilities=capabilities, hostLink={"allow": []}, workloads=[reserved, database]
    )


def has_it(node, workload):
    mac = node.run("nsenter", f"--net={workload.netns}", "ip", "-j", "link", "show", "eth0")[0]["address"]
    return (workload.reported, node.addresses(workload)["eth0"], mac) == (ADDRESS, [ADDRESS], MAC)


@pytest.mark.parametrize("driver", ["nomad", "docker_nomad"])
def test_a_job_keeps_its_address_through_replacements_and_an_update_and_a_second_is_refused(request, node, driver):
    nomad, lan = request.getfixturevalue(driver), node.lab.lan.netns
    node.configure(network(namespace="default", name="web"))
    workload = nomad.start("net", check="alloc")

    for number in range(13):
        earlier = workload
        if number < 12:
            nomad.api(f"allocation/{earlier.id}/stop", "POST")
        else:
            nomad.submit("net", 1, "alloc", meta={"release": "2"})
        workload = eventually(lambda earlier=earlier: next((one for one in nomad.running(1) if one != earlier), None))

        eventually(partial(sh, "ss -Hlt sport = 80", netns=workload.netns))  # Traffic would refresh the neighbours.
        assert has_it(node, workload) and all(browse(netns, ADDRESS, timeout=1) for netns in (lan, None))
        nomad.wait_for_teardown(earlier)
        assert has_it(node, workload) and all(browse(netns, ADDRESS) for netns in (lan, None))
        node.lab.age_records()  # The first successor has waited for its young predecessor. The others need not.

    nomad.submit("net", 2, "alloc", meta={"release": "2"})
    (failed,) = eventually(lambda: [one for one in nomad.api("job/web/allocations") if one["ClientStatus"] == "failed"])
    assert f"{ADDRESS} is held by net/{workload.id}/eth0 (default/web), and it runs" in str(failed["TaskStates"])
    assert has_it(node, workload) and browse(lan, ADDRESS)


def test_a_job_has_its_address_again_after_a_reboot(node, nomad):
    node.configure(network(name="web"))
    nomad.start("net", check="alloc")

    node.reboot()
    nomad.start_agents()

    eventually(lambda: browse(node.lab.lan.netns, ADDRESS, timeout=1))
    assert has_it(node, nomad.running(1)[0])


@pytest.mark.parametrize("driver", ["nomad", "docker_nomad"])
def test_a_job_cannot_name_itself(request, node, servers, driver):
    nomad = request.getfixturevalue(driver)
    node.configure(network(name="dns"))
    servers.listen(None, 8200)
    lies = {"NOMAD_NAMESPACE": "prod", "K8S_POD_NAMESPACE": "prod", "K8S_POD_NAME": "db1"}
    nomad.start_agents()
    nomad.api("namespace/prod", "POST", {"Name": "prod"})

    for namespace in ("prod", "default"):
        nomad.submit("net", 1, name="db1", namespace=namespace, args=lies if namespace == "default" else None)

    eventually(lambda: [row["state"] for row in node.cli("list", "db1", "--json").ok()] == ["live"] * 2)
    database, guest = (node.cli("show", f"{one}/db1", "--json").ok()["netns"] for one in ("prod", "default"))
    assert reaches(database, FIXED, 8200) and is_refused(servers, guest, FIXED, 8200)
    assert [node.cli("why", f"{one}/db1", "8200/tcp").status for one in ("prod", "default")] == [0, 1]


def test_podmans_container_has_its_address_by_name_and_through_a_reload(node, podman):
    node.configure(network(name="pihole"))
    other, workload = podman.start("net"), podman.start("net", "--name=pihole")
    assert has_it(node, workload) and other.reported == "192.168.50.100"

    podman.run("network", "reload", workload.id)

    assert has_it(node, workload)
    assert node.cli("show", "pihole", "--json").ok()["containerID"] == workload.id


def test_a_pod_has_its_address_by_name(node, kubernetes):
    node.configure(network(namespace="default", name="web*"))
    cluster = kubernetes()

    for name in ("web-1", "web-2"):
        pod, other = cluster.start_many(name, f"not-{name}")

        assert has_it(node, pod) and other.reported != ADDRESS
        cluster.stop(pod, other)
