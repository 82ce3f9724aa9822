"""From parsed options to a job, and from its report to the terminal."""

from __future__ import annotations

import json
import sys
import warnings
from typing import Any

from neuronpar.checkpoint.reports import Report
from neuronpar.cli import launch, layout_options, printing
from neuronpar.cli.progress import progress_bar
from neuronpar.errors import CheckpointWarning, printable


def run(given: dict[str, Any]) -> int:
    options = dict(given)
    command = options.pop("command")
    if command == "recover":
        from neuronpar.jobs.recover import recover

        print(
            "the unfinished write is undone" if recover(**options) else "no write was left unfinished there"
        )
        return 0
    as_json, quiet, tensors = (options.pop(name, False) for name in ("json", "quiet", "tensors"))
    speaks = command == "inspect" or launch.adopt(options, resumes=command != "verify") == 0
    status = 0
    report: Report
    with warnings.catch_warnings(), progress_bar(shown=speaks and not quiet) as progress:
        warnings.simplefilter("ignore", CheckpointWarning)  # the report has them
        if command == "inspect":
            from neuronpar.jobs.inspect import inspect

            report = inspect(**options)
            text, status = printing.inspection(report, tensors), 1 if report.faults else 0
        elif command == "verify":
            from neuronpar.jobs.verify import verify

            report = verify(**options, progress=progress)
            text, status = printing.verification(report), 0 if report else 1
        else:
            from neuronpar.jobs.consolidate import consolidate
            from neuronpar.jobs.convert import convert

            options["to"] = layout_options.take(options)
            job: Any = convert if command == "convert" else consolidate
            report = job(**options, progress=progress)
            text = printing.conversion(report)
    if not speaks:
        return 0  # or the launcher might stop rank 0 before it has printed
    for line in printing.remarks(report, quiet or as_json):
        print(printable(line), file=sys.stderr)
    if as_json:
        print(json.dumps(report.to_dict(), indent=2))
    elif status or not quiet:
        encoding = sys.stdout.encoding or "utf-8"  # a path may be in a script that the terminal lacks
        print(printable(text).encode(encoding, "backslashreplace").decode(encoding))
    return status
