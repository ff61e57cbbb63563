"""A seeded random walk of a node's life. Addresses, ports, paths and IDs are few, so that they collide.

After each step every live attachment has all that its ADD gave it. At the end nothing is left.
"""

import json
import os
import random
import re
import time
from dataclasses import dataclass, field
from pathlib import Path

from tests.lab.conflists import FIREWALL, PORTMAP, bridge, macvlan, native, ports, stock, wrapped
from tests.lab.host import Container
from tests.lab.processes import KILLED

# "net" + "12" and "net1" + "2" give the stock plugins' chains the same names.
IDS = ("2", "12", "web", "web1", "web10")
PATHS = ("a", "b", "c", "d", "e")
STEPS = {}


def step(weight):
    """Register a function as a step of the walk, to be drawn in proportion to `weight`."""

    def register(function):
        STEPS[function] = weight
        return function

    return register


def networks(on_nftables):
    """The walk's two networks by name, each as its plugins and the keys that cni-order has when it wraps them."""
    plugins = bridge(macspoofchk=True), macvlan(), PORTMAP
    on_bridge, on_lan, portmap = native(*plugins) if on_nftables else plugins
    on_bridge["ipam"]["ranges"][0][0]["rangeEnd"] = "10.88.0.5"
    on_lan["ipam"]["ranges"][0][0]["rangeEnd"] = "192.168.50.102"
    link = {"allow": ["53/udp"]}
    return {"net": ((on_bridge, FIREWALL, portmap), {}), "net1": ((on_lan, portmap), {"hostLink": link})}


@dataclass
class Life:
    """One ADD, and what it gave."""

    network: str
    container: Container
    ifname: str
    runtime: dict
    wrapped: bool = True
    result: dict = None
    has: set = field(default_factory=set)

    @property
    def key(self):
        """The attachment's network, container ID and interface name."""
        return self.network, self.container.id, self.ifname

    def __str__(self):
        return f"{'/'.join(self.key)} at {self.container.name}, port {self.runtime['portMappings'][0]['hostPort']}"


class Walk:
    """The state of one walk: its containers, the attachments that are live, and those that have ended."""

    def __init__(self, lab, seed, on_nftables=False):
        self.lab = lab
        self.seed = seed
        self.random = random.Random(seed)
        self.networks = networks(on_nftables)
        self.containers = {}  # By ID.
        self.live = {}  # Lives, by key.
        self.past = []
        self.log = []
        self.kills_landed = []  # For each kill, whether the call was still running.

    def conflist(self, network, wrap=True):
        """The conflist of one of the walk's networks, wrapped or bare."""
        plugins, keys = self.networks[network]
        return wrapped(*plugins, name=network, **keys) if wrap else stock(*plugins, name=network)

    def say(self, text):
        """Note a step in the log that is printed if the walk fails."""
        self.log.append(text)

    def new_life(self, wrap=True):
        """Draw an attachment to ADD, and make its container if need be. None if the one drawn is attached now."""
        container_id = self.random.choice(IDS)
        if container_id not in self.containers:
            free = [name for name in PATHS if name not in {holder.name for holder in self.containers.values()}]
            self.containers[container_id] = self.lab.container(container_id, self.random.choice(free))
        network, ifname = self.random.choice(list(self.networks)), self.random.choice(("eth0", "eth0", "eth1"))
        life = Life(network, self.containers[container_id], ifname, ports(self.random.randrange(8080, 8083)), wrap)
        return None if life.key in self.live else life

    def some_live(self):
        """Draw one of the live attachments. None if there is none."""
        return self.random.choice(list(self.live.values())) if self.live else None

    def view(self):
        """The host's state and every container's IPv4 addresses, as a set of lines."""
        inside = (
            f"inside {holder.id} {' '.join(line.split()[1:4])}"
            for holder in self.containers.values()
            for line in holder.sh("ip -o -4 address").splitlines()
        )
        return {*self.lab.state(), *inside}

    def attach(self, life):
        """Run the life's ADD, and return its Reply. If it worked, the life is live and must keep what it got."""
        before = self.view()
        reply = self.lab.add(self.conflist(life.network, life.wrapped), life.container, life.ifname, life.runtime)
        self.say(
            f"{'ADD' if life.wrapped else 'unwrapped ADD'} {life}: {reply.stdout.strip() if reply.status else 'ok'}"
        )
        if reply.status == 0:
            life.result, after = reply.json, self.view()
            address = life.result["ips"][0]["address"].partition("/")[0]
            # What it needs may have been there already, left by the address's last holder.
            life.has = (after - before) | {item for item in after if "CNI-FORWARD" in item and f"{address}/" in item}
            self.live[life.key] = life
        return reply

    def detach(self, life, **keys):
        """Run the life's DEL, which must succeed.

        It always goes through the wrapper, as when a network in use has been wrapped.
        """
        keys = {"runtime": life.runtime, "previous": life.result, **keys}
        self.lab.delete(self.conflist(life.network), life.container, life.ifname, **keys).ok()

    def end(self, life):
        """Count the life as over from now on, so that nothing of it has to stay."""
        self.past.append(self.live.pop(life.key, life))

    def age_leases(self):
        """Date every host-local lease an hour back, so that none is too young to be cleaned up."""
        for lease in Path("/var/lib/cni/networks").glob("*/*"):
            os.utime(lease, (0, time.time() - 3600))

    def age_unfinished_adds(self, life):
        """Date the records of killed ADDs of the life's container and network an hour back.

        What is leased under a killed ADD's names within its `timeout` counts as its own.
        """
        for path in self.lab.records():
            record = json.loads(path.read_text())
            if record["state"] != "attached" and (record["network"], record["containerID"]) == life.key[:2]:
                path.write_text(json.dumps({**record, "created": record["created"] - 3600}))

    def check(self):
        """Assert that every live attachment still has all that its ADD gave it."""
        view = self.view()
        assert {str(life): life.has - view for life in self.live.values() if life.has - view} == {}

    def run(self, steps):
        """Take that many random steps, and then clean up. If anything fails, print the seed and the steps."""
        try:
            self._run(steps)
        except BaseException:
            print(f"Seed {self.seed}. The steps:", *self.log, sep="\n")
            raise

    def _settled_state(self):
        """Have one container come and go on each network, and return the host's state.

        Bridges and shared chains stay once they are made, unless a flush takes them.
        """
        for network in self.networks:
            container = self.lab.attached(self.conflist(network), runtime=ports(8080))
            self.lab.delete(self.conflist(network), container).ok()
            container.destroy()
        # A stock plugin looks for its shared rule and then appends it, so one that races a repair may double it.
        state = self.lab.state()
        doubled = {item for item in state if re.search("CNI-(HOSTPORT-|FORWARD|ADMIN)", item)}
        return sorted([*doubled, *(item for item in state if item not in doubled)])

    def _run(self, steps):
        """Take the steps, checking after each. Then destroy all containers, and assert that cleanup leaves nothing."""
        before = self._settled_state()
        for _ in range(steps):
            self.random.choices(list(STEPS), list(STEPS.values()))[0](self)
            self.check()
        assert len(self.kills_landed) < 5 or any(self.kills_landed), "every kill came after its call had ended"
        for container in self.containers.values():
            container.destroy()
        self.lab.cli("cleanup").ok()
        assert self.lab.records() == []
        self.age_leases()
        for network in self.networks:
            # In a PID namespace, cleanup needs a record to know what sign this network's containers would leave.
            witness = self.lab.attached(self.conflist(network))
            self.lab.cli("cleanup", "--network", network, "--unrecorded").ok()
            self.lab.delete(self.conflist(network), witness).ok()
            witness.destroy()
        assert set(self.lab.state()) <= set(before)
        assert self._settled_state() == before


@step(9)
def add(walk):
    """ADD a random attachment through the wrapper. If that fails, send its DEL."""
    if (life := walk.new_life()) and (reply := walk.attach(life)).status:
        reply.error()
        walk.check()
        walk.detach(life)


@step(4)
def add_unwrapped(walk):
    """ADD a random attachment with the bare plugins."""
    life = walk.new_life(wrap=False)
    if not life or life.ifname in life.container.links():
        return
    walk.age_unfinished_adds(life)
    if walk.attach(life).status:
        life.container.sh(f"ip link del {life.ifname}", check=False)


@step(5)
def delete(walk):
    """DEL a live attachment, at times without its port mappings, its prevResult or its netns."""
    if life := walk.some_live():
        choices = [{}, {}, {"runtime": None}]
        if life.wrapped:
            choices += [{"previous": None}, {"CNI_NETNS": ""}]
        lacking = walk.random.choice(choices)
        walk.say(f"DEL {life} {lacking}")
        walk.end(life)
        walk.detach(life, **lacking)


@step(5)
def delete_late_or_again(walk):
    """DEL an attachment that has ended already."""
    if walk.past and (life := walk.random.choice(walk.past)).key not in walk.live:
        walk.say(f"late DEL {life}")
        walk.detach(life)


@step(3)
def destroy(walk):
    """Destroy a random container's netns, with no DEL."""
    if walk.containers:
        container = walk.containers.pop(walk.random.choice(list(walk.containers)))
        walk.say(f"destroy {container.id} at {container.name}")
        for life in [life for life in walk.live.values() if life.container is container]:
            walk.end(life)
        container.destroy()


@step(3)
def kill(walk):
    """Start an ADD or a DEL, and kill it after a random delay."""
    verb, delay = walk.random.choice(("ADD", "DEL")), walk.random.uniform(0.02, 0.15)
    if life := walk.new_life() if verb == "ADD" else walk.some_live():
        lab = walk.lab
        walk.say(f"{verb} {life}, killed after {delay:.3f} s")
        walk.end(life)
        netconf = lab.netconf(walk.conflist(life.network), runtime=life.runtime, previous=life.result)
        victim = lab.start([lab.executable], lab.environment(verb, life.container, CNI_IFNAME=life.ifname), netconf)
        time.sleep(delay)
        victim.kill()
        walk.kills_landed.append(lab.finish(victim).status == KILLED)
        lab.invoke("CHECK", netconf, life.container, CNI_IFNAME=life.ifname)  # It waits for an orphaned delegate.


@step(2)
def gc(walk):
    """Call GC on a random network, with a list of valid attachments that is absent, null or incomplete."""
    network = walk.random.choice(list(walk.networks))
    valid = [{"containerID": key[1], "ifname": key[2]} for key in walk.live if walk.random.random() < 0.6]
    keys = walk.random.choice(({}, {"cni.dev/valid-attachments": None}, {"cni.dev/valid-attachments": valid}))
    walk.say(f"GC {network} {keys}")
    walk.lab.invoke("GC", {**walk.lab.netconf(walk.conflist(network)), "cniVersion": "1.1.0", **keys}).ok()


@step(3)
def cleanup(walk):
    """Run `cleanup` in one of its three modes, after ageing the leases."""
    network, listed = ["--network", walk.random.choice(list(walk.networks))], walk.random.choice((*IDS, "a-node"))
    args = walk.random.choice(([], [*network, "--valid", "-"], [*network, "--unrecorded", "--force"]))
    walk.say(f"cleanup {' '.join(args)} <<< {listed}")
    walk.age_leases()
    walk.lab.cli("cleanup", *args, stdin=listed.encode()).ok()
