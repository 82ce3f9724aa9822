"""A user's training script with one import changed. Each rank writes its losses and a sum of its weights."""

import json
from pathlib import Path

import torch
from transformers import HfArgumentParser, LlamaConfig, LlamaForCausalLM, Trainer

from neuronpar import NeuronTrainingArguments


def main(argv=None):
    (args,) = HfArgumentParser(NeuronTrainingArguments).parse_args_into_dataclasses(argv)
    torch.manual_seed(0)
    model = LlamaForCausalLM(
        LlamaConfig(
            vocab_size=32, hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2
        )
    )
    counting = [(torch.arange(8) + start) % 32 for start in range(64)]
    trainer = Trainer(model, args, train_dataset=[{"input_ids": row, "labels": row} for row in counting])
    trainer.train()
    result = {
        "losses": [entry["loss"] for entry in trainer.state.log_history if "loss" in entry],
        "epochs": trainer.state.epoch,
        "weights": sum(weight.double().sum().item() for weight in model.parameters()),
        "dp_size": args.dp_size,
    }
    Path(args.output_dir, f"rank{args.process_index}.json").write_text(json.dumps(result))
    args.distributed_state.wait_for_everyone()


if __name__ == "__main__":
    main()
    torch.distributed.destroy_process_group()
