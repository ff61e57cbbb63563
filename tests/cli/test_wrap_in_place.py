"""`wrap --in-place`. A conflist may hold secrets, so no file that it writes has more readers than the old one."""

import json
import os
import re
import struct

import pytest

from tests.lab.conflists import macvlan, stock
from tests.lab.host import HOME, sh
from tests.lab.product import ROOT

BARE = json.dumps(stock(macvlan()))


@pytest.fixture
def folder(lab):
    (HOME / "net.d").mkdir()
    return HOME / "net.d"


def private(path, text=BARE, mode=0o640):
    path.write_text(text)
    path.chmod(mode)
    os.chown(path, 0, 123)
    return path


def access_to(folder):
    """The mode and group of each file in the folder, by name."""
    return {path.name: (path.stat().st_mode & 0o7777, path.stat().st_gid) for path in folder.iterdir()}


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o644], ids=oct)
def test_the_wrapped_file_and_the_kept_original_have_the_old_files_owner_and_mode(lab, folder, mode):
    file = private(folder / "lan.conflist", mode=mode)
    printed = lab.cli("wrap", "--host-link", file).stdout

    assert lab.cli("wrap", "--in-place", file).ok().startswith("changed: ")
    assert lab.cli("wrap", "--in-place", "--host-link", file).ok().startswith("changed: ")
    inode = file.stat().st_ino
    assert lab.cli("wrap", "--in-place", "--host-link", file).ok().startswith("ok: ")

    assert access_to(folder) == {"lan.conflist": (mode, 123), "lan.conflist.bare": (mode, 123)}
    assert (json.loads(file.read_text()), file.stat().st_ino) == (json.loads(printed), inode)
    assert (folder / "lan.conflist.bare").read_text() == BARE
    assert "host0" in lab.attached(json.loads(file.read_text())).links()


def test_a_folders_default_acl_adds_no_reader(lab, folder):
    file = private(folder / "lan.conflist")
    # The owner, the user 1234, the group, the mask and the others, as the kernel's tag, permissions and ID.
    entries = ((0x01, 6, -1), (0x02, 4, 1234), (0x04, 4, -1), (0x10, 4, -1), (0x20, 0, -1))
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    os.setxattr(folder, "system.posix_acl_default", acl)

    lab.cli("wrap", "--in-place", file).ok()

    assert [os.listxattr(path) for path in folder.iterdir()] == [[], []]


def test_one_plugins_conf_becomes_a_conflist_unless_that_exists(lab, folder):
    file = private(folder / "lan.conf", json.dumps({**macvlan(), "name": "lan", "cniVersion": "1.0.0"}))
    rival = private(folder / "lan.conflist")

    refused = lab.cli("wrap", "--in-place", file)
    assert (refused.status, rival.read_text(), len(access_to(folder))) == (1, BARE, 2) and "exists" in refused.stderr
    assert "save it under a name that ends in .conflist" in lab.cli("wrap", file).stderr
    rival.unlink()
    lab.cli("wrap", "--in-place", file).ok()

    assert access_to(folder) == {"lan.conflist": (0o640, 123), "lan.conf.bare": (0o640, 123)}
    lab.cli("validate", folder / "lan.conflist").ok()


def test_a_symbolic_link_stays_and_its_target_changes(lab, folder):
    target = private(HOME / "kept-elsewhere")
    (folder / "lan.conflist").symlink_to(target)

    lab.cli("wrap", "--in-place", folder / "lan.conflist").ok()

    assert (folder / "lan.conflist").is_symlink() and "cni-order" in target.read_text()


def test_a_refusal_or_a_full_disk_leaves_the_folder_as_it_was(lab, folder):
    sh("mount", "-t", "tmpfs", "-o", "size=8k", "small", folder)
    broken, file = private(folder / "broken.conflist", "{"), private(folder / "lan.conflist")

    replies = [lab.cli("wrap", "--in-place", path, stdin=BARE.encode()) for path in (broken, file, "-")]

    assert [reply.status for reply in replies] == [1, 1, 2] and "No space left" in replies[1].stderr
    assert {path.name: path.read_text() for path in folder.iterdir()} == {broken.name: "{", file.name: BARE}


@pytest.mark.parametrize("earlier", [{}, {"lan.conflist.bare": "an earlier original"}], ids=["first", "again"])
@pytest.mark.parametrize("obstacle", ["a link into a read-only folder", "a mount point"])
def test_a_file_that_cant_be_replaced_gets_no_bare_file_and_keeps_an_earlier_one(lab, folder, obstacle, earlier):
    (HOME / "store").mkdir()
    target, file = private(HOME / "store/lan"), folder / "lan.conflist"
    if obstacle == "a mount point":
        sh("mount", "--bind", target, private(file))
    else:
        sh("mount", "--bind", "-o", "ro", target.parent, target.parent)
        file.symlink_to(target)
    for name, text in earlier.items():
        private(folder / name, text)

    reply = lab.cli("wrap", "--in-place", file)

    assert reply.status == 1 and "can't be changed in place" in reply.stderr
    assert {path.name: path.read_text() for path in folder.iterdir()} == {file.name: BARE, **earlier}


def test_a_second_run_finishes_one_that_was_killed_before_it_removed_the_conf(lab, folder):
    text = json.dumps({**macvlan(), "name": "lan", "cniVersion": "1.0.0"})
    lab.cli("wrap", "--in-place", private(folder / "lan.conf", text)).ok()

    lab.cli("wrap", "--in-place", private(folder / "lan.conf", text)).ok()

    assert set(access_to(folder)) == {"lan.conflist", "lan.conf.bare"}


def test_no_page_gives_a_conflist_a_mode_that_others_can_read():
    lines = [line for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")) for line in page.read_text().splitlines()]
    modes = [mode for line in lines if ".conflist" in line for mode in re.findall(r'(?:-m |mode: ")0?(\d{3})', line)]

    assert set(modes) == {"600"}
