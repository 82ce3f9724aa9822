"""Fuzzes the parsers with atheris: `python -m fuzz.formats [--seconds N] [TARGET ...]`.

Any input may be refused with a CheckpointError. A finding is any other exception, a view that leaves its
file, a hang, or runaway memory; libFuzzer then saves the input in the current folder.
"""

import argparse
import pickle
import subprocess
import sys
import tempfile
import zipfile
from contextlib import suppress
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["neuronpar.formats"]):
    from neuronpar.formats import distcp, jsonfile, safetensors, torchzip, xser, yamlfile

from neuronpar.dtypes import BY_NAME
from neuronpar.errors import CheckpointError
from neuronpar.formats import pickles
from neuronpar.plan import require_readable
from neuronpar.plan.stores import Entry
from tests.formats.files import write, write_all

REFERENCE = Path(__file__).parents[1] / "tests" / "reference"
ENTRIES = [Entry(name, BY_NAME[name], (2, 3), ()) for name in ("float32", "float8_e5m2")]
CHUNKS = [distcp.Chunk("w", (4, 3), (row, 0), ENTRIES[0]) for row in (0, 2)]
MAX_LENGTH = 8192


def check(value):
    """Uses a result as the layouts do: walks it, prints it and opens its tensors."""
    if type(value) in (dict, list, tuple):
        for item in value.values() if type(value) is dict else value:
            check(item)
        return
    repr(value)
    with suppress(CheckpointError):
        view = torchzip.as_view(value)
        if view is not None and all(view.shape):
            require_readable("", view)
            span = sum((n - 1) * stride for n, stride in zip(view.shape, view.strides, strict=True))
            assert min((view.offset, *view.strides)) >= 0
            assert view.offset + span + view.dtype.size <= view.store.size


def saved(data, folder):
    (folder / "input").write_bytes(data)
    return str(folder / "input")


def fuzz_json(data, folder):
    jsonfile.dumps(jsonfile.loads(data, "input"))


def fuzz_yaml(data, folder):
    yamlfile.loads(data, "input")


def fuzz_safetensors(data, folder):
    check(safetensors.read(saved(data, folder)))


def fuzz_header(data, folder):
    """With the length set right, so that mutations reach the fields."""
    fuzz_safetensors(len(data).to_bytes(8, "little") + data + bytes(30), folder)


def fuzz_zip(data, folder):
    check(xser.read(saved(data, folder)))


def fuzz_pickle(data, folder):
    """Inside a sound archive, so that mutations get past the CRC and reach the tensors."""
    check(xser.read(write(torchzip.pack(data, ENTRIES), folder / "input")))


def fuzz_metadata(data, folder):
    index = distcp.Index(str(folder), data)
    for key in index.tensors:
        check(index.chunks(key))
    for key in index.objects:
        check(index.object(key))


TARGETS = {name.removeprefix("fuzz_"): value for name, value in globals().items() if name.startswith("fuzz_")}


def first_inputs(target, folder):
    tensors = {entry.name: entry for entry in ENTRIES}
    written = Path(write(safetensors.frame(ENTRIES), folder / "a")).read_bytes()
    archives = [Path(write(torchzip.frame(tensors), folder / "b")), *sorted(REFERENCE.rglob("*.pt"))[::40]]
    write_all(xser.frames(tensors, "input"), folder)
    write_all(distcp.frames({"0.distcp": CHUNKS}, {"o": [None]}), folder)
    plain = argparse.Namespace(a=[1.5, -(2**70), b"x", bytearray(1)], b={frozenset([(1, None)])})
    metadata = (folder / ".metadata").read_bytes()
    return {
        "json": [path.read_bytes() for path in sorted(REFERENCE.rglob("config.json"))[:3]],
        "yaml": [b"a: &x\n- 1.5\n- b: 'c'\nd: *x\ne: {f: [\"\\n\"]}\ng: |\n  h\n"],
        "safetensors": [written],
        "header": [written[8:-30]],
        "zip": [path.read_bytes() for path in archives],
        "pickle": [pickle.dumps(plain, protocol) for protocol in (2, 5)]
        + [zipfile.ZipFile(path).read(zipfile.ZipFile(path).namelist()[0]) for path in archives],
        "metadata": [metadata, pickles.dumps(pickles.loads(metadata, ""))],
    }[target]


def run(target, folder, seconds):
    corpus = folder / "corpus"
    corpus.mkdir()
    for number, data in enumerate(first_inputs(target, folder)):
        (corpus / str(number)).write_bytes(data)

    def one_input(data):
        with suppress(CheckpointError):
            TARGETS[target](data, folder)

    options = [f"-max_total_time={seconds}", f"-max_len={MAX_LENGTH}", "-timeout=20", "-rss_limit_mb=1024"]
    atheris.Setup([sys.argv[0], *options, f"-artifact_prefix={target}-", str(corpus)], one_input)
    atheris.Fuzz()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=f"{', '.join(TARGETS)}; default: all")
    parser.add_argument("--seconds", type=int, default=120, help="for each target")
    parser.add_argument("--in-folder", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if set(options.targets) - set(TARGETS):
        parser.error(f"the targets are {', '.join(TARGETS)}")
    if options.in_folder:
        run(options.targets[0], options.in_folder, options.seconds)
    failed = []
    for target in options.targets or TARGETS:  # libFuzzer ends its process, so each gets its own
        with tempfile.TemporaryDirectory() as folder:
            arguments = [target, "--seconds", str(options.seconds), "--in-folder", folder]
            if subprocess.run([sys.executable, "-m", "fuzz.formats", *arguments]).returncode:
                failed.append(target)
    sys.exit(f"findings in: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
