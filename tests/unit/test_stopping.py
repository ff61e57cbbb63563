"""Which losses of an unwrapped container a DEL under way could explain, and how long `watch` waits for it."""

import pytest

from cni_order.commands.maintenance.stopping import Patience, losses
from cni_order.config.chains import Chain, Delegate
from cni_order.firewall.ruleset import Rules, rule_in
from cni_order.live.outcome import Obstacle, Outcome
from cni_order.objects.kind import FORWARDING, LEASES, MASQUERADE, PORTS
from cni_order.objects.owner import Lease, owner_of
from cni_order.objects.wanted import Wanted
from cni_order.records.model import ATTACHED, Origin, Record
from cni_order.spec.parameters import Attachment
from cni_order.spec.results import read_bounded
from cni_order.spec.value import replace

PLUGINS = [{"type": "bridge", "ipam": {"type": "host-local"}}, {"type": "firewall"}, {"type": "portmap"}]
RESULT = {
    "interfaces": [{"name": "eth0", "sandbox": "/netns"}],
    "ips": [{"address": "10.88.0.2/16", "interface": 0}],
}


def entry(container_id):
    delegates = tuple(Delegate("", plugin, "1.0.0") for plugin in PLUGINS)
    chain = Chain("eth0", "net", delegates, result=read_bounded(RESULT, "1.0.0", "eth0", "/netns", ""))
    origin = Origin("/netns", "", None, (0, None), (0, None), None)
    attachment = Attachment("net", container_id, "eth0")
    return Record(attachment, ATTACHED, 1, origin, (), "", {}, 0, (chain,), {}, {}, cache="/entry")


def things(record):
    """What an entry can lack, by a short name. Each has its kind."""
    own = owner_of(record.attachment.container_id, record.chains[0]).dnat_chain

    def rules(chain, *words):
        return Rules(4, "nat", (rule_in(chain, *words),))

    jump, translation = rules("CNI-HOSTPORT-DNAT", "-j", own), rules(own, "-j", "DNAT")
    parts = {
        "mapping": (PORTS, jump, translation),
        "translation": (PORTS, translation),
        "jump": (PORTS, jump, replace(translation, standing=True)),
        "hook": (PORTS, rules("PREROUTING", "-j", "CNI-HOSTPORT-DNAT"), jump, translation),
        "obstruction": (PORTS,),
        "forwarding": (FORWARDING, rules("CNI-FORWARD", "-s", "10.88.0.2/32", "-j", "ACCEPT")),
        "lease": (LEASES, Lease("/leases", "10.88.0.2", "id")),
        "masquerade": (MASQUERADE, rules("POSTROUTING", "-s", "10.88.0.2/32", "-j", "CNI-0")),
    }
    return {name: Wanted(name, own_parts, record=record, kind=kind) for name, (kind, *own_parts) in parts.items()}


def lost(record, names, obstacle=None):
    known = things(record)
    outcomes = [Outcome(wanted, wanted.parts, obstacle=obstacle) for wanted in map(known.get, names.split())]
    one_of_each_kind = {wanted.kind: wanted for wanted in known.values()}
    return losses(outcomes, one_of_each_kind.values())


FIRST, SECOND = entry("first"), entry("second")


@pytest.mark.parametrize("names", ["translation", "mapping", "mapping forwarding", "mapping forwarding lease"])
def test_what_a_del_has_removed_so_far_is_waited_for(names):
    assert Patience().postpone(lost(FIRST, names), 0) == {FIRST}


@pytest.mark.parametrize("names", ["jump", "hook", "obstruction", "forwarding", "mapping lease", "mapping masquerade"])
def test_what_no_del_leaves_is_not_waited_for(names):
    assert Patience().postpone(lost(FIRST, names), 0) == set()


def test_a_reload_that_one_container_shows_ends_the_wait_for_all_but_a_lasting_fault_does_not():
    assert Patience().postpone(lost(FIRST, "mapping") + lost(SECOND, "hook"), 0) == set()
    assert Patience().postpone(lost(FIRST, "mapping") + lost(SECOND, "lease", Obstacle.ADDRESS_TAKEN), 0) == {FIRST}


def waits(*looks):
    """For each repair, given as a time and a loss: when its wait ends, or None if it doesn't wait."""
    patience, ends = None, []
    for now, seen in looks:
        patience = Patience(patience)
        ends.append(patience.due if patience.postpone(seen, now) else None)
    return ends


def test_the_wait_is_ten_seconds_from_the_last_progress_and_begins_anew_after_a_restore():
    mapping, both = lost(FIRST, "mapping"), lost(FIRST, "mapping forwarding")

    assert waits((0, mapping), (9, mapping), (10, mapping), (11, mapping)) == [10, 10, None, 21]
    assert waits((0, mapping), (9, both), (10, both), (19, both)) == [10, 19, 19, None]


def test_a_loss_that_cant_be_restored_is_waited_for_once_and_then_always_reported():
    taken = lost(FIRST, "mapping", Obstacle.PORT_TAKEN)

    assert waits((0, taken), (10, taken), (11, taken)) == [10, None, None]
