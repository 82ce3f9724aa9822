"""optimum itself, patched, on two gloo ranks."""

import importlib.util
import json

import numpy as np
import pytest

import neuronpar as npar
from tests.support.ranks import TRANSFORMERS, run_on_ranks

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytestmark = [
    pytest.mark.torch,
    pytest.mark.skipif(not importlib.util.find_spec("optimum"), reason="optimum is not installed"),
]

from tests.compat import tiny_models  # noqa: E402

MODELS = ["llama-biases", "qwen2-tied"]
TOKENS = [[3, 49, 0, 25, 24, 7]]


def parallel_logits(folder):
    npar.patch()
    from optimum.fx.parallelization import Config, ParallelExecutionCtx, parallel_layers, passes, utils

    from neuronpar.compat import fx_loader

    files = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    weight_map = {name: str(folder / file) for name, file in files.items()}
    ctx = ParallelExecutionCtx(torch.distributed.group.WORLD, torch.device("cpu"), weight_map=weight_map)
    with utils.MetaAwareMethodsPatcher():
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
    utils.initialize_parameter_meta(model)
    assert model.lm_head.weight.is_meta and type(model.lm_head.weight.meta) is npar.ParameterMeta

    for name, module in list(model.named_modules()):
        if isinstance(module, torch.nn.Embedding):
            model.set_submodule(name, parallel_layers.VocabParallelEmbedding(ctx, module))
        elif name.endswith(("o_proj", "down_proj")):
            model.set_submodule(name, parallel_layers.RowParallelLinear(ctx, module, input_is_parallel=True))
        elif isinstance(module, torch.nn.Linear):
            layer = parallel_layers.ColumnParallelLinear(ctx, module, gather_output=name == "lm_head")
            model.set_submodule(name, layer)

    *_, loading = passes.build_parallel_pass_pipeline()
    assert type(loading) is fx_loader.InitializeOrLoadWeightsPass
    graph = torch.fx.Graph()
    graph.output(graph.call_module("model", (graph.placeholder("tokens"),)))
    traced = passes.PassPipeline([loading])(torch.fx.GraphModule({"model": model}, graph), ctx, Config())
    assert model.model.layers[0].mlp.down_proj.weight.shape == (32, 24)
    return traced(torch.tensor(TOKENS)).logits.detach().numpy()


def all_logits(folders):
    return [parallel_logits(folder) for folder in folders]


def test_parallel_layers_give_the_unsharded_models_output(tmp_path):
    folders = [tiny_models.save(name, tmp_path / name, max_shard_size="20KB") for name in MODELS]
    wholes = [transformers.AutoModelForCausalLM.from_pretrained(folder) for folder in folders]
    expected = [whole(torch.tensor(TOKENS)).logits.detach().numpy() for whole in wholes]
    for logits in run_on_ranks(all_logits, 2, folders, preload=TRANSFORMERS):
        np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-5)
