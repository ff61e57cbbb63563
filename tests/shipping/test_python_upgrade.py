"""`python3` moves to another version with nobody there, and cni-order itself is upgraded under old executables."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from tests.lab.namespaces import tmpfs
from tests.lab.product import released_source
from tests.lab.tools import fetched, missing, pythons
from tests.shipping.checks import CONFLIST, attach, does_the_main_job, leaves_nothing, succeeds, tree


@pytest.fixture
def move_to(tmp_path):
    """Points a `python3` of the test's own at an interpreter."""

    def move(python):
        (tmp_path / "python3").unlink(missing_ok=True)
        (tmp_path / "python3").symlink_to(os.path.realpath(python))
        return tmp_path / "python3"

    return move


def traced_call(lab, verb, container, python):
    """The release's files that a call compiled, and whether it loaded orjson."""
    reply = lab.call(verb, CONFLIST, container, prefix=[python, "-ISBv"])
    reply.ok()
    return re.findall(r"^# code object from (/\S+/releases/\S+\.py)$", reply.stderr, re.M), (
        "import 'orjson.orjson'" in reply.stderr
    )


def test_each_python_serves_what_the_last_attached_and_compiles_only_once(lab, install, move_to):
    if len(supported := pythons()) < 2:
        missing("a second Python version", "run scripts/fetch-runtimes")
    without_orjson = fetched("python-3.15/bin/python3")
    assert install(python=move_to(supported[0])).returncode == 0
    lab.executable = install.executable
    older = attach(lab)
    umask = os.umask(0)  # A runtime's may be anything.
    try:
        for python in (*supported[1:], without_orjson):
            python3 = move_to(python)
            newer = attach(lab)
            lab.check(CONFLIST, older).ok()

            assert traced_call(lab, "CHECK", older, python3) == ([], python != without_orjson)
            assert len(lab.cli("list", "--json").ok()) == 2
            found = {finding["id"] for finding in lab.cli("doctor", "--json").json["findings"]}
            assert ("json-fallback" in found, "check-failed" in found) == (python == without_orjson, False)
            assert "cni_order_attachments" in lab.cli("metrics").ok()
            assert leaves_nothing(lab, older)
            older = newer
    finally:
        os.umask(umask)

    assert [path for path in install.folder.rglob("*") if path.stat().st_mode & 0o022] == []
    assert "no orjson was found for Python 3.15" in install(python=python3).stderr
    move_to(supported[0])
    assert leaves_nothing(lab, older)


@pytest.mark.parametrize("disk", ["full", "read-only"])
def test_a_new_python_works_where_its_bytecode_can_not_be_kept(lab, install, move_to, disk):
    install.folder.mkdir()
    tmpfs(install.folder, "size=64m")
    install(python=move_to(pythons()[0]))
    move_to(fetched("python-3.14/bin/python3"))
    if disk == "full":
        room = shutil.disk_usage(install.folder).free - 8192  # Enough for half a file.
        (install.folder / "filler").write_bytes(bytes(room))
    else:
        succeeds("mount", "-o", "remount,ro", install.folder)

    assert does_the_main_job(lab, install.executable)
    assert list(install.folder.rglob("*.pyc.*")) == []


def test_bytecode_of_another_build_of_the_same_python_is_not_run(lab, install):
    """A release candidate's has the same file names as the release's, and may have another format."""
    assert install().returncode == 0
    for path in install.folder.rglob("*.pyc"):
        path.write_bytes(b"\0\0" + path.read_bytes()[2:16] + b"no code")

    assert does_the_main_job(lab, install.executable)


def test_a_traceback_from_bytecode_shows_its_source(install):
    assert install().returncode == 0
    (release,) = install.folder.glob("lib/releases/*")
    code = f"""
import sys; sys.path.append({str(release)!r})
from cni_order.spec import errors, parameters
try: parameters.is_name(None)
except AttributeError as error: print(errors.as_cni_error(error).trace)
"""

    trace = succeeds(install.executable.read_text().split()[0].removeprefix("#!"), "-ISBc", code)

    assert re.search(r'File "\S*cni_order/spec/parameters.py", line \d+, in is_name\n.*text', trace)


def test_a_dependency_can_read_its_own_data_files(install):
    assert install().returncode == 0
    (release,) = install.folder.glob("lib/releases/*")
    code = f"import sys; sys.path.append({str(release)!r}); import cni_order, netaddr"
    python = install.executable.read_text().split()[0].removeprefix("#!")

    assert "Loopback" in succeeds(python, "-ISBc", f"{code}; print(netaddr.IPAddress('127.0.0.1').info)")


def test_the_executable_names_python3_unless_a_version_was_asked_for(install):
    def named(python):
        assert install(python=python).returncode == 0
        return install.executable.read_text().split()[0].removeprefix("#!")

    versioned = os.path.realpath(sys.executable)

    assert [named(None), named(versioned)] == ["/usr/bin/python3", versioned]
    assert named(sys.executable) == str(Path(versioned).with_name("python3"))  # Not the virtual environment's.


def test_a_copy_of_the_last_releases_executable_runs_the_new_release(lab, install, tmp_path):
    assert install(source=released_source(tmp_path / "old", "0.3.0")).returncode == 0
    copy = Path(shutil.copy(install.executable, tmp_path))
    old_release = (install.folder / "lib/current-cpython-3").resolve()

    assert install().returncode == 0

    shutil.rmtree(old_release)
    before = tree(install.folder)
    assert does_the_main_job(lab, copy)
    assert tree(install.folder) == before
