"""run_config.yaml and train_state.pt."""

from __future__ import annotations

from typing import Any

from neuronpar import dtypes
from neuronpar.dtypes import DType
from neuronpar.formats import torchzip, yamlfile
from neuronpar.layouts.disk import Output
from neuronpar.layouts.megatron import folder
from neuronpar.layouts.megatron.bridge import classes
from neuronpar.layouts.megatron.bridge.draft import Draft
from neuronpar.layouts.megatron.options import MegatronOptions
from neuronpar.models import Model
from neuronpar.plan import Frame

_USE = "Megatron-Bridge starts a run from this folder with checkpoint.pretrained_checkpoint"
_TRAINING = "megatron.bridge.training."


def frames(layout: MegatronOptions, model: Model, dtype: DType, predicting: int, stacked: bool) -> Output:
    """The files by their names in the iteration's folder, and a warning if Bridge would compute another model.

    The checkpoint has `predicting` steps of multi-token prediction, and its layers are `stacked` or numbered.
    """
    draft = Draft(layout, model, dtype, predicting, stacked)
    document = {
        "_target_": _TRAINING + "config.ConfigContainer",
        "checkpoint": {
            "_target_": _TRAINING + "config.CheckpointConfig",
            "ckpt_format": "torch_dist",
            "fully_parallel_save": True,
            "save_optim": False,
            "save_rng": False,
        },
        "model": classes.section(draft),
        # No path: Bridge would take a relative one from the working directory, and not from this folder.
        "tokenizer": {
            "_target_": _TRAINING + "tokenizers.config.TokenizerConfig",
            "tokenizer_type": "HuggingFaceTokenizer",
        },
    }
    needs = draft.unmet()
    files = {
        folder.RUN_CONFIG: Frame(yamlfile.dumps(document)),
        folder.STATE: torchzip.frame(_train_state(), "train_state"),
    }
    warning = (
        f"the weights are exact, but from its {folder.RUN_CONFIG} Megatron-Bridge builds a different model than "
        f"this {model.model_type}. Your model provider must supply: {'; '.join(needs)}"
    )
    return Output(files, markers=[], notes=[_USE, *draft.notes], warnings=[warning] if needs else [])


def own_terms(layout: MegatronOptions, model: Model, predicting: int) -> dict[str, Any]:
    """The run config's part on the model, if its class has fields that no argument stands for."""
    if not classes.has_own_terms(model):
        return {}
    return {"model": classes.section(Draft(layout, model, dtypes.BFLOAT16, predicting, False))}


def _train_state() -> dict[str, Any]:
    """Of a run that has not begun."""
    counts = ("step", "consumed_train_samples", "skipped_train_samples", "consumed_valid_samples")
    return {
        **dict.fromkeys(counts, torchzip.Scalar(0, dtypes.BY_NAME["int64"])),
        "floating_point_operations_so_far": torchzip.Scalar(0, dtypes.FLOAT64),
    }
