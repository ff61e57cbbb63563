"""A Nomad server and client, which talk to nothing outside the node."""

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
advertise {
  http = "127.0.0.1"
  rpc = "127.0.0.1"
  serf = "127.0.0.1"
}
consul {
  auto_advertise = false
  server_auto_join = false
  client_auto_join = false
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
  servers = ["127.0.0.1:4647"]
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
    """It runs one job, `web`, with a service of the same name. The agents start with the first job."""

    _driver, _plugin = "raw_exec", RAW_EXEC

    def __init__(self, node, version="1.11.3"):
        self._node = node
        self._program = fetched(f"nomad-{version}/bin/nomad")
        self._client = None
        self._has_keyring = not version.startswith("1.3.")

    def api(self, path, method="GET", body=None, port=CLIENT_PORT):
        with closing(HTTPConnection("127.0.0.1", port, timeout=PATIENCE)) as connection:
            connection.request(method, f"/v1/{path}", body and json.dumps(body))
            reply = connection.getresponse()
            text = reply.read()
        if reply.status != 200:
            raise ConnectionError(f"{method} {path}: {reply.status} {text}")
        return json.loads(text or "null")

    def cli(self, *args):
        return self._node.run(self._program, *args)

    def _poll(self, path, **keys):
        """None while the agent can't answer."""
        try:
            return self.api(path, **keys)
        except ConnectionError:
            return None

    def _spawn(self, name, settings):
        config = self._node.write(HOME / f"{name}.hcl", COMMON + settings)
        return self._node.spawn(f"nomad-{name}", self._program, "agent", "-config", config)

    def start_agents(self):
        self._spawn("server", SERVER)
        ready = "operator/keyring/keys" if self._has_keyring else "status/leader"
        eventually(lambda: self._poll(ready, port=SERVER_PORT))
        self.start_client()

    def start_client(self):
        self._client = self._spawn("client", CLIENT.replace("DRIVER", self._driver) + self._plugin)
        eventually(lambda: [node["Status"] for node in self._poll("nodes") or ()] == ["ready"])

    def stop_client(self):
        self._node.terminate(self._client)

    def restart_client(self):
        self.stop_client()
        self.start_client()

    def attributes(self):
        return self.api(f"node/{self.api('nodes')[0]['ID']}")["Attributes"]

    def run_file(self, path, count=1):
        installed("busybox")
        self.start_agents()
        self.cli("job", "run", "-detach", path)
        return self.running(count)

    def start_many(self, network, count, check=None):
        """A network of None is Nomad's built-in bridge.

        The task sleeps, unless `check` gives the address mode of a health check. Then it is the web server.
        """
        if not self._client:
            self.start_agents()
        self.submit(network, count, check)
        return self.running(count)

    def submit(self, network, count, check=None, name="web", namespace="default", meta=None, args=None):
        """Another `meta` has Nomad replace the allocations. `args` are the job's own for CNI."""
        job = _job(network, count, self._driver, self._task_config(web=bool(check)), check)
        job["TaskGroups"][0]["Networks"][0] |= {"CNI": {"Args": args}} if args else {}
        self.api("jobs", "POST", {"Job": job | {"ID": name, "Namespace": namespace, "Meta": meta}})

    def start(self, network, check=None):
        return self.start_many(network, 1, check)[0]

    def _task_config(self, web):
        command, *args = images.web_server(self._node, ROOTFS) if web else ("/bin/sleep", "9999")
        return {"command": command, "args": args}

    def _netns(self, allocation):
        return f"/run/netns/{allocation}"

    def running(self, count, job="web"):
        """The job's allocations, once they all run and are registered."""

        def registered():
            wanted = [one for one in self.api(f"job/{job}/allocations") if one["DesiredStatus"] == "run"]
            assert all(one["ClientStatus"] != "failed" for one in wanted), [one["TaskStates"] for one in wanted]
            running = {one["ID"] for one in wanted if one["ClientStatus"] == "running"}
            services = [one for one in self.api("service/web") if one["AllocID"] in running]
            return len(services) == count and services

        return [
            Workload(one["AllocID"], self._netns(one["AllocID"]), one["Address"])
            for one in sorted(eventually(registered), key=lambda one: one["AllocID"])
        ]

    def status(self, workload):
        return self.api(f"allocation/{workload.id}")["ClientStatus"]

    def host_port(self, workload):
        (port,) = self.api(f"allocation/{workload.id}")["AllocatedResources"]["Shared"]["Ports"]
        return port["Value"]

    def task(self, workload):
        (state,) = self.api(f"allocation/{workload.id}")["TaskStates"].values()
        return state

    def checks(self, workload):
        return list(self.api(f"client/allocation/{workload.id}/checks").values())

    def wait_for_health(self, workload):
        """Until a check that was made after this call has passed."""
        since = time.time()
        eventually(lambda: any(c["Status"] == "success" and c["Timestamp"] > since for c in self.checks(workload)))

    def wait_for_teardown(self, *workloads):
        """An allocation is complete before its DEL has run. Collecting it waits for that too."""
        for workload in workloads:
            eventually(partial(self._collected, workload))

    def _collected(self, workload):
        try:
            if over := self.status(workload) in ("complete", "failed"):
                self.api(f"client/allocation/{workload.id}/gc")
        except ConnectionError:
            return False
        return over

    def stop(self, *workloads):
        self.api("job/web", "DELETE")
        self.wait_for_teardown(*workloads)


class DockerNomad(Nomad):
    """With the Docker driver. An allocation's netns is that of its pause container, which the task joins."""

    _driver, _plugin = "docker", DOCKER

    def __init__(self, node, live_restore=False):
        super().__init__(node)
        self.docker = Docker(node, live_restore)

    def _task_config(self, web):
        return {"image": images.WEB, **({} if web else {"entrypoint": ["/bin/busybox", "sleep", "9999"]})}

    def _netns(self, allocation):
        return self.docker.inspect(f"nomad_init_{allocation}")["NetworkSettings"]["SandboxKey"]

    def kill_pause(self, workload, by_docker=False):
        """dockerd unmounts its netns. Unless it did the killing, it then starts the container again in a new one."""
        name = f"nomad_init_{workload.id}"
        if by_docker:
            self.docker.run("kill", name)
        else:
            self._node.run("sh", "-c", f"kill -KILL {self.docker.inspect(name)['State']['Pid']}")
            eventually(lambda: (now := self.docker.inspect(name))["RestartCount"] and now["State"]["Pid"])
        eventually(lambda: self._node.call("mountpoint", workload.netns).status)

    def kill_task(self, workload):
        self.docker.run("kill", f"task-{workload.id}")
