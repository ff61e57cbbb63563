"""Reading the manual's pages, so that tests can type what they say."""

import re

from .product import ROOT


def page(path):
    """The text of a page of the manual, given its path in the checkout."""
    return (ROOT / path).read_text()


def documented_findings():
    """The finding ids that docs/findings.md lists."""
    cells = re.findall(r"^\| (`.*?`) \|", page("docs/findings.md"), re.M)
    return {name for cell in cells for name in re.findall(r"`(.*?)`", cell)}


def sections(text):
    """The text under each second-level heading, by heading."""
    _, *parts = re.split(r"^## (.*)\n", text, flags=re.M)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def blocks(text):
    """Each fenced block of a Markdown text, as its language and its content."""
    return re.findall(r"^```(\w+)\n(.*?)^```", text, re.M | re.S)


def transcript(text):
    """The commands of a `console` block, each with the output that is shown for it."""
    _, *parts = re.split(r"^\$ (.*)\n", text, flags=re.M)
    return list(zip(parts[::2], parts[1::2], strict=True))


def shows(output, shown):
    """Whether `shown` is the whole output. `...` stands for any text, and white space doesn't count."""
    pattern = ".*".join(re.escape("".join(part.split())) for part in shown.split("..."))
    return bool(re.fullmatch(pattern, "".join(output.split())))
