"""Makes a session with a `Setting`, and runs it. A program and the measuring child both do so with this code.

A GPU answers in silence some calls that the CPU refuses, so the session has guards, which `graphs/indices.py` finds.
An input that holds indices is checked before the call. An index that the model computes becomes one more output,
which is checked after it. ONNX Runtime can keep a node on the CPU by its name instead, but with CUDA that crashes 1.32.
"""

from __future__ import annotations

import os
from contextlib import ExitStack
from typing import Any

import numpy as np

from ..interruptions import ignoring
from . import protobuf, session_options
from .handlers import SHRINK
from .identity import Source, data_file_names
from .setting import Setting
from .thread_pool import options_with

# On a GPU, its fused kernel reads past the table of positions when a text is too long.
_UNCHECKED_FUSION = "EmbedLayerNormFusion"
# The first moves a layer norm to an axis where it cannot be fused. The second makes a Reshape fail on an empty batch.
_NOT_FOR_A_COPY = ("TransposeOptimizer", "ReshapeFusion")
# In these rewrites a Reshape checks the number of channels, and lets any pass in an empty tensor.
_CHECKED_BY_RESHAPE = {"products", "transposed", "batch_norms", "spectrograms"}
_PLAIN_ATTENTION = "16"  # CUDA's other kernels give NaN for a text that is all masked
# For a rewritten model. CUDA's kernels count in 32 bits, and a tensor of 2**31 floats would fill it.
_MOST_MEMORY = 8 << 30
GUARD = "imprint_guard_"  # how the name of an added output starts
_ITSELF = "imprint-weights"  # the name of a model's own bytes, as a file of external data


class RefusedError(Exception):
    """The CPU must answer this call, which it probably refuses."""


class GuardedSession:
    def __init__(
        self, onnxruntime: Any, setting: Setting, guards: Any, source: Source, copy: dict[str, Any], own: Any = None
    ) -> None:
        """`guards` is that field of an entry, and `copy` is of the program's `own` options, which can cancel the load.

        For a setting with rewrites, `source` is the rewritten copy, which has the guards' outputs already.
        """
        self._onnxruntime, self.setting, self._guards = onnxruntime, setting, Guards(guards)
        added = self._guards.outputs
        named = {**copy["named"], "enable_fallback": 0}
        if guards:
            named["disabled_optimizers"] = [*named.get("disabled_optimizers", ()), _UNCHECKED_FUSION]
        if source.path and added:  # for the external data of a branch, which is not taken from memory
            folder = os.path.dirname(str(source.as_given)) or os.curdir
            copy = session_options.with_entry(copy, session_options.DATA_FOLDER, folder)
        if setting.rewrites or setting.cuda_graphs:
            # A graph overwrites what else lies in its arena. Memory patterns would add a block for each shape.
            copy = session_options.with_entry(copy, "session.use_env_allocators", "0")
            copy = session_options.with_attributes(copy, enable_mem_pattern=0)
        if setting.rewrites:
            setting = setting.with_options(_options_for_a_copy(setting))
            named["disabled_optimizers"] = [*named.get("disabled_optimizers", ()), *_NOT_FOR_A_COPY]
        self.graphs = None
        if setting.cuda_graphs:
            from .cuda_graphs import CudaGraphs

            self.graphs = CudaGraphs(onnxruntime, _device_of(setting))
            setting = setting.with_options(self.graphs.provider_options)
            copy = session_options.with_entry(copy, session_options.RECORD_PLACEMENT, "1")
        options = options_with(onnxruntime, copy, setting, own)
        with ExitStack() as mapped_files:
            model = source.as_given
            if added and not setting.rewrites:
                model = _in_memory(source, options, mapped_files) + self._guards.added_to_the_model()
            self.session = setting.make_session(onnxruntime, model, options, named)
        if added:
            self.session._outputs_meta = self.session.get_outputs()[: -len(added)]
            self.session._model_bytes = None
        if self.graphs:
            self.graphs.attach(self.session)
        self._names = [output.name for output in self.session.get_outputs()]
        floats = [each.name for each in self.session.get_inputs() if each.type == "tensor(float)"]
        if set(setting.rewrites) - {"attention"}:  # the others can put NaN in other places
            self._guards.finite_inputs = floats
        if _CHECKED_BY_RESHAPE.intersection(setting.rewrites):
            self._guards.filled_inputs = floats

    def run(self, method: Any, output_names: Any, feeds: Any, run_options: Any = None) -> Any:
        """Raises RefusedError rather than answer a call that the CPU would not."""
        guards = self._guards
        if not guards.admit_inputs(feeds):
            raise RefusedError("only the CPU can be trusted with one of its inputs")
        if not (guards.outputs or self.graphs):
            return method(self.session, output_names, feeds, run_options)
        if isinstance(output_names, (str, bytes)):  # which would be taken for a list of letters
            raise RefusedError("the outputs' names are no list")
        names = list(output_names or self._names)
        if self.graphs:
            outputs = self.graphs.run(method, names + guards.outputs, feeds, run_options)
        else:
            outputs = method(self.session, names + guards.outputs, feeds, run_options)
        if not guards.admit_outputs(outputs[len(names) :]):
            raise RefusedError("an index is out of range")
        return outputs[: len(names)]

    def free_its_arena(self, feeds: Any) -> None:
        """ONNX Runtime does so only at the end of a call, be it one that was cancelled before it began."""
        options = self._onnxruntime.RunOptions()
        options.add_run_config_entry(SHRINK, f"gpu:{_device_of(self.setting)}")
        options.terminate = True
        with ignoring(Exception):
            self.run(type(self.session).run, None, feeds, options)


def _device_of(setting: Setting) -> int:
    return int(setting.options.get("device_id", 0))


def _options_for_a_copy(setting: Setting) -> dict[str, str]:
    limit = int(setting.options.get("gpu_mem_limit", _MOST_MEMORY))
    options = {"gpu_mem_limit": str(min(limit, _MOST_MEMORY))}
    if "attention" in setting.rewrites:
        options["sdpa_kernel"] = _PLAIN_ATTENTION
    return options


class Guards:
    def __init__(self, stored: dict[str, Any]) -> None:
        self._ranges = list(stored.get("ranges", {}).items())
        self._needs_ordinary_inputs = bool(stored.get("ordinary"))
        self.finite_inputs: list[str] = []  # that may have no NaN or infinity
        self.filled_inputs: list[str] = []  # that may not be empty
        self._nodes: dict[tuple[str, str], int] = {}  # each added operator and its operand, with its output's place
        self._lookups = []
        for lookup in stored.get("lookups", ()):
            places = self._add("Identity", lookup["indices"]), self._add("Shape", lookup["table"])
            self._lookups.append((*places, lookup["axis"], lookup["kind"]))
        self._divisors = [self._add("Identity", name) for name in stored.get("divisors", ())]
        self.outputs = [f"{GUARD}{place}" for place in self._nodes.values()]

    def added_to_the_model(self) -> bytes:
        nodes = []
        for (operator, operand), output in zip(self._nodes, self.outputs):
            nodes.append(protobuf.node(operator, [operand], output))
        return protobuf.graph(nodes, [], map(protobuf.value, self.outputs))

    def admit_inputs(self, feeds: Any) -> bool:
        for name, (least, greatest) in self._ranges:
            if name in feeds and not _is_within(as_array(feeds[name]), least, greatest):
                return False
        for name in self.finite_inputs:
            if name in feeds and not np.isfinite(as_array(feeds[name])).all():
                return False
        for name in self.filled_inputs:
            if name in feeds and not as_array(feeds[name]).size:
                return False
        if self._needs_ordinary_inputs:
            for array in map(as_array, feeds.values()):
                if not array.size or (array.dtype.kind == "f" and not np.isfinite(array).all()):
                    return False
        return True

    def admit_outputs(self, outputs: list[Any]) -> bool:
        """`outputs` are the added ones."""
        arrays = list(map(as_array, outputs))
        for indices, shape, axis, kind in self._lookups:
            if not _are_in_range(arrays[indices], arrays[shape], axis, kind):
                return False
        return all(arrays[place].dtype.kind == "f" or arrays[place].all() for place in self._divisors)

    def _add(self, operator: str, operand: str) -> int:
        return self._nodes.setdefault((operator, operand), len(self._nodes))


def _are_in_range(indices: Any, shape: Any, axis: int, kind: str) -> bool:
    if kind == "coordinates":  # each row of the indices has one for each of several axes
        sizes = shape[axis : axis + indices.shape[-1]]
        return bool((indices < sizes).all() and (indices >= -sizes).all())
    size = shape[axis]
    return _is_within(indices, -size if kind == "signed" else 0, size - 1)


def _is_within(array: Any, least: int, greatest: int) -> bool:
    if not array.dtype.isnative:  # ONNX Runtime reads its bytes as if it were
        return False
    return not array.size or bool(least <= array.min() and array.max() <= greatest)


def as_array(value: Any) -> Any:
    if type(value) is np.ndarray:
        return value
    return value.numpy() if hasattr(value, "device_name") else np.asarray(value)


def _in_memory(source: Source, options: Any, mapped_files: ExitStack) -> bytes:
    """The model without its weights, which `options` are given instead. To pass them in its bytes takes twice as long.

    ONNX Runtime copies them as it loads, so the session does not depend on the files.
    """
    content = mapped_files.enter_context(_mapped(source.path)) if source.path else source.content
    model = protobuf.without_weights(content, _ITSELF)
    files = {_ITSELF: content}
    for name in data_file_names(Source(model, source.folder)):
        files[name] = mapped_files.enter_context(_mapped(source.data_file(name)))
    buffers = list(files.values())
    options.add_external_initializers_from_files_in_memory(list(files), buffers, [len(each or b"") for each in buffers])
    return model


def _mapped(path: str) -> Any:
    """Reading the file would make one more copy of it."""
    import mmap

    with open(path, "rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
