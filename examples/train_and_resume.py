"""Trains a Llama on tensor-parallel ranks with AdamW, and goes on from its own last save at any size.

`--model` is a checkpoint in any layout. The second command resumes the first one's run, optimizer included, with
two data-parallel replicas in place of two tensor-parallel ranks:

    torchrun --nproc-per-node 2 examples/train_and_resume.py --model examples/tiny-llama \
        --tensor_parallel_size 2 --max_steps 5 --learning_rate 0.01 --output_dir run
    torchrun --nproc-per-node 2 examples/train_and_resume.py --model examples/tiny-llama \
        --tensor_parallel_size 1 --max_steps 10 --learning_rate 0.01 --output_dir run
"""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from parallel_llama import ParallelLlama
from transformers import AutoConfig, HfArgumentParser

import neuronpar as npar


@dataclass
class ModelArguments:
    model: str


def main():
    args, own = HfArgumentParser((npar.NeuronTrainingArguments, ModelArguments)).parse_args_into_dataclasses()
    parallel, output = args.trn_config, Path(args.output_dir)
    model = ParallelLlama(AutoConfig.from_pretrained(own.model), parallel.process_group("tp"))
    npar.load_into(model, own.model, parallel.layout, parallel.rank)
    optimizer = torch.optim.AdamW(model.parameters(), args.learning_rate)
    extra = {"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95), "losses": []}
    if latest := npar.latest_checkpoint(output):
        npar.load_into(model, latest, parallel.layout, parallel.rank, optimizer=optimizer, extra=extra)

    # The task is to count. Each data-parallel replica takes its rows of the batch.
    batch = (torch.arange(16) + 11 * torch.arange(8)[:, None]) % model.config.vocab_size
    batch = batch.chunk(parallel.data_parallel_size)[parallel.data_parallel_rank]
    losses = extra["losses"]
    while len(losses) < args.max_steps:
        optimizer.zero_grad()
        loss = model(batch)
        loss.backward()
        for value in (loss.detach(), *(parameter.grad for parameter in model.parameters())):
            dist.all_reduce(value.div_(parallel.data_parallel_size), group=parallel.process_group("dp"))
        optimizer.step()
        extra["scheduler"].step()
        losses.append(loss.item())

    shards = output / f"shards-{args.max_steps}"
    npar.save_shard(model, shards, parallel.layout, parallel.rank, optimizer=optimizer, extra=extra)
    report = npar.verify_shards(model, shards, parallel.layout, parallel.rank)
    if dist.get_rank() == 0:
        npar.convert(shards, output / "consolidated", overwrite=True)
        (output / "losses.json").write_text(json.dumps(losses))
        print("losses:", *(f"{loss:.4f}" for loss in losses))
        print(f"the live model against {shards}: {report}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
