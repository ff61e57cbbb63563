"""Keeps a release's bytecode, for whichever Python runs it. It stands at the top of every release.

Python's own cache won't do for root on a node: it obeys the runtime's umask, and on a full disk some versions leave
half a file, which then fails every import. Run as a script, this compiles all of its release.
"""

import marshal
import os
import sys
from _frozen_importlib_external import (  # `importlib`, loaded already.
    MAGIC_NUMBER,
    SourceFileLoader,
    cache_from_source,
)

_RELEASE = os.path.dirname(__file__) + "/"
# A release never changes, so its bytecode is marked as never to be compared with its source.
_HEADER = MAGIC_NUMBER + b"\1" + bytes(11)


def keep() -> None:
    """From now on, save what has to be compiled because the node's Python is new."""
    compile_source = SourceFileLoader.source_to_code

    def compile_and_save(loader: SourceFileLoader, data: bytes, path: str, *args: object, **keys: object) -> object:
        code = compile_source(loader, data, path, *args, **keys)  # type: ignore[arg-type]
        if path.startswith(_RELEASE):
            try:  # noqa: SIM105  # Not root, or no room: the call matters more.
                _save(path, code, sync=True)
            except OSError:
                pass
        return code

    SourceFileLoader.source_to_code = compile_and_save  # type: ignore[assignment]
    for loaded in (__file__, _RELEASE + "cni_order/__init__.py"):
        if not os.path.exists(cache_from_source(loaded)):
            SourceFileLoader(__name__, loaded).get_code(__name__)


def _save(source: str, code: object, *, sync: bool) -> None:
    path = cache_from_source(source)
    draft = f"{path}.{os.urandom(8).hex()}"
    os.makedirs(os.path.dirname(path), 0o755, exist_ok=True)
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644), "wb") as file:
        try:
            file.write(_HEADER + marshal.dumps(code))  # type: ignore[arg-type]
            file.flush()
            if sync:
                os.fsync(file.fileno())
            os.replace(draft, path)
        except BaseException:
            os.unlink(draft)
            raise


def _compile_all() -> None:
    for folder, _, names in os.walk(_RELEASE):
        for path in (os.path.join(folder, name) for name in names if name.endswith(".py")):
            if not os.path.exists(cache_from_source(path)):
                with open(path, "rb") as file:
                    _save(path, compile(file.read(), path, "exec", dont_inherit=True), sync=False)


if __name__ == "__main__":
    _compile_all()
    sys.exit(os.spawnlp(os.P_WAIT, "sync", "sync", "-f", _RELEASE) not in (0, 127))
