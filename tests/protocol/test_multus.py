"""Multus is wrapped, and so is a network that it calls. A script stands in for Multus."""

import json

import pytest

from tests.lab.conflists import bridge, stock, wrapped
from tests.lab.host import HOME

INNER = wrapped(bridge(), name="inner", timeout=5)
# The thick Multus calls its networks from a daemon, which doesn't have the environment that its shim was given.
ENVIRONMENTS = {"multus": "", "multus-shim": "-u CNI_ORDER_DELEGATE -u CNI_ORDER_DEADLINE"}


@pytest.fixture(params=ENVIRONMENTS)
def multus(lab, request):
    """The config of a Multus that calls INNER for net1."""
    (HOME / "inner.json").write_text(json.dumps(lab.netconf(INNER)))
    program = HOME / "plugins" / request.param
    command = f"env {ENVIRONMENTS[request.param]} CNI_IFNAME=net1 {lab.executable}"
    program.write_text(f"#!/bin/sh\nexec {command} <{HOME}/inner.json\n")
    program.chmod(0o755)
    return {"type": request.param}


def test_the_add_is_refused_and_the_pod_can_be_deleted(lab, multus):
    pod, before = lab.container(), lab.state()

    message = lab.add(wrapped(multus), pod).error(7)

    assert "unwrap Multus" in message and "undoing" not in message
    lab.delete(wrapped(multus), pod).ok()
    assert lab.state() == before


def test_a_pod_from_before_multus_was_wrapped_leaves_nothing(lab, multus):
    bystander = lab.attached(stock(multus))
    before, pod = lab.state(), lab.attached(stock(multus))

    lab.delete(wrapped(multus), pod).ok()

    assert (lab.state(), pod.links(), bystander.links()) == (before, [], ["net1"])
