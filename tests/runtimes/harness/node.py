"""The lab as a machine that can run a runtime: its own processes, cgroups, /etc, /opt and /var/lib."""

import json
import os
import shutil
import subprocess
import uuid
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from tests.lab.conflists import ports
from tests.lab.host import HOME, SYSTEM_PATH, Lab, Reply, sh, wait_until
from tests.lab.namespaces import throwaway_host, tmpfs
from tests.lab.tools import missing

from .cgroups import Cgroups, joining

PLUGINS = Path("/opt/cni/bin")
CONFLISTS = Path("/etc/cni/net.d")
LOGS = Path("/var/lib/logs")
ROOTFS = Path("/var/lib/rootfs")
DOCKER_NETNS = Path("/run/docker/netns")
MACHINE_WIDE = ("/proc/sys/fs", "/proc/sys/kernel", "/proc/sys/vm", "/sys/kernel", "/sys/module")
PATIENCE = 180  # Seconds. Only a failing test waits that long.


def installed(program):
    """The path of a program of this machine. If there is none, the test ends as `missing` says."""
    return shutil.which(program, path=SYSTEM_PATH) or missing(program, "run scripts/fetch-runtimes")


def eventually(condition):
    """Wait until the condition returns something true, and return that.

    It is `wait_until` for conditions that cost a process or a request.
    """
    return wait_until(condition, PATIENCE, pause=0.2)


@dataclass
class Workload:
    """A container or pod that a runtime has started."""

    id: str
    netns: str  # A path on the node.
    reported: str  # The address that the runtime gives for it.


class Node:
    """A machine for a runtime, built around a lab.

    The test's thread shares its network and files. `disk` is its /var/lib, which outlasts a reboot.
    """

    def __init__(self, lab, disk):
        self.lab = lab
        self._disk = disk
        self._power = ExitStack()
        self._reboots = ExitStack()
        self._hide_the_machines_folders()

    def boot(self):
        """Start the node's process 1 in namespaces and control groups of its own, with a new boot ID."""
        sh("mount", "--bind", self._disk, "/var/lib")
        for folder in (LOGS, HOME / "tmp"):
            folder.mkdir(exist_ok=True)
        boot_id = self.write(HOME / "boot_id", f"{uuid.uuid4()}\n")
        new_boot = f"mount --bind {boot_id} /proc/sys/kernel/random/boot_id"
        sh(new_boot)
        DOCKER_NETNS.mkdir(parents=True)
        sh("mount", "--bind", "--make-shared", DOCKER_NETNS, DOCKER_NETNS)
        self._cgroups = self._power.enter_context(Cgroups())
        script = [
            "mount -t sysfs sysfs /sys",
            *self._cgroups.mount_commands(),
            new_boot,  # Again, in its own /proc.
            "echo node >/proc/sys/kernel/hostname",
            # dockerd and the kubelet would tune these, and no namespace has its own.
            *(f"mount --rbind {path} {path}; mount -o remount,bind,ro {path}" for path in MACHINE_WIDE),
            "echo up",
            # The shell reaps orphans while it waits. When its input closes, all on the node die with it.
            "cat; exit",
        ]
        # /run/netns and Docker's folder are shared mounts, so the test sees the namespaces that runtimes put there.
        unshare = "unshare --pid --fork --mount-proc --propagation unchanged --cgroup --uts --ipc"
        self._init = self._power.enter_context(
            subprocess.Popen(
                [*joining(self._cgroups.roots), *unshare.split(), "sh", "-ec", "\n".join(script)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env={"PATH": SYSTEM_PATH},
            )
        )
        assert self._init.stdout.readline() == b"up\n"
        for root, leaf in zip(self._cgroups.roots, self._cgroups.leaves, strict=True):
            for pid in (root / "cgroup.procs").read_text().split():
                (leaf / "cgroup.procs").write_text(pid)

    def _hide_the_machines_folders(self):
        """Cover /etc, /opt and the folders that runtimes write to, and put the plugins in place."""
        for folder in ("/etc", "/opt"):  # Overlays, since Python or the checkout may be in there.
            upper, work = (HOME / f"{kind}{folder}" for kind in ("upper", "work"))
            upper.mkdir(parents=True)
            work.mkdir(parents=True)
            sh(f"mount -t overlay -o lowerdir={folder},upperdir={upper},workdir={work} overlay {folder}")
        for folder in ("/etc/cni", "/opt/cni", "/opt/containerd", "/var/cache", "/var/log", "/dev/shm"):
            os.makedirs(folder, exist_ok=True)
            tmpfs(folder)
        PLUGINS.mkdir()
        CONFLISTS.mkdir()
        self.write("/etc/hosts", "127.0.0.1 localhost node\n")
        self.write("/etc/resolv.conf", "nameserver 192.168.50.254\n")
        self.use_plugins(self.lab.plugins)
        (PLUGINS / "cni-order").symlink_to(self.lab.executable)

    def close(self):
        """Kill every process of the node, and remove its control groups and the labs of its reboots."""
        with self._reboots:
            self._power.close()

    def reboot(self):
        """Cut the node's power and boot it again.

        No DEL is called, and the processes, links, rules and /run are lost.
        """
        self._power.close()
        self._reboots.enter_context(throwaway_host())
        self.lab = Lab(self.lab.executable, self.lab.plugins)
        self._reboots.callback(self.lab.close)
        self.boot()

    def write(self, path, text):
        """Write a text file, making its folders and replacing what was there, and return its path."""
        path = Path(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)  # A link could lead out of the overlay.
        path.write_text(text)
        return path

    def use_plugins(self, folder):
        """Link the stock plugins in `folder` into the node's plugin folder, and have the lab use them too."""
        self.lab.plugins = folder
        for plugin in Path(folder).iterdir():
            if plugin.name != "cni-order":
                (PLUGINS / plugin.name).unlink(missing_ok=True)
                (PLUGINS / plugin.name).symlink_to(plugin)

    def configure(self, conflist):
        """Save a conflist where the runtimes look for it, and return its path."""
        return self.write(CONFLISTS / f"{conflist['name']}.conflist", json.dumps(conflist))

    def rootfs(self):
        """Return the folder of a root file system with only busybox, which is made on first use."""
        if not ROOTFS.exists():
            for folder in ("bin", "dev", "etc", "proc", "sys", "tmp"):
                (ROOTFS / folder).mkdir(parents=True)
            shutil.copy(installed("busybox"), ROOTFS / "bin")
            if subprocess.run(["chroot", ROOTFS, "/bin/busybox", "true"], env={"PATH": SYSTEM_PATH}).returncode:
                missing("a static busybox", "run scripts/fetch-runtimes")
            (ROOTFS / "tmp/index.html").write_text("hello\n")
        return ROOTFS

    def call(self, *command, **env):
        """Run a program on the node, in an environment as bare as a service manager's, and return its Reply."""
        namespaces = {"pid": "pid_for_children", "mount": "mnt", **{n: n for n in ("cgroup", "uts", "ipc")}}
        enter = [f"--{flag}=/proc/{self._init.pid}/ns/{name}" for flag, name in namespaces.items()]
        done = subprocess.run(
            [*joining(self._cgroups.leaves), "nsenter", *enter, *command],
            env={"PATH": f"{HOME}/path:{SYSTEM_PATH}", "TMPDIR": f"{HOME}/tmp", **env},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )
        return Reply(done.returncode, done.stdout, done.stderr)

    def run(self, *command, **env):
        """Run a program on the node that must succeed, and return its output, parsed if it is JSON."""
        return self.call(*command, **env).ok()

    def cli(self, *args):
        """Run cni-order's command line on the node, and return its Reply."""
        return self.call(PLUGINS / "cni-order", *args)

    def spawn(self, name, *command):
        """Start a program in the background, logging to LOGS. Returns its process ID on the node."""
        return self.run("sh", "-c", f'"$@" >>{LOGS}/{name}.log 2>&1 & echo $!', "sh", *command).strip()

    def wait(self, pid):
        """Wait until the node's process with this ID has ended."""
        eventually(lambda: self.call("test", "-e", f"/proc/{pid}").status)

    def terminate(self, pid):
        """Send SIGTERM to the node's process with this ID, and wait for its end."""
        self.run("sh", "-c", f"kill {pid}")
        self.wait(pid)

    def addresses(self, workload):
        """The global addresses that each of the workload's interfaces really has, by interface name."""
        links = self.run("nsenter", f"--net={workload.netns}", "ip", "-j", "addr")
        return {
            link["ifname"]: [info["local"] for info in link["addr_info"] if info["scope"] == "global"]
            for link in links
            if link["ifname"] != "lo"
        }

    def baseline(self, *conflists):
        """Attach a bystander to each network, and return the state to come back to.

        With the bystanders, the shared chains and the bridges exist already.
        """
        for number, conflist in enumerate(conflists):
            self.lab.attached(conflist, runtime=ports(9000 + number))
        return self.lab.state()
