"""The stand-ins that let orjson load without the standard modules that it barely uses."""

import re

from cni_order.spec.standins import ORJSON_VERSION
from tests.lab.product import ROOT


def test_the_stand_ins_are_made_for_the_locked_orjson():
    locked = dict(re.findall(r"^([\w-]+)==(\S+)", (ROOT / "requirements.lock").read_text(), re.M))

    assert locked["orjson"] == ORJSON_VERSION
