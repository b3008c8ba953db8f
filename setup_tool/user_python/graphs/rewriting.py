"""Writes a rewritten copy of a model. It depends on the model and the rewrites alone, and needs no GPU."""

from __future__ import annotations

import errno
import os
import shutil
import tempfile
from contextlib import contextmanager
from copy import deepcopy
from importlib import import_module
from typing import Any, Iterator

import onnx
from onnx import helper

from ..imprint_runtime.names import CPU
from ..imprint_runtime.tuned.guarded_session import GUARD, GuardedSession
from ..imprint_runtime.tuned.identity import Source, chunks_of, digest_of
from ..imprint_runtime.tuned.session_options import ADD_ENTRY
from ..imprint_runtime.tuned.setting import Setting
from . import variants, walk
from .editing import Editor
from .rewrites import REWRITES

_OLDEST_OPSET = 11  # which has Range, and whose Pad takes its sizes as an operand
_OLDEST_IR_VERSION = 4  # in which an initializer need not be an input
_BASIC = 1  # ONNX Runtime's optimisations that hold for every provider
_HIDE_PATTERNS = ["MatMulAddFusion", "TransposeOptimizer"]  # from the rewrites, and from its own fusions
_WEIGHTS_FILE = "session.optimized_model_external_initializers_file_name"
_NO_ROOM = 1 << 20  # free bytes


def rewritten_copy(onnxruntime: Any, path: str, folder: str, names: list[str], guards: Any) -> dict[str, Any]:
    """The fields of a `Copy` of `tune/measure/bench.py`. The copy has the outputs that the model's guards watch."""
    os.mkdir(folder)
    with _scratch_in(folder) as scratch:
        model, applied = _simplified(onnxruntime, path, guards, scratch), []
        declared = deepcopy(list(model.graph.output))
        model, opset = _with_inferred_shapes(model), walk.opset_of(model)
        for rewrite in REWRITES:
            if rewrite.name in names and opset >= _OLDEST_OPSET:
                rule = import_module(f".rewrites.{rewrite.name}", __package__).rewrite
                if Editor(model.graph, opset, scratch).apply(rule):
                    applied.append(rewrite.name)
        if not applied:
            return {"rewrites": []}
        onnx.load_external_data_for_model(model, scratch)
    _restore_outputs(model, declared)
    file = to_compare = walk.save(model, folder)
    if variants.random_nodes_of(model):
        variants.fix_random_numbers(model)
        to_compare = walk.save(model, folder, "fixed.onnx")
    return {"rewrites": applied, "file": file, "sha256": digest_of(chunks_of(file)), "to_compare": to_compare}


@contextmanager
def _scratch_in(folder: str) -> Iterator[str]:
    """Where ONNX Runtime fails to write, its error does not say that the disk is full."""
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        try:
            yield scratch
        except Exception as error:
            if shutil.disk_usage(scratch).free < _NO_ROOM:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) from error
            raise


def _simplified(onnxruntime: Any, path: str, guards: dict[str, Any], folder: str) -> Any:
    """ONNX Runtime folds the constants and the batch norms, inlines the functions, and puts the nodes in order."""
    simplified = os.path.join(folder, "simplified.onnx")
    attributes = {"graph_optimization_level": _BASIC, "intra_op_num_threads": 1, "optimized_model_filepath": simplified}
    entries = {_WEIGHTS_FILE: "simplified.data", "session.disable_prepacking": "1"}
    copy = {"attributes": attributes, "calls": {ADD_ENTRY: entries}, "named": {"disabled_optimizers": _HIDE_PATTERNS}}
    GuardedSession(onnxruntime, Setting(CPU), guards, Source(path), copy)
    model = walk.load(simplified)
    if model.ir_version < _OLDEST_IR_VERSION:
        constants = {tensor.name for tensor in model.graph.initializer}
        inputs = [value for value in model.graph.input if value.name not in constants]
        model.graph.ClearField("input")
        model.graph.input.extend(inputs)
        model.ir_version = _OLDEST_IR_VERSION
    return model


def _with_inferred_shapes(model: Any) -> Any:
    """Declared ones can be those of the exporter's example. Each open size gets a name, so ONNX Runtime fuses more."""
    for graph in walk.with_subgraphs(model.graph):
        graph.ClearField("value_info")
    for output in model.graph.output:
        if output.type.HasField("tensor_type"):
            output.type.tensor_type.ClearField("shape")
    return onnx.shape_inference.infer_shapes(model)


def _restore_outputs(model: Any, declared: list[Any]) -> None:
    """A session tells its program whatever it can infer of an output's shape, and in a copy that may be more.

    So each is reshaped to its own shape, of which nothing can be inferred.
    """
    model.graph.ClearField("output")
    model.graph.output.extend(declared)
    computed = {name for node in model.graph.node for name in node.output}
    for output in model.graph.output:
        if output.name not in computed or output.name.startswith(GUARD) or not output.type.HasField("tensor_type"):
            continue
        inner, shape, same = (f"imprint_{step}_{output.name}" for step in ("inner", "shape", "same"))
        _rename(model, output.name, inner)
        model.graph.node.append(helper.make_node("Shape", [inner], [shape]))
        model.graph.node.append(helper.make_node("Abs", [shape], [same]))
        model.graph.node.append(helper.make_node("Reshape", [inner, same], [output.name]))


def _rename(model: Any, old: str, new: str) -> None:
    """Everywhere but among the model's outputs. A branch can have a value of that name too."""
    for graph in walk.with_subgraphs(model.graph):
        for node in graph.node:
            for names in (node.input, node.output):
                if old in names:
                    names[:] = [new if name == old else name for name in names]
        if graph is not model.graph:
            for value in (*graph.input, *graph.output, *graph.initializer):
                if value.name == old:
                    value.name = new
