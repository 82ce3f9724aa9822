"""Saving and loading of `neuron_config.json`, which optimum-neuron's configs inherit."""

import json
import os
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, ClassVar, TypeVar

from neuronpar.layouts.neuron.folder import TRN_CONFIG

FILE_NAME = "neuron_config.json"
_KIND = "_serialized_key"
# A key, the distribution whose version it records, and what a mismatch raises.
_VERSIONS = (
    ("optimum_neuron_version", "optimum-neuron", ValueError),
    ("neuronxcc_version", "neuronx-cc", RuntimeError),
)

C = TypeVar("C", bound="StoredConfig")
AnyPath = str | os.PathLike[str]


def _installed(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


class StoredConfig:
    """For a class whose instance attributes are its constructor's arguments."""

    _not_arguments: ClassVar[tuple[str, ...]] = ()  # keys that a file may have besides

    @classmethod
    def _from_saved(cls: type[C], values: dict[str, Any]) -> C:
        return cls(**{key: value for key, value in values.items() if key not in cls._not_arguments})

    def to_dict(self) -> dict[str, Any]:
        """The attributes, the class's name and the Neuron packages' versions (None if not installed)."""
        values = {
            key: os.fspath(value) if isinstance(value, os.PathLike) else value
            for key, value in vars(self).items()
        }
        versions = {key: _installed(distribution) for key, distribution, _ in _VERSIONS}
        return {**values, _KIND: type(self).__name__, **versions}

    @classmethod
    def from_dict(cls: type[C], config_dict: dict[str, Any]) -> C:
        """Makes a config from what `to_dict` gave."""
        values = dict(config_dict)
        for key in (_KIND, *(key for key, _, _ in _VERSIONS)):
            if key not in values:
                raise ValueError(f"the config has no {key!r}, which to_dict() always writes")
        for key, distribution, error in _VERSIONS:
            saved, installed = values.pop(key), _installed(distribution)
            if saved and installed and saved != installed:
                raise error(f"the config was saved with {distribution} {saved}, but {installed} is installed")
        if (kind := values.pop(_KIND)) != cls.__name__:
            raise AssertionError(f"the config is a {kind}, not a {cls.__name__}")  # upstream's type
        return cls._from_saved(values)

    def to_json_string(self) -> str:
        """What `to_dict` gives, as JSON."""
        return json.dumps(self.to_dict(), indent=2, sort_keys=True) + "\n"

    def to_json_file(self, json_file_path: AnyPath) -> None:
        """Writes that JSON to a file."""
        Path(json_file_path).write_text(self.to_json_string(), encoding="utf-8")

    def save_pretrained(
        self,
        save_directory: AnyPath,
        config_file_name: AnyPath | None = None,
        push_to_hub: bool = False,
        **kwargs: Any,
    ) -> None:
        """`kwargs` are for the Hub: repo_id (else the folder's name), token, private, commit_message."""
        folder = Path(save_directory)
        if folder.is_file():
            raise AssertionError(f"{folder} is a file; give a folder to save into")  # upstream's type
        folder.mkdir(parents=True, exist_ok=True)
        name = os.fspath(config_file_name or FILE_NAME)
        self.to_json_file(folder / name)
        if push_to_hub:
            from huggingface_hub import HfApi

            hub = HfApi(token=kwargs.get("token"))
            repo = hub.create_repo(
                kwargs.get("repo_id", folder.name), private=kwargs.get("private"), exist_ok=True
            )
            hub.upload_file(
                path_or_fileobj=folder / name,
                path_in_repo=name,
                repo_id=repo.repo_id,
                commit_message=kwargs.get("commit_message"),
            )

    def push_to_hub(self, repo_id: str, **kwargs: Any) -> None:
        """Uploads the config to the Hub repository `repo_id`."""
        with TemporaryDirectory() as folder:
            self.save_pretrained(folder, push_to_hub=True, repo_id=repo_id, **kwargs)

    @classmethod
    def from_pretrained(
        cls: type[C],
        pretrained_model_name: AnyPath,
        config_file_name: AnyPath | None = None,
        token: str | bool | None = None,
        revision: str = "main",
    ) -> C:
        """Loads from a folder or, if there is no such folder, from that repository of the Hub.

        A checkpoint's folder has the constructor's arguments in `trn_config.json` instead, which serves too.
        """
        name = os.fspath(config_file_name or FILE_NAME)
        path = Path(pretrained_model_name, name)
        if config_file_name is None and not path.exists() and (saved := path.with_name(TRN_CONFIG)).exists():
            return cls._from_saved(json.loads(saved.read_bytes()))
        if not os.path.isdir(pretrained_model_name):
            from transformers.utils import cached_file

            path = Path(cached_file(os.fspath(pretrained_model_name), name, token=token, revision=revision))
        try:
            values = json.loads(path.read_bytes())
        except ValueError as error:
            raise OSError(f"{path} is not JSON: {error}") from error
        return cls.from_dict(values)
