"""Parsing and writing YAML without YAML 1.1's surprises, and within limits of size and depth."""

import re
from typing import Any

import yaml

from rollyard.core.errors import InputError

SIZE_LIMIT = 2**20
_DEPTH_LIMIT = 32
_TAG = "tag:yaml.org,2002:"
_DIGITS = r"[0-9]+(?:_[0-9]+)*"
_DECIMAL = rf"(?:{_DIGITS}\.?(?:{_DIGITS})?|\.{_DIGITS})(?:[eE][-+]?[0-9]+)?"

# YAML 1.1 reads 1e-4 as text, 010 as 8, 1:30 as 90 and 2026-01-02 as a date. These rules do not.
_SCALARS = {
    "null": r"~|null|Null|NULL|None|",
    "bool": r"(?i:true|false|yes|no|on|off)",
    "int": rf"[-+]?{_DIGITS}|0x[0-9a-fA-F]+",
    "float": rf"[-+]?(?:{_DECIMAL}|\.(?i:inf))",
    "merge": r"<<",
}


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers = {
        None: [(_TAG + kind, re.compile(rf"(?:{rule})\Z")) for kind, rule in _SCALARS.items()]
    }


class _Dumper(yaml.SafeDumper):
    yaml_implicit_resolvers = _Loader.yaml_implicit_resolvers


def _integer(loader: _Loader, node: yaml.ScalarNode) -> int:
    return int(node.value, 16 if node.value.startswith("0x") else 10)


_Loader.add_constructor(_TAG + "int", _integer)


def dump_yaml(value: Any) -> str:
    """Return text from which `parse_yaml` gives the value back, with its keys in their order."""
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False)


def parse_yaml(text: str | bytes, source: str) -> Any:
    if len(text) > SIZE_LIMIT:
        raise InputError(f"{source} is over the limit of 1 MiB. Keep data in files of its own.")
    try:
        loader = _Loader(text)
        documents = []
        while loader.check_node():
            node: Any = loader.get_node()
            if node.tag != _TAG + "null":
                documents.append(node)
        if len(documents) > 1:
            raise InputError(f"{source} holds several YAML documents. Give each its own file.")
        if not documents:
            return None
        _Inspection(source).size(documents[0], depth=0)
        return loader.construct_document(documents[0])
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        advice = " Indent with spaces." if "\\t" in str(error.problem) else ""
        if error.problem_mark and "\xa0" in str(error.problem_mark.buffer):
            advice = " It holds a non-breaking space, as pasted text may. Retype that space."
        raise InputError(f"{source}{line}: not valid YAML: {error.problem}.{advice}") from None
    except yaml.reader.ReaderError as error:
        raise InputError(f"{source} is not UTF-8 text ({error.reason}). Save it as that.") from None
    except RecursionError:
        raise InputError(f"{source} is nested over {_DEPTH_LIMIT} deep.") from None
    except (ValueError, KeyError, AttributeError) as error:  # a tag that its value does not fit
        raise InputError(f"{source}: not usable YAML: {error}.") from None


class _Inspection:
    """Walks a document before it is built, visiting what an alias points to only once."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._sizes: dict[tuple[int, int], int] = {}

    def size(self, node: yaml.Node, depth: int) -> int:
        """Return about how many characters the node has once its aliases are written out."""
        if depth > _DEPTH_LIMIT:
            raise self._refusal(node, f"nested over {_DEPTH_LIMIT} deep, or an alias holds itself.")
        if (id(node), depth) not in self._sizes:
            size = len(node.value) if isinstance(node, yaml.ScalarNode) else 0
            size += 1 + sum(self.size(child, depth + 1) for child in self._children(node))
            if size > SIZE_LIMIT:
                raise self._refusal(node, "aliases expand to over the limit of 1 MiB. Use fewer.")
            self._sizes[id(node), depth] = size
        return self._sizes[id(node), depth]

    def _children(self, node: yaml.Node) -> list[yaml.Node]:
        if isinstance(node, yaml.SequenceNode):
            return list(node.value)
        if not isinstance(node, yaml.MappingNode):
            return []
        lines: dict[str, int] = {}
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise self._refusal(key, "a key must be a plain name.")
            if key.value in lines:
                first = lines[key.value]
                raise self._refusal(key, f"the key {key.value} repeats line {first}. Remove one.")
            lines[key.value] = key.start_mark.line + 1
            if key.tag in (_TAG + "bool", _TAG + "null"):  # a key such as `on` is a name
                key.tag = _TAG + "str"
        return [child for pair in node.value for child in pair]

    def _refusal(self, node: yaml.Node, reason: str) -> InputError:
        return InputError(f"{self._source}, line {node.start_mark.line + 1}: {reason}")
