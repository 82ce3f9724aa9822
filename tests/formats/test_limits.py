"""Files past the limits are refused in a process whose memory is capped."""

import subprocess
import sys

from neuronpar.formats import limits, torchzip
from tests.formats.files import write

CHILD = """
import resource, sys
from neuronpar.errors import CheckpointError
from neuronpar.formats import distcp, jsonfile, safetensors, torchzip, xser

assert not {"numpy", "torch", "fsspec", "pickle", "zipfile"} & set(sys.modules)
resource.setrlimit(resource.RLIMIT_AS, (96 << 20, 96 << 20))
for call in sys.argv[1:]:
    module, path = call.split(":", 1)
    try:
        globals()[module].read(path)
    except CheckpointError as error:
        print(error)
"""


def sparse(path, head, size):
    path.parent.mkdir(exist_ok=True)
    with path.open("wb") as file:
        file.write(head)
        file.truncate(size)
    return path


def test_refusals_under_a_memory_cap(tmp_path):
    (tmp_path / "crowded.json").write_bytes(b'{"a":[' + b"[]," * 5_000_000 + b"[]]}")
    sparse(tmp_path / "huge" / ".metadata", b"", limits.PICKLE_BYTES + 1)
    sparse(tmp_path / "large" / ".metadata", b"", limits.PICKLE_BYTES)
    cases = [
        ("safetensors", sparse(tmp_path / "a", (1 << 32).to_bytes(8, "little"), 1 << 33), "limit"),
        ("jsonfile", sparse(tmp_path / "b", b"{", limits.JSON_BYTES + 1), "limit"),
        ("jsonfile", tmp_path / "crowded.json", "limit"),
        ("distcp", tmp_path / "huge", "limit"),
        ("distcp", tmp_path / "large", "memory"),
        (
            "torchzip",
            write(torchzip.pack(b"\x96" + (1 << 40).to_bytes(8, "little")), tmp_path / "c"),
            "short",
        ),
        ("torchzip", write(torchzip.pack(b"\x8f" * 2_000_000), tmp_path / "d"), "memory"),
    ]
    arguments = [f"{module}:{path}" for module, path, _ in cases]
    result = subprocess.run([sys.executable, "-c", CHILD, *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    for (_, path, words), line in zip(cases, result.stdout.splitlines(), strict=True):
        assert line.startswith(str(path)) and words in line.removeprefix(str(path))
