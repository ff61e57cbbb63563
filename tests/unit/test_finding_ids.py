"""The table of finding ids, against the manual and the source."""

import ast
import re

from cni_order.finding_ids import SEVERITIES
from cni_order.findings import ERROR, Finding
from cni_order.spec.parameters import Attachment
from tests.lab.manual import page
from tests.lab.product import ROOT


def source_nodes():
    """Every node of the syntax trees of the product's modules, except those of the table itself."""
    paths = [path for path in (ROOT / "cni_order").rglob("*.py") if path.name != "finding_ids.py"]
    return [node for path in paths for node in ast.walk(ast.parse(path.read_text()))]


def test_the_manual_lists_every_id_with_its_severities_and_no_other():
    documented = {
        finding_id: set(re.findall(r"\b(?:error|warning|note|ok)\b", severities))
        for ids, severities in re.findall(r"^\| (`.*?`) \| (.*?) \|", page("docs/findings.md"), re.M)
        for finding_id in re.findall(r"`(.*?)`", ids)
    }

    assert documented == {finding_id: set(severities) for finding_id, severities in SEVERITIES.items()}


def test_the_source_uses_every_id_and_no_other():
    nodes = source_nodes()
    calls = [node for node in nodes if isinstance(node, ast.Call) and ast.unparse(node.func) == "Finding"]
    arguments = [call.args[:2] for call in calls]
    literal = [(first.value, ast.unparse(second)) for first, second in arguments if isinstance(first, ast.Constant)]

    assert len(literal) > 100
    assert {finding_id for finding_id, _ in literal} - set(SEVERITIES) == set()
    fixed = [(finding_id, name.lower()) for finding_id, name in literal if name.isupper()]
    assert [(finding_id, severity) for finding_id, severity in fixed if severity not in SEVERITIES[finding_id]] == []
    assert set(SEVERITIES) - {node.value for node in nodes if isinstance(node, ast.Constant)} == set()


def expected_words(node):
    """The last word of each string in a syntax tree, as of "error misplaced". What must be absent doesn't count."""
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        return {node.value.rpartition(" ")[2]}
    if isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.NotIn | ast.NotEq):
        return set()
    return set().union(*map(expected_words, ast.iter_child_nodes(node)))


def test_every_id_is_expected_by_some_test():
    paths = [path for path in (ROOT / "tests").rglob("*.py") if path.name != "test_finding_ids.py"]

    expected = set().union(*(expected_words(ast.parse(path.read_text())) for path in paths))

    assert sorted(set(SEVERITIES) - expected) == []


def test_a_finding_has_only_those_optional_fields_that_apply():
    finding = Finding("repair-needed", ERROR, "lost", "repair")
    plain = {"id": "repair-needed", "severity": "error", "message": "lost", "remedy": "repair"}

    assert finding.to_json() == plain
    assert finding.about(Attachment("net", "c1", "eth0")).to_json() == {
        **plain,
        "network": "net",
        "containerID": "c1",
        "ifname": "eth0",
    }
    assert finding.about(Attachment("net", "c1", "eth0"), Attachment("net", "c2", "eth0")).to_json() == {
        **plain,
        "network": "net",
    }
