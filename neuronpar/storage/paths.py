"""Arithmetic on paths and URLs. Nothing here touches a file."""

from __future__ import annotations

import os

from neuronpar.errors import CheckpointError, plain


def is_remote(path: str) -> bool:
    scheme, found, _ = path.partition("://")
    return bool(found and scheme) and "/" not in scheme


def parent(path: str) -> str:
    """The folder that holds `path`. A root is its own parent."""
    if is_remote(path):
        scheme, _, rest = path.partition("://")
        return f"{scheme}://{os.path.dirname(rest.rstrip('/')) or rest.rstrip('/')}"
    head, tail = os.path.split(path.rstrip("/") or path)
    if tail in (".", ".."):
        return os.path.dirname(os.path.abspath(path))
    return head or "."


def basename(path: str) -> str:
    name = os.path.basename(path.rstrip("/"))
    if name in (".", "..") and not is_remote(path):
        return os.path.basename(os.path.abspath(path))
    return name


def inside(folder: str, name: object) -> str:
    """The path of a file that an index or metadata names, which must lie in `folder`.

    Only the name is judged: links that the folder holds, as in the Hub's cache, are the user's own.
    """
    if not isinstance(name, str):
        raise CheckpointError(f"{folder}: the checkpoint gives a {type(name).__name__} as a file name")
    parts = [part for part in name.split("/") if part != "."]
    # fsspec reads "::" as a chain of URLs, and some of its file systems take a backslash for a slash.
    if not parts or "" in parts or ".." in parts or "::" in name or "\\" in name or _has_controls(name):
        raise CheckpointError(
            f"{folder}: the checkpoint names the file '{plain(name[:300])}', "
            "which is not a plain name inside its own folder"
        )
    return os.path.join(folder, *parts)


def _has_controls(name: str) -> bool:
    return not name.isprintable() and any(c < " " or "\ud800" <= c <= "\udfff" for c in name)
