"""What a playbook needs of wrap, try, adopt and apply: JSON, a check mode, and no change the second time."""

import pytest

from tests.lab.conflists import PORTMAP, bridge, macvlan, stock, wrapped
from tests.lab.host import DATA_DIR, HOME, saved, sh
from tests.lab.traffic import is_refused, reaches


def test_wrap_and_apply_open_a_port_once_and_change_nothing_the_second_time(lab, servers):
    for port in (22, 8500):
        servers.listen(None, port)
    path = saved(lab.cli("wrap", "--host-link", saved(wrapped(macvlan()))).ok())
    container = lab.attached(lab.cli("wrap", path).ok())

    def converge():
        """Wrap the file in place and apply it. Returns whether each of the two changed something."""
        before = path.read_text()
        path.write_text(lab.cli("wrap", "--host-link", "--allow", "8500/TCP", "--allow", "8500/udp", path).stdout)
        return path.read_text() != before, bool(lab.cli("apply", "--json", path).ok()["changed"])

    assert [converge(), converge()] == [(True, True), (False, False)]
    assert reaches(container.netns, "169.254.1.1", 8500)
    assert is_refused(servers, container.netns, "169.254.1.1", 22)


@pytest.mark.parametrize(
    ("args", "complaint"),
    [
        (["--host-link", "--allow", "8500"], '--allow: "8500" must be'),
        (["--host-link", "--allow", "80/tcp", "--allow", "70000/tcp"], '--allow: "70000/tcp" must be'),
        (["--host-link", "--allow", "\x1b[2J"], r'--allow: "\x1b[2J" must be'),
        (["--host-link", "--allow", "any", "--allow", "80/tcp"], "--allow any opens every port"),
        (["--allow", "80/tcp"], "--allow needs --host-link"),
    ],
)
def test_a_wrong_allow_is_refused_by_name(lab, args, complaint):
    reply = lab.cli("wrap", *args, saved(stock(macvlan())))

    assert (reply.status, reply.stdout) == (2, "") and complaint in reply.stderr


def test_adopt_checks_without_changing_and_reports_a_change_only_the_first_time(lab):
    conflist = stock(bridge())
    lab.cache(conflist, lab.attached(conflist))

    def adopt(*flags):
        reply = lab.cli("adopt", "--json", *flags, "net")
        return reply.status, [(row["adopted"], row["changed"]) for row in reply.json], reply.stderr

    assert [adopt("--check"), adopt("--dry-run")] == [(1, [(True, True)], ""), (0, [(True, True)], "")]
    assert (DATA_DIR.exists(), sh("ip xfrm policy")) == (False, "")
    assert adopt() == (0, [(True, True)], "")
    assert adopt() == adopt("--check") == (0, [(True, False)], "")
    assert lab.cli("adopt", "net").ok() == "ok: net is adopted, with 1 live attachment\n"
    sh("ip xfrm policy flush ptype sub")
    assert [adopt("--check")[0], adopt()[1], adopt()[1]] == [1, [(True, True)], [(True, False)]]
    assert [adopt("--forget", "--check")[0], adopt("--forget")[1], adopt("--forget")[1]] == [1, [(False, True)], []]


def test_adopt_warns_only_of_a_name_that_no_cache_entry_or_conflist_has(lab):
    stopped = stock(bridge(), name="stopped")
    container = lab.attached(stopped)
    lab.cache(stopped, container)
    container.destroy()
    saved(stock(macvlan(), name="idle"))

    reply = lab.cli("adopt", "--conf-dir", HOME, "stopped", "idle", "nomad", "nomda")

    (warning,) = reply.stderr.splitlines()
    assert reply.status == 0 and "no cache entry or conflist names the network nomda" in warning


def test_try_prints_one_json_object_whether_it_works_leaks_or_is_refused(lab):
    works, leaks = (lab.cli("try", "--json", saved(form(bridge(), PORTMAP))) for form in (wrapped, stock))
    refused = lab.cli("try", "--json", saved(wrapped(bridge(), timeout="soon")))

    assert (works.ok()["ok"], works.json["left"]) == (True, [])
    assert works.json["result"]["ips"][0]["address"] == "10.88.0.2/16"
    assert {"status": "ok", "message": "DEL"} in works.json["steps"]
    assert (leaks.status, leaks.json["ok"]) == (1, False) and "10.88.0.2" in "".join(leaks.json["left"])
    (step,) = refused.json["steps"]
    assert (refused.status, step["status"]) == (1, "failed") and "timeout" in step["message"]
