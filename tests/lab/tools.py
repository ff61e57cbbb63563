"""Programs that the tests need and scripts/test doesn't install."""

import os
import subprocess

import pytest

from .product import ROOT

TOOLS = ROOT / ".cache/tools"


def missing(what, remedy):
    """End the test because something that it needs is missing: as a skip on a user's machine, and a failure in CI."""
    message = f"{what} is needed: {remedy}"
    if os.environ.get("CI"):
        pytest.fail(message, pytrace=False)
    pytest.skip(message)


def fetched(path):
    """The full path of a file that scripts/fetch-runtimes brings, such as `nomad-1.3.14/bin/nomad`.

    If it isn't there, the test ends as `missing` says.
    """
    if not (TOOLS / path).exists():
        missing(path, "run scripts/fetch-runtimes")
    return TOOLS / path


def newest_plugins():
    """The folder of the newest stock plugins, 1.9.1 or later."""
    return fetched("containernetworking-plugins-testing/usr/lib/cni")


def pythons():
    """The interpreters that scripts/pythons finds, oldest first."""
    return subprocess.run([ROOT / "scripts/pythons"], capture_output=True, text=True, check=True).stdout.split()


def promtool(*args, stdin=None):
    """Run Prometheus' promtool, which must succeed."""
    program = fetched("prometheus-bookworm/usr/bin/promtool")
    done = subprocess.run([program, *args], input=stdin, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
