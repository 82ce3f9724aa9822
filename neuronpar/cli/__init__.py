"""The `neuronpar` command."""

from __future__ import annotations

import gc
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from neuronpar.cli import parser
from neuronpar.errors import NeuronparError, printable

REFUSED = 2
INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs one command and returns its exit status."""
    arguments = sys.argv[1:] if arguments is None else arguments
    has_command = any(not word.startswith("-") for word in map(str, arguments))
    options = vars(parser.build(with_layouts=has_command).parse_args(arguments))
    try:
        from neuronpar.cli import commands

        status = commands.run(options)
        sys.stdout.flush()
    except KeyboardInterrupt:
        hint = "; --resume keeps the files that were finished" if "dst" in options else ""
        print(f"neuronpar: interrupted{hint}", file=sys.stderr)
        return INTERRUPTED
    except BrokenPipeError:  # as after `| head`; the exit's own flush must not fail again
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return REFUSED
    except Exception as error:
        return _report(error, as_json=options.get("json", False))
    return status


def _report(error: Exception, as_json: bool) -> int:
    if not isinstance(error, (NeuronparError, ValueError, OSError, MemoryError, ImportError)):
        import traceback

        # A bug of ours. It must not exit with 1, which means that verify found a difference.
        traceback.print_exception(error)
    message = printable(str(error)) or ("out of memory" if isinstance(error, MemoryError) else repr(error))
    print(f"neuronpar: error: {message}", file=sys.stderr)
    if as_json:
        import json

        print(json.dumps({"error": message}))
    return REFUSED


def program() -> NoReturn:
    """`main`, as the whole of a process."""
    # A plan is millions of small objects that stay, and each full collection would search them all again.
    gc.set_threshold(1_000_000, 10, 1000)
    status = main()
    gc.freeze()  # or the exit would search the plan's many small objects for cycles
    sys.exit(status)
