"""A /dev/log, and a real journald behind it, that only the test's mount namespace has."""

import os
from pathlib import Path

from .host import HOME, sh, wait_until
from .namespaces import tmpfs

# It must leave the machine's kernel log, auditing and terminals alone.
_SETTINGS = "[Journal]\nStorage=volatile\nReadKMsg=no\nAudit=\nForwardToWall=no\nForwardToSyslog=no\n"


def use_private_dev():
    """Replace /dev with one that has no `log`, and only the devices that programs can't do without."""
    devices = {path: os.stat(path) for path in ("/dev/null", "/dev/urandom")}
    tmpfs("/dev")
    for path, status in devices.items():
        os.mknod(path, status.st_mode, status.st_rdev)


def start_journald(lab):
    """Start a journald with an empty journal, which gets all that is sent to /dev/log. It ends with the lab."""
    use_private_dev()
    tmpfs("/var/log")
    (HOME / "machine-id").write_text("0123456789abcdef0123456789abcdef\n")
    sh("mount", "--bind", HOME / "machine-id", "/etc/machine-id")
    settings = Path("/run/systemd/journald.conf.d/lab.conf")
    settings.parent.mkdir(parents=True)
    settings.write_text(_SETTINGS)
    lab.start(["/lib/systemd/systemd-journald"])
    os.symlink("/run/systemd/journal/dev-log", "/dev/log")
    wait_until(lambda: "Journal started" in sh("journalctl --quiet", check=False))


def journal_lines(command):
    """Run a shell command that reads the journal, and return the fields of each line of cni-order's that it prints."""
    sh("journalctl --sync")
    messages = (line.partition("]: ")[2] for line in sh("sh", "-c", command, check=False).splitlines())
    return [dict(field.split("=", 1) for field in text.split()) for text in messages if text.startswith("verb=")]
