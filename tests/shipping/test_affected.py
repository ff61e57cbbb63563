"""install.sh names the conflists that need a change. tests/shipping/test_packages.py shows that the packages do too."""

import json
import os
from pathlib import Path

import pytest

from tests.lab.conflists import macvlan, stock, wrapped
from tests.lab.host import HOME, SYSTEM_PATH, stand_in
from tests.lab.product import offline_pip
from tests.shipping.checks import named_conflists, overlay

FOLDER, NOMADS = Path("/etc/cni/net.d"), Path("/opt/cni/config")
CLOSED = {"allow": []}
MISSPELLED = wrapped(macvlan(), hostLink={"alow": []})


@pytest.fixture
def save(lab):
    overlay("etc", "opt")

    def write(path, conflist):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(conflist | {"name": path.stem if path.stem.isalpha() else "net"}))
        return str(path)

    return write


def test_it_names_each_affected_file_with_its_remedy_and_no_other_file(install, save):
    reserved = {"match": {"name": "dns"}, "ips": ["192.168.50.53"]}
    affected = {
        "allow": wrapped(macvlan(), hostLink={}),
        "nftables": wrapped(macvlan(), hostLink=CLOSED | {"backend": "iptables"}),
        "hostLink": wrapped(macvlan(), hostLink=CLOSED, routes=["10.96.0.0/12"]),
        "namespace": wrapped(macvlan(), workloads=[reserved]),
    }
    word_for = {save(NOMADS / f"{'x' * n}.conflist", affected[word]): word for n, word in enumerate(affected, 1)}
    save(FOLDER / "well.conflist", wrapped(macvlan(), hostLink=CLOSED))
    save(FOLDER / "bare.conflist", stock(macvlan(), version="no version"))

    done = install()

    named = named_conflists(done.stderr)
    assert (done.returncode, set(named)) == (0, set(word_for))
    assert [path for path, word in word_for.items() if word not in named[path].partition("; ")[2]] == []


def test_odd_files_and_plugins_neither_stop_it_nor_reach_the_terminal(install, save):
    plugin = Path("/opt/cni/bin/macvlan")
    plugin.parent.mkdir(parents=True, exist_ok=True)
    plugin.write_text(f"#!/bin/sh\n: >{HOME}/started\n")
    plugin.chmod(0o755)
    save(FOLDER / "-\x1b[2J.conflist", MISSPELLED)
    os.mkfifo(FOLDER / "pipe.conflist")
    (FOLDER / "binary.conflist").write_bytes(b"\xffcni-order")
    (FOLDER / "dangling.conflist").symlink_to("nowhere")

    done = install()

    assert (done.returncode, len(named_conflists(done.stderr)), "\x1b" in done.stderr) == (0, 1, False)
    assert not (HOME / "started").exists()


def test_a_check_that_hangs_is_given_up_and_the_install_succeeds(install, save):
    save(FOLDER / "net.conflist", MISSPELLED)
    (FOLDER / "net").mkdir()
    os.mkfifo(FOLDER / "net/drop-in.conf")
    stand_in("timeout", 'shift 3; exec /usr/bin/timeout -s KILL 1 "$@"')

    done = install(env=offline_pip() | {"PATH": f"{HOME}/path:{SYSTEM_PATH}"})

    assert (done.returncode, "run cni-order validate" in done.stderr) == (0, True)
