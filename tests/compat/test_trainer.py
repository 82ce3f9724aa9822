import json

import pytest

pytest.importorskip("transformers")
pytest.importorskip("accelerate")
pytestmark = pytest.mark.torch

from tests.compat import train_tiny  # noqa: E402
from tests.support.torchrun import torchrun  # noqa: E402

OPTIONS = (
    "--max_steps 24 --learning_rate 0.02 --logging_steps 4 --save_steps 24 --report_to none --disable_tqdm 1"
)


def check_training(folder, ranks):
    results = [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(ranks)]
    for result in results:
        assert result["losses"][-1] < 0.6 * result["losses"][0]
        assert (result["dp_size"], result["epochs"]) == (ranks, 3 * ranks)  # the ranks share the data out
        assert result["weights"] == results[0]["weights"]  # and average their gradients
    assert (folder / "checkpoint-24/training_args.bin").exists()


@pytest.mark.filterwarnings("ignore:'pin_memory'")
@pytest.mark.parametrize("extra", [[], ["--bf16"]])
def test_trainer_alone(extra, tmp_path):
    train_tiny.main([*OPTIONS.split(), "--output_dir", str(tmp_path), *extra])
    check_training(tmp_path, 1)


def test_trainer_under_torchrun(tmp_path):
    torchrun(2, train_tiny.__file__, *OPTIONS.split(), "--output_dir", tmp_path)
    check_training(tmp_path, 2)
