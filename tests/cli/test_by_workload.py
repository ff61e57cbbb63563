"""The commands on a network with `workloads`, and `why`."""

import json
import socket

import pytest

from tests.lab.conflists import PORTMAP, bridge, job, macvlan, ports, wrapped
from tests.lab.host import HOME, sh
from tests.lab.reloads import flush
from tests.lab.traffic import is_refused, reaches

FIXED, FOLDER = "169.254.1.1", HOME / "conflists"


def network(*more, **link):
    database = {"match": {"namespace": "prod", "name": "db*"}, "hostLink": {"allow": ["8200/tcp", "8200/udp"]} | link}
    return wrapped(macvlan(dual=True), PORTMAP, hostLink={"allow": []}, workloads=[database, *more])


def saved(conflist):
    FOLDER.mkdir(exist_ok=True)
    (FOLDER / "net.conflist").write_text(json.dumps(conflist))
    return FOLDER / "net.conflist"


def doctor(lab, *ids):
    reply = lab.cli("doctor", "--json", "--conf-dir", FOLDER)
    return reply.status, [(one["id"], one["severity"]) for one in reply.json["findings"] if one["id"] in ids]


def why(lab, port, query="prod/db1"):
    reply = lab.cli("why", query, port, "--json")
    ids = [one["id"] for one in reply.json["findings"]]
    assert reply.status == ("path-open" not in ids)
    return " ".join(ids)


def test_an_edited_entry_is_reported_and_apply_changes_that_jobs_link_alone(lab, servers):
    for port in (8200, 8300):
        servers.listen(None, port)
    database, guest = (lab.attached(network(), **job("db1", namespace)) for namespace in ("prod", "default"))
    file, untouched = saved(network()), [path.read_bytes() for path in lab.records() if guest.id in str(path)]
    assert (doctor(lab, "apply-needed"), lab.cli("apply", "--check", file).status) == ((0, []), 0)

    saved(network(allow=["8300/tcp", "8300/udp"]))

    assert (doctor(lab, "apply-needed"), lab.cli("apply", "--check", file).status) == (
        (1, [("apply-needed", "warning")]),
        1,
    )
    assert lab.cli("doctor", "--conf-dir", FOLDER).stdout.count(f"warning: prod/db1 (net/{database.id[:12]}/eth0): ")
    assert reaches(database.netns, FIXED, 8200)
    assert lab.cli("apply", "--json", file).ok()["changed"] == [
        f"changed: net/{database.id}/eth0: allow to 8300/tcp, 8300/udp"
    ]
    assert reaches(database.netns, FIXED, 8300) and is_refused(servers, database.netns, FIXED, 8200)
    assert is_refused(servers, guest.netns, FIXED, 8300)
    assert [path.read_bytes() for path in lab.records() if guest.id in str(path)] == untouched
    assert (doctor(lab, "apply-needed"), lab.cli("apply", "--check", file).status) == ((0, []), 0)


def test_an_edited_link_does_not_fail_doctor_on_a_network_without_workloads(lab):
    lab.attached(wrapped(macvlan(), hostLink={"allow": "any"}))
    saved(wrapped(macvlan(), hostLink={"allow": []}))

    assert doctor(lab, "apply-needed") == (0, [("apply-needed", "note")])


def test_apply_says_that_a_new_reservation_takes_a_restart(lab):
    lab.attached(network(), **job("dns"))

    reply = lab.cli("apply", saved(network({"match": {"name": "dns"}, "ips": ["192.168.50.53"]})))

    assert "warning: default/dns (net/" in reply.ok()
    assert "was started with other settings for the reservations in workloads" in reply.ok()


@pytest.mark.parametrize("name", ["dns", "web"], ids=["it lacks its own", "it has another's"])
def test_doctor_says_that_a_new_reservation_takes_a_restart(lab, name):
    lab.attached(network(), **job(name))

    saved(network({"match": {"name": "dns"}, "ips": ["192.168.50.53" if name == "dns" else "192.168.50.100"]}))

    assert doctor(lab, "apply-needs-restart") == (1, [("apply-needs-restart", "warning")])


def test_list_and_show_find_a_workload_by_each_of_its_names(lab):
    conflist = network({"match": {"name": "pihole"}, "ips": ["192.168.50.53"]})
    database = lab.attached(conflist, runtime=ports(8080), **job("db1", "prod", "main"))
    guest, pihole = (
        lab.attached(conflist, "db1234", **job("db1")),
        lab.attached(conflist, CNI_ARGS="IgnoreUnknown=1;K8S_POD_NAME=pihole"),
    )

    def listed(query):
        return {row["containerID"] for row in lab.cli("list", query, "--json").ok()}

    for query, container in (
        ("prod/db1", database),
        ("db1/main", database),
        ("prod/db1/main", database),
        ("pihole", pihole),
    ):
        assert listed(query) == {lab.cli("show", query, "--json").ok()["containerID"]} == {container.id}
    assert [listed(query) for query in ("db1", "db12", "prod/db2")] == [{database.id, guest.id}, {guest.id}, set()]
    assert len(listed("net")) == 3 and lab.cli("show", "db1").status == 1
    assert {row["namespace"] for row in lab.cli("list", "--json").ok()} == {"prod", "default", None}
    assert len(lab.cli("list", "prod/db1").ok().splitlines()) == 2
    words, _, rules = " ".join(lab.cli("show", "--verbose", "prod/db1").ok().split()).partition(" Rules ")
    assert (
        "8080/tcp at every address to its port 80" in words and "allow 8200/tcp 8200/udp" in words and "DNAT" in rules
    )
    assert lab.cli("show", "pihole", "--json").ok()["reserved"] == ["192.168.50.53"]


def test_doctor_leads_with_what_is_wrong_and_gives_the_plugins_one_line(lab):
    container = lab.attached(network(), **job("web"))
    container.sh("ip link set eth0 down")

    lines = lab.cli("doctor").stdout.splitlines()

    assert lines[0] == "This node has 1 error."
    assert lines[1].startswith(f"error: default/web (net/{container.id[:12]}/eth0): eth0 is down")
    assert [line.split()[:3] for line in lines if "portmap" in line] == [["ok:", "plugins:", "bandwidth,"]]
    assert sum(one["id"] == "plugin" for one in lab.cli("doctor", "--json").json["findings"]) > 10


def test_validate_warns_of_an_entry_that_an_earlier_one_hides(lab):
    reply = lab.cli("validate", saved(network({"match": {"namespace": "prod", "name": "db1"}})))

    assert "plugins[0].workloads[1]: never applies, as plugins[0].workloads[0] comes first" in reply.ok()


@pytest.mark.parametrize(
    ("workload", "said", "address"),
    [
        ("default/dns", "workloads[1] applies", ".53/"),
        ("prod/db1/g", "workloads[0] applies", ".100/"),
        ("dns", "no entry", ".100/"),
    ],
)
def test_try_runs_as_a_workload(lab, workload, said, address):
    file = saved(network({"match": {"namespace": "default", "name": "dns"}, "ips": ["192.168.50.53"]}))

    printed = lab.cli("try", file, "--workload", workload).ok()

    assert said in printed and f"192.168.50{address}24" in printed and "nothing is left" in printed


@pytest.mark.parametrize("protocol", ["tcp", "udp"])
def test_why_names_what_stands_between_a_container_and_a_port(lab, servers, protocol):
    allow = [f"{port}/{protocol}" for port in range(8200, 8206)]
    lab.attached(network(allow=allow), **job("db1", "prod"))
    for port in (8200, 8203, 8204, 8300):
        servers.listen(None, port)
    servers.listen(None, 8202, ["127.0.0.1"])
    servers.listen(None, 8205, ["192.168.50.1"])
    rules = f"{protocol} dport 8203 drop; {protocol} dport 8204 reject"
    sh("nft -f -", stdin=f"table inet other {{ chain input {{ type filter hook input priority 10; {rules}; }}; }}\n")

    found = [why(lab, f"{port}/{protocol}") for port in (*range(8200, 8206), 8300)]

    assert found == [
        "path-open",
        "no-listener",
        "loopback-only",
        "link-blocked",
        "link-blocked",
        "path-open",
        "not-allowed",
    ]
    assert why(lab, f"[fd63:6e69:6f72::1]:8200/{protocol}") == "path-open"
    assert why(lab, f"{FIXED}:8205/{protocol}") == "no-listener"
    assert why(lab, f"127.0.0.1:8202/{protocol}") == "not-allowed"


def test_why_says_what_a_silent_udp_listener_leaves_unproved(lab):
    lab.attached(network(), **job("db1", "prod"))
    with socket.socket(socket.AF_INET6, socket.SOCK_DGRAM) as listener:
        listener.bind(("::", 8200))

        said = lab.cli("why", "db1", "8200/udp").ok()

        assert listener.recv(1) == b""
    assert "passed the host's firewalls to a listener, but had no answer, so the way back isn't proved" in said


def test_why_follows_a_service_and_knows_when_repair_is_needed(lab, servers):
    lab.attached(network(services={"8500/tcp": "127.0.0.1:8501"}), **job("db1", "prod"))
    assert why(lab, "8500/tcp") == "no-listener"
    servers.listen(None, 8501, ["127.0.0.1"])
    assert why(lab, "8500/tcp") == "path-open"

    flush()

    assert why(lab, "8500/tcp") == "repair-needed"


def test_why_serves_a_container_with_no_link(lab, servers):
    servers.listen(None, 8200)
    lab.attached(wrapped(bridge(), name="bridged"), **job("routed"))
    lab.attached(wrapped(macvlan()), **job("cut-off"))

    assert [why(lab, port, "routed") for port in ("8200/tcp", "8201/tcp")] == ["path-open", "no-listener"]
    assert [why(lab, port, "cut-off") for port in ("8200/tcp", "192.168.50.1:8200/tcp")] == ["not-allowed"] * 2


def test_why_offers_no_service_for_a_listener_that_none_can_reach(lab, servers):
    lab.attached(network(), **job("db1", "prod"))
    servers.listen(None, 8200, ["::1"])

    (finding,) = lab.cli("why", "db1", "8200/tcp", "--json").json["findings"]

    assert (finding["id"], "services" in finding["remedy"]) == ("loopback-only", False)


def test_why_refuses_what_it_cannot_answer(lab):
    container = lab.attached(network(), **job("db1", "prod"))

    assert {lab.cli("why", "db1", port).status for port in ("http", "0/tcp", "1-2/tcp", "host:1/tcp", "1/sctp")} == {2}
    assert "is not an address of this host" in lab.cli("why", "db1", "192.168.50.254:80/tcp").stderr
    assert "no attachment matches db2" in lab.cli("why", "db2", "80/tcp").stderr
    container.destroy()
    assert "isn't running" in lab.cli("why", "db1", "80/tcp").stderr


def test_doctor_names_granted_ports_that_lead_nowhere(lab, servers):
    conflist = network(allow=["8200/tcp", "8201/tcp", "9000-9100/tcp"], services={"53/udp": "127.0.0.53:53"})
    FOLDER.mkdir(), lab.attached(conflist, **job("db1", "prod"))
    ids = "no-listener", "loopback-only"
    assert doctor(lab, *ids) == (0, [("no-listener", "note")] * 3)

    servers.listen(None, 8200)
    servers.listen(None, 8201, ["127.0.0.1"])
    with socket.socket(type=socket.SOCK_DGRAM) as resolver:
        resolver.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
        resolver.bind(("127.0.0.53", 53))

        assert doctor(lab, *ids) == (1, [("loopback-only", "warning")] * 2)
        assert why(lab, "53/udp") == "loopback-only"
