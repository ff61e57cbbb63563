import pytest

from cni_order.commands.cli.cleanup import parse_ids
from cni_order.commands.cli.console import UsageError
from cni_order.teardown.unrecorded import LiveIds


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_a_list_reads_the_same_however_it_was_saved(encoding, ending):
    text = ending.join(["# live", "", " AB12\t", "cd34\xa0", ""])

    assert parse_ids(text.encode(encoding), "it") == ["AB12", "cd34"]


@pytest.mark.parametrize("line", ["CONTAINER ID", '"ab12"', "ab12,cd34", "containerd://ab12", "a\0b\0", "ab12 # web"])
def test_a_line_that_is_not_one_bare_id_is_refused_by_number(line):
    with pytest.raises(UsageError, match="line 2"):
        parse_ids(f"ef56\n{line}\n".encode(), "it")


def test_a_short_id_keeps_every_id_that_it_starts_in_any_case():
    ids = LiveIds(["AB12", "cd34ef"], loose=True)

    assert [ids.includes(one) for one in ("ab12ffff", "Ab12", "ab1", "cd34")] == [True, True, False, False]
    assert ids.includes("cd34", cut=True)
