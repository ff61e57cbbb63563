"""Results and configs that are too deep or too long, and how long a delegate may take."""

import json

import pytest

from tests.lab.conflists import bridge, chained, scripted, wrapped


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


def addresses(count):
    return [{"address": f"10.{number >> 8}.{number & 255}.1/24"} for number in range(count)]


ROUTES = [{"dst": item["address"]} for item in addresses(20_000)]
RESULTS = {
    "the limit is 200 levels": {"vendor": nested(300)},
    "ips has 20000 entries; the limit is 1024": {"ips": addresses(20_000)},
    "interfaces has 20000 entries; the limit is 1024": {"interfaces": [{"name": f"v{n}"} for n in range(20_000)]},
    ": routes has 20000 entries; the limit is 10000": {"routes": ROUTES},
    "ip4.routes has 20000 entries": {"ip4": {"ip": "10.0.0.2/24", "routes": ROUTES}},
}


def test_a_result_past_a_limit_is_refused_and_the_add_undone(lab):
    container = lab.container()
    lab.delete(wrapped(bridge()), lab.attached(wrapped(bridge()))).ok()
    before = lab.state()

    for cause, result in RESULTS.items():
        lab.script(ADD={"stdout": result})
        message = lab.add(wrapped(bridge(), scripted()), container).error(6)

        assert cause in message and "delegates[1]" in message and "undoing" not in message
        assert (lab.state(), container.links()) == (before, [])


def test_a_prev_result_past_a_limit_is_refused_by_add_and_ignored_by_del(lab):
    container = lab.container()

    for cause, result in RESULTS.items():
        assert cause in lab.add(chained(), container, previous=result).error(6)
        assert lab.records() == []
        lab.delete(chained(), container, previous=result).ok()


@pytest.mark.parametrize(
    ("conflist", "start"),
    [
        (wrapped(scripted(vendor=nested(300))), "delegates: is nested too deeply"),
        (wrapped(scripted(), args={"vendor": nested(300)}), "args: is nested too deeply"),
        (wrapped(scripted(ipam={"type": "static", "routes": ROUTES})), "delegates[0].ipam.routes: has 20000"),
        (wrapped(scripted(ipam={"type": "static", "addresses": addresses(20_000)})), "delegates[0].ipam.addresses"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_config_past_a_limit_is_refused_before_any_delegate_runs(lab, conflist, start):
    container = lab.container()

    assert lab.add(conflist, container).error(6 if "nested" in start else 7).startswith(start)
    assert (lab.calls(), lab.records()) == ([], [])
    lab.delete(conflist, container).ok()


def test_what_is_just_within_the_limits_is_recorded_and_removed(lab):
    conflist = wrapped(scripted(vendor=nested(198)))
    lab.script(ADD={"stdout": {"vendor": nested(199), "ips": addresses(1024), "routes": ROUTES[:10_000]}})
    container = lab.attached(conflist)

    assert (len(container.result["ips"]), len(container.result["routes"])) == (1024, 10_000)
    lab.check(conflist, container).ok()
    lab.delete(conflist, container).ok()
    assert lab.state() == ["link lan0", "link lo"]


@pytest.mark.parametrize(("keys", "count", "seconds"), [({}, 0, 120), ({}, 1000, 1120), ({"timeout": 30}, 1000, 30)])
def test_the_default_timeout_grows_with_the_port_mappings_and_a_set_one_does_not(lab, keys, count, seconds):
    mappings = [{"hostPort": 20000 + n, "containerPort": 80, "protocol": "tcp"} for n in range(count)]

    lab.attached(wrapped(scripted(capabilities={"portMappings": True}), **keys), runtime={"portMappings": mappings})

    (record,) = lab.records()
    assert json.loads(record.read_text())["timeout"] == seconds
