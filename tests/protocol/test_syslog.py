"""The syslog line, as heard on a /dev/log that only the test's mount namespace has."""

import re
import socket
import sys
from contextlib import suppress

import pytest

from tests.lab.conflists import chained, macvlan, wrapped
from tests.lab.journal import use_private_dev

CONFLIST = wrapped(macvlan())


@pytest.fixture
def listen(lab):
    use_private_dev()
    opened = []

    def bind(kind=socket.SOCK_DGRAM):
        opened.append(socket.socket(socket.AF_UNIX, kind | socket.SOCK_NONBLOCK))
        opened[-1].bind("/dev/log")
        return opened[-1]

    yield bind
    for one in opened:
        one.close()


def heard(log):
    lines = []
    with suppress(BlockingIOError):
        while data := log.recv(1 << 16):
            lines.append(re.sub(r"\[\d+\]| duration=\d+ms", "", data.decode(), count=2))
    return lines


def test_add_and_del_each_send_one_line_and_del_names_what_only_the_add_was_told(lab, listen):
    log = listen()
    container = lab.attached(CONFLIST, "abc", CNI_ARGS="IgnoreUnknown=1;NOMAD_JOB_ID=web;NOMAD_GROUP_NAME=app")
    lab.check(CONFLIST, container).ok()
    lab.delete(CONFLIST, container).ok()

    rest = "network=net container=abc ifname=eth0 workload=web/app address=192.168.50.100 outcome=ok"
    rest += f" mac={container.result['interfaces'][0]['mac']} addresses=192.168.50.100\n"
    assert heard(log) == [f"<30>cni-order: verb=ADD {rest}", f"<30>cni-order: verb=DEL {rest}"]


def test_every_failure_sends_one_line_without_config_text_or_forged_fields(lab, listen):
    log, container = listen(), lab.container("abc")

    assert "hunter2" in lab.add(wrapped(macvlan(), logLevel="hunter2"), container).error(7)
    lab.invoke("CHECK", b'{"name": "hunter2', container).error(6)
    lab.invoke("ADD", {"name": "hunter2 !"}, container, CNI_ARGS="K8S_POD_NAME=a outcome=ok\nb").error(7)

    assert heard(log) == [
        "<27>cni-order: verb=ADD network=net container=abc ifname=eth0 outcome=failed code=7 cause=config-invalid\n",
        "<27>cni-order: verb=CHECK container=abc ifname=eth0 outcome=failed code=6 cause=malformed\n",
        "<27>cni-order: verb=ADD container=abc ifname=eth0 workload=a\\x20outcome=ok\\nb outcome=failed code=7 "
        "cause=config-invalid\n",
    ]


def test_a_chained_del_whose_teardown_fails_succeeds_and_is_logged_and_counted_as_a_failure(lab, listen):
    conflist = chained(macvlan())
    container, log = lab.attached(conflist), listen()
    code = "import cni_order.verbs.delete as d, cni_order.__main__ as m; d.tear_down = lambda *_: 1 / 0; m.main()"

    reply = lab.invoke("DEL", lab.netconf(conflist, 1), container, prefix=[sys.executable, "-c", code])

    assert (reply.status, reply.stdout) == (0, "") and reply.stderr.count("Traceback") == 1
    (line,) = heard(log)
    assert line.startswith("<27>") and "outcome=failed code=999" in line and "cause=internal-error" in line
    assert 'failures_total{cause="internal-error",network="net",verb="DEL"} 1' in lab.cli("metrics").stdout


def test_syslog_false_turns_it_off_and_a_daemon_that_does_not_read_delays_nothing(lab, listen):
    log = listen()
    lab.attached(wrapped(macvlan(), syslog=False))
    lab.add(wrapped(macvlan(), syslog=False, logLevel="loud"), lab.container()).error(7)
    assert heard(log) == []

    with suppress(BlockingIOError):
        for _ in range(100_000):
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as filler:
                filler.sendto(b"filler", "/dev/log")
    lab.attached(CONFLIST)

    assert set(heard(log)) == {"filler"}


def test_a_stream_socket_gets_the_line_too(lab, listen):
    log = listen(socket.SOCK_STREAM)
    log.listen()

    lab.attached(CONFLIST)

    with log.accept()[0] as connection:
        assert "verb=ADD" in heard(connection)[0]
