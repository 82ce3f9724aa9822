"""The YAML that PyYAML's safe dumper writes: one document of mappings, lists and scalars.

Tags are passed over, so nothing is ever constructed. Dates and numbers in other bases than ten stay text.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

from neuronpar import storage
from neuronpar.errors import CheckpointError
from neuronpar.formats import limits
from neuronpar.formats.limits import Malformed

_QUOTED = r"""'(?:[^']|'')*'|"(?:[^"\\]|\\.)*\""""
_KEY = re.compile(rf"""({_QUOTED}|[^\s'"\[{{#&*!|>](?:(?! #).)*?):(?: |$)""")
_ITEM = re.compile(r"-(?: |$)")
_PROPERTY = re.compile(r"([&!])(\S*)\s*")
_BLOCK_SCALAR = re.compile(r"([|>])([-+]?)\s*\n")
_FLOW_TOKEN = re.compile(
    rf"""\s*(?:#[^\n]*|({_QUOTED}|[\[\]{{}},:]|(?:[^\[\]{{}},:#]|:(?=\S)|(?<=\S)#)+))""", re.DOTALL
)
_WHOLE_QUOTED = re.compile(rf"({_QUOTED})\s*(?:#.*)?", re.DOTALL)
_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9_]{0,99})")
_FLOAT = re.compile(r"[-+]?([0-9][0-9_]*\.[0-9_]*|\.[0-9][0-9_]*)([eE][-+][0-9]+)?")
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4}|\n+|.)|\n+")
_ESCAPED = dict(zip('0abtnvfre "/\\N_LP', '\0\a\b\t\n\v\f\r\x1b "/\\\x85\xa0\u2028\u2029', strict=True))
_WORDS: dict[str, object] = {
    "": None, "~": None, "null": None, "true": True, "yes": True, "on": True, "false": False, "no": False,
    "off": False, ".inf": float("inf"), "-.inf": float("-inf"), ".nan": float("nan"),
}  # fmt: skip
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_.]*")


def read(path: str) -> dict[Any, Any]:
    return loads(storage.read_bytes(path, limits.YAML_BYTES), path)


def loads(data: bytes, name: str) -> dict[Any, Any]:
    """A node that aliases name is shared, not copied, so walking all of the result may take very long."""
    parser = _Parser(data.decode("utf-8-sig", "replace"))
    try:
        return parser.document()
    except (Malformed, MemoryError) as error:
        line = min(parser.at + 1, len(parser.lines))
        raise CheckpointError(
            f"{name} is not usable YAML: near line {line}, {limits.reason(error)}"
        ) from None


def dumps(document: Mapping[str, object]) -> bytes:
    """Of mappings, scalars and lists of scalars. Any text reads back as that text."""
    return "".join(f"{line}\n" for line in _lines(document, "")).encode("ascii")


def _lines(mapping: Mapping[str, object], margin: str) -> Iterator[str]:
    for key, value in sorted(mapping.items()):
        if isinstance(value, Mapping) and value:
            yield f"{margin}{_written(key)}:"
            yield from _lines(value, margin + "  ")
        else:
            yield f"{margin}{_written(key)}: {_written(value)}"


def _written(value: object) -> str:
    if isinstance(value, (list, tuple)):
        return f"[{', '.join(map(_written, value))}]"
    if isinstance(value, str):
        if _NAME.fullmatch(value) and value.lower() not in _WORDS:
            return value
        return '"' + value.encode("unicode_escape").decode().replace('"', '\\"') + '"'
    if isinstance(value, float):  # without a point, YAML takes 1e-06 for text
        return re.sub(r"^(-?\d)e", r"\1.0e", repr(value)).replace("inf", ".inf").replace("nan", ".nan")
    return "null" if value is None else str(value).lower()


class _Parser:
    def __init__(self, text: str) -> None:
        self.lines = text.replace("\r\n", "\n").split("\n")
        self.at = 0
        self._anchors: dict[str, object] = {}

    def document(self) -> dict[Any, Any]:
        if self._next() == (0, "---"):
            self.at += 1
        value = self._block(-1, 0)
        if not isinstance(value, dict):
            raise Malformed("it does not hold a mapping")
        if self._next() not in ((-1, ""), (0, "...")):
            raise Malformed("a line belongs to nothing before it")
        return value

    def _next(self) -> tuple[int, str]:
        """Moves to a line that has content, and gives its indent and text. The end has the indent -1."""
        while self.at < len(self.lines):
            text = self.lines[self.at].lstrip(" ")
            if text.strip() and not text.startswith("#"):
                return len(self.lines[self.at]) - len(text), text.rstrip()
            self.at += 1
        return -1, ""

    def _block(self, parent: int, depth: int) -> object:
        """The node that starts on the next line, if that is indented beyond `parent`."""
        _check_depth(depth)
        indent, text = self._next()
        if indent <= parent:
            return None
        if _ITEM.match(text):
            return self._list(indent, depth)
        if _KEY.match(text):
            return self._mapping(indent, depth)
        return self._value(text, parent, depth, in_mapping=False)

    def _list(self, indent: int, depth: int) -> list[object]:
        items = []
        while (line := self._next())[0] == indent and _ITEM.match(line[1]):
            self.lines[self.at] = " " * (indent + 1) + line[1][1:]
            items.append(self._block(indent, depth + 1))
        return items

    def _mapping(self, indent: int, depth: int) -> dict[object, object]:
        entries = {}
        while (line := self._next())[0] == indent and (key := _KEY.match(line[1])):
            rest = line[1][key.end() :].lstrip()
            entries[_scalar(key[1])] = self._value(rest, indent, depth, in_mapping=True)
        return entries

    def _value(self, text: str, parent: int, depth: int, in_mapping: bool) -> object:
        """The node that starts with `text`, the rest of the current line."""
        anchor, start = None, 0
        while found := _PROPERTY.match(text, start):
            anchor, start = found[2] if found[1] == "&" else anchor, found.end()
        self.at += 1
        value: object
        if text[start:] and text[start] != "#":
            value = self._inline("\n".join([text[start:], *self._continuation(parent)]), depth)
        else:
            indent, following = self._next()
            # A mapping's list need not be indented beyond its key.
            level = in_mapping and indent == parent and _ITEM.match(following)
            value = self._block(parent - 1 if level else parent, depth + 1)
        if anchor:
            self._anchors[anchor] = value
        return value

    def _continuation(self, parent: int) -> list[str]:
        """Takes the lines that are blank or indented beyond `parent`. PyYAML may put a closing quote anywhere."""
        start, margin = self.at, " " * (parent + 1)
        while self.at < len(self.lines):
            line = self.lines[self.at]
            if line.strip() not in ("", "'") and not line.startswith(margin):
                break
            self.at += 1
        return self.lines[start : self.at]

    def _inline(self, text: str, depth: int) -> object:
        if header := _BLOCK_SCALAR.match(text):
            lines = text[header.end() :].rstrip().split("\n")
            margin = len(lines[0]) - len(lines[0].lstrip())
            body = "\n".join(line[margin:] for line in lines)
            return (body if header[1] == "|" else _folded(body)) + ("" if header[2] == "-" else "\n")
        if text[0] in "'\"":
            if not (quoted := _WHOLE_QUOTED.fullmatch(text)):
                raise Malformed("a quoted text does not end where its value does")
            return _scalar(quoted[1])
        lines = [f" {line}".partition(" #")[0].strip() for line in text.split("\n")]
        plain = "\n".join(lines).strip()
        if text[0] == "*":
            if plain[1:] not in self._anchors:
                raise Malformed("an alias has no anchor")
            return self._anchors[plain[1:]]
        if text[0] in "[{":
            tokens = [token.strip() for token in reversed(_FLOW_TOKEN.findall(text)) if token.strip()]
            value = _flow(tokens, depth + 1)
            if tokens:
                raise Malformed("text follows a closing bracket")
            return value
        if re.search(r":(\s|$)", plain):
            raise Malformed("a key is indented as if it were part of a value")
        return _scalar(plain)


def _check_depth(depth: int) -> None:
    if depth > limits.NESTING:
        raise Malformed(f"it nests deeper than the limit of {limits.NESTING} levels")


def _flow(tokens: list[str], depth: int) -> object:
    """Takes one node in brackets, or one scalar, off the end of `tokens`."""
    _check_depth(depth)
    if not tokens or tokens[-1] in ("]", "}", ",", ":"):
        raise Malformed("a value is missing between brackets")
    first = tokens.pop()
    if first not in ("[", "{"):
        return _scalar(first)
    items, entries = [], {}
    while tokens[-1:] != ["]" if first == "[" else "}"]:
        item = _flow(tokens, depth + 1)
        if first == "[":
            items.append(item)
        elif isinstance(item, (list, dict)) or not tokens or tokens.pop() != ":":
            raise Malformed("an entry between braces has no key")
        else:
            entries[item] = _flow(tokens, depth + 1)
        if tokens[-1:] == [","]:
            tokens.pop()
    tokens.pop()
    return items if first == "[" else entries


def _scalar(text: str) -> object:
    lines = text.split("\n")
    text = "\n".join(line.strip(" ") for line in lines)
    if text.startswith("'"):
        return _folded(text[1:-1]).replace("''", "'")
    if text.startswith('"'):
        return _ESCAPE.sub(_unescaped, text[1:-1])
    if text.lower() in _WORDS and text in (text.lower(), text.upper(), text.title()):
        return _WORDS[text.lower()]
    if _INTEGER.fullmatch(text):
        return int(text.replace("_", ""))
    return float(text.replace("_", "")) if _FLOAT.fullmatch(text) else _folded(text)


def _folded(text: str) -> str:
    """One line break is a space, and of several the first is dropped."""
    return re.sub(r"\n+", lambda breaks: breaks[0][1:] or " ", text)


def _unescaped(match: re.Match[str]) -> str:
    code = match[1]
    if code is None:
        return _folded(match[0])
    if code[0] == "\n":
        return code[1:]
    if len(code) > 1:
        return chr(int(code[1:], 16))
    if code not in _ESCAPED:
        raise Malformed("a quoted text has an unknown escape")
    return _ESCAPED[code]
