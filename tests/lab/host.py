"""The throwaway host: its LAN, its containers, a runtime as plain as libcni, and a view of all its state."""

import base64
import hashlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from .namespaces import inside
from .product import STOCK_PLUGINS

HOME = Path("/run/lab")
DATA_DIR = Path("/var/lib/cni/cni-order")
_FIRST_TABLES = ("local", "main", "default")
SYSTEM_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"


def sh(*command, netns=None, check=True, stdin=None):
    """Run a command, in `netns` if one is given, and return its output. With `check` it must succeed.

    A single string is split at white space. Nothing goes through a shell.
    """
    words = command[0].split() if len(command) == 1 else list(map(str, command))
    with inside(netns):
        done = subprocess.run(
            words, input=stdin, capture_output=True, text=True, env={"PATH": f"{HOME}/path:{SYSTEM_PATH}"}
        )
    assert not check or done.returncode == 0, f"{words}: {done.stderr}"
    return done.stdout


def sysctl(key, value, netns=None):
    """Set a kernel parameter such as `net.ipv4.ip_forward`, on the host or in `netns`."""
    with inside(netns):
        Path("/proc/sys", key.replace(".", "/")).write_text(str(value))


def stand_in(name, script, shell="/bin/sh"):
    """Put a shell script on the lab's PATH in a program's place."""
    (HOME / "path" / name).unlink(missing_ok=True)
    (HOME / "path" / name).write_text(f"#!{shell}\n{script}\n")
    (HOME / "path" / name).chmod(0o755)


def saved(conflist):
    """Write the conflist to the lab's net.conflist, which anybody may read, and return that path."""
    path = HOME / "net.conflist"
    path.write_text(json.dumps(conflist))
    path.chmod(0o644)
    return path


def wait_until(condition, seconds=20, pause=0.01, longest_pause=0.25):
    """Call `condition` until it returns something true, and return that. Fails after `seconds`.

    The longer it has waited, the less often it asks: most questions start a program.
    """
    began = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - began
        assert waited < seconds, f"still not true after {seconds} s: {condition}"
        time.sleep(max(pause, min(waited / 5, longest_pause)))
    return result


@dataclass
class Reply:
    """The exit status and output of a program that has ended."""

    status: int
    stdout: str
    stderr: str

    @property
    def json(self):
        """Stdout, parsed as JSON."""
        return json.loads(self.stdout)

    def ok(self):
        """Assert that the program succeeded, and return its stdout, parsed if it is JSON."""
        assert self.status == 0, self
        return self.json if self.stdout.startswith(("{", "[")) else self.stdout

    def error(self, code=None):
        """Assert that the call failed with a well-formed CNI error, of `code` if given, and return its message."""
        assert self.status == 1 and "Traceback" not in self.stderr and "internal error" not in self.stdout, self
        assert code in (None, self.json["code"]), self
        return self.json["msg"]


class Container:
    """A named network namespace and a container ID. With `dad`, IPv6 duplicate address detection stays on."""

    def __init__(self, container_id, name, dad=False):
        self.id = container_id
        self.name = name
        self.netns = f"/run/netns/{name}"
        sh("ip", "netns", "add", name)
        if not dad:  # The stock plugins wait a second or two for it.
            for scope in ("all", "default"):
                sysctl(f"net.ipv6.conf.{scope}.accept_dad", 0, self.netns)

    def sh(self, *command, **keys):
        """Run a command in the container's netns, and return its output."""
        return sh(*command, netns=self.netns, **keys)

    def links(self):
        """The names of the container's interfaces, without lo."""
        return [link["ifname"] for link in json.loads(self.sh("ip -j link")) if link["ifname"] != "lo"]

    def addresses(self, ifname="eth0"):
        """The global IP addresses of one of the container's interfaces, without prefix lengths."""
        links = json.loads(self.sh(f"ip -j addr show dev {ifname}"))
        return [info["local"] for info in links[0]["addr_info"] if info["scope"] == "global"]

    def destroy(self, wait=True):
        """Delete the container's netns, with no DEL.

        The kernel dismantles a netns in its own time, so with `wait` this waits for the host ends of its veths to go.
        """
        peers = {link.get("link_index") for link in json.loads(self.sh("ip -j link show type veth"))}
        sh("ip", "netns", "del", self.name)
        if wait and peers:
            wait_until(lambda: not peers & {link["ifindex"] for link in json.loads(sh("ip -j link"))})


class Lab:
    """A host with a LAN on lan0, which calls plugins as a runtime does. Make it inside `throwaway_host`."""

    def __init__(self, executable, plugins=STOCK_PLUGINS):
        self.executable = executable
        self.plugins = plugins
        self._count = 0
        self._cache = {}
        self._children = []
        for folder in ("path", "plugins"):
            (HOME / folder).mkdir(parents=True)
        script = HOME / "plugins/scripted"
        script.write_text(
            f"#!{os.path.realpath(sys.executable)} -IS\n" + Path(__file__).with_name("scripted.py").read_text()
        )
        script.chmod(0o755)
        self.use_backend("nft")
        for scope in ("all", "default"):
            sysctl(f"net.ipv6.conf.{scope}.accept_dad", 0)
        sh("ip link set lo up")
        self.lan = self.uplink("lan0", ("192.168.50.1/24", "fd00:50::1/64"), ("192.168.50.254/24", "fd00:50::254/64"))

    def close(self):
        """Kill every child that `start` began and `finish` hasn't collected."""
        for child in self._children:
            child.kill()
            child.communicate()

    def uplink(self, name, ours=(), theirs=()):
        """Connect the host to a new netns by a veth called `name`, and return that netns as a Container.

        `ours` are the addresses of the host's end, and `theirs` those of the far end.
        """
        far = Container("", f"far-{name}")
        sh(f"ip link add name {name} type veth peer name wire netns {far.name}")
        for netns, link, addresses in ((None, name, ours), (far.netns, "wire", theirs)):
            commands = [f"addr add {address} dev {link}" for address in addresses] + [
                f"link set {link} up",
                "link set lo up",
            ]
            sh("ip -batch -", netns=netns, stdin="\n".join(commands))
        return far

    def wait_for_ipv6(self):
        """Wait until IPv6 works at both ends of lan0.

        For up to a second a new veth hears no IPv6 multicast. Its link-local address comes when that ends.
        """
        for netns, name in ((None, "lan0"), (self.lan.netns, "wire")):
            wait_until(lambda netns=netns, name=name: "fe80" in sh(f"ip -6 addr show {name} -tentative", netns=netns))

    def use_backend(self, backend):
        """Make `iptables` and its relatives mean the "nft" or the "legacy" back end.

        This goes through the lab's PATH. The machine's alternatives stay as they are.
        """
        for name in (base + suffix for base in ("iptables", "ip6tables") for suffix in ("", "-save", "-restore")):
            (HOME / "path" / name).unlink(missing_ok=True)
            (HOME / "path" / name).symlink_to(f"/usr/sbin/xtables-{backend}-multi")

    def container(self, container_id=None, name=None, dad=False):
        """Make a new container with no interfaces. By default its ID and the name of its netns are new too."""
        self._count += 1
        container_id = container_id or hashlib.sha256(bytes(self._count)).hexdigest()
        return Container(container_id, name or f"c{self._count}", dad)

    @property
    def cni_path(self):
        """The value of CNI_PATH: the folders of cni-order, of the stock plugins and of the scripted ones."""
        return f"{self.executable.parent}:{self.plugins}:{HOME}/plugins"

    def environment(self, verb=None, container=None, **overrides):
        """The environment variables of a CNI call. An override of None removes a variable."""
        env = {"PATH": f"{HOME}/path:{SYSTEM_PATH}", "CNI_PATH": self.cni_path, "CNI_COMMAND": verb}
        if container:
            env |= {"CNI_CONTAINERID": container.id, "CNI_NETNS": container.netns, "CNI_IFNAME": "eth0"}
        return {key: value for key, value in (env | overrides).items() if value is not None}

    def start(self, command, env=None, stdin=b""):
        """Start a program in the background, and return its process, which ends with the lab at the latest.

        `stdin` is bytes, or a value to send as JSON.
        """
        with tempfile.TemporaryFile() as source:
            source.write(stdin if isinstance(stdin, bytes) else json.dumps(stdin).encode())
            source.seek(0)
            pipe = subprocess.PIPE
            child = subprocess.Popen(command, env=env or self.environment(), stdin=source, stdout=pipe, stderr=pipe)
        self._children.append(child)
        return child

    def start_call(self, verb, conflist, container, runtime=None, prefix=()):
        """Start a call of cni-order with the config of the conflist's first plugin, and return its process."""
        netconf = self.netconf(conflist, runtime=runtime)
        return self.start([*prefix, self.executable], self.environment(verb, container), netconf)

    def finish(self, child, timeout=300):
        """Wait for a process that `start` began, and return its Reply."""
        stdout, stderr = child.communicate(timeout=timeout)
        self._children.remove(child)
        return Reply(child.returncode, stdout.decode(), stderr.decode())

    def invoke(self, verb, netconf, container=None, prefix=(), **env):
        """Make one CNI call of cni-order with exactly `netconf` on stdin, and return its Reply."""
        return self.finish(self.start([*prefix, self.executable], self.environment(verb, container, **env), netconf))

    def cli(self, *args, stdin=b"", prefix=(), **env):
        """Run cni-order's command line with these arguments, and return its Reply."""
        return self.finish(self.start([*prefix, self.executable, *args], self.environment(**env), stdin))

    def netconf(self, conflist, index=0, runtime=None, previous=None):
        """The stdin that libcni would give the conflist's plugin at `index`.

        `runtime` holds the capability arguments, and `previous` is the prevResult.
        """
        plugin = conflist["plugins"][index]
        netconf = {**plugin, "name": conflist["name"], "cniVersion": conflist["cniVersion"]}
        if granted := {k: v for k, v in (runtime or {}).items() if plugin.get("capabilities", {}).get(k)}:
            netconf["runtimeConfig"] = granted
        return {**netconf, "prevResult": previous} if previous is not None else netconf

    def call(self, verb, conflist, container, ifname="eth0", runtime=..., previous=..., prefix=(), **env):
        """Call each plugin of a conflist as libcni does, up to the first error, and return the last Reply.

        CHECK and DEL get the capability arguments and the result of the ADD, unless `runtime` or `previous` is given.
        """
        key = (conflist["name"], container.id, ifname)
        cached = self._cache.get(key, (None, None)) if verb != "ADD" else (None, None)
        if runtime is ...:
            runtime = cached[0]
        if previous is ...:
            previous = cached[1]
        indexes = range(len(conflist["plugins"]))
        logs = ""
        for index in reversed(indexes) if verb == "DEL" else indexes:
            netconf = self.netconf(conflist, index, runtime, previous)
            candidates = (Path(folder, netconf["type"]) for folder in self.cni_path.split(":"))
            program = next(path for path in candidates if path.exists())
            environment = self.environment(verb, container, CNI_IFNAME=ifname, **env)
            reply = self.finish(self.start([*prefix, program], environment, netconf))
            reply.stderr = logs = logs + reply.stderr
            if reply.status:
                return reply
            if verb == "ADD":
                previous = reply.json
        if verb == "ADD":
            self._cache[key] = runtime, previous
        return reply

    def add(self, *args, **keys):
        """Run a conflist's ADD. The arguments are those of `call`."""
        return self.call("ADD", *args, **keys)

    def check(self, *args, **keys):
        """Run a conflist's CHECK. The arguments are those of `call`."""
        return self.call("CHECK", *args, **keys)

    def delete(self, *args, **keys):
        """Run a conflist's DEL. The arguments are those of `call`."""
        return self.call("DEL", *args, **keys)

    def attached(self, conflist, container_id=None, **keys):
        """Make a container, ADD it to the network, and return it, with the ADD's result as its `result`."""
        container = self.container(container_id)
        container.result = self.add(conflist, container, **keys).ok()
        return container

    def cache(self, conflist, container, runtime=None, args=()):
        """Write the entry that libcni would have for an attached container. Returns its path."""
        entry = {
            "kind": "cniCacheV1",
            "containerId": container.id,
            "config": base64.b64encode(json.dumps(conflist).encode()).decode(),
            "ifName": "eth0",
            "networkName": conflist["name"],
            "cniArgs": list(args),
            "capabilityArgs": runtime,
            "result": container.result,
        }
        path = Path(f"/var/lib/cni/results/{conflist['name']}-{container.id}-eth0")
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(entry))
        return path

    def gc(self, conflist, valid):
        """Call cni-order's GC for the network, listing the containers in `valid` as in use, and return its Reply."""
        listed = [{"containerID": container.id, "ifname": "eth0"} for container in valid]
        return self.invoke("GC", {**self.netconf(conflist), "cniVersion": "1.1.0", "cni.dev/valid-attachments": listed})

    def script(self, **actions):
        """Tell every scripted delegate what to do for each verb from now on. scripted.py lists the actions."""
        (HOME / "script.json").write_text(json.dumps(actions))

    def script_old_versions(self):
        """Add scripted delegates that speak only old CNI versions, such as `scripted-0.3.1`.

        They are not in every lab, as `doctor` starts each plugin twice.
        """
        for version in ("0.2.0", "0.3.1", "1.0.0"):
            (HOME / f"plugins/scripted-{version}").symlink_to("scripted")

    def calls(self, verb=None):
        """The calls that the scripted delegates have received so far, all or those of one verb."""
        lines = (HOME / "calls").read_text().split("\n")[:-1] if (HOME / "calls").exists() else []
        return [call for call in map(json.loads, lines) if verb in (None, call["verb"])]

    def traced(self, action):
        """The reply of `action(prefix=...)`, and the programs that cni-order itself started, as argument lists.

        An iptables-nft-restore that only lists chains is given as the `iptables-nft -S` that it stands for.
        """
        trace = HOME / "trace"
        reply = action(prefix=["strace", "-f", "-qq", "-s200", "-etrace=execve,clone,clone3,vfork,fork", f"-o{trace}"])
        lines = [line.split(None, 1) for line in trace.read_text().splitlines()]
        children = {
            m[1] for pid, rest in lines if pid == lines[0][0] and (m := re.search(r"(?:fork|clone).* = (\d+)$", rest))
        }
        started = [
            re.search(r"\[(.*?)\]", rest)[1].replace('-restore", "--noflush", "--table"', '", "-S"')
            for pid, rest in lines
            if pid in children and rest.startswith("execve")
        ]
        return reply, [[os.path.basename(word) for word in re.findall(r'"(.*?)"', argv)] for argv in started]

    def records(self):
        """The paths of cni-order's record files, sorted."""
        return sorted(DATA_DIR.glob("attachments/*/*.json"))

    def age_records(self, seconds=10):
        """Rewrite the records as if their ADDs had ended `seconds` earlier."""
        for path in self.records():
            record = json.loads(path.read_text())
            if record["finished"]:
                record["finished"] -= seconds
                record["uptime"]["finished"] -= seconds
            path.write_text(json.dumps(record))

    def rules(self):
        """Every chain and rule of both iptables back ends, and of the other nftables tables."""
        lines = []
        table = ""
        for tool in (f"{base}-{backend}" for base in ("iptables", "ip6tables") for backend in ("nft", "legacy")):
            for line in sh(f"{tool}-save").splitlines():
                if line.startswith("*"):
                    table = line
                if line.startswith("-A") or re.match(r":\S+ - ", line):
                    lines.append(f"{tool} {table} {line.removesuffix(' [0:0]')}")
        for item in json.loads(sh("nft -j list ruleset"))["nftables"]:
            ((kind, body),) = item.items()
            if kind in ("rule", "chain") and (body["family"] == "bridge" or body["table"].startswith("cni_")):
                lines.append(f"nft {kind} {json.dumps({k: v for k, v in body.items() if k != 'handle'})}")
            elif kind in ("set", "map") and body["table"].startswith("cni_"):
                for element in ["itself", *body.get("elem", ())]:
                    lines.append(f"nft {kind} {body['name']} {json.dumps(element)}")
        return sorted(lines)

    def routing(self):
        """The routing rules that the kernel didn't start with, and the routes in the tables that they lead to."""
        lines = []
        for family in ("-4", "-6"):
            rules = [rule for rule in sh(f"ip {family} rule").splitlines() if rule.split()[-1] not in _FIRST_TABLES]
            routes = sh(f"ip {family} route show table all").replace(" linkdown", "").splitlines()
            lines += [f"rule {family} {rule}" for rule in rules]
            lines += [f"route {route}" for route in routes if re.search(r" table \d", route)]
        return lines

    def state(self):
        """All that an attachment can leave on the host. Compare two to see a leak, or harm."""
        links = [f"link {link['ifname']}" for link in json.loads(sh("ip -j link"))]
        files = [
            f"file {path}" + (f" {path.read_text()!r}" if "networks" in path.parts else "")
            for root in ("/var/lib/cni", "/run/cni")
            for path in Path(root).rglob("*")
            if (not path.is_dir() or path.parent.parent == DATA_DIR)
            and path.name != "lock"
            and not path.name.startswith("last_reserved_ip")
        ]
        return sorted(self.rules() + self.routing() + links + files)
