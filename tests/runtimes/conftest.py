import tempfile
from contextlib import closing
from functools import partial

import pytest

pytest.register_assert_rewrite("tests.runtimes.harness")

from tests.lab.tools import fetched  # noqa: E402
from tests.runtimes.harness.cnitool import Cnitool  # noqa: E402
from tests.runtimes.harness.containerd import Cri, Ctr  # noqa: E402
from tests.runtimes.harness.kubernetes import Kubernetes  # noqa: E402
from tests.runtimes.harness.node import LOGS, PLUGINS, Node  # noqa: E402
from tests.runtimes.harness.nomad import DockerNomad, Nomad  # noqa: E402
from tests.runtimes.harness.podman import Podman  # noqa: E402

RUNTIMES = {
    "nomad": Nomad,
    "nomad-1.3": partial(Nomad, version="1.3.14"),
    "nomad-docker": DockerNomad,
    "podman": Podman,
    "ctr": Ctr,
    "cri": Cri,
    "cri-2": partial(Cri, major=2),
    "cnitool": Cnitool,
}


@pytest.fixture
def node(lab):
    """A booted Node around the lab. If the test fails, the ends of its logs are shown."""
    with tempfile.TemporaryDirectory(prefix="cni-order-node-") as disk, closing(Node(lab, disk)) as node:
        node.boot()
        yield node
        for log in sorted(LOGS.iterdir()):  # pytest shows this if the test failed.
            print(f"--- {log.name}", *log.read_text(errors="replace").splitlines()[-30:], sep="\n")


@pytest.fixture(params=RUNTIMES)
def runtime(request, node):
    """Run the test once with each runtime, on the node."""
    return RUNTIMES[request.param](node)


@pytest.fixture
def versioned_bridge(node):
    """Give the node plugins 1.3.0, with a `bridge` that states its version.

    Nomad calls CHECK only if `bridge` says that it is 1.3.0 or later, and this build doesn't know.
    """
    plugins = fetched("cni-plugins-1.3.0/lib/cni")
    node.use_plugins(plugins)
    about = "echo CNI bridge plugin v1.3.0 >&2"
    script = f'#!/bin/sh\nif [ "$CNI_COMMAND" ]; then exec "{plugins}/bridge"; fi\n{about}\n'
    node.write(PLUGINS / "bridge", script).chmod(0o755)


@pytest.fixture
def nomad(node, versioned_bridge):
    return Nomad(node)


@pytest.fixture
def docker_nomad(node, versioned_bridge):
    return DockerNomad(node)


@pytest.fixture
def kubernetes(node):
    """A function that starts the cluster, given kube-proxy's mode and flags. Configure the node first."""
    return partial(Kubernetes, node)


@pytest.fixture
def podman(node):
    return Podman(node)
