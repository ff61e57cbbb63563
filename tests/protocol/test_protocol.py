"""The executable's side of the specification."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from tests.lab.conflists import scripted, wrapped
from tests.lab.host import DATA_DIR, HOME

NETCONF = {"cniVersion": "1.1.0", "name": "net", "type": "cni-order", "delegates": [scripted()]}
PREVIOUS = {
    "interfaces": [{"name": "aux0", "sandbox": "/ns"}, {"name": "eth0", "sandbox": "/ns"}],
    "ips": [{"address": "10.2.0.2/24", "interface": 0}, {"address": "10.0.0.2/24", "interface": 1}],
}
CHAINED = {"cniVersion": "1.0.0", "name": "net", "type": "cni-order", "prevResult": PREVIOUS}


def test_the_about_text_starts_with_a_plain_version_and_reads_nothing(lab):
    never_ending, writer = os.pipe()
    about = subprocess.run([lab.executable], env={}, stdin=never_ending, capture_output=True, text=True, timeout=30)
    os.close(never_ending), os.close(writer)

    assert (about.returncode, about.stdout) == (0, "")
    assert re.match(r"cni-order v\d+\.\d+\.\d+\n", about.stderr)


@pytest.mark.parametrize(
    ("stdin", "echoed"), [(b"", "1.1.0"), (b"\xff{", "1.1.0"), (b'{"cniVersion" : "0.4.0"}', "0.4.0")]
)
def test_version_answers_whatever_it_is_given(lab, stdin, echoed):
    answer = lab.invoke("VERSION", stdin, CNI_NETNS="dummy", CNI_PATH="dummy").ok()

    assert answer == {
        "cniVersion": echoed,
        "supportedVersions": ["0.1.0", "0.2.0", "0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0"],
    }


# Each has every later fault too, which shows the order of the checks.
@pytest.mark.parametrize(
    ("verb", "env", "stdin", "code", "cause"),
    [
        ("ADD", {"CNI_NETNS": "", "CNI_IFNAME": None}, b"{", 4, "[CNI_NETNS,CNI_IFNAME]"),
        ("DEL", {"CNI_CONTAINERID": "../x"}, b"{", 4, "CNI_CONTAINERID"),
        ("DEL", {"CNI_IFNAME": "a" * 16}, b"{", 4, "CNI_IFNAME"),
        ("ADD", {"CNI_IFNAME": os.fsdecode(b"\xff")}, b"{", 4, "CNI_IFNAME"),
        ("ADD", {"CNI_ARGS": os.fsdecode(b"A=\xff")}, b"{", 4, "CNI_ARGS"),
        ("JUMP", {}, b"{", 6, "line 1"),
        ("JUMP", {}, b"", 6, "empty"),
        ("JUMP", {}, {"cniVersion": "9"}, 7, "missing network name"),
        ("JUMP", {}, {"name": "a/b"}, 7, "name"),
        ("JUMP", {}, {"name": "n", "cniVersion": "9"}, 4, "JUMP"),
        ("ADD", {}, {"name": "n", "cniVersion": "9"}, 1, "1.1.0"),
        ("ADD", {}, {"name": "n", "cniVersion": 1.0}, 6, "must be a string"),
        ("CHECK", {}, {"name": "n"}, 1, "0.4.0"),
        ("GC", {}, {"name": "n", "cniVersion": "1.0.0"}, 1, "1.1.0"),
        ("STATUS", {}, {"name": "n", "cniVersion": "1.0.0"}, 1, "1.1.0"),
        ("ADD", {}, {**NETCONF, "host_link": {}}, 2, "hostLink"),
        ("ADD", {}, {**NETCONF, "timeout": -1}, 7, "timeout"),
        ("ADD", {}, {**NETCONF, "delegates": [scripted(), {"type": "absent"}]}, 7, "delegates[1].type"),
        ("ADD", {}, {"name": "n"}, 7, "no prevResult"),
        ("ADD", {}, {**CHAINED, "prevResult": {"ips": [1]}}, 6, "prevResult"),
        ("ADD", {"CNI_NETNS": "/proc/self/ns/net"}, NETCONF, 8, "own netns"),
        ("DEL", {"CNI_NETNS": "/proc/self/ns/net"}, NETCONF, 8, "own netns"),
        pytest.param("ADD", {}, b" " * (5 * 2**20), 6, "4 MiB", id="too large"),
        pytest.param(
            "ADD", {}, b'{"name":"n","prevResult":{},"x":' + b"[" * 500 + b"]" * 500 + b"}", 6, "nested", id="too deep"
        ),
    ],
)
def test_bad_input_gets_the_reference_code_and_changes_nothing(lab, verb, env, stdin, code, cause):
    assert cause in lab.invoke(verb, stdin, lab.container(), **env).error(code)
    assert (lab.calls(), lab.records()) == ([], [])


def test_stdin_that_cannot_be_read_is_error_5(lab):
    with open(os.devnull, "wb") as write_only:
        env = lab.environment("ADD", lab.container())
        done = subprocess.run([lab.executable], env=env, stdin=write_only, capture_output=True)

    assert b'"code":5' in done.stdout


def test_the_override_allows_the_plugins_own_netns(lab):
    lab.invoke("ADD", NETCONF, lab.container(), CNI_NETNS="/proc/self/ns/net", CNI_NETNS_OVERRIDE="true").ok()

    assert len(lab.calls("ADD")) == 1


def test_no_cni_version_means_0_1_0(lab):
    answer = lab.invoke("ADD", {"name": "net", "prevResult": PREVIOUS}, lab.container()).ok()

    assert answer == {"cniVersion": "0.1.0", "ip4": {"ip": "10.0.0.2/24"}}


def test_chained_mode_orders_prev_result_and_prints_nothing_else(lab):
    container = lab.container()

    answer = lab.invoke("ADD", CHAINED, container).ok()

    assert (answer["interfaces"][0]["name"], answer["ips"]) == ("eth0", [{"address": "10.0.0.2/24", "interface": 0}])
    assert [lab.invoke(verb, CHAINED, container).ok() for verb in ("CHECK", "DEL")] == ["", ""]
    assert lab.records() == []


def test_check_fails_in_another_netns_than_the_recorded_one(lab):
    container = lab.attached(wrapped(scripted()))
    container.destroy()

    lab.check(wrapped(scripted()), lab.container(container.id, container.name)).error(8)


@pytest.mark.parametrize(
    ("delegate", "code"),
    [
        (scripted(), None),
        (scripted("scripted-1.0.0", STATUS={"exit": 1}), None),
        (scripted(STATUS={"exit": 1, "stdout": {"code": 999, "msg": "not ready"}}), 50),
        (scripted(STATUS={"signal": 9}), 50),
        (scripted("scripted-0.3.1", cniVersion="1.0.0"), 50),
        (scripted(STATUS={"exit": 1, "stdout": {"code": 50}}), 50),
        (scripted(STATUS={"exit": 1, "stdout": {"code": 51}}), 51),
        ({"type": "absent"}, 50),
        (scripted(ifname="a b"), 7),
    ],
)
def test_status_fails_when_a_delegates_does_or_add_is_impossible(lab, delegate, code):
    lab.script_old_versions()

    reply = lab.invoke("STATUS", {**NETCONF, "delegates": [delegate]})

    assert (reply.json["code"] if reply.status else reply.stdout) == (code or "")


def test_a_copy_of_the_plugin_under_another_name_cannot_be_nested(lab):
    (HOME / "plugins/alias").symlink_to(lab.executable)

    assert "nested" in lab.add(wrapped({"type": "alias"}), lab.container()).error(7)


def test_a_failed_del_avoids_the_words_that_go_cni_takes_for_success(lab):
    words = "pool not found: no such file or directory"
    conflist = wrapped(scripted(DEL={"exit": 1, "stdout": {"code": 100, "msg": words}}))

    assert "pool not-found: no-such-file-or-directory" in lab.delete(conflist, lab.attached(conflist)).error(100)


@pytest.mark.parametrize("verb", ["ADD", "CHECK", "DEL"])
def test_what_a_delegate_says_on_stderr_is_passed_on_though_it_succeeds(lab, verb):
    conflist, container = wrapped(scripted(**{verb: {"stderr": "this key is deprecated\n"}})), lab.container()

    replies = {each: lab.call(each, conflist, container) for each in ("ADD", "CHECK", "DEL")}

    said = replies.pop(verb)
    assert said.status == 0 and said.stderr.endswith("delegates[0] (scripted on eth0): this key is deprecated\n")
    assert [reply.stderr for reply in replies.values()] == ["", ""]


def test_logs_go_to_stderr_and_the_file_as_plain_text(lab):
    conflist = wrapped(scripted(ADD={"stderr": "\x1b[2Jone\ntwo"}), logFile="/run/lab/log", logLevel="info")

    reply = lab.add(conflist, lab.container())

    for text in (reply.stderr, Path("/run/lab/log").read_text()):
        assert r"\x1b[2Jone\ntwo" in text


@pytest.mark.parametrize("file", ["/dev/full", "/nowhere/log", "/run/lab/fifo"])
def test_a_log_that_cannot_be_written_never_fails_a_call(lab, file):
    os.mkfifo("/run/lab/fifo")

    lab.add(wrapped(scripted(), logFile=file, logLevel="debug"), lab.container()).ok()


def test_a_closed_stderr_does_not_turn_a_file_of_ours_into_the_log(lab):
    closing = ["sh", "-c", 'exec "$0" 2>&-']

    lab.add(wrapped(scripted(), logLevel="debug"), lab.container(), prefix=closing).ok()

    assert (DATA_DIR / "lock").read_bytes() == b""
