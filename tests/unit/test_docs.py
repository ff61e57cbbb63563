"""The manual's links, and what it must name. The tests of `validate` and `doctor` look up the finding ids."""

import re
from pathlib import Path

from cni_order.commands.cli.main import build_parser
from cni_order.config.hostlink import KEY_NAMES
from cni_order.config.settings import OWN_KEYS

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(*pages):
    """Each relative one, as its page, its target and its anchor."""
    return [
        (page, (page.parent / path).resolve() if path else page, anchor)
        for page in pages
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page))
    ]


def test_every_link_in_the_manual_leads_somewhere():
    found = links(*PAGES)

    broken = [
        f"{page.name}: {target.name}#{anchor}"
        for page, target, anchor in found
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]

    assert (len(found) > 50, broken) == (True, [])


def test_the_readme_links_to_every_page_and_some_page_to_every_example():
    def unlinked(pattern, pages):
        return {path.resolve() for path in ROOT.glob(pattern)} - {target for _, target, _ in links(*pages)}

    assert unlinked("docs/*.md", [ROOT / "README.md"]) == set()
    assert unlinked("netconf-examples/*.*", PAGES) == set()


def test_the_table_of_commands_has_every_command_and_no_other():
    (commands,) = (action.choices for action in build_parser()._actions if action.dest == "command")
    listed = re.findall(r"^\| `([a-z]+)\b", (ROOT / "docs/commands.md").read_text(), re.M)

    assert set(listed) == set(commands)


def test_the_tables_of_keys_have_every_key_and_no_other():
    def listed(heading):
        table = re.search(rf"^#+ {heading}\n(.*?)^#", (ROOT / "docs/configuration.md").read_text(), re.M | re.S)[1]
        return {key for cell in re.findall(r"^\| (`.*?`) \|", table, re.M) for key in re.findall(r"`(\w+)", cell)}

    assert listed("Keys") == {*OWN_KEYS, "dns"}  # That one is the specification's.
    assert listed("hostLink") == set(KEY_NAMES)
