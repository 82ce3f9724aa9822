"""The exceptions of our own. Wrong arguments raise TypeError or ValueError instead."""

import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

MOST_COUNT = 2**31 - 1
_LONGEST_NAME = 1000
_LONGEST_MESSAGE = 50_000


def _cut(text: str, longest: int) -> str:
    if len(text) <= longest:
        return text
    return f"{text[: longest // 5]}[... {len(text):,} characters in all ...]{text[-longest // 10 :]}"


def printable(text: str) -> str:
    """Escapes what a terminal would act on and cuts endless words short, as names come from untrusted files."""
    text = re.sub(r"\S+", lambda word: _cut(word[0], _LONGEST_NAME), text) if text[_LONGEST_NAME:] else text
    text = "\n".join(_cut(line, _LONGEST_MESSAGE) for line in text.split("\n"))
    return "".join(c if c.isprintable() or c == "\n" else c.encode("unicode_escape").decode() for c in text)


def plain(name: str) -> str:
    """`printable` for one name, which must not start a new line either."""
    if name.isprintable() and len(name) <= _LONGEST_NAME:
        return name
    return printable(_cut(name, _LONGEST_NAME)).replace("\n", "\\n")


def quoted(word: str) -> str:
    """A word of a command that a message suggests."""
    import shlex

    return shlex.quote(plain(word))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listing(names: Iterable[object], most: int = 8) -> str:
    """Joins names for a message, cutting a long list short."""
    items = list(names)
    rest = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(plain(str(name)) for name in items[:most]) + rest


class NeuronparError(Exception):
    """The base of `CheckpointError`, `LayoutError`, `OutputError` and `SyncError`."""

    def __str__(self) -> str:
        return printable(_cut(super().__str__(), _LONGEST_MESSAGE))


class CheckpointError(NeuronparError):
    """A checkpoint or its config is missing, damaged, inconsistent or of an unsupported kind."""


class ReadFailure(CheckpointError):
    """The system failed to read a file, which says nothing of what the file holds."""


class Incomplete(CheckpointError):
    """A checkpoint lacks tensors that its config calls for."""

    names: Sequence[str] = ()  # as they would be stored, if they are known


class Inconsistent(CheckpointError):
    """A source contradicts itself, so nothing that was written from it is worth keeping."""


class Changed(Inconsistent):
    """A file is no longer the one that was opened."""


class NoState(CheckpointError):
    """An optimizer's state cannot be carried, though the weights can."""

    def __str__(self) -> str:
        return f"{super().__str__()}. The weights alone can still be read, without --optimizer (optimizer= in Python)"


class LayoutError(NeuronparError, ValueError):
    """A model cannot be held in the layout that was asked for.

    The message lists the sizes that would work, or says how to add a table for the architecture.
    """


class NoTable(CheckpointError, LayoutError):
    """A layout places tensors by their roles, and nothing says what those are."""


class NoConfig(NoTable):
    """The checkpoint does not say which model it holds."""


class NoAdapterConfig(NoConfig):
    """The checkpoint has LoRA factors, and does not say how they apply."""


class OutputError(NeuronparError):
    """The destination exists already, is full or cannot be written."""


class SyncError(NeuronparError):
    """Work shared between ranks did not finish on all of them, because one failed, died or disagreed."""


class CheckpointWarning(UserWarning):
    """A job went ahead, but its result may not be what the caller expects."""


@contextmanager
def if_usable(*others: type[Exception]) -> Iterator[None]:
    """Passes over a file that is missing or makes no sense, but not over one that could not be read."""
    passed_over: tuple[type[Exception], ...] = (CheckpointError, *others)
    try:
        yield
    except ReadFailure:
        raise
    except passed_over:
        pass


def warn(messages: Iterable[str]) -> None:
    """Raises a report's warnings as Python warnings, on behalf of the job's caller."""
    for message in messages:
        warnings.warn(printable(_cut(message, _LONGEST_MESSAGE)), CheckpointWarning, stacklevel=3)


def overflow_warning(names: Iterable[str], dtype: object = None) -> list[str]:
    listed = listing(dict.fromkeys(names))
    what = f"finite values became infinite as {dtype}" if dtype else "the cast made finite values infinite"
    return [f"overflow: {what} in {listed}"] if listed else []


def require_count(name: str, value: object, least: int = 1) -> None:
    if type(value) is not int:
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if abs(value) > MOST_COUNT:  # not printed, as it may have any number of digits
        raise LayoutError(f"{name} must be from {least} to {MOST_COUNT:,}")
    if value < least:
        raise LayoutError(f"{name} must be at least {least}, not {value}")


def require_choice(name: str, value: object, allowed: Sequence[object]) -> None:
    if value not in allowed:
        raise LayoutError(f"{name} must be one of {', '.join(map(repr, allowed))}, not {value!r}")
