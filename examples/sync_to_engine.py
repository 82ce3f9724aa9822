"""Sends a trainer's weights to an inference engine that was launched apart, in either of two ways.

    python examples/sync_to_engine.py trainer 127.0.0.1:29600 &
    torchrun --nproc-per-node 2 examples/sync_to_engine.py engine 127.0.0.1:29600 [--in-place]

The engine is a stand-in with vLLM's tensors, so vLLM need not be installed. Between machines, give both jobs the
same NEURONPAR_SYNC_SECRET.
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist

import neuronpar as npar

MODEL = Path(__file__).parent / "tiny-llama"
STEPS = 2
FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


def train(address):
    """Each step negates the weights, so the second restores those of the checkpoint."""
    place = npar.Megatron(), npar.Rank()
    weights = npar.load_shard(MODEL, *place, dtype="fp32", framework="torch")
    with npar.Sync(source=(weights, *place), config=MODEL, address=address) as sync:
        for _ in range(STEPS):
            for tensor in weights.values():
                tensor.neg_()
            sync()


class Worker:
    """One tensor-parallel rank of the engine."""

    def __init__(self, tp, rank):
        self.tp, self.rank = tp, rank
        self.place = npar.VLLM(tp=tp), npar.Rank(tp=rank)
        shard = npar.load_shard(MODEL, *self.place, framework="torch")
        self.tensors = {name: tensor.zero_() for name, tensor in shard.items()}

    def load_weights(self, weights):
        """As vLLM's does, it takes whole tensors under Hugging Face's names, and keeps its own part of each."""
        parts = {}
        for name, tensor in weights:
            module = name.split(".")[-2]
            if module in ("embed_tokens", "lm_head"):
                tensor = torch.nn.functional.pad(tensor, (0, 0, 0, -len(tensor) % 64))
            if tensor.dim() == 2:
                tensor = tensor.chunk(self.tp, 1 if module in ("o_proj", "down_proj") else 0)[self.rank]
            for fused, modules in FUSED.items():
                if module in modules:
                    name = name.replace(module, fused)
                    own = parts.setdefault(name, {})
                    own[module] = tensor
                    tensor = torch.cat([own[one] for one in modules]) if len(own) == len(modules) else None
            if tensor is not None:
                self.tensors[name].copy_(tensor)


def serve(address, in_place):
    dist.init_process_group("gloo")
    worker = Worker(dist.get_world_size(), dist.get_rank())
    target = (worker.tensors, *worker.place) if in_place else worker.load_weights
    with npar.Sync(target=target, config=MODEL, address=address) as sync:
        for step in range(1, STEPS + 1):
            received = sync().bytes_received
            same = bool(npar.verify_shards(worker.tensors, MODEL, *worker.place))
            if worker.rank == 0:
                print(f"step {step}: received {received} bytes; equal to the checkpoint: {same}")
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", choices=("trainer", "engine"))
    parser.add_argument("address", help="host:port, at which the trainer listens")
    parser.add_argument("--in-place", action="store_true", help="write the engine's tensors directly")
    args = parser.parse_args()
    if args.job == "trainer":
        train(args.address)
    else:
        serve(args.address, args.in_place)


if __name__ == "__main__":
    main()
