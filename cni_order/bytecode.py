"""Writing an installed release's bytecode, which Python then loads in its usual way.

Without bytecode a call takes several times as long. The installer runs this file as a script, which compiles the whole
release. If the node's Python is upgraded later, each call saves what it has had to compile.

Python's own way of writing it won't do for root on a node, so the executable turns that off. It obeys the runtime's
umask, and on a full disk some versions leave half a file, which then fails every import.
"""

from __future__ import annotations

import marshal
import os
import sys
from contextlib import suppress
from importlib.util import MAGIC_NUMBER, cache_from_source

_RELEASE = os.path.dirname(os.path.dirname(__file__)) + "/"
# Nothing imports this module, and it is compiled last, so its bytecode says that a Python has all of the release's.
_MARKER = _RELEASE + "cni_order_compiled.py"
# The header of an unchecked file, as PEP 552 has it. A release never changes, so its source need never be compared.
_HEADER = MAGIC_NUMBER + (1).to_bytes(4, "little") + bytes(8)


def save_loaded() -> None:
    """Write the missing bytecode of each of the release's modules that this process has loaded, if that is possible."""
    sources = [getattr(module, "__file__", None) or "" for module in list(sys.modules.values())]
    sources.append(_RELEASE + "orjson/__init__.py")  # A Python that has no orjson compiles this, and then drops it.
    with suppress(OSError):  # We aren't root, or the disk is full or read-only. The call matters more.
        for source in sources:
            if source.startswith(_RELEASE) and _lacks_bytecode(source):
                _write_bytecode(source, sync=True)


def _compile_release() -> None:
    """Write all bytecode that the release lacks for the running Python, without waiting for the disk."""
    paths = [os.path.join(folder, name) for folder, _, names in os.walk(_RELEASE) for name in names]
    for path in sorted(paths, key=lambda path: path == _MARKER):
        if _lacks_bytecode(path):
            _write_bytecode(path, sync=False)


def _lacks_bytecode(path: str) -> bool:
    """Whether a file is Python source that has no bytecode for the running Python."""
    return path.endswith(".py") and not os.path.exists(cache_from_source(path))


def _write_bytecode(source: str, *, sync: bool) -> None:
    """Compile a source file, and put its bytecode in place whole or not at all. `sync` waits for the disk first."""
    name = source.removeprefix(_RELEASE)  # The release may have yet to be moved into its place.
    optimize = 2 if name.startswith("cni_order/") else 0  # Ours load faster without their docstrings.
    path = cache_from_source(source)
    draft = f"{path}.{os.urandom(8).hex()}"
    os.makedirs(os.path.dirname(path), 0o755, exist_ok=True)
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644), "wb") as file:
        try:
            with open(source, "rb") as text:
                code = compile(text.read(), name, "exec", dont_inherit=True, optimize=optimize)
            file.write(_HEADER + marshal.dumps(code))
            file.flush()
            if sync:
                os.fsync(file.fileno())
            os.replace(draft, path)
        except BaseException:
            os.unlink(draft)
            raise


if __name__ == "__main__":
    _compile_release()
    status = os.spawnlp(os.P_WAIT, "sync", "sync", "-f", _RELEASE)
    sys.exit(0 if status in (0, 127) else 1)  # 127 says that there is no such program.
