"""`patch()`: swaps the drop-in classes into the upstream packages, before or after their import."""

import logging
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, SourceFileLoader
from inspect import getattr_static
from types import ModuleType
from typing import Any

from neuronpar.compat.patch import contracts, methods
from neuronpar.compat.patch.rebinding import Rebinding
from neuronpar.compat.patch.targets import SUBJECTS, Generation, Subject, Target
from neuronpar.compat.sources import source_file

logger = logging.getLogger(__name__)


def patch() -> "Patch":
    """Swaps neuronpar's classes and functions into optimum-neuron, optimum.fx and Pai's converter.

    What is imported already is swapped now, wherever it has been bound, and the rest as it is imported.

    It returns a report, and a second call returns the same one. The report's `swapped` lists the upstream
    names that are neuronpar's now, `left` has the other names with the reason for each, and `supplied` has
    the modules that neuronpar stands in for. Its `undo()` restores the originals, as does leaving it as a
    context manager.

    >>> with npar.patch() as report:
    ...     reasons = dict(report.left)
    >>> report.swapped
    []
    """
    active = next((finder for finder in sys.meta_path if isinstance(finder, Patch)), None)
    if active is None:
        active = Patch()
        sys.meta_path.insert(0, active)
    for subject in SUBJECTS:
        active._consider(subject)
    return active


class Patch:
    """The report of `patch()`, and the import hook that keeps it true. Also a context manager."""

    def __init__(self) -> None:
        self.swapped: list[str] = []  # full upstream names that are ours now, or will be once imported
        self.left: dict[str, str] = {}  # the other upstream names that were found, and why
        self.supplied: dict[str, str] = {}  # modules that ours stand for, and how their own import failed
        self._replacements: dict[str, dict[str, Any]] = {}  # by module and name
        self._chosen: dict[Subject, Generation] = {}  # empty where none fits
        self._rebindings: list[Rebinding | methods.MethodSwap] = []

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
        for subject in SUBJECTS:
            if any(wanted.module == name for generation in subject for wanted in generation):
                self._consider(subject)  # its folder may have joined sys.path since patch()
                for wanted in self._chosen.get(subject, ()):
                    if wanted.module == name and name in self._replacements:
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

    def _consider(self, subject: Subject) -> None:
        """Decides a subject's fate, once any of it is installed, and swaps what is imported already."""
        if subject in self._chosen:
            return
        defined = {}
        for module in dict.fromkeys(target.module for generation in subject for target in generation):
            try:
                path = source_file(module)
                defined[module] = (
                    methods.with_methods(contracts.definitions(path.read_bytes())) if path else {}
                )
            except (OSError, SyntaxError, ValueError) as error:
                self.left[module] = f"its source cannot be read, so nothing that uses it is swapped: {error}"
                return
        trials = []
        for generation in subject:
            found = [(one, name) for one in generation for name in one.names if name in defined[one.module]]
            if not found:
                continue
            faults = {name: _fault(one, name, defined[one.module][name]) for one, name in found}
            if not any(faults.values()):
                self._adopt(subject, generation, found)
                return
            trials.append((found, {name: fault for name, fault in faults.items() if fault}))
        if trials:
            self._chosen[subject] = ()
            # The nearest miss says most, and of several that is the newest generation's.
            self._leave(*min(reversed(trials), key=lambda trial: len(trial[1])))

    def _adopt(self, subject: Subject, generation: Generation, found: Sequence[tuple[Target, str]]) -> None:
        self._chosen[subject] = generation
        for target, name in found:
            self._replacements.setdefault(target.module, {})[name] = _ours(target, name)
            self.swapped.append(f"{target.module}.{name}")
        for module in dict.fromkeys(target.module for target, _ in found):
            if module in sys.modules:
                self._swap(sys.modules[module])

    def _leave(self, found: Sequence[tuple[Target, str]], faults: dict[str, str]) -> None:
        first = next(iter(faults))
        logger.warning("neuronpar.patch() leaves %s and what goes with it: %s", first, faults[first])
        for target, name in found:
            self.left[f"{target.module}.{name}"] = faults.get(name, f"it works together with {first}")

    def _swap(self, module: ModuleType) -> None:
        pairs = []
        for name, ours in self._replacements[module.__name__].items():
            owner, _, method = name.partition(".")
            if method:
                self._rebindings.append(methods.MethodSwap(getattr(module, owner), method, ours))
            else:
                pairs.append((getattr(module, name), ours))
        if pairs:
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
    module = import_module(f"neuronpar.compat.{target.ours}")
    owner, _, method = name.partition(".")
    if target.wraps:
        return methods.Wrapper(getattr(module, method))
    return getattr_static(getattr(module, owner), method) if method else getattr(module, name)


def _fault(target: Target, name: str, theirs: contracts.Definition) -> str | None:
    compare = methods.difference if "." in name else contracts.difference
    try:
        difference = compare(theirs, _ours(target, name))
    except ImportError as error:
        return f"its replacement cannot be imported ({error})"
    return difference and f"the installed one {difference}"
