"""The child that reads a model's graph, or writes a changed copy of the model."""

from __future__ import annotations

import os
import sys
from typing import Any

from ..protocol import failure_of
from ..view import decide_for, import_runtime


def answer(packages: list[str], job: str, model: str, folder: str, **more: Any) -> dict[str, Any]:
    """`folder` is for a copy, and does not exist yet."""
    sys.path[:0] = packages
    try:
        from .variants import nudged_copy

        if job == "rewrite":
            from .rewriting import rewritten_copy

            view = more.pop("view")
            os.chdir(os.path.dirname(model))  # whose name ONNX Runtime may not be able to take
            return rewritten_copy(import_runtime(view, decide_for(view))[0], os.path.basename(model), folder, **more)
        return facts_of(model, folder) if job == "facts" else nudged_copy(model, folder)
    except Exception as error:
        return failure_of(error)


def facts_of(path: str, folder: str) -> dict[str, Any]:
    from . import domains, indices, variants, walk

    model = walk.load(path)
    random_nodes = variants.random_nodes_of(model)
    facts: dict[str, Any] = {
        "operators": sorted({node.op_type for node in walk.nodes_of(model)}),
        "partial_operators": domains.partial_operators_of(model),
        "is_random": bool(random_nodes),
        "is_seeded": any(map(variants.is_seeded, random_nodes)),
    }
    if random_nodes:
        variants.fix_random_numbers(model)
        walk.copy_data_files(model, path, folder)
        facts["copy"] = walk.save(model, folder)
        model = walk.load(path)
    found = indices.findings_in(model)
    return {**facts, **vars(found), "unguarded": sorted(found.unguarded)}
