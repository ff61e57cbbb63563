import json
from types import SimpleNamespace

import pytest

from cni_order.host.netns import boot_id
from cni_order.records.codec import from_json, to_json
from cni_order.records.identity import is_recorded
from cni_order.records.store import Store, UnusableRecordError
from cni_order.spec.value import replace
from tests.lab.product import ROOT

VERSION_1 = json.loads((ROOT / "tests/data/record-v1.json").read_text())


def test_a_version_1_record_opens_whole():
    record = from_json(VERSION_1)

    assert to_json(record) == VERSION_1
    assert (str(record.attachment), record.primary_ip) == ("vlan20/frozen-v1/eth0", "192.168.50.100")
    assert record.ifnames == ["eth0", "aux0", "host0"]


def mutations(node):
    for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        for value in (None, 7, "../x", [7], {"a": 7}, *mutations(node[key])):
            changed = node.copy()
            changed[key] = value
            yield changed


def test_a_record_with_any_value_replaced_opens_or_is_called_unusable(tmp_path):
    store, record = Store(str(tmp_path)), from_json(VERSION_1)
    store.save(record)
    (path,) = tmp_path.glob("attachments/*/*")
    outcomes = set()
    for mutant in mutations(VERSION_1):
        path.write_text(json.dumps(mutant))
        outcomes.add(type(store.load(record.attachment)))

    assert outcomes == {type(record), UnusableRecordError}


def test_names_of_any_length_get_private_files_of_their_own(tmp_path):
    store, record = Store(str(tmp_path / "data")), from_json(VERSION_1)
    attachments = [replace(record.attachment, network="n" * 900, container_id="c" * 900 + end) for end in "ab"]

    for attachment in attachments:
        store.save(replace(record, attachment=attachment))

    assert [store.load(attachment).attachment for attachment in attachments] == attachments
    assert {path.stat().st_mode & 0o077 for path in tmp_path.rglob("*")} == {0}


@pytest.mark.parametrize(("inode", "same_mac", "expected"), [(5, True, True), (5, False, False), (6, True, False)])
def test_without_a_cookie_a_recorded_mac_must_be_present(inode, same_mac, expected):
    record = from_json(VERSION_1)
    record = replace(record, origin=replace(record.origin, netns=(5, None), boot_id=boot_id()))
    netns = SimpleNamespace(
        inode=inode,
        cookie=None,
        name={index: name for name, (index, _) in record.inside.items()}.get,
        mac=lambda name: record.inside[name][1] if same_mac else "02:00:00:00:00:01",
    )

    assert is_recorded(record, netns) is expected
