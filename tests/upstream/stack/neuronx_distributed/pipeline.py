from standins import world

__path__ = []


class NxDPPModel:
    """Says which tensors a stage holds, by counting layers where NxD traces the model."""

    def __init__(self, module, transformer_layer_cls, virtual_pipeline_size=1, **options):
        self.original_torch_module = module
        layers = [name for name, child in module.named_modules() if isinstance(child, transformer_layer_cls)]
        count = world.pp * virtual_pipeline_size
        each, extra = divmod(len(layers), count)
        stages = [stage for stage in range(count) for _ in range(each + (stage >= count - extra))]
        self.stages = dict(zip(layers, stages, strict=True))

    def local_state_dict(self):
        local, outside = {}, 0
        for name, tensor in self.original_torch_module.state_dict().items():
            stage = next((at for layer, at in self.stages.items() if name.startswith(f"{layer}.")), None)
            if stage is None:
                stage = outside
            else:
                outside = world.pp - 1
            if stage % world.pp == world.pp_rank:
                local[name] = tensor
        return local
