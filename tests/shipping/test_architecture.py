"""What docs/architecture.md claims, each tried on a copy of the source with that one change."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.lab import product
from tests.lab.conflists import PORTMAP, macvlan, wrapped
from tests.lab.host import HOME, sh

MANGLE_KIND = """
from ..firewall.listing import ChainPlace
from ..firewall.ruleset import Rules, commented, rule_in
from .kind import Kind, Places
from .wanted import Wanted


class Marking(Kind):
    name = "marking"

    def wanted(self, owner, state):
        chain = "MARK-" + owner.digest[:20]
        rules = rule_in(chain, "-j", "RETURN"), rule_in("PREROUTING", *commented(owner.comment), "-j", chain)
        yield Wanted("the marking", [Rules(4, "mangle", (rule,)) for rule in rules])

    def places(self, owner):
        return Places([ChainPlace("mangle", "MARK-" + owner.digest[:20], "PREROUTING", 4)] if owner else [])

    def sweep(self, owner, sweep):
        for edit in sweep.edits_with_chain(owner, "mangle", chain := "MARK-" + owner.digest[:20], "PREROUTING"):
            edit.delete(jump for jump in edit.jumps_to(chain) if owner.wrote(jump.comment))
            sweep.drop_if_unused(owner, edit, chain, edit.jumps_to(chain))
"""
DEVICE_KIND = """
from .kind import Kind, Places
from .sweep import HostDevice, Removal


class Mirror(Kind):
    name = "mirror"
    has_rules = False

    def places(self, owner):
        return Places(devices=["mirror-" + owner.container_id] if owner else [])

    def sweep(self, owner, sweep):
        if index := sweep.listing.devices.get("mirror-" + owner.container_id):
            sweep.about(owner).removals.append(Removal(self.name, HostDevice(index), "delete the mirror"))
"""
NEW_KEY = """    colour: str | None = _key(
        "colour", lambda reader, key: reader.choice(key, ("red", "blue")), "Its colour.", {"type": "string"}, live=True
    )
"""


@pytest.fixture
def source(tmp_path):
    return product.copy_source(tmp_path / "source")


def edit(path, old, new):
    text = path.read_text()
    assert text.count(old) == 1
    path.write_text(text.replace(old, new))


def add_kind(source, name, text):
    """Give a copy of the source one more kind: its file, and its place in the list."""
    (source / f"cni_order/objects/{name.lower()}.py").write_text(text)
    edit(
        source / "cni_order/objects/kinds.py", "_KINDS = (", f"from .{name.lower()} import {name}\n_KINDS = ({name}(),"
    )


def test_a_kind_in_the_mangle_table_is_one_file_and_is_restored_and_swept(lab, source, tmp_path):
    add_kind(source, "Marking", MANGLE_KIND)
    lab.executable, conflist = product.install(tmp_path, source), wrapped(macvlan())
    going, staying = lab.attached(conflist, "going"), lab.attached(conflist, "staying")
    assert lab.cli("repair").ok().count("the marking") == 2

    going.destroy()
    lab.delete(conflist, going).ok()

    left = sh("iptables -t mangle -S")
    assert (left.count("-N MARK-"), "going" in left, staying.id in left) == (1, False, True)


def test_a_kind_of_device_is_one_file(lab, source, tmp_path):
    add_kind(source, "Mirror", DEVICE_KIND)
    lab.executable, conflist = product.install(tmp_path, source), wrapped(macvlan())
    container = lab.attached(conflist, "web")
    for name in ("mirror-web", "mirror-db"):
        sh(f"ip link add {name} type bridge")

    lab.delete(conflist, container).ok()

    assert [name in sh("ip link") for name in ("mirror-web", "mirror-db")] == [False, True]


def test_a_key_of_host_link_is_declared_once(lab, source, tmp_path):
    def cli(command, **keys):
        (HOME / "net.conflist").write_text(json.dumps(wrapped(macvlan(), **keys)))
        return lab.cli(command, HOME / "net.conflist")

    older = lab.attached(wrapped(macvlan(), hostLink={}))
    edit(
        source / "cni_order/config/hostlink.py", "    mtu: int | None = _key(", NEW_KEY + "    mtu: int | None = _key("
    )
    lab.executable = product.install(tmp_path, source)
    subprocess.run([source / "scripts/schema"], env={"PYTHON": sys.executable, "PATH": "/usr/bin"}, check=True)

    newer = lab.attached(wrapped(macvlan(), hostLink={"colour": "red"}))

    links = [lab.cli("show", one.id, "--json").ok()["hostLink"] for one in (older, newer)]
    assert [link["colour"] for link in links] == [None, "red"] and links[0]["group"] != links[1]["group"]
    assert "Its colour." in (source / "schema/cni-order.schema.json").read_text()
    assert "must be one of red, blue" in cli("validate", hostLink={"colour": "green"}).stdout
    assert "colour: stands beside hostLink" in cli("validate", hostLink={}, colour="red").stdout
    assert cli("apply", hostLink={"colour": "blue"}).ok().count("colour to blue") == 2


def test_try_shows_a_links_rules_and_routing_rules_if_del_leaves_them(lab, source, tmp_path):
    edit(source / "cni_order/hostlink/removal.py", "if plans or prune(", "if False and prune(")
    conflist = wrapped(macvlan(), PORTMAP, hostLink={"allow": ["8500/tcp"]})
    (HOME / "net.conflist").write_text(json.dumps(conflist))
    assert "nothing is left" in lab.cli("try", HOME / "net.conflist").ok()
    lab.executable = product.install(tmp_path, source)

    reply = lab.cli("try", "--verbose", HOME / "net.conflist")

    left = [line for line in reply.stdout.splitlines() if line.startswith("left: ")]
    assert reply.status == 1 and all(any(word in line for line in left) for word in ("8500", "routing rule"))
    assert not any("HOSTPORT" in line for line in left)


def test_orjson_is_shown_no_stand_ins_unless_it_is_the_version_that_they_were_made_for(lab, tmp_path):
    lab.executable = product.install(tmp_path)
    (described,) = tmp_path.glob("lib/releases/*/orjson-*.dist-info")
    verbose = [Path(sys.executable).resolve(), "-ISBv"]

    def loads_uuid():
        return "import 'uuid'" in lab.add(wrapped(macvlan()), lab.container(), prefix=verbose).stderr

    assert not loads_uuid()
    shutil.move(described, described.with_name("orjson-3.10.18.dist-info"))
    assert loads_uuid()
