"""The walk's steps that take the rules away and put them back, alone and in a race with a DEL and an ADD."""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

from tests.kernel.walk import step
from tests.lab.conflists import ports
from tests.lab.host import HOME
from tests.lab.reloads import flush, troubles, watching


def naming(life, items):
    """Those of the lines that name the life's first address."""
    address = life.result["ips"][0]["address"].partition("/")[0]
    return {item for item in items if re.search(rf"(?<![\d.]){re.escape(address)}(?!\d)", item)}


def take_the_rules(walk):
    """Flush the firewall. The rules of an unwrapped container are lost for good, and no longer expected."""
    flush()
    view = walk.view()
    for life in (life for life in walk.live.values() if not life.wrapped):
        life.has &= view


def repair(walk):
    """Run `repair`, whose only complaint may be a taken port.

    Where several asked for one port, it stays with the one that has it now, and the others no longer expect it.
    """
    reply, view = walk.lab.cli("repair", "--json"), walk.view()
    assert troubles(reply) <= {"port-taken"}, reply.stdout
    for life in (life for life in walk.live.values() if f"\"{'/'.join(life.key)}: can't" in reply.stdout):
        life.has &= view


def apply(walk, **settings):
    """Run `apply` on the network that has host links, with these hostLink settings changed."""
    conflist, path = walk.conflist("net1"), HOME / "net1.conflist"
    (plugin,) = conflist["plugins"]
    path.write_text(json.dumps({**conflist, "plugins": [{**plugin, "hostLink": plugin["hostLink"] | settings}]}))
    walk.lab.cli("apply", path).ok()


@step(1)
def flush_and_repair(walk):
    """Flush the firewall, and have `repair` put the rules back."""
    walk.say("flush, and repair")
    take_the_rules(walk)
    walk.lab.cli("repair").ok()


@step(2)
def race(walk):
    """Flush the firewall, and have `repair`, `apply` or `watch` race a DEL and an ADD.

    Whoever is first, nothing of the deleted attachment comes back.
    """
    wrapped = [life for life in walk.live.values() if life.wrapped]
    going, coming = walk.random.choice(wrapped or [None]), walk.new_life()
    mender, delay = walk.random.choice(("repair", "apply", "watch")), walk.random.uniform(0, 0.3)
    if not going:
        return
    walk.say(f"flush, and {mender} races DEL {going} after {delay:.3f} s, and ADD {coming}")
    walk.end(going)
    lab, added = walk.lab, None
    with watching(lab) if mender == "watch" else nullcontext(), ThreadPoolExecutor() as pool:
        take_the_rules(walk)
        work = {
            "repair": lambda: lab.cli("repair"),
            "apply": lambda: apply(walk, allow=["22/tcp"]),
            "watch": lambda: time.sleep(1),  # How long it stays in the race. It may find nothing to do.
        }
        mending = pool.submit(work[mender])
        if coming:
            coming.runtime = ports(9000 + len(walk.log))
            added = pool.submit(lab.add, walk.conflist(coming.network), coming.container, coming.ifname, coming.runtime)
        time.sleep(delay)
        walk.detach(going)
        mending.result()
    left = naming(going, lab.rules())
    if added and added.result().status:
        walk.detach(coming)
    elif added:
        coming.result, walk.live[coming.key] = added.result().json, coming
        left -= naming(coming, left)
    assert left == set()
    if mender == "apply":
        apply(walk)
    repair(walk)
    if coming and coming.result:
        coming.has = naming(coming, walk.view())
