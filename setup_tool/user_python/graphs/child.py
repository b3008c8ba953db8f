"""The child that reads a model's graph, or writes a changed copy of the model."""

from __future__ import annotations

import os
import shutil
import sys
from typing import Any

from ..parent import exit_with
from ..protocol import failure_of


def answer(parent: int, packages: list[str], job: str, model: str, folder: str) -> dict[str, Any]:
    """`folder` is for a copy, and does not exist yet."""
    exit_with(parent)
    sys.path[:0] = packages
    try:
        return facts_of(model, folder) if job == "facts" else nudged_copy(model, folder)
    except Exception as error:
        return failure_of(error)


def facts_of(path: str, folder: str) -> dict[str, Any]:
    from . import domains, indices, random_numbers, walk

    model = walk.load(path)
    random_nodes = random_numbers.random_nodes_of(model)
    facts: dict[str, Any] = {
        "operators": sorted({node.op_type for node in walk.nodes_of(model)}),
        "partial_operators": domains.partial_operators_of(model),
        "is_random": bool(random_nodes),
        "is_seeded": any(
            walk.attribute_of(node, "seed") is not None for node in random_nodes if node.op_type != "Dropout"
        ),
    }
    if random_nodes:
        random_numbers.replace_in(model)
        facts["with_fixed_numbers"] = _write(model, _with_data_files(model, path, folder))
        model = walk.load(path)
    found = indices.findings_in(model)
    facts.update(ranges=found.ranges, lookups=found.lookups, divisors=found.divisors, unguarded=sorted(found.unguarded))
    return facts


def nudged_copy(path: str, folder: str) -> dict[str, Any]:
    from . import nudge, walk

    model = walk.load(path)
    copy = _with_data_files(model, path, folder)
    nudge.nudge_weights(model, folder)
    return {"copy": _write(model, copy)}


def _with_data_files(model: Any, path: str, folder: str) -> str:
    """Makes the folder, with copies of the model's external data. Returns the path for the model."""
    from . import walk

    os.mkdir(folder)
    for name in {place[0] for place in map(walk.external_place, walk.tensors_of(model)) if place}:
        os.makedirs(os.path.dirname(os.path.join(folder, name)), exist_ok=True)
        shutil.copyfile(os.path.join(os.path.dirname(path), name), os.path.join(folder, name))
    return os.path.join(folder, "imprint-copy.onnx")


def _write(model: Any, path: str) -> str:
    with open(path, "wb") as file:
        file.write(model.SerializeToString())
    return path
