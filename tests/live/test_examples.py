import json
from pathlib import Path

import pytest

import neuronpar as npar
from tests.support.torchrun import torchrun

torch = pytest.importorskip("torch", minversion="2.4")
transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")
pytestmark = pytest.mark.torch

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_training_at_tp_2_and_resuming_at_tp_1_equals_one_process(tmp_path):
    out = tmp_path / "run"
    for tp, steps in ((2, 4), (1, 8)):
        options = f"--tensor_parallel_size {tp} --max_steps {steps} --learning_rate 0.01".split()
        torchrun(
            2,
            EXAMPLES / "train_and_resume.py",
            "--model",
            EXAMPLES / "tiny-llama",
            "--output_dir",
            out,
            *options,
        )
        saved = npar.open_checkpoint(out / f"shards-{steps}", state="exp_avg")
        assert (saved.layout.tp, saved.step) == (tp, steps)
    losses = json.loads((out / "losses.json").read_text())

    model = transformers.LlamaForCausalLM.from_pretrained(EXAMPLES / "tiny-llama", torch_dtype=torch.float32)
    optimizer, expected = torch.optim.AdamW(model.parameters(), 0.01), []
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
    batch = (torch.arange(16) + 11 * torch.arange(8)[:, None]) % 96
    for _ in range(8):
        optimizer.zero_grad()
        loss = model(batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        scheduler.step()
        expected.append(loss.item())
    assert losses == pytest.approx(expected, abs=2e-5) and losses[-1] < losses[0] - 0.5
    consolidated = transformers.LlamaForCausalLM.from_pretrained(out / "consolidated")
    torch.testing.assert_close(consolidated.state_dict(), model.state_dict(), atol=2e-5, rtol=0)


def test_the_generator_learns_the_trainers_sentence(capfd):
    torchrun(3, EXAMPLES / "sync_and_generate.py")
    lines = capfd.readouterr().out.splitlines()
    sentence = "Weights move while the trainer runs."
    assert lines[0].startswith("step 1: W") and sentence not in lines[0]
    assert lines[-2:] == [f"step 30: {sentence}", "the generator against the trainer: equal: all 39 tensors"]
