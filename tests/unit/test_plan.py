"""The teardown's decisions, on a model of a node."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cni_order.host.netns import abi_numbers
from cni_order.spec.errors import CniError, DelegateError, RefusedError
from cni_order.spec.value import replace
from cni_order.teardown import actions as do
from cni_order.teardown.facts import Cause, Evidence, Holders, State, judge
from cni_order.teardown.plan import plan
from tests.unit.world import ALIVE, DEAD, FROZEN, HIDDEN, Life, World

ALL = {"filter", "nat", "lease"}
OTHER_IP = "10.0.0.3"


def kinds(things):
    return {thing[0] for thing in things}


def cleanup(world):
    return world.recorded(Cause.ABANDONED)


def empty_list(world):
    return world.recorded(Cause.UNLISTED) + world.unrecorded(take_leases=False)


def first_del(world):
    return world.recorded(Cause.DEL, world.lives[0])


def late_del(world):
    return world.from_stdin(world.lives[0])


# The lives, oldest first; what is asked; and what the first loses. The others lose nothing.
SITUATIONS = {
    "a dead record": ([Life()], cleanup, ALL),
    "a live record": ([Life(state=ALIVE)], cleanup, set()),
    "a live record that the list lacks": ([Life(state=ALIVE)], empty_list, set()),
    "a live record's own DEL": ([Life(state=ALIVE)], first_del, ALL | {"interface"}),
    "a record out of sight": ([Life(state=HIDDEN)], cleanup, set()),
    "a record out of sight that the list lacks": ([Life(state=HIDDEN)], empty_list, ALL),
    "dead rules with no record, and a list": ([Life(recorded=False)], empty_list, {"filter", "nat"}),
    "dead rules with no record": ([Life(recorded=False)], World.unrecorded, ALL),
    "live rules with no record": ([Life(recorded=False, state=ALIVE)], World.unrecorded, set()),
    "live rules with no record and no lease": ([Life(recorded=False, state=ALIVE, leased=False)], empty_list, set()),
    "the address has passed to a leaseholder": (
        [Life(leased=False), Life("web1", state=ALIVE, recorded=False)],
        cleanup,
        {"nat"},
    ),
    "the address has passed to a record": (
        [Life(leased=False), Life("db", state=ALIVE, leased=False)],
        cleanup,
        {"nat"},
    ),
    "the address has passed to nobody known": (
        [Life(leased=False), Life("db", state=ALIVE, leased=False, recorded=False)],
        cleanup,
        set(),
    ),
    "the same ID has restarted unwrapped": ([Life(leased=False), Life(state=ALIVE, recorded=False)], cleanup, set()),
    "the same, with another address": (
        [Life(leased=False), Life(ip=OTHER_IP, state=ALIVE, recorded=False)],
        cleanup,
        {"filter", "nat"},
    ),
    "native rules of an ID that starts another": (
        [
            Life("web1", leased=False, recorded=False, native=True),
            Life("web10", state=ALIVE, recorded=False, native=True),
        ],
        empty_list,
        {"nft"},
    ),
    "a late DEL of eth1, whose address eth0 has": (
        [Life(ifname="eth1", leased=False, recorded=False), Life(state=ALIVE)],
        late_del,
        set(),
    ),
    "names that hash alike": (
        [Life("12"), Life("2", OTHER_IP, ALIVE, network="net1", recorded=False)],
        first_del,
        ALL,
    ),
}


@pytest.mark.parametrize("situation", SITUATIONS)
def test_what_each_situation_costs(situation):
    lives, ask, expected = SITUATIONS[situation]
    world = World(*lives)

    world.tear_down(ask(world))

    assert [kinds(world.lost(life)) for life in lives] == [expected, *[set()] * (len(lives) - 1)]


@pytest.mark.parametrize("native", [False, True])
def test_an_id_that_restarts_on_another_address_after_its_rules_were_listed_keeps_its_new_ones(native):
    keys = {"recorded": False, "leased": False, "native": native}
    targets = World(Life(**keys)).unrecorded()
    world = World(Life(**keys), Life(ip=OTHER_IP, state=ALIVE, **keys))

    world.tear_down(targets)

    assert world.lost(world.lives[1]) == set()


def test_a_del_marks_then_unlinks_then_sweeps_once_and_only_then_lets_the_lease_go():
    world = World(Life(state=ALIVE))

    world.tear_down(first_del(world))

    expected = [do.Save, do.DeleteLinks, do.Restore, do.ForgetFlows, do.Call, do.Call, do.Call, do.Forget]
    assert list(map(type, world.done)) == expected
    portmap, firewall, bridge = world.done[4:7]
    assert (portmap.delegate.port_mappings, firewall.chain.ips, bridge.delegate.masquerades) == ([], set(), False)


def test_a_request_that_the_sweep_did_not_meet_is_left_to_the_plugin():
    world = World(Life(state=ALIVE))
    world.remove(lambda thing: thing[0] in ("nat", "filter"))

    world.tear_down(first_del(world))

    portmap, firewall, bridge = (action for action in world.done if isinstance(action, do.Call))
    assert (len(portmap.delegate.port_mappings), firewall.chain.ips) == (1, {"10.0.0.2"})
    assert (bridge.delegate.masquerades, bridge.interface) == (True, True)


@pytest.mark.parametrize(
    ("failing", "error", "tries"),
    [
        (do.Restore, RefusedError(5, "no"), 3),
        (do.Restore, CniError(11, "busy"), 1),
        (do.ForgetFlows, CniError(5, "no"), 1),
    ],
)
def test_while_rules_or_flows_may_stay_so_do_the_lease_and_the_record(failing, error, tries):
    world = World(Life())

    (target_plan,) = world.tear_down(first_del(world), lambda action: error if isinstance(action, failing) else None)

    assert (target_plan.failures, sum(isinstance(action, failing) for action in world.done)) == ([error], tries)
    assert (len(world.of_kind("lease")), world.done[-1].record.failure) == (1, error.msg)


@pytest.mark.parametrize(("cause", "goes_on"), [(Cause.DEL, True), (Cause.ROLLBACK, True), (Cause.UNLISTED, False)])
def test_only_a_del_or_a_failed_add_goes_on_when_the_record_cannot_be_marked(cause, goes_on):
    world = World(Life(state=HIDDEN))

    world.tear_down(world.recorded(cause), lambda action: CniError(5, "full") if isinstance(action, do.Save) else None)

    assert bool(world.lost(world.lives[0])) == goes_on


@pytest.mark.parametrize(
    ("state", "code", "said", "excused"),
    [
        (DEAD, 999, "failed to open netns", True),
        (DEAD, 8, "", True),
        (DEAD, 11, "failed to open netns", False),
        (DEAD, 999, 'cannot update the namespace "prod"', False),
        (ALIVE, 999, "failed to open netns", False),
    ],
)
def test_an_error_is_excused_by_a_listed_phrase_or_code_and_only_with_the_netns_gone(state, code, said, excused):
    world, error = World(Life(state=state)), DelegateError(code, "failed to open netns: our words", "", said)

    def fail(action):
        return error if isinstance(action, do.Call) and action.delegate.type == "firewall" else None

    (target_plan,) = world.tear_down(first_del(world), fail)

    assert (target_plan.failures, world.of_kind("lease")) == ([] if excused else [error], [])


@pytest.mark.parametrize("unknown", ["holders", "siblings"])
def test_what_is_unknown_is_not_absent(unknown):
    world, error = World(Life()), CniError(5, "I/O error")
    facts, node = world.facts(cleanup(world)[0]), world.node(census=True)
    if unknown == "holders":
        node = replace(node, holders={"10.0.0.2": Holders("10.0.0.2", unknown=error)})
    else:
        facts = replace(facts, unknown=(error,))

    planned = plan([facts], node, {})

    for step in planned.steps:
        world.perform(facts.target, step.action)
    assert kinds(world.lost(world.lives[0])) == ({"nat"} if unknown == "holders" else set())
    assert "I/O error" in planned.target_plans[0].failures[0].msg


@pytest.mark.parametrize(
    ("state", "seen", "expected"),
    [
        ("attached", Evidence(indexes=frozenset(index for index, _ in FROZEN.inside.values())), State.LIVE),
        ("attached", Evidence(indexes=frozenset([1])), State.DETACHED),
        ("deleting", Evidence(indexes=frozenset([1])), State.PARTIAL),
        ("attached", Evidence(thorough=True), State.DEAD),
        ("attached", Evidence(same_boot=False), State.DEAD),
        ("attached", Evidence(), State.UNKNOWN),
        ("attached", Evidence(trace_on_host=True), State.LIVE),
        ("adding", Evidence(trace_on_host=True), State.UNKNOWN),
    ],
)
def test_who_is_alive(state, seen, expected):
    assert judge(replace(FROZEN, state=state), seen) == expected


@pytest.mark.parametrize(
    ("machine", "numbers"),
    [
        ("x86_64", (0xB703, 0x8008B705, 71)),
        ("aarch64", (0xB703, 0x8008B705, 71)),
        ("ppc64le", (0x2000B703, 0x4008B705, 71)),
        ("mips64", (0x2000B703, 0x4008B705, 71)),
        ("sparc64", (0x2000B703, 0x4008B705, 0x50)),
    ],
)
def test_ioctl_numbers_follow_the_architecture(machine, numbers):
    assert abi_numbers(machine) == numbers


def possible(lives):
    """Oldest first, as ADDs could have left them: what a later life took, an earlier one has lost."""
    kept = []
    for life in lives:
        same = [one for one in kept if one.attachment == life.attachment]
        rivals = same + [one for one in kept if one.ip == life.ip or (one.id, one.ifname) == (life.id, life.ifname)]
        # Only a record or a lease can speak for a container that the census doesn't see.
        life.recorded |= life.state == HIDDEN
        views = {one.state for one in (*kept, life) if one.id == life.id} - {DEAD}
        if all(one.state == DEAD for one in rivals) and len(views) < 2:
            for one in rivals:
                one.leased &= one not in same and (one.network, one.ip) != (life.network, life.ip)
                one.recorded &= not (life.recorded and one in same)
            kept.append(life)
    return kept


LIVES = st.lists(
    st.builds(
        Life,
        id=st.sampled_from(["2", "12", "web1", "web10"]),
        ip=st.sampled_from(["10.0.0.2", OTHER_IP, "10.0.0.20"]),
        state=st.sampled_from([DEAD, DEAD, ALIVE, ALIVE, HIDDEN]),
        recorded=st.booleans(),
        network=st.sampled_from(["net", "net", "net1"]),
        ifname=st.sampled_from(["eth0", "eth1"]),
        leased=st.sampled_from([True, True, False]),
        native=st.booleans(),
    ),
    min_size=1,
    max_size=6,
).map(possible)


def without_the_runtimes_word(world):
    hidden = {life.attachment for life in world.lives if life.state == HIDDEN}
    listed = [
        replace(one, cause=Cause.ABANDONED) if one.attachment in hidden else one
        for one in world.recorded(Cause.UNLISTED)
    ]
    return listed + world.unrecorded()


def failing_at(numbers):
    count = iter(range(10**6))
    return lambda action: RefusedError(5, "no") if next(count) in numbers else None


@settings(max_examples=400)
@given(LIVES, st.sets(st.integers(0, 20), max_size=3))
def test_no_list_and_no_failure_costs_a_live_or_unknown_owner_anything(lives, failures):
    world = World(*lives)

    world.tear_down(without_the_runtimes_word(world), failing_at(failures))

    assert [(life, world.lost(life)) for life in lives if life.state != DEAD and world.lost(life)] == []


@settings(max_examples=400)
@given(LIVES, st.data())
def test_a_del_takes_its_own_and_nothing_of_an_owner_that_a_record_or_a_lease_names(lives, data):
    world, life = World(*lives), data.draw(st.sampled_from(lives))
    recorded = life.attachment in world.records

    world.tear_down(world.recorded(Cause.DEL, life) if recorded else world.from_stdin(life))

    others = [one for one in lives if one.attachment != life.attachment and (one.recorded or one.leased)]
    assert [(one, world.lost(one)) for one in others if one.state != DEAD and world.lost(one)] == []
    assert life.attachment not in world.records
    if life.state != DEAD and life.recorded:
        assert ("interface", life) not in world.things


@given(LIVES)
def test_planning_twice_from_the_same_facts_gives_the_same_steps(lives):
    world = World(*lives)
    observed = [world.facts(target) for target in without_the_runtimes_word(world)]
    node = world.node(census=True)
    histories = {facts.target: {} for facts in observed}

    first = plan(observed, node, histories)
    second = plan(observed, node, histories)

    assert [str(step.action) for step in first.steps] == [str(step.action) for step in second.steps]
    assert not any(histories.values())


@given(LIVES)
def test_planning_again_after_executing_gives_nothing_to_do(lives):
    world = World(*lives)
    # Rules under a dead record's marks that it doesn't explain are found once the record has gone.
    world.tear_down(world.recorded(Cause.ABANDONED))
    world.tear_down(world.unrecorded())

    assert world.plan(world.recorded(Cause.ABANDONED) + world.unrecorded()).steps == ()
    if all(life.state == DEAD for life in lives):
        assert kinds(world.things) <= {"filter"}  # With no mark and no lease left, nothing says whose those are.
