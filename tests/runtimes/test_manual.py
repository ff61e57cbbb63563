"""The README and the walk-through, typed as they are written, on a node that has never had cni-order."""

import re
from contextlib import suppress

import pytest

from tests.lab.host import HOME, SYSTEM_PATH, wait_until
from tests.lab.product import ROOT, copy_source, offline_pip
from tests.lab.tools import fetched
from tests.runtimes.harness.node import CONFLISTS, PLUGINS, eventually, installed

# What an agent needs to run in the lab, and to look for nothing outside it.
NOMAD_IN_THE_LAB = """
disable_update_check = true
client {
  cpu_total_compute = 4000
  options = {
    "fingerprint.denylist" = "env_aws,env_gce,env_azure,env_digitalocean,vault"
    "driver.allowlist" = "raw_exec"
  }
}
"""


def blocks(page):
    """Each fenced block, as its language and text."""
    return re.findall(r"^```(\w+)\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


@pytest.fixture
def terminal(node, tmp_path):
    """Gives the command that runs a script in a copy of the checkout. The node has no network for apt."""
    clone, shims = copy_source(tmp_path / "clone"), HOME / "shims"
    (clone / ".cache/wheels").unlink()
    for folder in (PLUGINS, "/usr/local/bin"):
        node.run("mount", "-t", "tmpfs", "empty", folder)
    agents = {
        "nomad": (fetched("nomad-1.11.3/bin/nomad"), f"-config {node.write(HOME / 'lab.hcl', NOMAD_IN_THE_LAB)}"),
        "consul": (fetched("consul-bullseye/usr/bin/consul"), "-hcl disable_update_check=true"),
    }
    scripts = {
        "sudo": '[ "$1" = apt ] || exec "$@"',
        **{
            name: f'if [ "$1" = agent ]; then set -- "$@" {settings}; fi\nexec "{program}" "$@"'
            for name, (program, settings) in agents.items()
        },
    }
    for name, script in scripts.items():
        node.write(shims / name, f"#!/bin/sh\n{script}\n").chmod(0o755)
    env = [f"{key}={value}" for key, value in offline_pip().items() if key.startswith("PIP_")]
    return ["env", "-C", clone, f"PATH={shims}:{HOME}/path:/usr/local/bin:{SYSTEM_PATH}", *env, "sh", "-ec"]


def shows(reply, expected):
    """`...` stands for any text, and white space doesn't count."""
    pattern = ".*".join(re.escape("".join(part.split())) for part in expected.split("..."))
    return reply.status == 0 and re.search(pattern, "".join(reply.stdout.split()))


def test_the_readmes_commands_work_and_its_conflist_does(node, terminal):
    found = blocks("README.md")
    # The scripts are left to .ci/run, which is running this through one of them.
    first, last = (text for language, text in found if language == "sh" and not text.startswith("scripts/"))
    (conflist,) = (text for language, text in found if language == "json")

    assert node.run(*terminal, first).endswith("ok: nothing is left\n")
    assert "0 live attachments" in node.run(*terminal, last)
    path = node.write(CONFLISTS / "vlan60.conflist", conflist)
    node.run(*terminal, f"cni-order validate {path} && cni-order try {path}")


def test_the_walk_through_ends_with_a_passing_check_and_then_a_clean_node(node, terminal):
    for program in ("curl", "busybox"):
        installed(program)
    node.lab.uplink("eth0.60", theirs=["10.60.0.1/24"])  # A veth: not every kernel has VLANs.
    found = blocks("docs/walk-through.md")

    for (language, text), (following, expected) in zip(found, [*found[1:], ("", "")], strict=True):
        if language == "sh" and " agent " in text:
            node.spawn(re.search(r"(\w+) agent", text)[1], *terminal, text)
            if "consul" in text:
                type_until(node, [*terminal, "consul members"], "alive")
        elif language == "sh":
            type_until(node, [*terminal, text], expected if following == "text" else "")

    eventually(lambda: node.lab.records() == [])
    assert [item for item in node.lab.state() if "10.60.0.100" in item or "link cnio-" in item] == []


def type_until(node, command, expected):
    """As a reader does who is told to wait."""
    replies = []
    with suppress(AssertionError):
        wait_until(lambda: replies.append(node.call(*command)) or shows(replies[-1], expected), 90, pause=0.5)
    assert shows(replies[-1], expected), (command[-1], replies[-1])


def test_every_link_in_the_manual_leads_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
        return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}

    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
    links = [
        (page, *link) for page in pages for link in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text())
    ]
    targets = [(page, page.parent / path if path else page, anchor) for page, path, anchor in links]

    broken = [
        f"{page.name}: {target.name}#{anchor}"
        for page, target, anchor in targets
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]

    assert (len(links) > 50, broken) == (True, [])
    assert {target for page, target, _ in targets if page.name == "README.md"} >= set(ROOT.glob("docs/*.md"))
