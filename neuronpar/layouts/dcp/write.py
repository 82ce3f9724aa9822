"""Writing a distributed checkpoint. Loading cuts its tensors anew, so it suits any number of ranks."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from neuronpar.formats import distcp, jsonfile
from neuronpar.layouts.dcp import folder, torchtitan
from neuronpar.layouts.disk import Output
from neuronpar.layouts.in_memory import on_renaming
from neuronpar.models import Model
from neuronpar.plan import Entry, Frame, crop
from neuronpar.plan.boxes import chunks

# A rank loads the whole of each chunk that it needs a part of.
_CHUNK_BYTES = 32 << 20
_FILE_BYTES = 512 << 20
# The Trainer resumes from no folder without its state. It only compares the batch size with its own, and
# saves only the callbacks that have an entry.
_NEW_RUN = {
    "global_step": 0,
    "logging_steps": 500,
    "eval_steps": 500,
    "save_steps": 500,
    "train_batch_size": 0,
    "stateful_callbacks": {
        name: {"args": {}, "attributes": {}} for name in ("TrainerControl", "EarlyStoppingCallback")
    },
}


def for_transformers(model: Model, entries: Sequence[Entry]) -> Output:
    """The Trainer looks in a subfolder. A second index, at the top, lets `dcp.load` take the folder itself."""
    paths = {f"model.{entry.name}": ("model", entry.name) for entry in entries}
    dealt = _dealt(dict(zip(paths, entries, strict=True)))
    inner = f"{folder.TRAINER}/{folder.INDEX}"
    files = distcp.frames({f"{folder.TRAINER}/{name}": own for name, own in dealt.items()}, {}, paths=paths)
    files[inner] = distcp.frames(dealt, {}, paths=paths)[folder.INDEX]
    files["trainer_state.json"] = Frame(jsonfile.dumps(_NEW_RUN))
    note = (
        "load it with dcp.load({'model': state}, checkpoint_id=FOLDER), or as the Trainer's resume_from_checkpoint. "
        "The Trainer takes its logging, evaluation and saving intervals from trainer_state.json, where each is 500"
    )
    notes, warnings = on_renaming(model)
    return Output(files, [inner, folder.INDEX], notes=[note, *notes], warnings=warnings)


def for_torchtitan(model: Model, entries: Sequence[Entry], release: str) -> Output:
    every = {entry.name: entry for entry in (*entries, *torchtitan.zero_biases(model, release))}
    files = distcp.frames(_dealt(every), {}, paths={name: (name,) for name in every})
    note = (
        "give the folder to torchtitan as the checkpoint's initial_load_path. It takes head counts and rotary "
        "settings from its own model flavor, which must agree with the config"
    )
    return Output(files, [folder.INDEX], notes=[note])


def _dealt(entries: Mapping[str, Entry]) -> dict[str, list[distcp.Chunk]]:
    files: list[list[distcp.Chunk]] = [[]]
    size = 0
    for key, entry in entries.items():
        for chunk in _chunks(key, entry):
            if size >= _FILE_BYTES:
                files.append([])
                size = 0
            files[-1].append(chunk)
            size += chunk.entry.nbytes
    return {f"__{index}_0{folder.ENDING}": own for index, own in enumerate(files)}


def _chunks(key: str, entry: Entry) -> Iterator[distcp.Chunk]:
    if entry.nbytes <= _CHUNK_BYTES:
        yield distcp.Chunk(key, entry.shape, (0,) * len(entry.shape), entry)
        return
    for offset, extent in chunks(entry.shape, _CHUNK_BYTES // entry.dtype.size):
        part = entry._replace(shape=extent, pieces=crop(entry.pieces, offset, extent))
        yield distcp.Chunk(key, entry.shape, offset, part)
