"""`repair`, `watch` and `cleanup` beside the runtime's own calls on an adopted network: none fails, and none leaks."""

import os
import random
import re
import time
from functools import partial

import pytest

from tests.cli.test_adopt import BARE, age_leases, ids, start
from tests.lab.conflists import FIREWALL, PORTMAP, bridge, macvlan, native, ports, ptp, stock
from tests.lab.host import sh, wait_until
from tests.lab.processes import run_task
from tests.lab.reloads import flush, troubles, watching
from tests.lab.stepping import OF_COMMANDS, Stepped
from tests.lab.tools import newest_plugins
from tests.lab.traffic import ask

NOMAD = stock(bridge(default=True), FIREWALL, PORTMAP)
HOST = "192.168.50.1"
OWN_RULE = re.compile(r"CNI-(DN-)?[0-9a-f]{21}|10\.88\.")


@pytest.fixture(autouse=True)
def nothing_stays_paused(lab):
    yield
    Stepped.finish_all()


def flush_the_jumps():
    sh("iptables -t nat -F CNI-HOSTPORT-DNAT")


def flush_nat():
    sh("iptables -t nat -F")


def adopted(lab, conflist=NOMAD):
    """Adopt the network, with a container on port 8081 that stays. Returns the state to come back to."""
    lab.bystander = start(lab, 8081, conflist)
    lab.cli("adopt", "net").ok()
    return lab.state()


def delete(lab, container, conflist=NOMAD, **env):
    """As libcni does: the entry goes only if every plugin has succeeded."""
    reply = lab.delete(conflist, container, **env)
    if not reply.status:
        container.entry.unlink()
    return reply


def stepped_del(lab, container, conflist=NOMAD):
    return Stepped(partial(delete, lab, container, conflist))


def stepped_command(lab, *args):
    return Stepped(partial(lab.cli, *args, "--json"), OF_COMMANDS)


def repair_before_its_last_listing(lab):
    """A repair that has looked for plugins, and found none: only after that does it list nat for the second time."""
    return stepped_command(lab, "repair").until("-save", "nat").step().until("-save", "nat")


def is_a_write(program):
    """cni-order lists chains with iptables-restore too, and then names a table."""
    if "-restore" in program:
        return "--table" not in program
    return not {"-N", "-A", "-I"}.isdisjoint(program.split())


def begun(command, listings):
    """Let a command make so many listings. One that gets as far as a write runs to its end, and isn't stalled."""
    for _ in range(listings):
        if is_a_write(command.step().paused or ""):
            command.finish()
    return command


def del_of_portmap(lab, container, port):
    """The start of a DEL, which then pauses with no plugin running."""
    lab.delete(stock(PORTMAP), container, runtime=ports(port), previous=container.result).ok()


def is_mapped(lab, container):
    return any("dnat name" in rule and container.id in rule for rule in lab.rules())


@pytest.mark.parametrize("damage", [flush_the_jumps, flush_nat])
def test_a_del_that_begins_after_the_first_looks_is_noticed_by_the_last(lab, servers, backend, damage):
    before, container = adopted(lab), start(lab, 8080, NOMAD)
    servers.listen(lab.bystander.netns, 80)
    damage()
    repairing = repair_before_its_last_listing(lab)
    deleting = stepped_del(lab, container).until("-X CNI-DN-")

    reply = repairing.finish()

    assert (ids(reply), is_mapped(lab, container)) == ({"container-busy"}, False)
    assert ask(lab.lan.netns, HOST, 8081)
    deleting.finish().ok()
    assert lab.state() == before


def test_a_stalled_write_of_the_jumps_alone_is_refused_once_the_del_has_begun(lab, backend):
    before, container = adopted(lab), start(lab, 8080, NOMAD)
    flush_the_jumps()
    repairing = stepped_command(lab, "repair").until("-restore")
    deleting = stepped_del(lab, container).until("-X CNI-DN-")

    assert troubles(repairing.finish()) == set()

    deleting.finish().ok()
    assert lab.state() == before


def fail_a_del(lab, container, conflist):
    """Stall a restore of the whole mapping into the moment before portmap deletes its chain."""
    flush_nat()
    repairing = stepped_command(lab, "repair").until("-restore")
    deleting = stepped_del(lab, container, conflist).until("-X CNI-DN-")
    repairing.release()
    wait_until(lambda: is_mapped(lab, container))
    assert deleting.finish().status == 1
    repairing.finish()


@pytest.mark.parametrize(
    ("plugin", "mender"),
    [(bridge(), "repair"), (bridge(), "cleanup"), (bridge(), "watch"), (macvlan(), "watch")],
    ids=["repair", "cleanup", "watch", "watch on a macvlan"],
)
def test_what_a_del_that_failed_all_the_same_has_left_goes_as_soon_as_the_container_is_dead(lab, plugin, mender):
    conflist = stock(plugin, FIREWALL, {**PORTMAP, "snat": False})
    before, container = adopted(lab, conflist), start(lab, 8080, conflist)
    fail_a_del(lab, container, conflist)
    lab.cli("repair").ok(), lab.cli("cleanup").ok()
    assert is_mapped(lab, container)  # It still runs.
    wanted = sorted([*before, f"file {container.entry}"])

    if mender == "watch":
        with watching(lab):
            container.destroy()
            wait_until(lambda: lab.state() == wanted, pause=0.2)
    else:
        container.destroy()
        lab.cli(mender).ok()

    assert (lab.state(), container.entry.exists()) == (wanted, True)


def test_a_container_that_was_repaired_and_is_only_out_of_sight_keeps_its_lease_and_rules(lab):
    conflist = stock(macvlan(), {**PORTMAP, "snat": False})
    adopted(lab, conflist), flush(), lab.cli("repair").ok()
    run_task(lab, lab.bystander)
    lab.bystander.destroy(wait=False)
    before = lab.state()

    lab.cli("repair", prefix=["unshare", "--pid", "--fork", "--mount-proc"]).ok()

    assert lab.state() == before


@pytest.mark.parametrize("plugin", [bridge(), ptp()], ids=["bridge", "ptp"])
@pytest.mark.parametrize("args", [[], ["--network", "net", "--unrecorded"]], ids=["adopted", "unrecorded"])
def test_cleanup_leaves_the_masquerade_to_a_del_that_has_released_the_lease(lab, plugin, args):
    conflist = stock(plugin)
    before, container = adopted(lab, conflist), start(lab, 8080, conflist)
    if args:
        lab.cli("adopt", "--forget", "net").ok()
        before = [line for line in before if "/adopted/" not in line]
    deleting = stepped_del(lab, container, conflist).until("-D POSTROUTING")
    half_done = lab.state()

    assert "a call is working on it" in lab.cli("cleanup", *args).ok()

    assert lab.state() == half_done
    deleting.finish().ok()
    assert lab.state() == before


def test_cleanup_leaves_a_dead_container_to_a_del_that_begins_after_it_has_looked_and_takes_the_others(lab):
    before, late, leaked = adopted(lab), start(lab, 8080, NOMAD), start(lab, 8082, NOMAD)
    late.destroy(), leaked.destroy(), leaked.entry.unlink(), age_leases()
    # The teardown lists this chain after its first look for plugins.
    cleaning = Stepped(partial(lab.cli, "cleanup"), ["iptables-nft"]).until("-S CNI-FORWARD")
    deleting = stepped_del(lab, late).until("-X CNI-DN-")

    assert "1 removed" in cleaning.finish().ok()

    assert [one.id in str(lab.rules()) for one in (late, leaked)] == [True, False]
    deleting.finish().ok(), lab.cli("cleanup").ok()
    assert lab.state() == before


def test_cleanup_leaves_the_forwarding_rules_of_an_address_that_is_leased_again_after_it_has_looked(lab):
    dead = start(lab, 8080, BARE)
    lab.cli("adopt", "net").ok(), dead.destroy(), dead.entry.unlink()
    for address in ("10.88.0.2", "fd00:88::2"):
        os.unlink(f"/var/lib/cni/networks/net/{address}")
    cleaning = stepped_command(lab, "cleanup")
    while not is_a_write(cleaning.paused):  # That of IPv4 comes first.
        cleaning.step()
    lab.attached(BARE, runtime=ports(8082), CNI_ARGS="IgnoreUnknown=1;IP=fd00:88::2")

    cleaning.finish().ok()

    assert "-A CNI-FORWARD -s fd00:88::2/128 -j ACCEPT" in sh("ip6tables -S CNI-FORWARD")


def test_a_successor_keeps_the_port_of_a_container_whose_del_has_paused(lab, servers):
    adopted(lab)
    old = start(lab, 8080, NOMAD)
    with watching(lab) as watch:
        with watch.reacting():
            del_of_portmap(lab, old, 8080)
        with watch.reacting():
            servers.listen(start(lab, 8080, NOMAD).netns, 80)

            assert ask(lab.lan.netns, HOST, 8080)

        with watch.reacting():
            delete(lab, old).ok()
        assert watch.printed == ""


def test_after_a_flush_a_successors_mapping_stands_ahead_of_that_of_a_container_which_may_be_stopping(lab, servers):
    adopted(lab)
    del_of_portmap(lab, start(lab, 8080, NOMAD), 8080)
    servers.listen(start(lab, 8080, NOMAD).netns, 80)
    flush()

    lab.cli("repair").ok()

    assert ask(lab.lan.netns, HOST, 8080)


def test_watch_waits_for_dels_restores_if_they_dont_end_and_takes_none_of_it_for_a_fight(lab, servers):
    adopted(lab), servers.listen(lab.bystander.netns, 80)
    paused = {port: start(lab, port, NOMAD) for port in range(8090, 8097)}
    with watching(lab) as watch:
        began = time.monotonic()
        for port, container in paused.items():
            with watch.reacting():
                del_of_portmap(lab, container, port)
        wait_until(lambda: "restored" in watch.printed, 60)
        assert time.monotonic() - began >= 10
        wait_until(lambda: all(container.id[:12] in watch.printed for container in paused.values()), 60)
        for container in paused.values():
            delete(lab, container).ok()
        flush()

        wait_until(lambda: is_mapped(lab, lab.bystander), 60, pause=0.2)

        assert ask(lab.lan.netns, HOST, 8081) and "keeps undoing" not in watch.printed


def nft_flush_chain(chain):
    return partial(sh, f"nft flush chain ip cni_hostport {chain}")


@pytest.mark.parametrize(
    ("plugins", "damage", "waits"),
    [
        ([bridge(), FIREWALL, PORTMAP], flush_the_jumps, False),
        ([bridge(), FIREWALL, PORTMAP], partial(sh, "iptables -D CNI-FORWARD -s 10.88.0.2/32 -j ACCEPT"), False),
        ([macvlan(), PORTMAP], flush, False),
        ([bridge(), FIREWALL], partial(sh, "iptables -D CNI-FORWARD -s 10.88.0.2/32 -j ACCEPT"), True),
        (native(macvlan(), PORTMAP), flush, False),
        (native(macvlan(), PORTMAP), nft_flush_chain("hostports"), True),
    ],
    ids=["jumps alone", "out of order", "shared rules", "in order", "native flush", "native mappings"],
)
def test_watch_waits_only_for_a_loss_that_a_del_could_cause(lab, plugins, damage, waits):
    if "nftables" in str(plugins):
        lab.plugins = newest_plugins()
    adopted(lab, stock(*plugins))
    damage()

    with watching(lab) as watch:  # It has run its first repair.
        if not waits:
            assert wait_until(lambda: watch.printed, 5).startswith("restored")

        assert lab.cli("repair", "--check").status == int(waits)


@pytest.mark.parametrize(("release", "firewall"), [("oldest", "nft"), ("newest", "legacy")])
def test_a_del_that_is_paused_at_each_of_its_calls_in_turn_never_fails_or_leaks(lab, request, release, firewall):
    """The seed chooses what was lost, whether the container is dead, and how far the commands get first."""
    choose = random.Random(request.config.getoption("walk_seed") + release)
    lab.use_backend(firewall)
    lab.plugins = newest_plugins() if release == "newest" else lab.plugins
    before = adopted(lab)
    calls = len(stepped_del(lab, start(lab, 8080, NOMAD)).remaining_calls())
    assert calls > 10
    for call in range(calls):
        container, dead = start(lab, 8080, NOMAD), choose.random() < 0.25
        # A DEL without a netns leaves the masquerade chain, and if that is empty nothing shows whose it is.
        damage = choose.choice([flush_the_jumps] if dead else [flush_the_jumps, flush_nat])
        damage()
        if dead:
            container.destroy(), age_leases()
        commands = [begun(stepped_command(lab, name), choose.randrange(5)) for name in ("repair", "cleanup")]
        deleting = stepped_del(lab, container).step(call)
        case = call, deleting.paused, damage.__name__, dead

        assert [troubles(command.finish()) for command in commands] == [set(), set()], case

        assert deleting.finish().status == 0, case
        lab.cli("cleanup" if dead else "repair").ok()
        assert lab.state() == before, case


def troubles_of_repair_and_cleanup(lab):
    commands = [lab.start([lab.executable, name, "--json"]) for name in ("repair", "cleanup")]
    return {finding for command in commands for finding in troubles(lab.finish(command))}


def test_an_add_that_makes_the_shared_chains_never_fails_wherever_a_repair_overtakes_it(lab):
    """Both may add a shared rule, as two of the runtime's own ADDs may. So states are compared as sets."""
    before = set(adopted(lab))

    def stepped_add(container):
        flush()
        return Stepped(partial(lab.add, NOMAD, container, runtime=ports(8080)))

    calls = stepped_add(first := lab.container()).remaining_calls()
    lab.delete(NOMAD, first).ok()
    shared = [number for number, call in enumerate(calls) if is_a_write(call) and not OWN_RULE.search(call)]
    assert len(shared) > 10
    for number in shared:
        adding = stepped_add(container := lab.container()).step(number)

        assert troubles_of_repair_and_cleanup(lab) == set(), calls[number]

        assert adding.finish().status == 0, calls[number]
        lab.delete(NOMAD, container).ok()
        assert set(lab.state()) == before, calls[number]


def test_an_add_that_is_paused_at_each_of_its_calls_in_turn_gets_all_of_its_rules(lab, servers):
    """It is a second life of a container whose first left rules of the same names behind, and was repaired."""
    before, first = adopted(lab), start(lab, 8080, NOMAD)
    flush(), lab.cli("repair").ok()
    first.destroy(), delete(lab, first, CNI_NETNS="").ok()
    second = lab.container(first.id)
    adding = Stepped(partial(lab.add, NOMAD, second, runtime=ports(8080)))
    calls = 0
    while adding.paused:
        age_leases()
        assert troubles_of_repair_and_cleanup(lab) == set(), adding.paused
        adding.step()
        calls += 1

    second.result = adding.finish().ok()

    second.entry = lab.cache(NOMAD, second, ports(8080))
    servers.listen(second.netns, 80)
    assert calls > 20 and ask(lab.lan.netns, HOST, 8080)
    assert not any(line.startswith("restored") for line in lab.cli("repair", "--json").ok()["changed"])
    delete(lab, second).ok()
    assert lab.state() == before
