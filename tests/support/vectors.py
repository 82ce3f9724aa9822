"""Replays the recorded results of the classes that the drop-in ones replace."""

import builtins
import dataclasses
import json
import os

import pytest

from tests.support.reference import ROOT


def vectors(name, wanted=lambda given: True):
    cases = json.loads((ROOT / f"drop-in/{name}.json").read_text())["cases"]
    return [pytest.param(case, id=case["name"]) for case in cases if wanted(case["input"])]


def check_vector(case, replay):
    """Where the original was wrong, a case has the right outcome under "expected"."""
    outcome = case.get("expected", case)
    if "raises" in outcome:
        with pytest.raises(getattr(builtins, outcome["raises"])):
            replay(case["input"])
    else:
        assert replay(case["input"]) == outcome["output"]


def plain_fields(config):
    return json.loads(json.dumps(dataclasses.asdict(config), default=os.fspath))
