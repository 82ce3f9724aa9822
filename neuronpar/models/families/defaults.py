"""The defaults of transformers' config classes. `python -m tests.models.test_defaults` writes their file."""

from __future__ import annotations

import json
import os
from typing import Any

with open(os.path.join(os.path.dirname(__file__), "defaults.jsonl"), "rb") as _file:
    _DECLARED = {values.pop("model_type"): values for values in json.loads(b"[%b]" % b",".join(_file))}


def defaults_of(model_type: str, **others: Any) -> dict[str, Any]:
    """`others` are what the class or its model takes for granted without declaring it."""
    return {**_DECLARED[model_type], **others}
