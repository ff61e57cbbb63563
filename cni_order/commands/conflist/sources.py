"""What an operator gives a command: a conflist or NetworkAttachmentDefinitions, in a file or on standard input."""

from __future__ import annotations

import re
from contextlib import suppress

from ...known.runtimes import DEFINITION_KIND
from ...spec.document import MAX_BYTES, decode, get
from ...spec.errors import INVALID_CONFIG, IO_FAILURE, CniError
from .loading import Conflist, Definition, encoding_of, interpret, read_file

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .manifest import Manifest

STDIN = "-"
_YAML_SUFFIXES = (".yaml", ".yml")
_SIGN_OF_YAML = re.compile(r"^(---|(apiVersion|kind|metadata|spec) *:)", re.MULTILINE)


def read_source(file: str) -> bytes:
    """The bytes of a file, or of standard input for `-`. Raises CniError if they can't be read."""
    if file != STDIN:
        return read_file(file)
    try:
        with open(0, "rb", closefd=False) as stream:
            return stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise CniError(IO_FAILURE, f"standard input can't be read: {error.strerror}") from None


def load_all(file: str, name: str | None = None) -> list[Conflist]:
    """The conflist in a file, or that of each definition in it. Raises CniError if one can't be parsed.

    `name` is the network's name for a conflist that gives none. Of definitions, it chooses those of that name.
    """
    data = read_source(file)
    manifest = manifest_in(file, data)
    if not manifest:
        return [interpret(file, data, name)]
    conflists = [conflist_of(definition, f"{file}: {definition}") for definition in manifest.definitions]
    chosen = [
        conflist
        for definition, conflist in zip(manifest.definitions, conflists, strict=True)
        if name in (None, definition.name, conflist.network)
    ]
    if not chosen:
        raise CniError(INVALID_CONFIG, f"no definition is named {name}; a definition needs no --name")
    return chosen


def conflist_of(definition: Definition, label: str) -> Conflist:
    """A definition's config as Multus reads it, which messages call `label`. Raises CniError if it isn't JSON."""
    try:
        return interpret(label, definition.config.encode(), definition.name, definition)
    except CniError as error:
        raise definition.blamed_for(error) from None


def manifest_in(file: str, data: bytes) -> Manifest | None:
    """The file's definitions, or None if it is meant as a conflist. Raises CniError if they are malformed."""
    if not _is_meant_for_kubernetes(file, data):
        return None
    from .manifest import Manifest  # ruamel.yaml takes as long to load as all the rest of `wrap`.

    return Manifest(data)


def _is_meant_for_kubernetes(file: str, data: bytes) -> bool:
    """Whether a file, even a malformed one, is meant to hold Kubernetes resources rather than a conflist."""
    with suppress(CniError):
        document = decode(data, "the file")
        is_conflist = get(document, "plugins") is not None or get(document, "type") is not None
        return not is_conflist and not {"kind", "apiVersion"}.isdisjoint(document)
    if file.endswith(_YAML_SUFFIXES):
        return True
    text = data.decode(encoding_of(data), "replace")
    return DEFINITION_KIND in text or bool(_SIGN_OF_YAML.search(text.replace("\r", "\n")))
