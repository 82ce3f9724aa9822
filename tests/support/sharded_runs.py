"""Small real training runs under FSDP, the Trainer and DeepSpeed, on gloo. Each function runs on every rank."""

import gc
import random
from importlib import import_module
from importlib.util import find_spec
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import fully_shard

from tests.support.ranks import run_on_ranks

# One server that has imported all of these serves every test.
_PRELOAD = [
    __name__,
    "peft",
    *(["deepspeed"] if find_spec("deepspeed") else []),
    "transformers.trainer",
    "torch.distributed.tensor.parallel",
    *(f"transformers.models.{name}.modeling_{name}" for name in ("llama", "qwen2", "qwen3_moe", "mixtral")),
]
IDS = torch.arange(12).reshape(2, 6)


def on_ranks(function, size, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DS_ACCELERATOR", "cpu")
        return run_on_ranks(function, size, *arguments, preload=_PRELOAD)


def on_exact_ranks(function, size, *arguments):
    """Without vector instructions, AdamW rounds alike however its tensors are cut."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DS_ACCELERATOR", "cpu")
        patch.setenv("ATEN_CPU_CAPABILITY", "default")
        return run_on_ranks(function, size, *arguments, preload=[*_PRELOAD, "tests.support.gradients"])


def random_config(kind, seed, **settings):
    """With sizes that few numbers of ranks divide."""
    draw = random.Random(f"{kind} {seed}")
    heads, width = draw.choice([2, 4, 6]), draw.choice([4, 6])
    sizes = {
        "vocab_size": draw.randrange(31, 70),
        "hidden_size": heads * width,
        "intermediate_size": draw.randrange(5, 40),
        "num_hidden_layers": draw.choice([1, 2]),
        "num_attention_heads": heads,
        "num_key_value_heads": draw.choice([1, 2]),
        "head_dim": width,
    }
    if kind in ("qwen3_moe", "mixtral"):
        experts = "num_experts" if kind == "qwen3_moe" else "num_local_experts"
        sizes |= {experts: draw.choice([2, 4]), "num_experts_per_tok": 2, "experts_implementation": "eager"}
    if kind == "qwen3_moe":
        sizes["moe_intermediate_size"] = draw.randrange(3, 12)
    tokens = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
    return transformers.AutoConfig.for_model(kind, **(sizes | tokens | settings))


def build(config, seed=0):
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    with torch.no_grad():
        for tensor in model.state_dict().values():
            tensor.normal_(std=0.2)
    return model


def with_lora(model, **settings):
    import peft

    config = peft.LoraConfig(r=3, lora_alpha=5, target_modules=["q_proj", "down_proj"], **settings)
    config.init_lora_weights = False
    return peft.get_peft_model(model, config)


def checkpoint_activations(model):
    apply_activation_checkpointing(model, check_fn=lambda module: type(module).__name__.endswith("MLP"))


def shard(model, mesh=None):
    for module in [module for module in model.modules() if type(module).__name__.endswith("DecoderLayer")]:
        fully_shard(module, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def gathered(model):
    return get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))


def save_whole(state, plain, folder):
    """Has transformers, or PEFT, give these tensors their names on disk. `plain` is a model of their shapes."""
    if dist.get_rank() == 0:
        plain.load_state_dict(state)
        plain.save_pretrained(folder)
    dist.barrier()


def assert_holds(state, folder):
    expected = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).state_dict()
    assert state.keys() == expected.keys()
    for name, tensor in expected.items():
        assert torch.equal(state[name], tensor), name


def trainer(model, folder, steps):
    """With FSDP2, which accelerate offers only where it believes that there are GPUs."""
    from accelerate import DistributedType, PartialState

    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        max_steps=steps,
        save_steps=steps,
        per_device_train_batch_size=1,
        disable_tqdm=True,
        report_to=[],
        fsdp=True,
        fsdp_config={"state_dict_type": "SHARDED_STATE_DICT", "activation_checkpointing": True},
    )
    PartialState().distributed_type = DistributedType.MULTI_GPU
    data = [{"input_ids": IDS[0] + i, "labels": IDS[0] + i} for i in range(12)]
    return transformers.Trainer(model, arguments, train_dataset=data)


def engine(model, stage, groups=1, bf16=False, universal=False, schedule=None, **zero):
    import deepspeed

    gc.freeze()  # it collects garbage often, which is slow among all that has been imported
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW([{"params": trained[i::groups]} for i in range(groups)], lr=0.01)
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "bf16": {"enabled": bf16},
        "zero_optimization": {
            "stage": stage,
            "reduce_bucket_size": 4096,
            "allgather_bucket_size": 4096,
            **zero,
        },
        "gradient_clipping": 0.0,
        "zero_allow_untested_optimizer": True,
        "checkpoint": {"load_universal": universal},
    }
    # It would compile its shared-memory collectives. The attribute `deepspeed.comm.torch` is torch itself.
    with mock.patch.object(import_module("deepspeed.comm.torch"), "build_shm_op", return_value=None):
        return deepspeed.initialize(model=model, optimizer=optimizer, lr_scheduler=schedule, config=config)[0]


def train(engine):
    engine.backward(engine(input_ids=IDS + dist.get_rank(), labels=IDS).loss)
    engine.step()


def masters(engine):
    """The live model's tensors as DeepSpeed gathers them: masters where it has any, and the rest widened."""
    import deepspeed

    model = engine.module
    # In float32 the weights are the masters.
    parameters = dict(model.named_parameters(remove_duplicate=False)) if engine.bfloat16_enabled() else {}
    trained = {
        n: deepspeed.utils.safe_get_full_fp32_param(p) for n, p in parameters.items() if p.requires_grad
    }
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        state = {name: tensor.float().clone() for name, tensor in model.state_dict().items()}
    return state | {name.replace("_checkpoint_wrapped_module.", ""): one for name, one in trained.items()}
