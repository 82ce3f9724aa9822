"""`patch()`: swaps the drop-in classes into the upstream packages, before or after their import."""

import logging
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType
from typing import Any

from neuronpar.compat import contracts
from neuronpar.compat.rebinding import Rebinding
from neuronpar.compat.sources import source_file
from neuronpar.compat.targets import SETS, Target

logger = logging.getLogger(__name__)


def patch() -> "Patch":
    """Swaps neuronpar's classes and functions into optimum-neuron, optimum.fx and Pai's converter.

    What is imported already is swapped now, wherever it has been bound, and the rest as it is imported.
    A second call returns the same report.
    """
    active = next((finder for finder in sys.meta_path if isinstance(finder, Patch)), None)
    if active is None:
        active = Patch()
        sys.meta_path.insert(0, active)
    for targets in SETS:
        active._consider(targets)
    return active


class Patch:
    """The report of `patch()`, and the import hook that keeps it true. Also a context manager."""

    def __init__(self) -> None:
        self.swapped: list[str] = []  # full upstream names that are ours now, or will be once imported
        self.left: dict[str, str] = {}  # the other upstream names that were found, and why
        self.supplied: dict[str, str] = {}  # modules that ours stand for, and how their own import failed
        self._replacements: dict[str, dict[str, Any]] = {}  # by module and name
        self._considered: set[tuple[Target, ...]] = set()
        self._rebindings: list[Rebinding] = []

    def undo(self) -> None:
        """Restores the originals. A supplied module has none, and is forgotten."""
        if self in sys.meta_path:
            sys.meta_path.remove(self)
        while self._rebindings:
            self._rebindings.pop().undo()
        for name in self.supplied:
            sys.modules.pop(name, None)
            parent, _, child = name.rpartition(".")
            getattr(sys.modules.get(parent), "__dict__", {}).pop(child, None)
        for record in (self.swapped, self.left, self.supplied, self._replacements):
            record.clear()

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()

    def __repr__(self) -> str:
        lines = [f"swapped {name}" for name in self.swapped]
        lines += [f"supplied {name}: its import failed with {why}" for name, why in self.supplied.items()]
        lines += [f"left {name}: {why}" for name, why in self.left.items()]
        return "\n".join(lines) or "nothing is swapped"

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        for targets in SETS:
            for wanted in targets:
                if wanted.module == name:
                    self._consider(targets)  # its folder may have joined sys.path since patch()
                    if name in self._replacements:
                        return self._watched_spec(wanted, path)
        return None

    def _watched_spec(self, target: Target, path: Sequence[str] | None) -> ModuleSpec | None:
        for finder in sys.meta_path:
            spec = (
                finder is not self and hasattr(finder, "find_spec") and finder.find_spec(target.module, path)
            )
            if spec and spec.origin:
                spec.loader = _SwappingLoader(self, target, spec.origin)
                return spec
        return None

    def _consider(self, targets: tuple[Target, ...]) -> None:
        """Decides a set's fate, once any of it is installed, and swaps what is imported already."""
        if targets in self._considered:
            return
        found: list[tuple[Target, str, contracts.Definition]] = []
        for target in targets:
            try:
                path = source_file(target.module)
                defined = contracts.definitions(path.read_bytes()) if path else {}
            except (OSError, SyntaxError, ValueError) as error:
                self.left[target.module] = (
                    f"its source cannot be read, so nothing that uses it is swapped: {error}"
                )
                return
            found += [(target, name, defined[name]) for name in target.names if name in defined]
        if not found:
            return
        self._considered.add(targets)

        faults = {name: fault for target, name, theirs in found if (fault := _fault(target, name, theirs))}
        if faults:
            first = next(iter(faults))
            logger.warning("neuronpar.patch() leaves %s and what goes with it: %s", first, faults[first])
            for target, name, _ in found:
                self.left[f"{target.module}.{name}"] = faults.get(name, f"it works together with {first}")
            return
        for target, name, _ in found:
            self._replacements.setdefault(target.module, {})[name] = _ours(target, name)
            self.swapped.append(f"{target.module}.{name}")
        for target in targets:
            if target.module in self._replacements and target.module in sys.modules:
                self._swap(sys.modules[target.module])

    def _swap(self, module: ModuleType) -> None:
        pairs = [(getattr(module, name), ours) for name, ours in self._replacements[module.__name__].items()]
        self._rebindings.append(Rebinding(module.__name__.partition(".")[0], pairs))

    def _supply(self, module: ModuleType, error: Exception) -> None:
        vars(module).update(self._replacements[module.__name__])
        self.supplied[module.__name__] = f"{type(error).__name__}: {error}"


class _SwappingLoader(SourceFileLoader):
    """Swaps a module's names before its importer can bind them."""

    def __init__(self, owner: Patch, target: Target, path: str) -> None:
        super().__init__(target.module, path)
        self._owner, self._target = owner, target

    def exec_module(self, module: ModuleType) -> None:
        try:
            super().exec_module(module)
        except Exception as error:
            if not self._target.whole:
                raise
            self._owner._supply(module, error)
        else:
            self._owner._swap(module)


def _ours(target: Target, name: str) -> Any:
    return getattr(import_module(f"neuronpar.compat.{target.ours}"), name)


def _fault(target: Target, name: str, theirs: contracts.Definition) -> str | None:
    try:
        difference = contracts.difference(theirs, _ours(target, name))
    except ImportError as error:
        return f"its replacement cannot be imported ({error})"
    return difference and f"the installed one {difference}"
