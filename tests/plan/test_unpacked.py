import numpy as np
import pytest

from neuronpar.dtypes import UINT8
from neuronpar.errors import CheckpointError
from neuronpar.plan import File, Memory, Source, View, held_whole
from neuronpar.plan.stores import Unpacked

PACKED = np.random.default_rng(0).integers(0, 256, 700_000, np.uint8)
CODES = bytes(range(240, 256))


class Remote:
    name, size = "remote", len(PACKED)

    def read_into(self, offset, buffer):
        buffer[:] = PACKED[offset : offset + len(buffer)].data


def read(store, first, count):
    out, shape = np.empty(count, np.uint8), (count,)
    source = Source({"w": shape}, [held_whole("w", View(Unpacked(store, CODES), first, UINT8, shape, (1,)))])
    source.fill([held_whole("w", View(Memory("out", out.ctypes.data, out), 0, UINT8, shape, (1,)))])
    return out


@pytest.mark.parametrize(("first", "count"), [(0, 1_400_000), (1, 1_399_998), (7, 1), (8, 1), (9, 200)])
def test_any_range_of_nibbles_is_read_from_a_file_or_a_reader(tmp_path, first, count):
    PACKED.tofile(path := tmp_path / "packed")
    expected = 240 + np.stack([PACKED & 15, PACKED >> 4], 1).reshape(-1)[first : first + count]
    for store in (File(str(path), len(PACKED)), Remote()):
        assert np.array_equal(read(store, first, count), expected)


def test_a_truncated_file_is_named_with_its_own_size(tmp_path):
    PACKED[:10].tofile(path := tmp_path / "packed")
    with pytest.raises(CheckpointError, match=r"truncated.* 100 bytes"):
        read(File(str(path), 100), 0, 200)
