"""The form in which a replacement is announced to `patch()`."""

from typing import NamedTuple


class Target(NamedTuple):
    module: str  # upstream's
    ours: str  # the module under neuronpar.compat that has the same names
    names: tuple[str, ...]  # classes, functions, or `Class.method` for a method of a class that stays
    whole: bool = False  # the module offers nothing else, so ours can stand for it if it fails to import
    # The names are class methods, and ours are functions that take the original first, and then the class.
    wraps: bool = False


# Its targets hand each other their instances, so they are swapped together or not at all.
Generation = tuple[Target, ...]
# The generations of one part of upstream, oldest first. The first that fits what is installed is swapped in.
Subject = tuple[Generation, ...]
