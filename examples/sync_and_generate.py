"""Keeps a transformers model in step with a tensor-parallel trainer, as reinforcement learning does.

The last rank generates, and the others train. They teach the model one sentence, a character per token:

    torchrun --nproc-per-node 3 examples/sync_and_generate.py
"""

from pathlib import Path

import torch
import torch.distributed as dist
from parallel_llama import ParallelLlama
from transformers import AutoConfig, AutoModelForCausalLM

import neuronpar as npar

MODEL = Path(__file__).parent / "tiny-llama"
SENTENCE = "Weights move while the trainer runs."
IDS = torch.tensor([[ord(character) - 32 for character in SENTENCE]])
STEPS = 30


def train(config, group):
    place = npar.Neuron(tp=group.size()), npar.Rank(tp=group.rank())
    model = ParallelLlama(config, group)
    npar.load_into(model, MODEL, *place)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    with npar.Sync(source=(model, *place)) as sync:
        for _ in range(STEPS):
            optimizer.zero_grad()
            model(IDS).backward()
            optimizer.step()
            sync()
        sync.verify()


def generate(config):
    model = AutoModelForCausalLM.from_config(config).eval()  # in bfloat16, and the trainer in float32
    with npar.Sync(target=model) as sync:
        for step in range(1, STEPS + 1):
            sync()
            if step == 1 or step % 10 == 0:
                length = len(SENTENCE)
                (ids,) = model.generate(IDS[:, :1], min_length=length, max_length=length, pad_token_id=0)
                print(f"step {step}:", "".join(chr(token + 32) for token in ids))
        print("the generator against the trainer:", sync.verify())


def main():
    dist.init_process_group("gloo")
    config, generator = AutoConfig.from_pretrained(MODEL), dist.get_world_size() - 1
    trainers = dist.new_group(list(range(generator)))
    if dist.get_rank() == generator:
        generate(config)
    else:
        train(config, trainers)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
