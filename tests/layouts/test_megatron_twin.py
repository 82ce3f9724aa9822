"""Random models and layouts against the NumPy twin."""

import tempfile
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

import neuronpar as npar
from neuronpar.testing.generate import generate, tiny_config
from tests.support import megatron_files as files
from tests.support import megatron_twin as twin


@st.composite
def jobs(draw):
    def one_of(*values):
        return draw(st.sampled_from(values))

    family = one_of("qwen3_moe", "qwen2_moe", "llama", "qwen2", "qwen3")
    sparse, format, spec = family.endswith("moe"), one_of("torch", "torch_dist"), one_of("te", "local")
    tp, pp = one_of(2, 1, 4), one_of(2, 1, 3)
    vpp, ep = one_of(1, 2) if pp > 1 else 1, one_of(2, 1, 3) if sparse else 1
    etps = [n for n in (1, 2, 4) if format == "torch_dist" or (tp % n == 0 and n * ep % tp == 0)]
    counts, ends = [1] * pp, {}
    if pp > 1 and draw(st.booleans()):
        counts[0], counts[-1] = one_of(2, 1, 0), one_of(1, 2)
        ends = {"first_stage_layers": counts[0] * vpp, "last_stage_layers": counts[-1] * vpp}
    layers, vocab = sum(counts) * vpp, draw(st.integers(3, 20))
    config = tiny_config(
        family,
        vocab_size=vocab,
        hidden_size=one_of(8, 12),
        num_hidden_layers=layers,
        num_attention_heads=one_of(4, 8),
        num_key_value_heads=one_of(2, 1, 4),
        head_dim=one_of(2, 6),
        intermediate_size=one_of(4, 12),
        tie_word_embeddings=draw(st.booleans()),
    )
    if sparse:
        config |= {"num_experts": ep * one_of(2, 1), "moe_intermediate_size": one_of(4, 8)}
        config["mlp_only_layers"] = one_of([], [0]) if layers > 1 else []
    layout = npar.Megatron(
        tp, pp, vpp, ep, one_of(*etps) if sparse else None, format,
        padded_vocab_size=(vocab // tp + one_of(1, 9)) * tp, spec=spec,
        grouped_gemm=spec == "te" and draw(st.booleans()), **ends,
    )  # fmt: skip
    return config, layout, counts


@settings(max_examples=30)
@given(jobs())
def test_files_match_the_twin_and_read_back(job):
    config, layout, counts = job
    with tempfile.TemporaryDirectory() as scratch:
        source, target = Path(generate(Path(scratch, "hf"), config)), Path(scratch, "megatron")
        hf = files.hf_tensors(source)
        npar.convert(source, target, layout, fsync=False)
        if layout.format == "torch_dist":
            files.assert_same(
                files.global_tensors(target / "release"), twin.global_tensors(hf, config, layout)
            )
        for folder in target.glob("release/mp_rank_*"):
            tp, *others = map(int, folder.name.split("_")[2:])
            rank = npar.Rank(tp, others[0] if layout.pp > 1 else 0, others[-1] if layout.ep > 1 else 0)
            files.assert_same(files.rank_tensors(folder), twin.rank_tensors(hf, config, layout, counts, rank))
        npar.convert(target, Path(scratch, "back"), fsync=False)
        files.assert_same(files.hf_tensors(Path(scratch, "back")), hf)
