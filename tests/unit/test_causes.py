"""The fixed words by which syslog and the counters say why a call has failed."""

import re

from cni_order.known.causes import ERROR_CAUSES
from cni_order.spec import errors
from cni_order.spec.errors import CniError, Failures
from tests.lab.manual import page
from tests.lab.product import ROOT


def test_the_manual_lists_every_cause_and_no_other():
    source = "".join(path.read_text() for path in (ROOT / "cni_order").rglob("*.py"))
    named = re.findall(r'(?:\.because\(\s*|^    cause = )"([a-z-]+)"', source, re.M)
    by_code = [CniError(code, "").cause for name, code in vars(errors).items() if name.isupper() and type(code) is int]
    table = page("docs/operations.md").partition("| `cause` |")[2]

    listed = {word for cell in re.findall(r"^\| (`.*?`) \|", table, re.M) for word in re.findall(r"`(.*?)`", cell)}

    assert listed == {*named, *by_code, *ERROR_CAUSES}


def test_errors_that_are_merged_keep_the_cause_and_clues_of_the_first():
    merged = Failures([CniError(7, "held").because("reservation-held", holder="abc"), CniError(5, "full")]).merged()

    assert (merged.cause, merged.clues) == ("reservation-held", {"holder": "abc"})
