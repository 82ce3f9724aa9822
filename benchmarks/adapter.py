"""Merging a LoRA adapter of rank 16 on every linear layer into the 2.47 GB model, beside PEFT."""

import sys
from pathlib import Path

from benchmarks import models
from benchmarks.convert import OUT, against, side_by_side
from benchmarks.figures import Figure, table
from benchmarks.process import NEURONPAR, run

ADAPTER = models.SCRATCH / "adapter"


def with_peft(job: str, base: Path, adapter: Path, out: Path | None = None) -> None:
    import peft
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype="auto")
    if job == "make":
        settings = peft.LoraConfig(
            r=16, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM"
        )
        peft.get_peft_model(model, settings).save_pretrained(adapter)
    else:
        peft.PeftModel.from_pretrained(model, adapter).merge_and_unload().save_pretrained(out)


def measure() -> list[Figure]:
    base, peer = models.llama_1b(), [sys.executable, "-m", "benchmarks.adapter"]
    run([*peer, "make", base, ADAPTER])
    ours, theirs, copy = side_by_side(
        [*NEURONPAR, "convert", base, OUT, "--merge-adapter", ADAPTER, "--no-fsync"],
        [*peer, "merge", base, ADAPTER, OUT],
        ["cp", "-r", base, OUT],
        rounds=5,
    )
    name = "`--merge-adapter`"
    return [
        against(name, ours, "PEFT", theirs, 0.25),
        against(name, ours, "`cp -r`", copy),
        Figure(
            f"{name}, memory",
            ours.megabytes,
            "MB",
            "PEFT",
            theirs.megabytes,
            "at most 128 MB",
            ours.megabytes <= 128,
        ),
    ]


if __name__ == "__main__":
    if sys.argv[1:]:
        with_peft(sys.argv[1], *map(Path, sys.argv[2:]))
    else:
        print(table(measure()))
