"""Images made from the node's busybox, so that nothing is pulled, and a client for the web server in them."""

import hashlib
import json
import os
import platform
import tarfile
from contextlib import suppress

from tests.lab.host import HOME
from tests.lab.traffic import open_socket

PAUSE, WEB = "localhost/pause:1", "localhost/web:1"
# Like the real one, a single process named `pause` that ends on SIGTERM. Nobody writes to the FIFO.
_PAUSE = """#!/bin/busybox sh
printf pause >/proc/self/comm
trap exit TERM
read -r line <>/fifo
"""
_PAGE = """#!ROOT/bin/busybox sh
printf 'Content-Type: text/plain\\r\\n\\r\\n%s' "$REMOTE_ADDR"
"""


def web_server(node, root=""):
    """Write the web server's page, which shows the client's address, and return the command that serves port 80.

    `root` is where that command finds the rootfs.
    """
    node.write(node.rootfs() / "www/cgi-bin/index.cgi", _PAGE.replace("ROOT", str(root))).chmod(0o755)
    return [f"{root}/bin/busybox", "httpd", "-f", "-p", "80", "-h", f"{root}/www"]


def browse(netns, address, port=80, timeout=10):
    """Fetch the web server's page from a netns.

    Returns the address that it saw us come from, or None without an answer.
    """
    with open_socket(netns, address, "tcp") as client, suppress(OSError):
        client.settimeout(timeout)
        client.connect((address, port))
        client.sendall(b"GET / HTTP/1.0\r\n\r\n")
        with client.makefile("rb") as reply:
            return reply.read().decode().partition("\r\n\r\n")[2].strip("[]").removeprefix("::ffff:") or None
    return None


def archive(node):
    """Build the pause and web images into one archive, as `docker save` writes it, and return its path."""
    folder, rootfs = HOME / "images", node.rootfs()
    folder.mkdir()
    # As process 1, the web server ignores SIGTERM.
    configs = {PAUSE: {"Entrypoint": ["/pause"]}, WEB: {"Entrypoint": web_server(node), "StopSignal": "SIGKILL"}}
    node.write(rootfs / "pause", _PAUSE).chmod(0o755)
    os.mkfifo(rootfs / "fifo")
    with tarfile.open(folder / "layer.tar", "w") as layer:
        layer.add(rootfs, ".")
    digest = hashlib.sha256((folder / "layer.tar").read_bytes()).hexdigest()
    machine = platform.machine()
    common = {
        "os": "linux",
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}.get(machine, machine),
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{digest}"]},
    }
    manifest = []
    for number, (tag, config) in enumerate(configs.items()):
        path = node.write(folder / f"{number}.json", json.dumps({**common, "config": config}))
        manifest.append({"Config": path.name, "RepoTags": [tag], "Layers": ["layer.tar"]})
    node.write(folder / "manifest.json", json.dumps(manifest))
    with tarfile.open(HOME / "images.tar", "w") as images:
        for path in folder.iterdir():
            images.add(path, path.name)
    return HOME / "images.tar"
