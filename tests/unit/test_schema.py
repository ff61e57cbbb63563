"""The JSON Schema against the config reader: the same keys, and the same verdict on each value."""

import json

import pytest
from jsonschema import Draft202012Validator

from cni_order.config.hostlink import KEYS, link_refusals
from cni_order.config.reader import Reader
from cni_order.config.settings import OWN_KEYS, read_settings
from tests.lab.product import ROOT

SCHEMA = json.loads((ROOT / "schema/cni-order.schema.json").read_text())
VALIDATOR = Draft202012Validator(SCHEMA)
OURS = SCHEMA["$defs"]["cni-order"]["properties"]
SECTIONS = {
    "": OURS,
    "primary": OURS["primary"]["properties"],
    "hostLink": OURS["hostLink"]["properties"],
    "delegates[0]": SCHEMA["$defs"]["delegate"]["properties"],
}
TEXTS = [
    *("", ".", "..", "eth1", "e" * 15, "e" * 16, "a b", "a:b", "a/b", "-a", "/var/x", "cni-order"),
    *("192.0.2.1", "192.0.2.0/24", "2001:db8::1", "2001:db8::/64", "127.0.0.1:8500", "127.0.0.1:0"),
    *("icmp", "53", "53/UDP", "0/tcp", "65535/tcp", "65536/tcp", "1-9/udp", "53/sctp"),
]
VALUES = [
    *(None, True, False, -1, 0, 0.5, 1, 67, 68, 1500.5, 65535, 65536, 86400, 86401, *TEXTS),
    *([], [None], [1], [{}], *([text] for text in TEXTS), ["192.0.2.1"] * 3),
    *([item] * count for item in ("icmp", "192.0.2.0/24") for count in (256, 257)),
    *([{"type": "ptp"}] * count for count in (64, 65)),
    *({}, {"x": True}, {"x": 1}, {"x": None}),
    *({text: "127.0.0.1:53"} for text in TEXTS),
    *({"53/udp": text} for text in (*TEXTS, "[2001:db8::1]:53", "2001:db8::1:53", "[192.0.2.1]:53")),
    *({f"{port + 1}/tcp": "127.0.0.1:53" for port in range(count)} for count in (256, 257)),
]


def netconf(section="", **keys):
    parts = {"primary": {}, "hostLink": {}, "delegates[0]": {"type": "macvlan"}, "": {}}
    parts[section] |= keys
    delegate, top = parts.pop("delegates[0]"), parts.pop("")
    return {"type": "cni-order", "delegates": [delegate], **parts, **top}


def problems(config):
    settings = read_settings(config, "net", "1.0.0", "eth0")
    return [problem.msg for problem in (*settings.problems, *link_refusals(config, settings.host_link))]


@pytest.fixture(scope="module")
def asked():
    """The keys that the reader knows in each section, and every word that it offers a choice of."""
    keys, words = {}, set()
    init, choice = Reader.__init__, Reader.choice
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Reader, "__init__", lambda *args: keys.update({args[2]: set(args[3])}) or init(*args))
        patch.setattr(Reader, "choice", lambda *args: words.update(args[2]) or choice(*args))
        assert problems(netconf()) == []
    return keys | {"": {*OWN_KEYS, "dns"}}, words


def test_it_is_a_schema_of_just_the_keys_that_are_read(asked):
    Draft202012Validator.check_schema(SCHEMA)

    assert {section: set(keys) for section, keys in SECTIONS.items()} == asked[0]


@pytest.mark.parametrize(("section", "key"), [(section, key) for section, keys in SECTIONS.items() for key in keys])
def test_it_accepts_and_refuses_what_the_reader_does(asked, section, key):
    own = SECTIONS[section][key]
    offered = [*own.get("enum", ()), *own.get("examples", ()), own.get("default")]
    extra = {"hostLink": None} if key == "delegates" else {}  # It needs them.

    for value in (*VALUES, *sorted(asked[1]), *offered):
        config = netconf(section, **{key: value}, **extra)
        assert VALIDATOR.is_valid(config) == (not problems(config)), (value, problems(config))


def test_the_examples_pass_and_a_mistake_is_found_inside_a_conflist():
    examples = [json.loads(path.read_text()) for path in (ROOT / "netconf-examples").glob("*.conflist")]
    others = {"plugins": [{"type": "bridge", "timeout": "not ours"}]}

    assert examples and all(map(VALIDATOR.is_valid, [*examples, others]))
    for wrong in (netconf("hostLink", alow=[]), {"type": "cni-order", "hostLink": {}}):
        assert problems(wrong) and not VALIDATOR.is_valid({"plugins": [wrong]})


def test_the_keys_of_host_link_are_as_scripts_schema_writes_them():
    assert SECTIONS["hostLink"] == {key.name: key.schema for key in KEYS.values()}
