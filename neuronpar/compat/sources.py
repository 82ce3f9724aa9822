"""Finds installed packages' files without importing them: several of the upstream ones do not import."""

import sys
from importlib.util import find_spec
from pathlib import Path


def is_installed(package: str) -> bool:
    if package in sys.modules:
        return sys.modules[package] is not None
    return find_spec(package) is not None


def locations(package: str) -> list[Path]:
    """The folders of a package. optimum is a namespace that several distributions add to."""
    parent, _, name = package.rpartition(".")
    if package in sys.modules:
        return [Path(folder) for folder in getattr(sys.modules[package], "__path__", ())]
    if parent:
        return [folder / name for folder in locations(parent) if (folder / name).is_dir()]
    spec = find_spec(package)
    return [Path(folder) for folder in (spec and spec.submodule_search_locations) or ()]


def source_file(module: str) -> Path | None:
    """The source of a module that lies inside a package."""
    if loaded := getattr(sys.modules.get(module), "__file__", None):
        return Path(loaded)
    parent, _, name = module.rpartition(".")
    return next((path for folder in locations(parent) if (path := folder / f"{name}.py").is_file()), None)
