"""Nodes speak to each other through annotations on their own Node objects. Each holds one JSON object."""

import json
from collections.abc import Callable, Mapping
from typing import TypeVar

from k3s_shutdownd.model.pods import Json

T = TypeVar("T")


def read_annotation(annotations: Mapping[str, str], key: str, parse: Callable[[Json], T]) -> T | None:
    """One that can't be understood counts as absent."""
    try:
        return parse(json.loads(annotations[key]))
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError):
        return None


def annotation_patch(key: str, fields: Json | None, flag: str = "") -> Json:
    """None removes it. `flag` is a label that comes and goes with it, so that others can watch just those nodes."""
    text = fields and json.dumps({"formatVersion": 1, **fields})
    return {"metadata": {"annotations": {key: text}, "labels": {flag: fields and "true"} if flag else {}}}
