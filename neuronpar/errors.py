"""The exceptions of our own. Wrong arguments raise TypeError or ValueError instead."""

from collections.abc import Iterable


def printable(text: str) -> str:
    """Escapes what a terminal would act on, since names in messages come from untrusted files."""
    return "".join(c if c.isprintable() or c == "\n" else c.encode("unicode_escape").decode() for c in text)


def plain(name: str) -> str:
    """`printable` for one name, which must not start a new line either."""
    return printable(name).replace("\n", "\\n")


def listing(names: Iterable[object], most: int = 8) -> str:
    """Joins names for a message, cutting a long list short."""
    items = [plain(str(name)) for name in names]
    rest = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(items[:most]) + rest


class NeuronparError(Exception):
    """The base of every error below."""

    def __str__(self) -> str:
        return printable(super().__str__())


class CheckpointError(NeuronparError):
    """A checkpoint or its config is missing, damaged, inconsistent or of an unsupported kind."""


class Inconsistent(CheckpointError):
    """A source contradicts itself, so nothing that was written from it is worth keeping."""


class LayoutError(NeuronparError, ValueError):
    """A model cannot be held in the layout that was asked for."""


class OutputError(NeuronparError):
    """The destination cannot be written."""


class SyncError(NeuronparError):
    """Work shared between ranks did not finish on all of them."""


class CheckpointWarning(UserWarning):
    """A job went ahead, but its result may not be what the caller expects."""
