"""Turning a Hub id into a local folder, or into a view of one whose files are read by range."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from neuronpar import storage
from neuronpar.errors import CheckpointError, ReadFailure, listing
from neuronpar.storage import hub_files
from neuronpar.storage.hub_view import Repository

_HUB_ID = re.compile(
    r"(?P<repo>(?P<owner>\w[\w.-]*)/\w[\w.-]*)(?P<folder>(/\w[\w.-]*)*)(@(?P<revision>[\w./-]+))?", re.ASCII
)
_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN to a token that may read it"
# By the name of the client's error, since its releases keep those in different modules.
_REASONS = {
    "GatedRepoError": f"the repository is gated. Ask for access on its page, and {_LOG_IN}",
    "RevisionNotFoundError": "the repository has no such revision. After @ comes a branch, a tag or a commit",
    "RepositoryNotFoundError": f"there is no such repository, or it is private. Check the name, or {_LOG_IN}",
    "OfflineModeIsEnabled": "the files that are needed are not in the cache, and HF_HUB_OFFLINE forbids a download",
}
_MOST_VIEWED = 2000  # weight files. Each header costs a request, as a download does


class _Id(NamedTuple):
    text: str
    repo: str
    folder: str
    revision: str | None

    @contextmanager
    def explained(self, failure: type[CheckpointError] = CheckpointError) -> Iterator[None]:
        try:
            yield
        except CheckpointError:
            raise
        except ImportError:
            raise failure(
                f"{self.text}: no such file or folder. If it is a Hub id, install huggingface_hub to download it"
            ) from None
        except Exception as error:  # the client's errors share no base across its versions
            raise failure(
                f"{self.text}: no such file or folder. It was also tried as a Hub id, but {_reason(error)}"
            ) from error

    def sizes(self) -> dict[str, int]:
        from huggingface_hub import HfApi

        tree = HfApi().list_repo_tree(self.repo, revision=self.revision, recursive=True)
        return {entry.path: entry.size for entry in tree if hasattr(entry, "size")}

    def download(self, names: Collection[str], among: Collection[str], shown: bool = True) -> str:
        from huggingface_hub import snapshot_download

        patterns, bar = hub_files.patterns(names, among), None if shown else _hidden_bar()
        root = snapshot_download(self.repo, revision=self.revision, allow_patterns=patterns, tqdm_class=bar)
        return os.path.normpath(os.path.join(root, self.folder))


def _hidden_bar() -> Any:
    from huggingface_hub.utils import tqdm

    class Hidden(tqdm):  # type: ignore[misc]
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})

    return Hidden


def _parsed(path: str) -> _Id | None:
    match = _HUB_ID.fullmatch(path)
    if match is None or os.path.exists(match["owner"]):
        return None
    return _Id(path, match["repo"], match["folder"].lstrip("/"), match["revision"])


def resolve(source: str | os.PathLike[str], weights: bool = True) -> str:
    """A path or URL that exists is returned as it is; `owner/name[/folder][@revision]` is downloaded."""
    path = os.fspath(source)
    if storage.exists(path):
        return path if storage.is_remote(path) else os.path.abspath(path)
    if (given := _parsed(path)) is None:
        raise CheckpointError(f"{path}: no such file or folder")
    with given.explained():
        return _fetch(given, weights)


class View:
    """A checkpoint on the Hub. `path` has the files that `resolve` would download."""

    def __init__(self, given: _Id, sizes: Mapping[str, int], names: Collection[str]) -> None:
        self._id, self._sizes, self._names = given, sizes, names
        shown = {name: sizes[name] for name in names}
        self._repository = Repository(given.repo, given.revision, shown, lambda: given.explained(ReadFailure))
        self.path = posixpath.join(self._repository.root, given.folder).rstrip("/")

    def download(self, used: Collection[str]) -> str:
        """Fetches the files that were opened, those at the paths `used`, and all that hold no weights."""
        root = self._repository.root + "/"
        needed = self._repository.opened | {path.removeprefix(root) for path in used}
        with self._id.explained():
            names = [name for name in self._names if name in needed or not hub_files.is_weights(name)]
            return self._id.download(names, self._sizes)


def view(source: str | os.PathLike[str]) -> View | None:
    """None unless it is a Hub id that can be listed, and whose weights are few files and not all in the cache."""
    if (given := _parsed(os.fspath(source))) is None:
        return None
    with suppress(CheckpointError), given.explained():  # `resolve` then says why, or takes what the cache has
        from huggingface_hub import try_to_load_from_cache

        names = _chosen(given.repo, given.folder, sizes := given.sizes(), weights=True)
        weights = list(filter(hub_files.is_weights, names))
        cached = (try_to_load_from_cache(given.repo, name, revision=given.revision) for name in weights)
        if len(weights) <= _MOST_VIEWED and not all(isinstance(one, str) for one in cached):
            return View(given, sizes, names)
    return None


def _fetch(given: _Id, weights: bool) -> str:
    from huggingface_hub import snapshot_download

    try:
        sizes = given.sizes()
    except Exception as error:
        # As transformers does, take what the cache has. Asking for no file keeps the client from wanting all.
        try:
            root = snapshot_download(
                given.repo, revision=given.revision, local_files_only=True, allow_patterns=[]
            )
        except OSError:
            raise error from None
        found = storage.walk(folder := os.path.normpath(os.path.join(root, given.folder)))
        if not (hub_files.has_own_weights(found) if weights else found):
            raise
        return folder
    return given.download(_chosen(given.repo, given.folder, sizes, weights), sizes, shown=weights)


def _chosen(repo: str, folder: str, sizes: Mapping[str, int], weights: bool) -> list[str]:
    prefix = folder and folder + "/"
    inside = {name.removeprefix(prefix): size for name, size in sizes.items() if name.startswith(prefix)}
    names = hub_files.wanted(inside)
    if not inside or (weights and not hub_files.has_own_weights(names)):
        places = sorted({posixpath.dirname(name) for name in sizes if hub_files.is_weights(name)})
        ids = listing(f"{repo}/{place}".rstrip("/") for place in places)
        advice = f"Name a folder that has weights: {ids}" if ids else f"It has {listing(sizes)}"
        lacking = f"weights in {folder or 'its top folder'}" if inside or not folder else f"folder {folder}"
        raise CheckpointError(f"{repo} on the Hub has no {lacking}. {advice}")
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
