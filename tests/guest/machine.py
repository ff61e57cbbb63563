"""A Debian 12 machine with systemd, which qemu emulates in software. It has no network card.

`guest.call(function, ...)` runs any function of Python's library or of tests/ in there, so the lab works as it does
here. A Lab, Container or Servers that comes back is a `Remote`, which lasts until the guest next boots.
"""

import socket
import subprocess
from pathlib import Path

from tests.guest.wire import Wire
from tests.lab.host import sh

EXECUTABLE = Path("/opt/cni/bin/cni-order")
# The second disk.
PACKAGE = Path("/mnt/cni-order.deb")
NEWEST_PLUGINS = Path("/mnt/plugins")
# Seconds. Only a hang should reach it, however loaded this machine is.
PATIENCE = 600
_KERNEL_OPTIONS = (
    "console=ttyS0 quiet panic=-1",
    "no_timer_check",  # That check fails when qemu gets too little of a core.
    "norandmaps",  # qemu can reuse its translation of a program only at the same addresses.
    "mitigations=off cryptomgr.notests init_on_alloc=0 audit=0",  # For speed.
)


class Remote:
    """Stands for an object in the guest."""

    def __init__(self, guest, number):
        vars(self).update(_guest=guest, _number=number)

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return self._guest.call(getattr, self, name)

    def __setattr__(self, name, value):
        self._guest.call(setattr, self, name, value)

    def __call__(self, *args, **keys):
        return self._guest.call(self, *args, **keys)


class Guest:
    """One emulated machine.

    `kernel` is a folder that scripts/build-guest made, and `disk` a qcow2 file of this guest's own.
    """

    def __init__(self, kernel, disk, second_disk):
        self._console = disk.with_suffix(".console")
        self._qemu = None
        self._command = [
            *("setpriv", "--pdeathsig=KILL", "qemu-system-x86_64", "-accel", "tcg", "-nic", "none", "-m", "768"),
            *("-nodefaults", "-display", "none", "-no-reboot", "-monitor", "stdio", "-serial", f"file:{self._console}"),
            *("-kernel", kernel / "vmlinux", "-initrd", kernel / "initrd", "-append", " ".join(_KERNEL_OPTIONS)),
            *("-drive", f"file={disk},format=qcow2,if=virtio,cache=unsafe"),
            *("-drive", f"file={second_disk},format=raw,if=virtio,readonly=on"),
            *("-device", "virtio-rng-pci", "-device", "virtio-serial-pci", "-device", "virtserialport,chardev=agent"),
        ]

    def call(self, function, /, *args, **keys):
        """Run a function in the guest, and return its result."""
        self._wire.send((function, args, keys))
        return self._answer()

    def sh(self, *command, **keys):
        """Run a command in the guest, and return its output."""
        return self.call(sh, *command, **keys)

    def read(self, path):
        """The text of a file in the guest."""
        return self.sh("cat", path)

    def write(self, path, content):
        """Write text or bytes to a file in the guest, making its folders."""
        data = content.encode() if isinstance(content, str) else content
        self.call(subprocess.run, ["install", "-Dm644", "/dev/stdin", path], input=data, check=True)

    def boot(self):
        """Start the guest from its disk, and wait until its agent is ready."""
        self._start()
        assert self._answer() == "ready"

    def reboot(self):
        """Have systemd shut the guest down in order, and boot it again."""
        self._wire.send((sh, ["systemctl reboot"], {}))  # The agent may be stopped before it can answer.
        assert self._qemu.wait(PATIENCE) == 0
        assert "reboot: Restarting system" in self.console()
        self.cut_power()
        self.boot()

    def cut_power(self):
        """Kill qemu. What the guest hasn't written to its disk is lost."""
        if self._qemu:
            self._qemu.kill()
            self._qemu.communicate()
            self._port.close()
            self._qemu = None

    def suspend(self):
        """Stop the guest, and save its memory in the disk's file, so that any copy of that can `resume`."""
        said, _ = self._qemu.communicate("stop\nsavevm saved\nquit\n", PATIENCE)
        assert self._qemu.returncode == 0 and "Error" not in said, said
        self._port.close()
        self._qemu = None

    def resume(self):
        """Start the guest from the memory that `suspend` saved."""
        self._start("-loadvm", "saved")

    def console(self):
        """What the guest has printed on its console since qemu last started."""
        return self._console.read_text(errors="replace")

    def _start(self, *options):
        """Start qemu with these further options, and connect to the agent's serial port."""
        self._port, theirs = socket.socketpair()
        self._port.settimeout(PATIENCE)
        with theirs:
            self._qemu = subprocess.Popen(
                [*self._command, "-chardev", f"socket,id=agent,fd={theirs.fileno()}", *options],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                pass_fds=[theirs.fileno()],
            )
        stream = self._port.makefile("rwb")
        self._wire = Wire(
            stream,
            stream,
            lambda value: value._number if isinstance(value, Remote) else None,
            lambda number: Remote(self, number),
        )

    def _answer(self):
        """Wait for the agent's next answer and return it. Fails if the call raised or the guest is silent."""
        try:
            trouble, value = self._wire.receive()
        except (EOFError, OSError) as error:
            raise AssertionError(f"the guest doesn't answer. Its console:\n{self.console()}") from error
        if trouble:
            raise AssertionError(f"in the guest:\n{trouble}")
        return value
