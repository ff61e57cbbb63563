import pytest
from hypothesis import given
from hypothesis import strategies as st

from cni_order.firewall.ruleset import Change, Rule, Table, parse_rule, restore_input
from cni_order.objects.masquerade import Masquerade
from cni_order.objects.owner import Owner, iptables_mark, rule_digest
from cni_order.objects.ports import Ports
from cni_order.objects.sweep import HostListing, Sweep
from tests.lab.product import ROOT

DATA = ROOT / "tests/data"
ID = "2d711642b726b04401627ca9fbac32f5c8530fb1903cc4db02258717921a4881"
WORDS = st.text(st.characters(exclude_characters="\n\0", exclude_categories=["Cs"])) | st.text(
    "\"\\' -jA\t\r", max_size=6
)
FULL = (DATA / "1.1.1-nft-full.v4").read_bytes()
PIECES = [b"-A ", b"POSTROUTING ", b" -j ", b'"', b"\\", b"\n", b":", b"--comment ", b"! ", b" "]
NOISE = st.lists(st.binary(max_size=8) | st.sampled_from(PIECES), max_size=4).map(b"".join)


def owner(network="mynet", container_id=ID, ips=(), shared=False):
    return Owner(network, container_id, "eth0", rule_digest(network, container_id), frozenset(ips), shared)


def dump(name):
    return Table("nat", (DATA / name).read_bytes())


def sweep(table, *owners):
    """The change, and why chains stay."""
    listing = HostListing()
    listing.tables["iptables-nft", "nat"] = table
    swept = Sweep(listing)
    for one in owners:
        for kind in (Masquerade(), Ports()):
            kind.sweep(one, swept)
    assert all(mark.container_id for kind in (Masquerade(), Ports()) for mark, _, _ in kind.marks(listing))
    return swept.transaction.edits[0].change, [why for one in owners for why in swept.about(one).empty]


@given(WORDS, st.lists(WORDS))
def test_a_rule_survives_being_written_and_parsed(chain, words):
    rule = Rule(chain, tuple(words))

    assert parse_rule(rule.line()) == rule


@given(st.lists(st.tuples(st.integers(0, len(FULL)), st.integers(0, 6), NOISE), max_size=6))
def test_noise_in_a_real_listing_never_raises_and_costs_nobody_else_a_rule(edits):
    data = FULL
    for start, length, noise in edits:
        data = data[:start] + noise + data[start + length :]
    table, ours = Table("nat", data), owner()

    rules = [rule for chain in table.chains for rule in table.rules(chain) if rule.words]
    assert len(rules) > 5  # The noise leaves real rules to be judged.
    assert [parse_rule(rule.line()) for rule in rules] == rules
    assert [rule for rule in sweep(table, owner("mynet2", ID[1:]))[0].delete if rule.comment] == []
    for rule in sweep(table, ours)[0].delete:
        assert ours.wrote(rule.comment) or rule.chain == ours.dnat_chain


def test_searching_the_text_finds_what_the_index_does():
    words = ["10.88.0.2/32", "10.88.0.2", "CNI-DN-9406c9587ea9cbedfee41", "CNI-HOSTPORT-SETMARK", "MARK", "CNI"]
    table = dump("1.1.1-nft-full.v4")

    searched, *_, indexed = ([sorted(rule.line() for rule in table.naming(word)) for word in words] for _ in range(9))

    assert (searched, list(map(len, searched))) == (indexed, [3, 0, 2, 4, 1, 0])


@pytest.mark.parametrize("path", sorted(DATA.glob("*.v[46]")), ids=lambda path: path.name)
def test_real_listings_round_trip_to_the_letter(path):
    lines = [line for line in path.read_text().splitlines() if line.startswith("-A")]

    assert [parse_rule(line).line() for line in lines] == lines


def test_a_value_is_never_taken_for_an_option_nor_a_negation_for_a_match():
    rule = parse_rule('-A X ! -s 10.0.0.2/32 -m comment --comment -j -m comment --comment " -j CNI-1" -j RETURN')

    assert (rule.target, rule.source_ip, rule.comment) == ("RETURN", "", "-j")


def test_a_newline_can_never_reach_restore_input():
    with pytest.raises(ValueError, match="no way to write"):
        restore_input([Change("nat", append=[Rule("X", ("a\n-F",))])])


def test_no_difference_is_no_input():
    assert restore_input([sweep(dump("1.1.1-nft-full.v4"), owner("mynet2"))[0]]) == b""


@pytest.mark.parametrize(
    ("name", "network"),
    [("1.1.1-nft-full.v4", "mynet"), ("1.1.1-nft-full.v6", "mynet"), ("1.9.1-nft-longname200.v4", "n" * 200)],
)
def test_an_owner_loses_its_three_jumps_and_two_chains(name, network):
    change, left = sweep(dump(name), owner(network))

    assert [rule.chain for rule in change.delete] == ["POSTROUTING", "CNI-HOSTPORT-DNAT", "CNI-HOSTPORT-DNAT"]
    assert (len(change.drop), left) == (2, [])


def test_a_colliding_owner_removes_nothing():
    assert not sweep(dump("1.1.1-nft-full.v4"), owner("mynet2", ID[1:]))[0]


def test_of_two_interfaces_that_share_chains_the_last_drops_them():
    table = dump("1.1.1-nft-two-ifnames-full.v4")
    first, second = (
        owner("netfull", "aaaaaaaa-8111-4bbe-520b-d639b1d2a94e", [ip], True) for ip in ("10.88.0.2", "10.89.0.2")
    )

    alone, both = sweep(table, first)[0], sweep(table, first, second)[0]

    assert (len(alone.delete), alone.drop) == (9, [])
    assert all("8080" in rule.words or rule.source_ip == "10.88.0.2" for rule in alone.delete)
    assert (len(both.delete), len(both.drop)) == (6, 2)


def test_a_line_that_cannot_be_parsed_keeps_its_chain():
    listing = (
        DATA / "1.1.1-nft-full.v4"
    ).read_bytes() + b'-A CNI-9406c9587ea9cbedfee4178d -m comment --comment "two\nlines"\n'

    change, left = sweep(Table("nat", listing), owner())

    assert change.drop == ["CNI-DN-9406c9587ea9cbedfee41"]
    assert len(left) == 1


def test_a_mark_needs_its_comment_and_its_chains_name_to_agree():
    comment = f'name: "mynet" id: "{ID}"'

    assert iptables_mark(comment, "CNI-9406c9587ea9cbedfee4178d").container_id == ID
    assert iptables_mark(comment, "CNI-" + "0" * 24) is None
