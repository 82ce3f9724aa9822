"""optimum-neuron 0.4's `TrainingNeuronConfig`."""

import logging
from dataclasses import dataclass

from neuronpar.compat.optimum_neuron.config_base import BaseConfig
from neuronpar.compat.optimum_neuron.generations import V0_4

logger = logging.getLogger(__name__)


@dataclass
class TrainingNeuronConfig(BaseConfig):
    """How a model is cut over the processes. The first one sets up their groups, and all take their sizes.

    The fields, in their order, are the contents of a checkpoint's `trn_config.json`.
    """

    _habits = V0_4
    # `to_dict` writes the first. Earlier releases save the second, though their models never read it.
    _not_arguments = ("data_parallel_size", "parallelize_embeddings")

    transpose_nki_inputs: bool = True

    def _make_groups(self) -> None:
        sizes = self._runtime.settle(*self._sizes)
        for name, size in (("tensor_parallel_size", sizes.tp), ("pipeline_parallel_size", sizes.pp)):
            if getattr(self, name) not in (1, size):  # a default is meant to follow the groups
                logger.warning(
                    "%s=%s becomes %d: the first config decides the sizes, and none can exceed the %d processes",
                    name,
                    getattr(self, name),
                    size,
                    self._runtime.process().world_size,
                )
        self.tensor_parallel_size, self.pipeline_parallel_size, self.data_parallel_size = sizes
        if sizes.tp == 1:
            self.sequence_parallel_enabled = False
