"""Reading a pickle as plain values and inert records. The interpreter is csrc/core/pickle.c.

The standard unpickler, even with `find_class` overridden, allocates whatever a memo index or a length
prefix asks for and hashes keys of any depth.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from neuronpar import _core, dtypes
from neuronpar.errors import CheckpointError
from neuronpar.formats import impostors, limits
from neuronpar.formats.limits import Malformed
from neuronpar.formats.pickles import bounds
from neuronpar.formats.pickles.values import PERSISTENT, Global, Record

# It returns its first argument, a record, or a value that is cheap to hash and is never changed.
Builder = Callable[[tuple[Any, ...]], object]

_PROTOCOL = b"\x80"  # the first opcode, from protocol 2 on
_EXPANSION = 64  # how much larger than its pickle a value may be, with shared parts written out


def loads(data: bytes, name: str, builders: Mapping[Global, Builder] | None = None) -> Any:
    """The value of a pickle. `name` is for messages.

    `builders` turn the arguments of known calls into values, or raise `Malformed`.
    """
    try:
        value, _ = first(data, builders)
        bounds.check_graph(value, _EXPANSION * len(data) + (1 << 20))
    except (Malformed, MemoryError) as error:
        problem = limits.reason(error)  # the message is built once the half-made value is freed
    else:
        return value
    raise refusal(data, name, problem)


def refusal(data: bytes, name: str, problem: str) -> CheckpointError:
    impostors.refuse(name, data)
    if "opcode of protocols" in problem and not data.startswith(_PROTOCOL):
        problem += (
            ". If it was saved with pickle_protocol=0 or 1, load it with torch and save it with the default"
        )
    return CheckpointError(f"{name} has a pickle that cannot be read: {problem}")


def first(data: bytes, builders: Mapping[Global, Builder] | None = None) -> tuple[Any, int]:
    """The unbounded value and the length of the pickle that `data` starts with. Raises `Malformed`."""
    known = builders or {}

    def call(kind: object, args: tuple[Any, ...]) -> object:
        kind = PERSISTENT if kind is None else kind
        if type(kind) is Global:
            builder = known.get(kind)
            return Record(kind, args) if builder is None else builder(args)
        if isinstance(kind, Record):  # a method or a nested class, fetched by getattr
            return Record(Global("operator", "call"), (kind, args))
        raise Malformed(f"it calls a {type(kind).__name__}")

    problem, value, length = _core.load_pickle(data, find, call, Record)
    if problem:
        raise Malformed(problem)
    return value, length


def find(module: str, name: str) -> Global | dtypes.DType:
    return dtypes.BY_NAME[name] if module == "torch" and name in dtypes.BY_NAME else Global(module, name)
