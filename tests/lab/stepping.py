"""Making races deterministic: a call or a command is run one iptables program at a time."""

import os
import select
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import ClassVar

from .host import HOME, SYSTEM_PATH

OF_PLUGINS = ("iptables", "ip6tables")
OF_COMMANDS = tuple(f"iptables-{backend}-{job}" for backend in ("nft", "legacy") for job in ("save", "restore"))
_PATH = f"{HOME}/path:{SYSTEM_PATH}"
# A restore pauses only once it has all of its input, so the caller can no longer take that back.
_SCRIPT = """#!/bin/sh
export PATH={path}
case "$*" in --version) exec {name} --version ;; esac
case {name} in *-restore) input=$(cat) ;; esac
mkfifo {folder}/$$
echo "$$ {name} $*" >{folder}/calls
read -r _ <{folder}/$$
printf '%s\\n' "$input" | {name} "$@"
"""


class Stepped:
    """Runs `action(PATH=...)` in the background, on a PATH where each of these programs pauses before it does anything.

    `paused` is the command line of the one that waits now, or None once the action has ended.
    """

    _started: ClassVar[list["Stepped"]] = []

    @classmethod
    def finish_all(cls):
        """Let every action that was started run to its end.

        Call it before the lab closes, which would wait for ever for a program that a failed test has left paused.
        """
        while cls._started:
            cls._started.pop().finish()

    def __init__(self, action, programs=OF_PLUGINS):
        self._folder = Path(tempfile.mkdtemp(dir=HOME))
        for name in programs:
            (self._folder / name).write_text(_SCRIPT.format(path=_PATH, name=name, folder=self._folder))
            (self._folder / name).chmod(0o755)
        os.mkfifo(self._folder / "calls")
        self._calls = os.open(self._folder / "calls", os.O_RDWR)
        pool = ThreadPoolExecutor(1)
        self._reply = pool.submit(action, PATH=f"{self._folder}:{_PATH}")
        pool.shutdown(wait=False)
        self._await_next()
        self._started.append(self)

    def _await_next(self):
        """Wait until the next program has paused or the action has ended, and set `paused` to match."""
        deadline = time.monotonic() + 60
        while not select.select([self._calls], [], [], 0.005)[0]:
            assert time.monotonic() < deadline, "it has neither ended nor started a program"
            if self._reply.done():
                os.close(self._calls)
                self.paused = None
                return
        line = b""
        while not line.endswith(b"\n"):
            line += os.read(self._calls, 1)
        self._pid, _, self.paused = line.decode().strip().partition(" ")

    def step(self, times=1):
        """Let so many programs run, or as many as there are left."""
        for _ in range(times):
            if self.paused:
                self.release()
                self._await_next()
        return self

    def release(self):
        """Let the program that waits run, without waiting for the next."""
        if self._pid:
            (self._folder / self._pid).write_text("\n")
        self._pid = None

    def until(self, *words):
        """Go on until a program with all of these in its command line is about to run."""
        while not all(word in self.paused for word in words):
            assert self.step().paused, f"it ended without running {words}"
        return self

    def remaining_calls(self):
        """Let it run to its end, and return the command lines from here on."""
        calls = []
        while self.paused:
            calls.append(self.paused)
            self.step()
        return calls

    def finish(self):
        """Let the action run to its end, and return its Reply."""
        self.remaining_calls()
        return self._reply.result()
