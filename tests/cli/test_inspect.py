"""list and show, and the manners of the command line as a whole."""

import json
import os
import pty
import re
import subprocess

import pytest

from tests.lab.conflists import bridge, macvlan, wrapped
from tests.lab.host import DATA_DIR, sh

CONFLIST = wrapped(macvlan(), bridge(30, ifname="aux0"), hostLink={})
COMMANDS = [
    ["list"],
    ["show", "a"],
    ["validate", "/nowhere"],
    ["try", "/nowhere"],
    ["cleanup"],
    ["repair"],
    ["doctor"],
    ["metrics"],
]
NOBODY = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]


def on_a_terminal(lab, *args, **env):
    ours, theirs = pty.openpty()
    child = subprocess.Popen([lab.executable, *args], env=lab.environment(**env), stdout=theirs, stderr=theirs)
    os.close(theirs)
    child.wait(timeout=60)
    with open(ours, "rb", buffering=0) as screen:
        return screen.read(1 << 16).decode()


def test_list_shows_each_attachments_workload_address_and_state_in_aligned_columns(lab):
    lab.attached(CONFLIST, "a" * 64, CNI_ARGS="IgnoreUnknown=1;NOMAD_JOB_ID=web;NOMAD_GROUP_NAME=app")
    lab.attached(CONFLIST, "bb", CNI_ARGS="IgnoreUnknown=1;K8S_POD_NAMESPACE=prod;K8S_POD_NAME=db-0").destroy()
    lab.add(CONFLIST, lab.container("cc"), prefix=["strace", "-o/dev/null", "-einject=vfork,clone,clone3:signal=KILL"])

    lines = lab.cli("list").ok().splitlines()

    assert [line.split()[:6] for line in lines[1:]] == [
        ["net", "a" * 12, "eth0", "web", "192.168.50.100", "live"],
        ["net", "bb", "eth0", "prod/db-0", "192.168.50.101", "dead"],
        ["net", "cc", "eth0", "-", "-", "partial"],
    ]
    assert [line.split()[7:] for line in lines] == [["GROUP"], ["app"], [], []]
    assert len({tuple(word.start() for word in re.finditer(r"\S+", line))[:7] for line in lines}) == 1
    expected = {"network": "net", "containerID": "bb", "ifname": "eth0", "primary": "192.168.50.101", "state": "dead"}
    assert lab.cli("list", "--json").ok()[1].items() >= expected.items()


def test_list_reads_the_given_data_folder_and_makes_none(lab):
    lab.attached(wrapped(macvlan(), dataDir="/run/elsewhere"))

    assert lab.cli("list", "--json").ok() == []
    assert len(lab.cli("list", "--json", "--data-dir", "/run/elsewhere").ok()) == 1
    assert len(lab.cli("--data-dir", "/run/elsewhere", "list", "--json").ok()) == 1
    assert not DATA_DIR.exists()


def test_show_finds_an_attachment_by_any_of_its_names(lab):
    lab.attached(CONFLIST, "abc1")
    container = lab.attached(CONFLIST, "abd2")
    host_ends = [item["name"] for item in container.result["interfaces"] if item["name"].startswith(("veth", "cnio"))]
    chains = {rule.split()[-1] for rule in lab.rules() if "abd2" in rule and " -j CNI-" in rule}

    for query in ("ABD", "net/abd2/eth0", "192.168.50.101", "10.30.0.3", *host_ends, *chains):
        assert lab.cli("show", query, "--json").ok()["containerID"] == "abd2"
    assert (len(host_ends), len(chains)) == (2, 1)


def test_show_gives_omitted_addresses_delegates_rules_and_the_reason(lab):
    lab.attached(CONFLIST, "abc1")

    text = lab.cli("show", "--verbose", "abc").ok()

    assert re.search(r"aux0 +10\.30\.0\.2/16 +omitted", text)
    assert "because its interface is CNI_IFNAME" in text
    assert all(word in text for word in ("macvlan", "net.aux0", "br30", "-j MASQUERADE", " drop "))


def test_a_networks_name_is_not_taken_for_the_start_of_an_id(lab):
    lab.attached(wrapped(macvlan(), name="db"), "3f2a")
    lab.attached(wrapped(macvlan(start=150), name="web"), "db41")

    for query, expected in (("db", ["3f2a"]), ("db4", ["db41"])):
        assert [row["containerID"] for row in lab.cli("list", query, "--json").ok()] == expected


def test_an_ambiguous_query_lists_the_candidates(lab):
    for container_id in ("abc1", "abc2", "abc"):
        lab.attached(wrapped(macvlan()), container_id)

    reply = lab.cli("show", "ab")

    assert (reply.status, [line.split()[1] for line in reply.stdout.splitlines()[1:]]) == (1, ["abc", "abc1", "abc2"])
    assert lab.cli("show", "abc", "--json").ok()["containerID"] == "abc"
    assert lab.cli("show", "zz").status == 1


@pytest.mark.parametrize(
    "args", [["list"], ["list", "--json"], ["show", "a"], ["show", "a", "--json"], ["show", "\x1b[2J"]]
)
def test_no_terminal_escape_passes_through(lab, args):
    name = "\x1b[2J\x9b1m\u202e\n"
    lab.attached(CONFLIST, "a", CNI_ARGS=f"IgnoreUnknown=1;K8S_POD_NAME={name}")

    reply = lab.cli(*args)

    assert (reply.stdout + reply.stderr).replace("\n", "").isprintable()
    assert "--json" not in args or json.dumps(name) in json.dumps(reply.json)


def test_colour_and_progress_need_a_terminal_and_no_color_turns_colour_off(lab):
    lab.attached(CONFLIST).destroy()

    assert "\x1b[31mdead\x1b[0m" in on_a_terminal(lab, "list")
    assert "\x1b" not in on_a_terminal(lab, "list", NO_COLOR="1") + lab.cli("list").stdout
    assert "cleaning up: 0 of 1" in on_a_terminal(lab, "cleanup")
    lab.attached(CONFLIST)
    assert "checking the plugins: 0 of" in on_a_terminal(lab, "doctor")
    assert "finding the containers: 0 of 1" in on_a_terminal(lab, "repair")


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command[0])
def test_a_closed_pipe_gives_no_traceback(lab, command):
    lab.attached(CONFLIST, "a")
    reader, writer = os.pipe()
    os.close(reader)

    done = subprocess.run(
        [lab.executable, *command], env=lab.environment(), stdout=writer, stderr=subprocess.PIPE, text=True
    )

    os.close(writer)
    assert done.returncode == 1
    assert not re.search("Traceback|Exception|Broken", done.stderr)


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command[0])
def test_without_root_each_command_says_what_is_wrong(lab, command):
    lab.attached(CONFLIST, "a")

    reply = lab.cli(*command, prefix=NOBODY)

    assert reply.status == 1
    assert re.search("root|No such file", reply.stdout + reply.stderr)
    assert not re.search("Traceback|internal error", reply.stdout + reply.stderr)


def test_doctor_passes_no_verdict_on_what_it_could_not_check(lab):
    lab.attached(CONFLIST, "a")

    text = lab.cli("doctor", prefix=NOBODY).stdout

    verdict = text.splitlines()[0]
    assert verdict.endswith("could not be checked in full.") and "error" not in verdict
    assert "0 live attachments" not in text


def test_with_no_arguments_it_points_a_person_to_its_help_and_tells_a_runtime_only_its_versions(lab):
    assert "cni-order --help" in on_a_terminal(lab)
    assert len(lab.cli().stderr.splitlines()) == 2


def test_help_has_examples_and_a_wrong_call_exits_2(lab):
    for command in ([], *COMMANDS):
        assert "examples:\n  cni-order " in lab.cli(*command[:1], "--help").ok()
    assert re.fullmatch(r"cni-order v\d+\.\d+\.\d+\n", lab.cli("--version").ok())
    assert [lab.cli(*args).status for args in (["frobnicate"], ["show"], ["list", "--timeout", "x"])] == [2, 2, 2]


def test_show_finds_a_link_by_each_chain_of_its_policy(lab):
    lab.attached(wrapped(macvlan(), hostLink={"allow": "any"}), "other")
    before = set(re.findall(r"[\w-]+[_-][4-7][0-9a-f]{7}\b", sh("nft list ruleset")))
    lab.attached(wrapped(macvlan(), hostLink={"allow": []}), "wanted")

    chains = set(re.findall(r"chain ([\w-]+[_-][4-7][0-9a-f]{7}) ", sh("nft list ruleset"))) - before

    assert len(chains) > 3 and {lab.cli("show", one, "--json").ok()["containerID"] for one in chains} == {"wanted"}
