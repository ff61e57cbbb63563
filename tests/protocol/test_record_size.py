"""What every delegate is given of the call's config is recorded once."""

import json

import pytest

from tests.lab.conflists import scripted, wrapped

LABELS = {f"label-{number}": "x" * 40 for number in range(5000)}


@pytest.mark.parametrize("key", ["args", "runtimeConfig"])
def test_a_record_is_about_the_size_of_the_config_and_gives_each_delegate_what_its_add_had(lab, key):
    declared = {"capabilities": {"cni": True, "flag": True}}
    delegates = [
        scripted(**declared),
        scripted(**declared, **{key: {"flag": True, "cni": {"own": None}, "more": {}}}),
        scripted(),
        *(scripted(**declared, ifname="net1") for _ in range(3)),
    ]
    container = lab.container()
    netconf = lab.netconf(wrapped(*delegates)) | {key: {"flag": 1, "cni": {"ips": ["10.0.0.2"], **LABELS}}}

    lab.invoke("ADD", netconf, container).ok()

    assert lab.records()[0].stat().st_size < 1.1 * len(json.dumps(netconf))
    for verb in ("CHECK", "DEL"):
        lab.invoke(verb, lab.netconf(wrapped(*delegates)), container).ok()
    added, checked, deleted = (
        [json.dumps(call["stdin"].get(key), sort_keys=True) for call in lab.calls(verb)]
        for verb in ("ADD", "CHECK", "DEL")
    )
    assert added == checked == deleted[::-1] and len(set(added)) > 2
