"""The pickle interpreter in plain Python, to compare the C one with."""

from __future__ import annotations

import struct
from collections.abc import Callable, Mapping
from typing import Any

from neuronpar import dtypes
from neuronpar.formats import limits
from neuronpar.formats.limits import Malformed
from neuronpar.formats.pickles import bounds
from neuronpar.formats.pickles.values import ENCODE, ORDERED_DICT, PERSISTENT, SIZE, Global, Record

Builder = Callable[[tuple[Any, ...]], object]

_U16 = struct.Struct("<H").unpack_from
_U32 = struct.Struct("<I").unpack_from
_I32 = struct.Struct("<i").unpack_from
_F64 = struct.Struct(">d").unpack_from
_INTEGER_BYTES = 1024
_NAME_LENGTH = 1024


def _text(raw: bytes) -> str:
    return raw.decode("utf-8", "surrogatepass")


def _integer(raw: bytes) -> int:
    if len(raw) > _INTEGER_BYTES:
        raise Malformed(f"an integer has {len(raw)} bytes, and the limit is {_INTEGER_BYTES}")
    return int.from_bytes(raw, "little", signed=True)


# Opcodes that are followed by a length and that many bytes: the width of the length, and their meaning.
_COUNTED: dict[int, tuple[int, Callable[[bytes], object]]] = {
    0x8C: (1, _text),  # SHORT_BINUNICODE
    0x8D: (8, _text),  # BINUNICODE8
    0x55: (1, _text),  # SHORT_BINSTRING
    0x54: (4, _text),  # BINSTRING
    0x43: (1, bytes),  # SHORT_BINBYTES
    0x42: (4, bytes),  # BINBYTES
    0x8E: (8, bytes),  # BINBYTES8
    0x96: (8, bytes),  # BYTEARRAY8
    0x8A: (1, _integer),  # LONG1
    0x8B: (4, _integer),  # LONG4
}
_CONSTANTS = {0x4E: None, 0x88: True, 0x89: False}  # NONE, NEWTRUE, NEWFALSE


def first(data: bytes, builders: Mapping[Global, Builder] | None = None) -> tuple[Any, int]:
    """The unbounded value and the length of the pickle that `data` starts with. Raises `Malformed`."""
    machine = _Machine(len(data), builders or {})
    return machine.run(data), machine.end


def check_key(key: object) -> int:
    """Returns the number of values in a key, which is what hashing it costs.

    Hashing a tuple recurses in C with no guard, and huge integers can be made to collide.
    """
    weight = count = 0
    todo = [(key, 0)]
    while todo:
        value, depth = todo.pop()
        count += 1
        if isinstance(value, (str, bytes, tuple, frozenset)):
            weight += len(value)
        if weight > limits.KEY_WEIGHT or (type(value) is int and value.bit_length() > 64):
            raise Malformed("a key of a dict or set is too large")
        if isinstance(value, (tuple, frozenset)):
            if depth == limits.NESTING:
                raise Malformed(bounds.TOO_DEEP)
            todo += [(item, depth + 1) for item in value]
    return count


class _Machine:
    def __init__(self, size: int, builders: Mapping[Global, Builder]) -> None:
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.credit = 2 * size  # elements that builders may copy: each is in the pickle, and is used once
        self.builders = builders
        self.end = 0

    def run(self, data: bytes) -> Any:
        stack, marks = self.stack, self.marks
        push, pop = stack.append, stack.pop
        memo: dict[int, Any] = {}
        at = 0
        try:
            while True:
                op = data[at]
                at += 1
                if op == 0x94:  # MEMOIZE
                    memo[len(memo)] = stack[-1]
                elif op == 0x68:  # BINGET
                    push(memo[data[at]])
                    at += 1
                elif op == 0x6A:  # LONG_BINGET
                    push(memo[_U32(data, at)[0]])
                    at += 4
                elif op == 0x4B:  # BININT1
                    push(data[at])
                    at += 1
                elif op == 0x72:  # LONG_BINPUT
                    memo[_U32(data, at)[0]] = stack[-1]
                    at += 4
                elif op == 0x28:  # MARK
                    marks.append(len(stack))
                    if len(marks) > limits.NESTING:
                        raise Malformed(bounds.TOO_DEEP)
                elif op == 0x29:  # EMPTY_TUPLE
                    push(())
                elif op == 0x81 or op == 0x52:  # NEWOBJ, REDUCE
                    args = pop()
                    stack[-1] = self.call(stack[-1], args)
                elif op == 0x7D:  # EMPTY_DICT
                    push({})
                elif op == 0x75:  # SETITEMS
                    mark = marks.pop() or len(stack) + 1  # a mark with nothing below it must fail
                    self.set_items(stack[mark - 1], stack[mark:])
                    del stack[mark:]
                elif op == 0x62:  # BUILD
                    state = pop()
                    if isinstance(stack[-1], Record):
                        stack[-1].state = state
                    elif type(stack[-1]) is not dict:  # a state dict's `_metadata` attribute is dropped
                        raise Malformed(f"it sets the state of a {type(stack[-1]).__name__}")
                elif op == 0x4D:  # BININT2
                    push(_U16(data, at)[0])
                    at += 2
                elif op == 0x4A:  # BININT
                    push(_I32(data, at)[0])
                    at += 4
                elif op in _CONSTANTS:
                    push(_CONSTANTS[op])
                elif op == 0x85:  # TUPLE1
                    stack[-1] = (stack[-1],)
                elif op == 0x86:  # TUPLE2
                    stack[-2:] = ((stack[-2], stack[-1]),)
                elif op == 0x87:  # TUPLE3
                    stack[-3:] = ((stack[-3], stack[-2], stack[-1]),)
                elif op == 0x71:  # BINPUT
                    memo[data[at]] = stack[-1]
                    at += 1
                elif op == 0x58:  # BINUNICODE; a slice that falls short fails at the next opcode
                    end = at + 4 + _U32(data, at)[0]
                    push(_text(data[at + 4 : end]))
                    at = end
                elif op == 0x74:  # TUPLE
                    push(tuple(self.pop_marked()))
                elif op == 0x30:  # POP
                    pop()
                elif op == 0x2E:  # STOP
                    self.end = at
                    return pop()
                else:
                    at = self.step(op, data, at)
        except (IndexError, KeyError, TypeError, ValueError, struct.error):
            # Too few bytes or operands, an unset memo, an unhashable key, bad UTF-8.
            raise Malformed(f"it is damaged or cut short near byte {min(at, len(data))}") from None

    def step(self, op: int, data: bytes, at: int) -> int:
        """Runs one of the rarer opcodes, and returns the position of the next."""
        stack = self.stack
        if op in _COUNTED:
            width, convert = _COUNTED[op]
            start = at + width
            at = start + int.from_bytes(data[at:start], "little")
            if at > len(data):
                raise IndexError
            stack.append(convert(data[start:at]))
        elif op == 0x51:  # BINPERSID
            stack[-1] = self.call(PERSISTENT, (stack[-1],))
        elif op == 0x5D:  # EMPTY_LIST
            stack.append([])
        elif op in (0x61, 0x65, 0x90):  # APPEND, APPENDS, ADDITEMS
            items = [stack.pop()] if op == 0x61 else self.pop_marked()
            self.add_items(stack[-1], items)
        elif op == 0x73:  # SETITEM
            value, key = stack.pop(), stack.pop()
            self.set_items(stack[-1], [key, value])
        elif op == 0x63:  # GLOBAL
            middle = data.index(b"\n", at)
            end = data.index(b"\n", middle + 1)
            stack.append(_find(_text(data[at:middle]), _text(data[middle + 1 : end])))
            at = end + 1
        elif op == 0x93:  # STACK_GLOBAL
            name = stack.pop()
            stack[-1] = _find(stack[-1], name)
        elif op == 0x47:  # BINFLOAT
            stack.append(_F64(data, at)[0])
            at += 8
        elif op == 0x80:  # PROTO
            if data[at] > 5:
                raise Malformed(f"its protocol is {data[at]}, and the newest known is 5")
            at += 1
        elif op == 0x95:  # FRAME
            at += 8
        elif op == 0x8F:  # EMPTY_SET
            stack.append(set())
        elif op == 0x91:  # FROZENSET
            stack.append(frozenset(self.members((self.pop_marked(),))))
        elif op == 0x92:  # NEWOBJ_EX
            keywords, args = stack.pop(), stack.pop()
            stack[-1] = self.call(stack[-1], (args, keywords))
        elif op == 0x31:  # POP_MARK
            self.pop_marked()
        else:
            raise Malformed(f"byte {at - 1} is {op:#04x}, not a supported opcode of protocols 2 to 5")
        return at

    def pop_marked(self) -> list[Any]:
        mark = self.marks.pop()
        items = self.stack[mark:]
        del self.stack[mark:]
        return items

    def call(self, kind: object, args: object) -> object:
        if type(args) is not tuple:
            raise Malformed(f"it passes a {type(args).__name__} as the arguments of a call")
        if type(kind) is Global:
            if kind in _PLAIN:
                return _PLAIN[kind](self, args)
            builder = self.builders.get(kind)
            return Record(kind, args) if builder is None else builder(args)
        if isinstance(kind, Record):  # a method or a nested class, fetched by getattr
            return Record(Global("operator", "call"), (kind, args))
        raise Malformed(f"it calls a {type(kind).__name__}")

    def set_items(self, target: object, items: list[Any]) -> None:
        if type(target) is not dict:
            self.add_items(target, list(zip(items[::2], items[1::2], strict=True)), pairs=True)
            return
        if len(items) % 2:
            raise Malformed("a key of a dict has no value")
        values = iter(items)
        for key in values:
            if (type(key) is not str or len(key) >= limits.KEY_WEIGHT) and type(key) is not Record:
                self.check_key(key)
            target[key] = next(values)

    def add_items(self, target: object, items: list[Any], pairs: bool = False) -> None:
        if isinstance(target, Record):
            if target.items is None:
                target.items = []
            target.items += items
        elif type(target) is list and not pairs:
            target += items
        elif type(target) is set and not pairs:
            target.update(self.members((items,)))
        else:
            raise Malformed(f"it adds items to a {type(target).__name__}")

    def spend(self, count: int) -> None:
        self.credit -= count
        if self.credit < -(1 << 20):
            raise Malformed("it repeats its parts too often")

    def check_key(self, key: object) -> None:
        self.spend(check_key(key))

    def only_list(self, args: tuple[Any, ...]) -> Any:
        items = args[0] if args else ()
        if len(args) > 1 or type(items) not in (list, tuple):
            raise Malformed("it builds a container from something other than a list")
        self.spend(len(items))
        return items

    def members(self, args: tuple[Any, ...]) -> Any:
        items = self.only_list(args)
        for item in items:
            self.check_key(item)
        return items

    def build_dict(self, args: tuple[Any, ...]) -> dict[Any, Any]:
        result: dict[Any, Any] = {}
        for pair in self.only_list(args):
            if type(pair) not in (list, tuple) or len(pair) != 2:
                raise ValueError
            self.set_items(result, list(pair))
        return result

    def build_bytes(self, args: tuple[Any, ...]) -> bytes:
        if not args:
            return b""
        if type(args[0]) is not str or args[1:] != ("latin1",):
            raise Malformed("it builds bytes from something other than Latin-1 text")
        self.spend(len(args[0]))
        return args[0].encode("latin1")


_PLAIN: dict[Global, Callable[[_Machine, tuple[Any, ...]], object]] = {
    ORDERED_DICT: _Machine.build_dict,
    SIZE: lambda machine, args: tuple(machine.only_list(args)),
    ENCODE: _Machine.build_bytes,
}
for _module in ("builtins", "__builtin__"):
    _PLAIN[Global(_module, "set")] = lambda machine, args: set(machine.members(args))
    _PLAIN[Global(_module, "frozenset")] = lambda machine, args: frozenset(machine.members(args))
    _PLAIN[Global(_module, "bytes")] = _Machine.build_bytes


def _find(module: object, name: object) -> Global | dtypes.DType:
    if type(module) is not str or type(name) is not str or len(module) + len(name) > _NAME_LENGTH:
        raise Malformed("it names a class by something other than a short text")
    if module == "torch" and name in dtypes.BY_NAME:
        return dtypes.BY_NAME[name]
    return Global(module, name)
