"""Name each conflist on this node that needs a change for this release, with the remedy.

It stands at the top of every release. install.sh and the packages run it last, with the executable's path, and they
limit its time and ignore its failure.
"""

import json
import os
import shutil
import subprocess
import sys

# The findings of `validate` by which a file that worked with the last release can now fail an ADD, or close a port.
_NEEDING_A_CHANGE = (
    "config-invalid",
    "link-allow-missing",
    "link-impossible",
    "link-key-misplaced",
    "workload-namespace-missing",
)


def main(executable: str) -> None:
    """Run `validate` on the node's wrapped conflists, and print each finding that needs a change on stderr."""
    sys.path.append(os.path.dirname(__file__))  # Only now can the release's package be imported.
    from cni_order.log import printable

    if not (files := _wrapped_conflists()):
        return
    # With no plugin folder, it starts none of the node's plugins.
    command = [executable, "validate", "--json", "--cni-path", os.devnull, *files]
    report = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True).stdout
    for finding in json.loads(report)["findings"]:
        if finding["id"] in _NEEDING_A_CHANGE or (finding["id"] == "podman-needs-ips" and shutil.which("podman")):
            text = "; ".join(filter(None, (finding["message"], finding["remedy"])))
            print(f"cni-order: needs a change: {printable(text)}", file=sys.stderr)


def _wrapped_conflists() -> list[str]:
    """The files in the runtimes' usual folders that have cni-order among their plugins."""
    from cni_order.commands.conflist.loading import files_in, load
    from cni_order.known.runtimes import CONFLIST_FOLDERS
    from cni_order.spec.errors import CniError

    wrapped = []
    for folder in CONFLIST_FOLDERS:
        try:
            files = files_in(folder)
        except PermissionError:  # An install into a user's own folder needs no root.
            continue
        for file in filter(os.path.isfile, files):  # Reading a named pipe would never end.
            try:
                if load(file).ours:
                    wrapped.append(file)
            except CniError:  # No runtime can load it either.
                continue
    return wrapped


if __name__ == "__main__":
    try:
        main(sys.argv[1])
    except (OSError, ValueError):
        sys.exit(1)  # The installer then says how to check by hand.
