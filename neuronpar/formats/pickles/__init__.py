"""Pickles as data: a reader that imports and calls nothing, and a writer of the same vocabulary."""

from neuronpar.formats.pickles.reader import Builder, first, loads
from neuronpar.formats.pickles.values import PERSISTENT, Global, Record, size
from neuronpar.formats.pickles.writer import Pickler, Raw, dumps

__all__ = ["PERSISTENT", "Builder", "Global", "Pickler", "Raw", "Record", "dumps", "first", "loads", "size"]
