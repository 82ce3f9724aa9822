"""A generated model on its way to Megatron and back."""

import pytest

import neuronpar as npar
from neuronpar import CheckpointError
from neuronpar.testing.generate import generate
from tests.support import megatron_files as files


class Scratch:
    """A generated model in `hf`, its conversion in `out`, and the way back."""

    def __init__(self, root):
        self.root, self.hf, self.out = root, root / "hf", root / "out"

    def write(self, layout, family="llama", **config):
        generate(self.hf, family, dtype="fp16", **config)
        self.report = npar.convert(self.hf, self.out, layout, fsync=False)
        return files.hf_tensors(self.hf)

    def rank(self, numbers):
        return files.rank_tensors(self.out / f"release/mp_rank_{numbers}")

    def edit(self, numbers, change):
        files.edit(self.out / f"release/mp_rank_{numbers}/model_optim_rng.pt", change)

    def set_args(self, **values):
        files.edit_all(self.out, lambda saved: saved["args"].update(values))

    def back(self, source=None, **options):
        self.report = npar.convert(
            source or self.out, self.root / "back", fsync=False, overwrite=True, **options
        )
        return files.hf_tensors(self.root / "back")

    def assert_exact(self, source=None, **options):
        files.assert_same(self.back(source, **options), files.hf_tensors(self.hf))

    def refused(self, pattern, **options):
        with pytest.raises(CheckpointError, match=pattern):
            self.back(**options)
        assert not (self.root / "back/config.json").exists()
