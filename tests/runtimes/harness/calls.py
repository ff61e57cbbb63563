"""What cni-order answers a runtime. Runtimes report neither an error's code nor a CHECK that passes."""

from contextlib import contextmanager

from tests.lab.host import HOME, Reply

from .node import PLUGINS

FOLDER = HOME / "replies"
_SCRIPT = """#!/bin/sh
[ "$CNI_COMMAND" ] || exec "{executable}" "$@"
reply=$("{executable}")
status=$?
echo "$status" "$(printf %s "$reply" | tr -d '\\n')" >>"{folder}/$CNI_COMMAND"
while [ -e "{folder}/hold-$CNI_COMMAND" ]; do sleep 0.1; done
printf %s "$reply"
exit $status
"""


class Calls:
    """Notes cni-order's replies to the node's runtime, by a script that stands in front of the plugin."""

    def __init__(self, node):
        FOLDER.mkdir()
        node.write(PLUGINS / "cni-order", _SCRIPT.format(executable=node.lab.executable, folder=FOLDER)).chmod(0o755)

    def replies(self, verb):
        """The replies that the runtime has got so far to calls of this verb."""
        lines = (FOLDER / verb).read_text().split("\n")[:-1] if (FOLDER / verb).exists() else []
        return [Reply(int(status), stdout, "") for status, stdout in (line.split(" ", 1) for line in lines)]

    @contextmanager
    def holding(self, verb):
        """During the block, keep the runtime waiting for each answer to this verb, so a test can look at the node."""
        gate = FOLDER / f"hold-{verb}"
        gate.touch()
        try:
            yield
        finally:
            gate.unlink()
