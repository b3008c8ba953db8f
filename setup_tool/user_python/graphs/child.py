"""The child that reads a model's graph, or writes a changed copy of the model."""

from __future__ import annotations

import sys
from typing import Any

from ..protocol import failure_of


def answer(packages: list[str], job: str, model: str, folder: str) -> dict[str, Any]:
    """`folder` is for a copy, and does not exist yet."""
    sys.path[:0] = packages
    try:
        from .nudge import nudged_copy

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
        "is_seeded": any(map(random_numbers.is_seeded, random_nodes)),
    }
    if random_nodes:
        random_numbers.replace_in(model)
        walk.copy_data_files(model, path, folder)
        facts["copy"] = walk.save(model, folder)
        model = walk.load(path)
    found = indices.findings_in(model)
    return {**facts, **vars(found), "unguarded": sorted(found.unguarded)}
