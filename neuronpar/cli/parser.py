"""The command line's grammar and help. It imports none of the jobs."""

from __future__ import annotations

import argparse
from typing import Any

from neuronpar import __version__

_SOURCE = "a folder, a weight file, a run folder with checkpoint-N in it, an s3:// URL or a Hub id"


def build(with_layouts: bool = True) -> argparse.ArgumentParser:
    """The layouts add their own options. Without those, nothing more is imported."""
    parser = argparse.ArgumentParser(
        prog="neuronpar",
        description="Convert, check and compare checkpoints of Hugging Face, AWS Neuron, Megatron, FSDP,\n"
        "DeepSpeed and vLLM.",
        epilog="example:\n  neuronpar convert my-model shards --to neuron --tp 8\n\n"
        "exit status: 0 done or equal, 1 a difference or a fault was found, 2 refused or failed, 130 interrupted",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"neuronpar {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, *examples: str) -> argparse.ArgumentParser:
        return commands.add_parser(
            name,
            help=summary,
            description=summary[0].upper() + summary[1:] + ".",
            epilog="examples:\n" + "\n".join(f"  neuronpar {name} {example}" for example in examples),
            formatter_class=argparse.RawDescriptionHelpFormatter,
            # Options that were not given stay absent, so that each default is written once, in the job.
            argument_default=argparse.SUPPRESS,
        )

    convert = command(
        "convert",
        "write a checkpoint in another layout",
        "my-model shards --to neuron --tp 8 --pp 2",
        "my-model mcore --to megatron --tp 2 --ep 8",
        "shards my-model --dtype bf16",
        "run/checkpoint-500 mcore --to megatron --tp 4 --optimizer",
    )
    convert.usage = "%(prog)s SRC DST [--to LAYOUT] [options]"
    convert.add_argument("src", metavar="SRC", help=f"{_SOURCE}; its layout is detected")
    convert.add_argument("dst", metavar="DST", help="the folder or URL to write")
    _flag(
        convert,
        "--optimizer",
        "carry Adam's moments, masters, step and settings too, so that training can go on",
    )
    _writing(convert)

    consolidate = command(
        "consolidate",
        "merge shards into Hugging Face files, as each trainer's own merger does",
        "run/checkpoint-500 my-model",
    )
    consolidate.usage = "%(prog)s DIR [OUT] [-f {safetensors,pytorch}] [options]"
    consolidate.add_argument("src", metavar="DIR", help="the checkpoint's folder, or its shards/ folder")
    consolidate.add_argument(
        "dst", metavar="OUT", nargs="?", default=None, help="default: next to the shards"
    )
    consolidate.set_defaults(to="hf")
    _writing(consolidate)

    inspect = command(
        "inspect",
        "show a checkpoint's layout and sizes, and the layouts that would fit it",
        "shards",
        "my-model --check --tensors",
        "my-model/config.json --world-size 32",
    )
    inspect.add_argument("path", metavar="PATH", help=_SOURCE)
    _flag(inspect, "--tensors", "list every tensor")
    _flag(inspect, "--fingerprint", "read the weights and print a hash per tensor and for the model")
    _flag(
        inspect,
        "--check",
        "read the weights, and exit with 1 for a NaN, an infinity, or a missing or damaged tensor or file; with "
        "--tensors, show each tensor's range and norm",
    )
    _flag(inspect, "--optimizer", "do --check for the optimizer's moments and masters too")
    _count(
        inspect,
        "--world-size",
        "list the layouts that N devices can train in, with the memory of the fullest rank; a config is enough",
    )
    _reading(inspect)

    verify = command(
        "verify",
        "compare two checkpoints in any layouts, and say how far apart they are",
        "my-model shards",
        "my-model-bf16 my-model --rtol 0.004",
    )
    verify.add_argument("a", metavar="A", help=_SOURCE)
    verify.add_argument("b", metavar="B", help="likewise")
    _flag(verify, "--optimizer", "compare the optimizer's moments, masters and step too")
    verify.add_argument(
        "--rtol",
        type=float,
        metavar="X",
        help="compare values, across types: accept a difference of atol plus X times the value in B "
        "(default with --atol: 1e-5)",
    )
    verify.add_argument("--atol", type=float, metavar="X", help="likewise (default with --rtol: 1e-8)")
    _reading(verify)
    _running(verify)

    recover = command("recover", "put a folder back as it was before a write that was killed", "run/latest")
    recover.add_argument("path", metavar="DIR", help="the folder or URL that was being written")
    if with_layouts:
        from neuronpar.cli import layout_options

        layout_options.add(convert, consolidate, readers=(convert, consolidate, inspect, verify))
    return parser


def _flag(parser: Any, name: str, help: str) -> None:
    parser.add_argument(name, action="store_true", help=help)


def _count(parser: Any, name: str, help: str) -> None:
    parser.add_argument(name, type=int, metavar="N", help=help)


def _reading(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config",
        metavar="PATH",
        help="config.json, or a folder or Hub id with one, in place of the source's own or if it has none",
    )
    parser.add_argument(
        "--drop",
        metavar="PATTERN",
        action="append",
        help="leave out matching tensors that are not part of the language model; may be repeated",
    )
    parser.add_argument(
        "--replicas",
        choices=("first", "strict"),
        help="where ranks' copies of a tensor differ, take rank 0's or refuse (default: take it only where the "
        "trainer is known to let copies drift)",
    )
    _count(
        parser,
        "--threads",
        "those that copy; by default one for each CPU that this process may use, up to 16",
    )
    _flag(parser, "--json", "print the report as JSON")


def _running(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--max-memory", metavar="SIZE", help="a bound on the buffers, such as 64MB")
    parser.add_argument("-q", "--quiet", action="store_true", help="print only warnings and errors")
    parser.add_argument(
        "--distributed",
        action=argparse.BooleanOptionalAction,
        help="share the work over the ranks that RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT describe "
        "(default: if torchrun started this process)",
    )
    parser.add_argument(
        "--timeout", type=float, metavar="SECONDS", help="how long a rank may be silent (default: 300)"
    )


def _writing(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--dtype",
        choices=("bf16", "fp16", "fp32"),
        help="cast the weights, and dequantize FP8, MXFP4 or INT4 (default: keep every bit)",
    )
    _flag(parser, "--dry-run", "read only headers; check everything and show what would be written")
    _flag(parser, "--overwrite", "replace a checkpoint in the destination once the new one is whole")
    _flag(parser, "--resume", "keep the files that an interrupted run finished")
    parser.add_argument("--no-fsync", dest="fsync", action="store_false", help="do not wait for the disk")
    parser.add_argument(
        "--extras-from",
        metavar="ORIGINAL",
        help="take a vision tower or prediction layers that the source lacks from here",
    )
    parser.add_argument(
        "--merge-adapter", metavar="ADAPTER", help="fold this LoRA adapter (PEFT's, or Neuron shards) in"
    )
    _reading(parser)
    _running(parser)
