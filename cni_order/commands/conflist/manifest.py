"""A file of NetworkAttachmentDefinitions, in YAML or JSON: finding their configs, and putting new ones in. Pure.

The only user of ruamel.yaml. The file is parsed into nodes and no further, so no tag makes an object and no alias is
expanded. A new config is put into the file's own text, so that all the rest stays as it was written.
"""

from __future__ import annotations

import json
import re
import textwrap
import warnings
from collections.abc import Iterator, Mapping

from ruamel.yaml import YAML
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.reader import ReaderError

from ...known.runtimes import DEFINITION_KIND
from ...spec.document import MAX_BYTES, MAX_DEPTH, TOO_DEEP, describe
from ...spec.errors import DECODING_FAILURE, CniError
from ...spec.parameters import NAME_RULE, is_name
from .loading import Definition, encoding_of

_LIST_KINDS = ("List", f"{DEFINITION_KIND}List")
_STRING, _NULL, _MERGE = (f"tag:yaml.org,2002:{name}" for name in ("str", "null", "merge"))
_TOO_LARGE = "is larger than the limit of 4 MiB"
# A scalar's text may start with an anchor and a tag.
_PROPERTIES = re.compile(r"(?:[&!]\S*\s+(?:#.*\s+)*)*")
# A block scalar: its indicators, the rest of that line, and the indentation of its content.
_BLOCK_HEAD = re.compile(r"[|>](?P<indicators>\S*)(?P<comment>.*)\n(?: *\n)*(?P<indent> *)")


class Manifest:
    """The definitions in one file."""

    def __init__(self, data: bytes) -> None:
        """Parse the file. Raises CniError, with the line, if it is malformed or holds anything but definitions."""
        self._text = _decode(data)
        self._config_nodes: dict[Definition, ScalarNode] = {}
        documents = _compose(self._text)
        _check_limits(documents)
        for document in documents:
            for resource in _resources(document):
                definition, config_node = _read_definition(resource)
                self._config_nodes[definition] = config_node
        self.definitions = list(self._config_nodes)
        if not self.definitions:
            raise CniError(DECODING_FAILURE, f"the file has no {DEFINITION_KIND}")

    def with_configs(self, configs: Mapping[Definition, str]) -> str:
        """The file's text, in which these definitions have these configs. Each config is JSON."""
        by_node = {self._config_nodes[definition]: config for definition, config in configs.items()}
        text = self._text
        for node in sorted(by_node, key=lambda node: node.start_mark.index, reverse=True):
            start = node.start_mark.index
            old = text[start : node.end_mark.index].rstrip()
            line = text[text.rfind("\n", 0, start) + 1 : start]
            margin = len(line) - len(line.lstrip(" -"))
            text = text[:start] + _in_style_of(old, by_node[node], margin) + text[start + len(old) :]
        return text.rstrip()


def _fault(node: Node, text: str) -> CniError:
    """The error for what is wrong with a node, which starts with its line."""
    return CniError(DECODING_FAILURE, f"line {node.start_mark.line + 1}: {text}")


def _decode(data: bytes) -> str:
    """The file's text, with plain line ends. Raises CniError if it is too large, or is no text."""
    if len(data) > MAX_BYTES:
        raise CniError(DECODING_FAILURE, f"the file {_TOO_LARGE}")
    try:
        text = data.decode(encoding_of(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise CniError(DECODING_FAILURE, f"line {line}: a byte that is not UTF-8; save it as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _compose(text: str) -> list[Node]:
    """The top node of each document that isn't empty. Raises CniError if the text isn't YAML."""
    yaml = YAML(typ="safe", pure=True)
    yaml.max_depth = MAX_DEPTH
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # It warns of an anchor that is used again, which YAML allows.
            return [node for node in yaml.compose_all(text) if node.tag != _NULL]
    except MaxDepthExceededError as error:
        raise CniError(DECODING_FAILURE, f"line {error.problem_mark.line + 1}: the file {TOO_DEEP}") from None
    except MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        cause = f"line {mark.line + 1}, column {mark.column + 1}: {error.problem or error.context}"
        if error.problem and error.context and error.context_mark:
            cause += f", {error.context} from line {error.context_mark.line + 1}"
    except ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        cause = f"line {line}: the character U+{error.character:04X} isn't allowed"
    except (AssertionError, ValueError, OverflowError) as error:  # Its answers to an unknown version or code point.
        cause = str(error)
    raise CniError(DECODING_FAILURE, f"the file is not valid YAML: {cause}")


def _check_limits(documents: list[Node]) -> None:
    """Raise CniError if the documents would be too large or too deep, once each alias was replaced by its value."""
    measured: dict[Node, tuple[int, int]] = {}

    def measure(node: Node, depth: int) -> tuple[int, int]:
        """The least number of bytes that a node takes when it is written out, and how many levels it has."""
        if isinstance(node, ScalarNode):
            return len(node.value) + 1, 0
        if node not in measured and depth < MAX_DEPTH:
            children = node.value if isinstance(node, SequenceNode) else [part for pair in node.value for part in pair]
            parts = [measure(child, depth + 1) for child in children]
            measured[node] = 1 + sum(size for size, _ in parts), 1 + max((levels for _, levels in parts), default=0)
        if node not in measured or depth + measured[node][1] > MAX_DEPTH:
            raise _fault(node, f"with its aliases, the file {TOO_DEEP}")
        if measured[node][0] > MAX_BYTES:
            raise _fault(node, f"with its aliases, the file {_TOO_LARGE}")
        return measured[node]

    total = 0
    for document in documents:
        total += measure(document, 0)[0]
        if total > MAX_BYTES:
            raise _fault(document, f"with its aliases, the file {_TOO_LARGE}")


def _fields(node: Node | None, what: str) -> dict[str, Node]:
    """A mapping's values by key, with those that `<<` merges in and without nulls. `what` names it in errors."""
    if node is None:
        return {}
    if not isinstance(node, MappingNode):
        raise _fault(node, f"{what} must be a mapping of keys to values")
    stated: dict[str, Node] = {}
    merged: dict[str, Node] = {}
    for key, content in node.value:
        if key.tag == _MERGE:
            for source in content.value if isinstance(content, SequenceNode) else [content]:
                merged = _fields(source, "what << merges") | merged
        elif not isinstance(key, ScalarNode):
            raise _fault(key, f"a key of {what} must be a string")
        elif key.value in stated:
            raise _fault(key, f"{describe(_without_surrogates(key))} stands twice in {what}; keep one")
        else:
            stated[key.value] = content
    return {key: content for key, content in (merged | stated).items() if content.tag != _NULL}


def _string(node: Node | None, what: str) -> str:
    """A node's string, which is empty if there is no node. `what` names it in errors."""
    if node is None:
        return ""
    if not isinstance(node, ScalarNode) or node.tag != _STRING:
        raise _fault(node, f"{what} must be a string; put it in quotes")
    return _without_surrogates(node)


def _without_surrogates(node: ScalarNode) -> str:
    """A scalar's text, with the character in place of each pair of surrogates that JSON's escapes have left."""
    return str(node.value).encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _resources(document: Node) -> Iterator[Node]:
    """The document itself, or its items if it is a List. Raises CniError for one that is of another kind."""
    fields = _fields(document, "a Kubernetes resource")
    kind = _string(fields.get("kind"), "kind")
    if kind == DEFINITION_KIND:
        yield document
    elif not kind:
        raise _fault(document, f"kind is missing; it must be {DEFINITION_KIND}")
    elif kind not in _LIST_KINDS:
        raise _fault(fields["kind"], f"kind is {describe(kind)}, not {DEFINITION_KIND}; give a file of those alone")
    elif items := fields.get("items"):
        if not isinstance(items, SequenceNode):
            raise _fault(items, "items must be a list")
        for item in items.value:
            yield from _resources(item)


def _read_definition(resource: Node) -> tuple[Definition, ScalarNode]:
    """The definition in a resource of that kind, and the node of its config. Raises CniError if a part is missing."""
    fields = _fields(resource, "a definition")
    metadata = _fields(fields.get("metadata"), "metadata")
    names = {key: _string(metadata.get(key), f"metadata.{key}") for key in ("name", "namespace")}
    for key, name in names.items():
        if name and not is_name(name):
            raise _fault(metadata[key], f"metadata.{key} {NAME_RULE}")
    if not names["name"]:
        raise _fault(resource, "the definition has no metadata.name")
    config_node = _fields(fields.get("spec"), "spec").get("config")
    config = _string(config_node, "spec.config")
    if not isinstance(config_node, ScalarNode) or not config.strip():
        remedy = "Multus then uses the node's conflist of that name, so give that file"
        raise _fault(resource, f"{names['name']} has no spec.config; {remedy}")
    return Definition(names["namespace"], names["name"], config, config_node.start_mark.line + 1), config_node


def _in_style_of(old: str, config: str, margin: int) -> str:
    """A config as a YAML scalar, in the style of the scalar whose text is `old`. Its key is indented by `margin`."""
    scalar = _PROPERTIES.sub("", old, count=1)
    properties = old.removesuffix(scalar)
    document = json.loads(config)
    indented = json.dumps(document, indent=2)  # In ASCII, since YAML takes some other characters for line ends.
    if head := _BLOCK_HEAD.match(scalar):
        header = "|-" if "-" in head["indicators"] else "|"
        return f"{properties}{header}{head['comment']}\n{textwrap.indent(indented, head['indent'])}"
    if scalar.startswith("'"):
        quoted = textwrap.indent(indented.replace("'", "''"), " " * (margin + 2)).lstrip()
        return f"{properties}'{quoted}'"
    return properties + json.dumps(json.dumps(document))
