"""The stand-ins that let a library load without the standard modules that it barely uses."""

import re
import subprocess
import sys

from cni_order.spec.standins import MADE_FOR
from tests.lab.product import ROOT


def test_the_stand_ins_are_made_for_the_locked_versions():
    locked = dict(re.findall(r"^([\w-]+)==(\S+)", (ROOT / "requirements.lock").read_text(), re.M))

    assert {name: locked[name] for name in MADE_FOR} == MADE_FOR


def test_pyroute2_can_be_loaded_whole_after_a_call_has_loaded_a_part_of_it():
    code = "import sys, cni_order.host.pyroute; assert 'asyncio' not in sys.modules; from pyroute2 import IPRoute"

    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)
