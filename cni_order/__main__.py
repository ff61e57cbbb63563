"""The executable: the plugin or the command line, importing only the one that is needed."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # Unlike `signal`, it is loaded already.
import errno
import gc
import os
import sys


def main() -> None:
    """Run the command line if there are arguments and no CNI_COMMAND, and otherwise the plugin. It never returns."""
    _occupy_standard_descriptors()
    _signal.signal(_signal.SIGCHLD, _signal.SIG_DFL)  # If our parent ignored it, no child's status could be read.
    if not os.environ.get("CNI_COMMAND") and sys.argv[1:]:
        gc.set_threshold(100_000)  # A command keeps most of what it reads. Looking through that often only costs time.
        from .commands.cli.main import run

        try:
            sys.exit(run(sys.argv[1:]))
        finally:
            _keep_bytecode()
    gc.disable()  # A call is short and makes few cycles. Collecting during its imports only costs time.
    from .plugin import ABOUT, serve

    status = 0
    try:
        if os.environ.get("CNI_COMMAND"):
            status = serve(os.environ, _read_stdin, lambda data: _write_all(1, data), lambda data: _write_all(2, data))
        else:
            _write_all(2, ABOUT.encode())
            if os.isatty(2):
                _write_all(2, b"For its commands, run cni-order --help.\n")
    except (OSError, KeyboardInterrupt):  # Nobody is listening any more.
        status = 1
    _keep_bytecode()
    os._exit(status)  # Nothing is buffered, and the interpreter's teardown takes milliseconds.


def _keep_bytecode() -> None:
    """Save what this process has had to compile, if it runs from a release that was installed under another Python."""
    release = os.path.dirname(os.path.dirname(__file__))
    is_compiled = os.path.exists(f"{release}/__pycache__/cni_order_compiled.{sys.implementation.cache_tag}.pyc")
    if not is_compiled and os.path.exists(f"{release}/cni_order_compiled.py"):
        from .bytecode import save_loaded  # It loads importlib, which a call otherwise does without.

        save_loaded()


def _occupy_standard_descriptors() -> None:
    """Open /dev/null as each of stdin, stdout and stderr that is closed.

    Otherwise the next file that we open would take its number, and our output with it.
    """
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(fd)


def _read_stdin(limit: int) -> bytes:
    """Read stdin to its end, or up to `limit` bytes. For VERSION, a terminal is not waited for."""
    data = bytearray()
    if sys.stdin is None:  # Whatever has its number now is not ours to read.
        raise OSError(errno.EBADF, "it is closed")
    if os.environ["CNI_COMMAND"] == "VERSION" and os.isatty(0):
        return b""
    while len(data) < limit and (chunk := os.read(0, min(limit - len(data), 1 << 16))):
        data += chunk
    return bytes(data)


def _write_all(fd: int, data: bytes) -> None:
    """Write all of `data` to a file descriptor, unbuffered."""
    while data:
        data = data[os.write(fd, data) :]


if __name__ == "__main__":
    main()
