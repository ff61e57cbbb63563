"""Keeps and loads a release's bytecode, for whichever Python runs it. It stands at the top of every release.

Without bytecode a call takes several times as long. Python's own cache won't do for root on a node: it obeys the
runtime's umask, and on a full disk some versions leave half a file, which then fails every import. Run as a script,
this compiles all of its release.
"""

import marshal
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType

_RELEASE = os.path.dirname(__file__) + "/"
_SERVED = ("cni_order.", "pyroute2.")  # netaddr asks its loader for data files.
# Nothing imports this module, and it is compiled last, so its bytecode says that a Python has all of it.
_LAST = _RELEASE + "cni_order_compiled.py"
_COMPLETE = f"{_RELEASE}__pycache__/cni_order_compiled.{sys.implementation.cache_tag}.pyc"


class _Compiled:
    """Loads the modules inside two of the release's packages, with no search for their source: 5% off an ADD."""

    def __init__(self) -> None:
        self._header = _header()

    def find_spec(self, name: str, path: "Sequence[str] | None", target: object = None) -> "ModuleSpec | None":
        """None leaves it to Python's own finders."""
        if not name.startswith(_SERVED) or not (parent := next(iter(path or ()), "")).startswith(_RELEASE):
            return None
        stem = f"{parent}/{name.rpartition('.')[2]}"
        is_package = os.access(stem, os.F_OK)
        folder, _, leaf = (f"{stem}/__init__" if is_package else stem).rpartition("/")
        try:
            with open(f"{folder}/__pycache__/{leaf}.{sys.implementation.cache_tag}.pyc", "rb", buffering=0) as file:
                data = file.readall()
        except OSError:
            return None
        if not data.startswith(self._header):
            return None
        spec: ModuleSpec = type(__spec__)(name, self, origin=f"{folder}/{leaf}.py", loader_state=data)  # type: ignore[arg-type]
        spec.submodule_search_locations = [folder] if is_package else None
        return spec

    def create_module(self, spec: "ModuleSpec") -> None:
        return None

    def exec_module(self, module: "ModuleType") -> None:
        spec = module.__spec__
        assert spec
        code, spec.loader_state = marshal.loads(spec.loader_state[len(self._header) :]), None
        module.__file__ = spec.origin
        exec(code, vars(module))


def _header() -> bytes:
    """A release never changes, so its bytecode is marked as never to be compared with its source."""
    from _frozen_importlib_external import MAGIC_NUMBER  # Unlike `importlib.util`, it is loaded already.

    return MAGIC_NUMBER + b"\1" + bytes(11)


def keep() -> None:
    """If the node's Python is newer than the installation, save from now on what has to be compiled."""
    if os.path.exists(_COMPLETE):
        sys.meta_path.insert(0, _Compiled())
        return
    from importlib import machinery

    class Saving(machinery.SourceFileLoader):
        def source_to_code(self, data: bytes, path: str, *args: object, **keys: object) -> object:  # type: ignore[override]
            code = super().source_to_code(data, path, *args, **keys)  # type: ignore[arg-type]
            try:  # noqa: SIM105  # Not root, no room, or a Python that is too new: the call matters more.
                _save(path, code, sync=True)
            except (OSError, ImportError):
                pass
            return code

    def finder(folder: str) -> machinery.FileFinder:
        if not f"{folder}/".startswith(_RELEASE):
            raise ImportError
        loaders = (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES), (Saving, machinery.SOURCE_SUFFIXES)
        return machinery.FileFinder(folder, *loaders)

    sys.path_hooks.insert(0, finder)
    sys.path_importer_cache.clear()
    for loaded in (__file__, _RELEASE + "cni_order/__init__.py"):
        Saving(__name__, loaded).get_code(__name__)


def _save(source: str, code: object, *, sync: bool) -> None:
    from importlib.util import cache_from_source

    header, path = _header(), cache_from_source(source)
    draft = f"{path}.{os.urandom(8).hex()}"
    os.makedirs(os.path.dirname(path), 0o755, exist_ok=True)
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644), "wb") as file:
        try:
            file.write(header + marshal.dumps(code))  # type: ignore[arg-type]
            file.flush()
            if sync:
                os.fsync(file.fileno())
            os.replace(draft, path)
        except BaseException:
            os.unlink(draft)
            raise


def _compile_all() -> None:
    from importlib.util import cache_from_source

    paths = [os.path.join(folder, name) for folder, _, names in os.walk(_RELEASE) for name in names]
    for path in sorted(paths, key=lambda path: path == _LAST):
        if path.endswith(".py") and not os.path.exists(cache_from_source(path)):
            name = path.removeprefix(_RELEASE)  # The release has yet to be moved into its place.
            with open(path, "rb") as file:
                code = compile(file.read(), name, "exec", dont_inherit=True, optimize=2 * name.startswith("cni_order/"))
            _save(path, code, sync=False)


if __name__ == "__main__":
    _compile_all()
    sys.exit(os.spawnlp(os.P_WAIT, "sync", "sync", "-f", _RELEASE) not in (0, 127))
