"""Whatever happens to the host, `doctor`, `repair` and health checks say what real packets do."""

import random

import pytest

from tests.kernel.mishaps import MISHAPS, NETWORKS, Scene, mishaps_of
from tests.lab.reloads import troubles


def complaints(reply):
    """The messages of a command's errors and warnings."""
    return [finding["message"] for finding in reply.json["findings"] if finding["severity"] in ("error", "warning")]


def pytest_generate_tests(metafunc):
    """Give each kind of network every mishap alone, and some pairs, which --walk-seed and --mishap-pairs choose."""
    if "mishaps" not in metafunc.fixturenames:
        return
    draw = random.Random(metafunc.config.getoption("walk_seed"))
    cases = []
    for network in NETWORKS:
        cases += [(network, [name]) for name in mishaps_of(network)]
        # A repair that is to be killed must find its work, so it comes first.
        seconds = [name for name in mishaps_of(network) if "killed" not in name]
        for _ in range(metafunc.config.getoption("mishap_pairs")):
            first = draw.choice(mishaps_of(network))
            cases.append((network, [first, draw.choice([name for name in seconds if name != first])]))
    metafunc.parametrize(("network", "mishaps"), cases, ids=[f"{name}: {' + '.join(names)}" for name, names in cases])


@pytest.mark.parametrize("network", NETWORKS)
def test_doctor_and_repair_find_nothing_while_all_is_as_it_was_made(site, network):
    scene = Scene(site, network)
    scene.assert_all_probes_work()

    doctor, repair = scene.doctor(), site.lab.cli("repair", "--json")

    assert (complaints(doctor), complaints(repair), repair.json["changed"]) == ([], [], [])


def test_they_say_well_only_when_packets_get_through(site, network, mishaps):
    scene = Scene(site, network)
    scene.assert_all_probes_work()
    for name in mishaps:
        MISHAPS[name].happen(scene)

    doctor = scene.doctor()
    if not troubles(doctor):
        scene.assert_all_probes_work()
    repair = site.lab.cli("repair", "--json")

    assert "can't check" not in doctor.stdout and "internal error" not in doctor.stdout + repair.stdout
    assert repair.status == 0 or not all(MISHAPS[name].mendable for name in mishaps), complaints(repair)
    if repair.status == 0:
        scene.assert_all_probes_work()
        assert site.lab.cli("repair", "--check").status == 0
    else:
        assert repair.status == 1 and troubles(repair) and troubles(scene.doctor())
        assert scene.failing_probes(), f"every probe works, but {complaints(repair)}"
