"""Rules about the source that no linter holds."""

import ast
import re
import subprocess
import sys
from collections import Counter

from cni_order.spec.standins import MADE_FOR
from tests.lab.product import ROOT

NODES = [node for path in (ROOT / "cni_order").rglob("*.py") for node in ast.walk(ast.parse(path.read_text()))]


def test_no_two_classes_share_a_name():
    names = Counter(node.name.lstrip("_") for node in NODES if isinstance(node, ast.ClassDef))

    assert len(names) > 50 and [name for name, count in names.items() if count > 1] == []


def test_the_stand_ins_are_made_for_the_locked_versions():
    locked = dict(re.findall(r"^([\w-]+)==(\S+)", (ROOT / "requirements.lock").read_text(), re.M))

    assert {name: locked[name] for name in MADE_FOR} == MADE_FOR


def test_pyroute2_can_be_loaded_whole_after_a_call_has_loaded_a_part_of_it():
    code = "import sys, cni_order.host.pyroute; assert 'asyncio' not in sys.modules; from pyroute2 import IPRoute"

    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)
