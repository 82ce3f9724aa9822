"""Files of a Hub repository as read-only storage, so that headers can be read with no download."""

from __future__ import annotations

import posixpath
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext

from neuronpar.errors import CheckpointError
from neuronpar.storage.local import Kind
from neuronpar.storage.ranged import RangedReader

SCHEME = "hub://"
_VIEWS: dict[str, Repository] = {}  # by root


class Repository:
    """`sizes` has the files that it shows. `explained` puts the client's errors into words."""

    def __init__(
        self,
        repo: str,
        revision: str | None,
        sizes: Mapping[str, int],
        explained: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self._repo, self._revision, self._sizes, self._explained = repo, revision, sizes, explained
        self.root = SCHEME + repo + ("@" + revision.replace("/", "%2F") if revision else "")
        self.opened: set[str] = set()
        self._folders: dict[str, set[str]] = {}
        self._ranges = True  # whether the server answers with the range that is asked for
        for name in sizes:
            while name:
                name, own = posixpath.split(name)
                self._folders.setdefault(name, set()).add(own)
        _VIEWS[self.root] = self

    def _name(self, url: str) -> str:
        return url.removeprefix(self.root).strip("/")

    def kind(self, url: str) -> Kind | None:
        name = self._name(url)
        return "file" if name in self._sizes else "folder" if name in self._folders else None

    def listdir(self, url: str) -> list[str]:
        return list(self._folders.get(self._name(url), ()))

    def walk(self, url: str) -> Iterator[str]:
        prefix = (self._name(url) + "/").lstrip("/")
        return (name.removeprefix(prefix) for name in self._sizes if name.startswith(prefix))

    def stamp(self, url: str) -> str:
        return str(self._sizes.get(self._name(url)))

    def open_store(self, url: str) -> RangedReader:
        if (name := self._name(url)) not in self._sizes:
            raise CheckpointError(f"{url} is missing")
        self.opened.add(name)
        return RangedReader(url, self._sizes[name], lambda start, end: self._read(name, start, end))

    def _read(self, name: str, start: int, end: int) -> bytes:
        import huggingface_hub as hub
        from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status

        with self._explained():
            if self._ranges:
                headers = {
                    **build_hf_headers(),
                    "Range": f"bytes={start}-{end - 1}",
                    "Accept-Encoding": "identity",
                }
                url = hub.hf_hub_url(self._repo, name, revision=self._revision)
                answer = get_session().get(
                    url, headers=headers, timeout=hub.constants.HF_HUB_DOWNLOAD_TIMEOUT
                )
                hf_raise_for_status(answer)
                if len(answer.content) <= end - start:
                    return bytes(answer.content)
                self._ranges = False
            with open(hub.hf_hub_download(self._repo, name, revision=self._revision), "rb") as file:
                file.seek(start)
                return file.read(end - start)


def of(url: str) -> Repository:
    """The view that has a path. Above a repository's root there is nothing."""
    root = "/".join(url.split("/")[:4])
    return _VIEWS.get(root) or _NOTHING


_NOTHING = Repository("", None, {}, nullcontext)
