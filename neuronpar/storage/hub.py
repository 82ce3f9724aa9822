"""Turning a Hub id into a local folder."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Mapping

from neuronpar import storage
from neuronpar.errors import CheckpointError, listing
from neuronpar.storage import hub_files

_HUB_ID = re.compile(
    r"(?P<repo>(?P<owner>\w[\w.-]*)/\w[\w.-]*)(?P<folder>(/\w[\w.-]*)*)(@(?P<revision>[\w./-]+))?", re.ASCII
)
_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN to a token that may read it"
# By the name of the client's error, since its releases keep those in different modules.
_REASONS = {
    "GatedRepoError": f"the repository is gated. Ask for access on its page, and {_LOG_IN}",
    "RevisionNotFoundError": "the repository has no such revision. After @ comes a branch, a tag or a commit",
    "RepositoryNotFoundError": f"there is no such repository, or it is private. Check the name, or {_LOG_IN}",
    "OfflineModeIsEnabled": "it is not in the cache, and HF_HUB_OFFLINE forbids a download",
}


def resolve(source: str | os.PathLike[str], weights: bool = True) -> str:
    """A path or URL that exists is returned as it is; `owner/name[/folder][@revision]` is downloaded."""
    path = os.fspath(source)
    if storage.exists(path):
        return path if storage.is_remote(path) else os.path.abspath(path)
    match = _HUB_ID.fullmatch(path)
    if match is None or os.path.exists(match["owner"]):
        raise CheckpointError(f"{path}: no such file or folder")
    try:
        return _fetch(match["repo"], match["folder"].lstrip("/"), match["revision"], weights)
    except CheckpointError:
        raise
    except ImportError:
        raise CheckpointError(
            f"{path}: no such file or folder. If it is a Hub id, install huggingface_hub to download it"
        ) from None
    except Exception as error:  # the client's errors share no base across its versions
        raise CheckpointError(
            f"{path}: no such file or folder. It was also tried as a Hub id, but {_reason(error)}"
        ) from error


def _fetch(repo: str, folder: str, revision: str | None, weights: bool) -> str:
    from huggingface_hub import HfApi, snapshot_download

    try:
        tree = HfApi().list_repo_tree(repo, revision=revision, recursive=True)
        sizes = {entry.path: entry.size for entry in tree if hasattr(entry, "size")}
    except Exception as error:
        # As transformers does, take what the cache has. Asking for no file keeps the client from wanting all.
        try:
            root = snapshot_download(repo, revision=revision, local_files_only=True, allow_patterns=[])
        except OSError:
            raise error from None
        found = storage.walk(os.path.join(root, folder))
        if not (hub_files.has_own_weights(found) if weights else found):
            raise
    else:
        patterns = hub_files.patterns(_chosen(repo, folder, sizes, weights), sizes)
        root = snapshot_download(repo, revision=revision, allow_patterns=patterns)
    return os.path.normpath(os.path.join(root, folder))


def _chosen(repo: str, folder: str, sizes: Mapping[str, int], weights: bool) -> list[str]:
    prefix = folder and folder + "/"
    inside = {name.removeprefix(prefix): size for name, size in sizes.items() if name.startswith(prefix)}
    names = hub_files.wanted(inside)
    if not inside or (weights and not hub_files.has_own_weights(names)):
        places = sorted({posixpath.dirname(name) for name in sizes if hub_files.is_weights(name)})
        ids = listing(f"{repo}/{place}".rstrip("/") for place in places)
        advice = f"Name a folder that has some: {ids}" if ids else f"It has {listing(sizes)}"
        raise CheckpointError(f"{repo} on the Hub has no weights in {folder or 'its top folder'}. {advice}")
    if not weights:
        heavy = {name.partition("/")[0] for name in names if hub_files.is_weights(name)}
        names = [name for name in names if name.partition("/")[0] not in heavy]
    # A run keeps its config and tokenizer in the folder above its checkpoints.
    above = [name for name in sizes if folder and posixpath.dirname(name) == posixpath.dirname(folder)]
    light = [name for name in hub_files.wanted(dict.fromkeys(above, 0)) if not hub_files.is_weights(name)]
    return [*(prefix + name for name in names), *light]


def _reason(error: BaseException) -> str:
    for one in filter(None, (error, error.__cause__)):
        if known := next((_REASONS[k.__name__] for k in type(one).__mro__ if k.__name__ in _REASONS), None):
            return known
    return f"that failed with {type(error).__name__}: {' '.join(str(error).split())}"
