"""A Nomad server and client, which talk to nothing outside the lab."""

import json
import time
from contextlib import closing
from functools import partial
from http.client import HTTPConnection

from tests.lab.host import HOME
from tests.lab.tools import fetched

from . import images
from .docker import Docker
from .node import CONFLISTS, PATIENCE, PLUGINS, ROOTFS, Workload, eventually, installed

SERVER_PORT, CLIENT_PORT = 5646, 4646
COMMON = """
bind_addr = "127.0.0.1"
disable_update_check = true
disable_anonymous_signature = true
consul {
  auto_advertise = false
  server_auto_join = false
  client_auto_join = false
}
"""
ADDRESSES = """
addresses {
  rpc = "0.0.0.0"
}
advertise {
  http = "127.0.0.1"
  rpc = "SERVER_ADDRESS"
  serf = "127.0.0.1"
}
"""
# A process of its own: a restarted client loses its allocations if its server hasn't loaded its keys yet.
SERVER = f"""
data_dir = "/var/lib/nomad/server"
ports {{
  http = {SERVER_PORT}
}}
server {{
  enabled = true
  bootstrap_expect = 1
  heartbeat_grace = "10m" # A busy machine must not look like a lost node.
}}
"""
CLIENT = f"""
data_dir = "/var/lib/nomad/client"
client {{
  enabled = true
  servers = ["SERVER_ADDRESS:4647"]
  network_interface = "lan0"
  cpu_total_compute = 4000
  cni_path = "{PLUGINS}"
  cni_config_dir = "{CONFLISTS}"
  gc_disk_usage_threshold = 100
  options = {{
    "fingerprint.denylist" = "env_aws,env_gce,env_azure,env_digitalocean,consul,vault"
    "driver.allowlist" = "DRIVER"
  }}
}}
"""
RAW_EXEC = """
plugin "raw_exec" {
  config {
    enabled = true
  }
}
"""
DOCKER = f"""
plugin "docker" {{
  config {{
    infra_image = "{images.PAUSE}"
    gc {{
      image = false
    }}
  }}
}}
"""
CHECK = {"Type": "http", "Path": "/", "Interval": 10**9, "Timeout": 5 * 10**9}


def _job(network, count, driver, config, check):
    """A Nomad job of `count` allocations with one task each, a mapped port and a service, as the API takes it."""
    checks = [{**CHECK, "AddressMode": check}] if check else []
    task = {
        "Name": "task",
        "Driver": driver,
        "Config": config,
        "KillTimeout": 10**9,
        "Resources": {"CPU": 20, "MemoryMB": 32},
        "LogConfig": {"MaxFiles": 1, "MaxFileSizeMB": 1},
    }
    group = {
        "Name": "group",
        "Count": count,
        "Update": {"MaxParallel": 0},
        "Migrate": {"MaxParallel": count},
        "RestartPolicy": {"Attempts": 3, "Delay": 10**9},
        "ReschedulePolicy": {"Attempts": 0, "Unlimited": False},
        "EphemeralDisk": {"SizeMB": 10},
        "Networks": [
            {"Mode": f"cni/{network}" if network else "bridge", "DynamicPorts": [{"Label": "http", "To": 80}]}
        ],
        "Services": [
            {"Name": "web", "Provider": "nomad", "PortLabel": "http", "AddressMode": "alloc", "Checks": checks}
        ],
        "Tasks": [task],
    }
    return {"ID": "web", "Datacenters": ["dc1"], "TaskGroups": [group]}


class Nomad:
    """Nomad with the raw_exec driver.

    It runs one job, `web`, with a service of the same name. The agents start with the first job.
    """

    _driver, _plugin = "raw_exec", RAW_EXEC

    def __init__(self, node, version="1.11.3", server="127.0.0.1"):
        """`server` is the address at which clients reach the server. Another node's client needs one on the LAN."""
        self._node = node
        self._server = server
        self._program = fetched(f"nomad-{version}/bin/nomad")
        self._client = None
        self._has_keyring = not version.startswith("1.3.")

    def api(self, path, method="GET", body=None, port=CLIENT_PORT):
        """Send an agent a request, and return its parsed answer. Raises ConnectionError if it is refused."""
        with closing(HTTPConnection("127.0.0.1", port, timeout=PATIENCE)) as connection:
            connection.request(method, f"/v1/{path}", body and json.dumps(body))
            reply = connection.getresponse()
            text = reply.read()
        if reply.status != 200:
            raise ConnectionError(f"{method} {path}: {reply.status} {text}")
        return json.loads(text or "null")

    def cli(self, *args):
        """Run a nomad command that must succeed, and return its output."""
        return self._node.run(self._program, *args)

    def _poll(self, path, **keys):
        """GET a path of the API. None while the agent can't answer."""
        try:
            return self.api(path, **keys)
        except ConnectionError:
            return None

    def _spawn(self, name, settings):
        """Start an agent with these HCL settings, and return its process ID on the node."""
        config = self._node.write(HOME / f"{name}.hcl", COMMON + settings)
        return self._node.spawn(f"nomad-{name}", self._program, "agent", "-config", config)

    def start_agents(self):
        """Start the server and the client, and wait until both are ready."""
        self._spawn("server", (ADDRESSES + SERVER).replace("SERVER_ADDRESS", self._server))
        ready = "operator/keyring/keys" if self._has_keyring else "status/leader"
        eventually(lambda: self._poll(ready, port=SERVER_PORT))
        self.start_client()

    def start_client(self, nodes=1):
        """Start the client, and wait until this many nodes are ready."""
        settings = (ADDRESSES + CLIENT).replace("SERVER_ADDRESS", self._server).replace("DRIVER", self._driver)
        self._client = self._spawn("client", settings + self._plugin)
        eventually(lambda: [node["Status"] for node in self._poll("nodes") or ()] == ["ready"] * nodes)

    def stop_client(self):
        self._node.terminate(self._client)

    def restart_client(self):
        self.stop_client()
        self.start_client()

    def attributes(self):
        """The attributes that the client has fingerprinted for its node."""
        return self.api(f"node/{self.api('nodes')[0]['ID']}")["Attributes"]

    def run_file(self, path, count=1):
        """Start the agents, run the job in an HCL file, and return its `count` allocations once they run."""
        installed("busybox")
        self.start_agents()
        self.cli("job", "run", "-detach", path)
        return self.running(count)

    def start_many(self, network, count, check=None):
        """Run the job with `count` allocations on a network, and return them as Workloads once they run.

        A network of None is Nomad's built-in bridge. The task sleeps, unless `check` gives the address mode of a health
        check. Then it is the web server.
        """
        if not self._client:
            self.start_agents()
        self.submit(network, count, check)
        return self.running(count)

    def submit(self, network, count, check=None, name="web", namespace="default", meta=None, args=None, **keys):
        """Register or update a job, without waiting for it.

        Another `meta` has Nomad replace the allocations. `args` are the job's own for CNI, and `keys` are further
        keys of the job.
        """
        job = _job(network, count, self._driver, self._task_config(web=bool(check)), check)
        if keys.get("Type") == "batch":  # Nomad refuses these in such a job.
            del job["TaskGroups"][0]["Update"], job["TaskGroups"][0]["Migrate"]
        if args:
            job["TaskGroups"][0]["Networks"][0]["CNI"] = {"Args": args}
        self.api("jobs", "POST", {"Job": job | {"ID": name, "Namespace": namespace, "Meta": meta, **keys}})

    def start(self, network, check=None):
        """Run the job with one allocation, and return that as a Workload."""
        return self.start_many(network, 1, check)[0]

    def _task_config(self, web):
        """The driver's config for a task that is the web server, or else sleeps."""
        command, *args = images.web_server(self._node, ROOTFS) if web else ("/bin/sleep", "9999")
        return {"command": command, "args": args}

    def _netns(self, allocation):
        """The path of the netns of the allocation with this ID."""
        return f"/run/netns/{allocation}"

    def running(self, count, job="web"):
        """Wait until `count` allocations of the job run and are registered, and return them as Workloads."""

        def registered():
            wanted = [alloc for alloc in self.api(f"job/{job}/allocations") if alloc["DesiredStatus"] == "run"]
            assert all(alloc["ClientStatus"] != "failed" for alloc in wanted), [alloc["TaskStates"] for alloc in wanted]
            running = {alloc["ID"] for alloc in wanted if alloc["ClientStatus"] == "running"}
            services = [service for service in self.api("service/web") if service["AllocID"] in running]
            return len(services) == count and services

        return [
            Workload(service["AllocID"], self._netns(service["AllocID"]), service["Address"])
            for service in sorted(eventually(registered), key=lambda service: service["AllocID"])
        ]

    def status(self, workload):
        """The allocation's client status, such as "running" or "complete"."""
        return self.api(f"allocation/{workload.id}")["ClientStatus"]

    def host_port(self, workload):
        """The host port that Nomad chose for the allocation."""
        (port,) = self.api(f"allocation/{workload.id}")["AllocatedResources"]["Shared"]["Ports"]
        return port["Value"]

    def task(self, workload):
        """The state of the allocation's only task, as the API gives it."""
        (state,) = self.api(f"allocation/{workload.id}")["TaskStates"].values()
        return state

    def checks(self, workload):
        """The latest result of each of the allocation's health checks."""
        return list(self.api(f"client/allocation/{workload.id}/checks").values())

    def wait_for_health(self, workload):
        """Wait until a health check that was made after this call has passed."""
        since = time.time()
        eventually(lambda: any(c["Status"] == "success" and c["Timestamp"] > since for c in self.checks(workload)))

    def wait_for_teardown(self, *workloads):
        """Wait until these allocations have ended and their DELs have run.

        An allocation is complete before its DEL has run. Collecting it waits for that too.
        """
        for workload in workloads:
            eventually(partial(self._try_to_collect, workload))

    def _try_to_collect(self, workload):
        """If the allocation has ended, have the client collect it. Returns whether that is done."""
        try:
            if over := self.status(workload) in ("complete", "failed"):
                self.api(f"client/allocation/{workload.id}/gc")
        except ConnectionError:
            return False
        return over

    def stop(self, *workloads):
        """Stop the job, and wait for the DELs of these allocations."""
        self.api("job/web", "DELETE")
        self.wait_for_teardown(*workloads)


class DockerNomad(Nomad):
    """Nomad with the Docker driver. An allocation's netns is that of its pause container, which the task joins."""

    _driver, _plugin = "docker", DOCKER

    def __init__(self, node, live_restore=False):
        super().__init__(node)
        self.docker = Docker(node, live_restore)

    def _task_config(self, web):
        """The Docker driver's config for a task that is the web server, or else sleeps."""
        return {"image": images.WEB, **({} if web else {"entrypoint": ["/bin/busybox", "sleep", "9999"]})}

    def _netns(self, allocation):
        """The path of the netns of the allocation's pause container."""
        return self.docker.inspect(f"nomad_init_{allocation}")["NetworkSettings"]["SandboxKey"]

    def kill_pause(self, workload, by_docker=False):
        """Kill the allocation's pause container, and wait until dockerd has unmounted its netns.

        Unless dockerd did the killing, it then starts the container again in a new netns.
        """
        name = f"nomad_init_{workload.id}"
        if by_docker:
            self.docker.run("kill", name)
        else:
            self._node.run("sh", "-c", f"kill -KILL {self.docker.inspect(name)['State']['Pid']}")
            eventually(lambda: (now := self.docker.inspect(name))["RestartCount"] and now["State"]["Pid"])
        eventually(lambda: self._node.call("mountpoint", workload.netns).status)

    def kill_task(self, workload):
        """Have Docker kill the container of the allocation's task."""
        self.docker.run("kill", f"task-{workload.id}")
