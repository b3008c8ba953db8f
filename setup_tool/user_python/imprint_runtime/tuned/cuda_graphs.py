"""Answers the calls whose shapes recur with a CUDA graph: one launch, in place of one for each node.

A graph points into the session's arena, which all of its calls share. So they take turns, and the graphs are dropped
whenever ONNX Runtime may free something that they point at.

They are captured through the driver's library, on a stream of our own. ONNX Runtime can capture graphs too. But it
keeps them for one thread, and while it captures, CUDA fails the calls of every other thread.
"""

from __future__ import annotations

import _thread
import ctypes
import operator
import os
from contextlib import contextmanager
from ctypes import byref, c_void_p
from functools import partial
from typing import Any, Callable, Iterator, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from .. import devices
from ..interruptions import ignoring, is_from_a_signal_handler
from . import captures
from .handlers import arenas_to_shrink

_MOST_GRAPHS, _MOST_BYTES = 64, 64 << 20  # the second is of all their inputs and outputs
_MOST_SHAPES = 1000  # that are remembered
CALLS_BEFORE_A_GRAPH = 3  # a capture takes as long as several calls
_MOST_FAILURES = 3
_NO_WAITING = "disable_synchronize_execution_providers"  # an entry of RunOptions
_DTYPES = {"tensor(float)": np.float32, "tensor(int32)": np.int32, "tensor(int64)": np.int64}
# Parts of operators' names. The first keep a plan for their last shapes alone. The second keep a row of ones, and
# replace it when they need a longer one.
_FREE_ON_A_CHANGE = ("Conv", "LSTM", "GRU", "RNN", "FT", "fft", "DecoderAttention", "LongformerAttention", "QAttention")
_FREE_ON_GROWTH = ("Gemm",)
# The numbers and layouts of cuda.h.
_NON_BLOCKING, _RELAXED = 1, 2  # a stream that waits for no other; a capture that forbids nothing to other threads
_COPY, _HOST_FUNCTION = 1, 3  # types of node
_MEMORY_TYPE, _ON_HOST, _ON_DEVICE = 2, 1, 2  # an attribute of a pointer, and its values
# Places in CUDA_MEMCPY3D, as 25 words. Each side has its type of memory, a host's pointer and a device's, in a row.
_COPY_WORDS, _SOURCE, _TARGET, _WIDTH = 25, 4, 15, 22
_ON_THE_CPU = "a part of the model runs on the CPU"

_streams: WeakKeyDictionary[Any, Stream] = WeakKeyDictionary()  # by native session, which its stream must outlive


class _OnTheGpu(NamedTuple):
    pointer: int
    shape: tuple[int, ...]
    dtype: Any


class _Graph(NamedTuple):
    handle: int
    inputs: list[_OnTheGpu]
    outputs: list[Any]  # the same; or an array, for one that the CPU works out from the shapes alone


class CudaGraphs:
    def __init__(self, onnxruntime: Any, device: int) -> None:
        self._onnxruntime, self._device, self._stream = onnxruntime, device, Stream(device)
        self._lock, self._is_busy = _thread.RLock(), False
        self._graphs: dict[Any, _Graph] = {}  # by kind of call
        self._calls: dict[Any, int] = {}  # how many of each kind ran plainly
        self._largest: list[list[int]] = []  # the sizes of the calls that no earlier one was as large as
        self._bytes = self._failures = 0
        self.replays = 0
        self.why_not = "no shape recurred"  # why it has no graph, if it has none

    @property
    def provider_options(self) -> dict[str, str]:
        return {"user_compute_stream": str(self._stream.handle), "do_copy_in_default_stream": "1"}

    def attach(self, session: Any) -> None:
        """It was made with those options, and has recorded where its nodes run."""
        self._session = session
        _streams[vars(session)["_sess"]] = self._stream
        self._dtypes = {each.name: _DTYPES.get(each.type) for each in session.get_inputs()}
        parts = session.get_provider_graph_assignment_info()
        operators = " ".join({node.op_type for part in parts for node in part.get_nodes()})
        self._frees_on_a_change = any(name in operators for name in _FREE_ON_A_CHANGE)
        self._frees_on_growth = any(name in operators for name in _FREE_ON_GROWTH)

    def run(self, method: Any, names: list[str], feeds: Any, run_options: Any) -> Any:
        with self._lock:
            if self._is_busy:
                raise RuntimeError("a signal handler called it during a call")
            try:
                self._is_busy = True
                return self._run(method, names, feeds, run_options)
            finally:
                self._is_busy = False

    def _run(self, method: Any, names: list[str], feeds: Any, run_options: Any) -> Any:
        arrays = self._as_arrays(feeds)
        kind = _kind_of(method, names, arrays, run_options)
        if kind in self._graphs:
            return self._replay(self._graphs[kind], arrays)

        is_larger = self._frees_on_growth and kind not in self._calls and self._is_larger(arrays)
        if is_larger or _shrinks_the_arena(run_options) or (self._frees_on_a_change and kind not in self._calls):
            self._drop()
        outputs = method(self._session, names, feeds, run_options)
        if is_larger and kind and run_options is None:  # so every node has run
            self._largest = [_sizes_of(arrays), *self._largest[:_MOST_SHAPES]]
        if kind and (kind in self._calls or len(self._calls) < _MOST_SHAPES):
            self._calls[kind] = self._calls.get(kind, 0) + 1
            if self._calls[kind] >= CALLS_BEFORE_A_GRAPH and self._has_room_for([*arrays.values(), *outputs]):
                self._try_to_capture(method, kind, names, arrays, outputs)
        return outputs

    def _as_arrays(self, feeds: Any) -> dict[str, Any]:
        """ONNX Runtime takes a list for a tensor of its input's type."""
        arrays = dict(feeds)
        for name, value in arrays.items():
            if type(value) is list and self._dtypes.get(name):
                with ignoring(TypeError, ValueError, OverflowError):
                    arrays[name] = np.array(value, self._dtypes[name])
        return arrays

    def _is_larger(self, arrays: dict[str, Any]) -> bool:
        """Unless an earlier call was as large on every axis."""
        if not all(type(array) is np.ndarray for array in arrays.values()):
            return True
        sizes = _sizes_of(arrays)
        return not any(len(each) == len(sizes) and all(map(operator.ge, each, sizes)) for each in self._largest)

    def _drop(self) -> None:
        self._graphs.clear()
        self._calls.clear()
        if self._bytes:
            self._bytes = 0
            with captures.alone_on_the_gpu():  # freeing may wait for the GPU
                self._stream.free_all()

    def _has_room_for(self, arrays: list[Any]) -> bool:
        if len(self._graphs) >= _MOST_GRAPHS or self._failures >= _MOST_FAILURES:
            return False
        if not all(type(array) is np.ndarray and array.size and array.dtype.kind in "fiub" for array in arrays):
            return False
        return self._bytes + sum(array.nbytes for array in arrays) <= _MOST_BYTES

    def _try_to_capture(self, method: Any, kind: Any, names: list[str], arrays: Any, outputs: list[Any]) -> None:
        """Right after a plain call of that kind, which has left every kernel ready for it."""
        try:
            with captures.alone_on_the_gpu() as is_alone, self._stream.in_use():
                if is_alone:
                    self._graphs[kind] = self._capture(names, arrays, outputs)
        except Exception as error:
            if is_from_a_signal_handler(error):
                raise
            self._failures, self.why_not = self._failures + 1, str(error)
            with ignoring(Exception):  # CUDA keeps the error for this thread's next kernel, which could be anyone's
                method(self._session, names, arrays, None)

    def _capture(self, names: list[str], feeds: dict[str, Any], outputs: list[Any]) -> _Graph:
        session = self._session
        inputs_on_cpu = _on_the_cpu(session.get_inputs(), session.get_input_memory_infos())
        if inputs_on_cpu:  # a graph would keep their values of now
            raise RuntimeError(f"its input {min(inputs_on_cpu)} is read on the CPU")
        binding, results = session.io_binding(), []
        inputs = [self._bind(binding.bind_input, name, array) for name, array in feeds.items()]
        outputs_on_cpu = _on_the_cpu(session.get_outputs(), session.get_output_memory_infos())
        for name, array in zip(names, outputs):
            results.append(array.copy() if name in outputs_on_cpu else self._bind(binding.bind_output, name, array))
        options = self._onnxruntime.RunOptions()
        options.add_run_config_entry(_NO_WAITING, "1")
        return _Graph(self._stream.capture(partial(session.run_with_iobinding, binding, options)), inputs, results)

    def _bind(self, bind: Any, name: str, array: Any) -> _OnTheGpu:
        self._bytes += array.nbytes
        pointer = self._stream.allocate(array.nbytes)
        bind(name, "cuda", self._device, array.dtype.type, array.shape, pointer)
        return _OnTheGpu(pointer, array.shape, array.dtype)

    def _replay(self, graph: _Graph, feeds: dict[str, Any]) -> list[Any]:
        """Each result is a new array, which no later call overwrites."""
        stream, inputs, outputs = self._stream, list(map(np.ascontiguousarray, feeds.values())), []
        with stream.in_use():
            for array, place in zip(inputs, graph.inputs):
                stream.upload(array, place.pointer)
            stream.launch(graph.handle)
            for place in graph.outputs:
                if isinstance(place, _OnTheGpu):
                    outputs.append(np.empty(place.shape, place.dtype))
                    stream.download(place.pointer, outputs[-1])
                else:
                    outputs.append(place.copy())
            stream.wait()
        self.replays += 1
        return outputs


def _kind_of(method: Any, names: Any, feeds: Any, run_options: Any) -> Any:
    """What calls must have in common to share a graph. None for one that has to run plainly."""
    if method.__name__ != "run" or len(set(names)) < len(names):
        return None
    if run_options is not None and (run_options.terminate or _shrinks_the_arena(run_options)):
        return None
    kind: list[Any] = [*names]
    for name, array in feeds.items():
        if type(array) is not np.ndarray or not array.dtype.isnative:
            return None
        kind.append((name, array.dtype, array.shape))
    return tuple(kind)


def _sizes_of(arrays: dict[str, Any]) -> list[int]:
    return [size for name in sorted(arrays) for size in arrays[name].shape]


def _shrinks_the_arena(run_options: Any) -> bool:
    return run_options is not None and "gpu" in arenas_to_shrink(run_options)


def _on_the_cpu(values: Any, memories: Any) -> set[str]:
    return {value.name for value, memory in zip(values, memories) if memory.name != "Cuda"}


class Stream:
    def __init__(self, device: int) -> None:
        self._driver, self._process, self._getpid = devices.driver_library(), os.getpid(), os.getpid
        self._owned: list[tuple[Any, c_void_p]] = []  # each handle, after the function that frees it
        self._popped = byref(c_void_p())  # where the driver writes a context that nothing reads
        self._call("cuInit", 0)
        self._context = c_void_p(self._made_by("cuDevicePrimaryCtxRetain", device))
        with self.in_use():
            self.handle = self._made_by("cuStreamCreate", _NON_BLOCKING)
        self._itself = c_void_p(self.handle)

    def __del__(self) -> None:
        """It can outlive the modules. A forked child must not touch the GPU."""
        if getattr(self, "_itself", None) and self._process == self._getpid():
            self.free_all()
            self._driver.cuStreamDestroy_v2(self._itself)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """For the methods below. The thread gets its own context back afterwards."""
        self._call("cuCtxPushCurrent_v2", self._context)
        try:
            yield
        finally:
            self._driver.cuCtxPopCurrent_v2(self._popped)

    def allocate(self, size: int) -> int:
        pointer = self._made_by("cuMemAlloc_v2", size)
        self._owned.append((self._driver.cuMemFree_v2, c_void_p(pointer)))
        return pointer

    def free_all(self) -> None:
        """Its graphs and its memory."""
        self._driver.cuCtxPushCurrent_v2(self._context)
        try:
            while self._owned:
                free, handle = self._owned.pop()
                free(handle)
        finally:
            self._driver.cuCtxPopCurrent_v2(self._popped)

    def upload(self, array: Any, pointer: int) -> None:
        self._call("cuMemcpyHtoDAsync_v2", pointer, array.ctypes.data, array.nbytes, self.handle)

    def download(self, pointer: int, array: Any) -> None:
        self._call("cuMemcpyDtoHAsync_v2", array.ctypes.data, pointer, array.nbytes, self.handle)

    def launch(self, graph: int) -> None:
        self._call("cuGraphLaunch", graph, self.handle)

    def wait(self) -> None:
        self._call("cuStreamSynchronize", self.handle)

    def capture(self, work: Callable[[], None]) -> int:
        """A graph of what `work` puts on the stream. It fails if `work` waits for a result, as it must to read one."""
        captured = c_void_p()
        try:
            try:
                self._call("cuStreamBeginCapture_v2", self.handle, _RELAXED)
                work()
            finally:
                self._call("cuStreamEndCapture", self.handle, byref(captured))
            self._detach_from_the_host(captured)
            graph = self._made_by("cuGraphInstantiateWithFlags", captured, 0)
            self._owned.append((self._driver.cuGraphExecDestroy, c_void_p(graph)))
            return graph
        finally:
            if captured:
                self._driver.cuGraphDestroy(captured)

    def _detach_from_the_host(self, graph: c_void_p) -> None:
        """Some kernels get a table from pinned memory, which later runs use again. The graph gets its own copy."""
        count, kind = ctypes.c_size_t(), ctypes.c_int()
        self._call("cuGraphGetNodes", graph, 0, byref(count))
        nodes = (c_void_p * count.value)()
        self._call("cuGraphGetNodes", graph, nodes, byref(count))
        for node in nodes:
            self._call("cuGraphNodeGetType", node, byref(kind))
            if kind.value == _COPY:
                self._keep_source_of(node)
            elif kind.value == _HOST_FUNCTION:
                raise RuntimeError(_ON_THE_CPU)
        self.wait()

    def _keep_source_of(self, node: Any) -> None:
        copy = (ctypes.c_uint64 * _COPY_WORDS)()
        self._call("cuGraphMemcpyNodeGetParams", node, copy)
        source, source_memory = self._side_of(copy, _SOURCE)
        if self._side_of(copy, _TARGET)[1] != _ON_DEVICE:
            raise RuntimeError(_ON_THE_CPU)
        if source_memory == _ON_DEVICE:
            return
        width, height, depth = copy[_WIDTH:]
        if source_memory != _ON_HOST or height * depth > 1:  # pageable memory may have been reused within the run
            raise RuntimeError(_ON_THE_CPU)
        kept = self.allocate(width)
        self._call("cuMemcpyHtoDAsync_v2", kept, source, width, self.handle)
        copy[0] = 0  # the source's offset
        copy[_SOURCE : _SOURCE + 3] = [_ON_DEVICE, 0, kept]
        self._call("cuGraphMemcpyNodeSetParams", node, copy)

    def _side_of(self, copy: Any, side: int) -> tuple[int, int]:
        """A copy's address, and its type of memory: 0 for pageable memory, which the driver does not know."""
        stated, on_host, on_device = copy[side : side + 3]
        offset, memory = copy[side - _SOURCE], ctypes.c_int()
        address = offset + (on_host if stated & 0xFF == _ON_HOST else on_device)
        self._driver.cuPointerGetAttribute(byref(memory), _MEMORY_TYPE, c_void_p(address))
        return address, memory.value

    def _made_by(self, function: str, *arguments: Any) -> int:
        made = c_void_p()
        self._call(function, byref(made), *arguments)
        return made.value or 0

    def _call(self, function: str, *arguments: Any) -> None:
        words = [c_void_p(each) if type(each) is int else each for each in arguments]
        status = getattr(self._driver, function)(*words)
        if status:
            raise RuntimeError(f"CUDA failure {status} in {function}")
