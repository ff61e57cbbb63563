"""NetworkAttachmentDefinitions as input: what is found in them, what is refused, and how `wrap` prints them back."""

import json

import pytest
from ruamel.yaml import YAML

from cni_order.commands.conflist.sources import load_all
from cni_order.commands.conflist.wrapping import wrap
from cni_order.spec.errors import CniError
from tests.lab.conflists import macvlan, stock, wrapped
from tests.lab.multus import definition

PLUGIN = {"cniVersion": "1.0.0", **macvlan(), "note": "it's \u2028 \U0001f600 # \\"}
CONFIG = json.dumps(PLUGIN)
QUOTED = CONFIG.replace("'", "''")
HEAD = "# The LAN.\napiVersion: k8s.cni.cncf.io/v1\nkind: NetworkAttachmentDefinition\nmetadata: {name: lan}  # Ours.\n"
RESOURCE = {"kind": "NetworkAttachmentDefinition", "metadata": {"name": "lan"}, "spec": {"config": CONFIG}}
BLOCK = f"{HEAD}spec:\n  config: |  # A macvlan.\n    {CONFIG}\n\n   # After it.\n  other: 1\n"
STYLES = {
    "literal": BLOCK,
    "folded": f"{HEAD}spec:\n  config: >-\n      {CONFIG}\n# The end.",
    "single quotes": f"{HEAD}spec:\n  # Before it.\n  config: '{QUOTED}'  # Beside it.\n",
    "on its own line": f"{HEAD}spec:\n  config:\n    '{QUOTED}'\n",
    "double quotes": f"{HEAD}spec: {{config: {json.dumps(CONFIG)}}}  # Beside it.\n",
    "an anchor and a tag": f"{HEAD}x: &shared !!str |\n  {CONFIG}\nspec:\n  config: *shared\n",
    "a merge": f"{HEAD}x: &shared\n  config: '{QUOTED}'\nspec:\n  <<: *shared\n",
    "documents": f"---\n{BLOCK}---\n# Nothing.\n---\n{BLOCK}...\n",
    "a List": "kind: List\nitems:\n" + ("- " + BLOCK.partition("\n")[2].replace("\n", "\n  ").rstrip(" ")) * 2,
    "indented": "  " + BLOCK.replace("\n", "\n  "),
    "flow": f"{{kind: NetworkAttachmentDefinition, metadata: {{name: lan}}, spec: {{config: '{QUOTED}'}}}}",
    "JSON": json.dumps(RESOURCE),
    "JSON with tabs": json.dumps({"kind": "List", "items": [RESOURCE, RESOURCE]}, indent="\t"),
}


def wrap_text(data, file="-"):
    return wrap(file, data if isinstance(data, bytes) else data.encode(), host_link=True, chained=False).text


def configs_in(text):
    documents = filter(None, YAML(typ="safe", pure=True).load_all(text))
    return [json.loads(item["spec"]["config"]) for each in documents for item in each.get("items", [each])]


def comments_in(text):
    return [line[line.index("# ") :] for line in text.splitlines() if "# " in line and "note" not in line]


@pytest.mark.parametrize("style", STYLES)
def test_wrap_changes_each_config_and_keeps_the_comments_and_the_rest(style):
    text = STYLES[style]
    expected = json.loads(wrap_text(CONFIG))

    printed = wrap_text(text)

    assert configs_in(printed) == [expected] * len(configs_in(text))
    assert set(comments_in(text)) <= set(comments_in(printed))
    assert printed.startswith(text[: min(text.index("cniVersion"), text.index("config")) - 12])
    assert wrap_text(printed) == printed
    if style.startswith("JSON"):
        json.loads(printed)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_how_a_definition_was_saved_changes_nothing(encoding, line_end):
    assert wrap_text(BLOCK.replace("\n", line_end).encode(encoding)) == wrap_text(BLOCK)


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 60))
TOWER = "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}]\n" for n in range(1, 300))
FAULTS = {
    "unclosed": (HEAD + "spec: [a\nx: 'b\n", r"not valid YAML: line 6, .* from line 5"),
    "a tab": (HEAD + "spec:\n\tconfig: x\n", "not valid YAML: line 6, column 1"),
    "a control character": (HEAD + "x: \x1b\n", r"line 5: the character U\+001B"),
    "no such code point": (HEAD + 'x: "\\UFFFFFFFF"\n', "not valid YAML"),
    "an unknown version": ("%YAML 1.9\n---\n" + HEAD, "not valid YAML"),
    "an unknown alias": (HEAD + "spec: *x\n", "line 5, .*undefined alias"),
    "latin-1": (HEAD.encode() + b"# \xe9\n", "line 5: a byte that is not UTF-8"),
    "another kind": (BLOCK + "---\napiVersion: v1\nkind: Pod\n", 'line 13: kind is "Pod", not NetworkAtt'),
    "another kind in JSON": ('{\n"kind": "List", "items": [\n{"kind": "Pod"}]}', 'line 3: kind is "Pod"'),
    "no kind": ("spec: {}\n", "line 1: kind is missing"),
    "no mapping": ("---\n- a\n", "line 2: a Kubernetes resource must be a mapping"),
    "nothing": ("---\n", "has no NetworkAttachmentDefinition"),
    "no spec": (HEAD, "line 2: lan has no spec.config"),
    "a null config": (HEAD + "spec:\n  config:\n", "line 2: lan has no spec.config"),
    "an unquoted config": (f"{HEAD}spec:\n  config: {CONFIG}\n", "line 6: spec.config must be a string"),
    "a config that isn't JSON": (HEAD + "spec:\n  config: '{,}'\n", "line 6: lan: spec.config is not valid JSON"),
    "a deep config": (HEAD + "spec:\n  config: '" + '{"a":' * 202 + "1" + "}" * 202 + "'", "config is nested too"),
    "no name": (BLOCK.replace("name: lan", "x: y"), "line 2: the definition has no metadata.name"),
    "a path for a name": (BLOCK.replace("name: lan", "name: ../x"), "line 4: metadata.name must"),
    "a key twice": (BLOCK + "spec: {}\n", 'line 11: "spec" stands twice'),
    "too large": (BLOCK + "#" * 2**22, "larger than the limit of 4 MiB"),
    "too deep": (BLOCK + "x: " + "[" * 10**5, "line 11: the file is nested too deeply"),
    "aliases that multiply": (BLOCK + BOMB, r"line \d+: with its aliases, the file is larger than the limit"),
    "aliases that nest": (BLOCK + TOWER, r"line \d+: with its aliases, the file is nested too deeply"),
    "an alias of itself": (BLOCK + "x: &x [*x]\n", "line 11: with its aliases, the file is nested too deeply"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_file_is_refused_with_the_cause_and_its_line(fault):
    data, message = FAULTS[fault]

    with pytest.raises(CniError, match=message):
        wrap_text(data)


def test_a_tag_runs_nothing(tmp_path):
    call = f"!!python/object/apply:os.mkdir [{tmp_path / 'made'}]"

    assert call in wrap_text(f"{BLOCK}x: {call}\n")
    with pytest.raises(CniError, match=r"spec\.config must be a string"):
        wrap_text(f"{HEAD}spec:\n  config: {call}\n")
    assert list(tmp_path.iterdir()) == []


def test_a_malformed_conflist_is_still_told_about_json():
    with pytest.raises(CniError, match="not valid JSON: line 1, column 1: a comment"):
        wrap_text("# The LAN.\n" + json.dumps(stock(macvlan()), indent=2))


def test_a_network_has_its_definitions_name_unless_its_config_has_one(tmp_path):
    named = definition(wrapped(macvlan()), "b").replace('"plugins"', '"name": "own", "plugins"')
    file = tmp_path / "all.yaml"
    file.write_text(f"{definition(wrapped(macvlan()), 'a')}---\n{named}")

    assert [(conflist.network, conflist.ifname) for conflist in load_all(str(file))] == [("a", "net1"), ("own", "net1")]
    assert [conflist.network for conflist in load_all(str(file), "b")] == ["own"]
    with pytest.raises(CniError, match="no definition is named c"):
        load_all(str(file), "c")
