import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_docs_list_every_finding_id_and_no_other():
    source = "".join(path.read_text() for path in (ROOT / "cni_order").rglob("*.py"))
    cells = re.findall(r"^\| (`.*?`) \|", (ROOT / "docs/findings.md").read_text(), re.M)
    listed = {name for cell in cells for name in re.findall(r"`(.*?)`", cell)}

    assert set(re.findall(r'Finding\(\s*"(.*?)"', source)) - listed == set()
    assert {name for name in listed if f'"{name}"' not in source} == set()
