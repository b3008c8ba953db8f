"""The stand-in's CUDA driver: streams, memory and graphs, with the traps of the real ones.

A graph that points at memory which its session has freed gives rubbish. To wait for the GPU during a capture fails.
STAND_IN_FREE is how many values of input fit in an arena that has a limit.
"""

import ctypes
import os
import sys
import time
from functools import partial

import numpy as np
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession, IOBinding

_memory, _graphs = {}, {}  # by address, and by handle
_greedy = set()  # the arenas that took all that was free, and have not shrunk since
_capturing = []  # the work of the one capture that may be under way


class Arena:
    def __init__(self, model):
        self._has_plans, self._has_ones = b"Conv" in model, b"Gemm" in model
        self._shapes, self._largest = None, 0
        self.age = 0  # how often something in it was freed

    def shrink(self):
        self.age += 1
        _greedy.discard(self)

    def make_room_for(self, feeds, options):
        shapes = list(map(_shape_of, feeds.values()))
        size = sum(np.prod(shape) for shape in shapes)
        if "gpu_mem_limit" in options and size > float(os.environ.get("STAND_IN_FREE", "inf")):
            _greedy.add(self)
        if _greedy:
            raise RuntimeError("Failed to allocate memory for requested buffer")
        if (self._has_plans and shapes != self._shapes) or (self._has_ones and size > self._largest):
            self.age += 1
        self._shapes, self._largest = shapes, max(size, self._largest)


def _shape_of(value):
    if isinstance(value, list) and not (value and isinstance(value[0], np.ndarray)):  # and no sequence of tensors
        return np.shape(value)
    return tuple(value.shape()) if hasattr(value, "device_name") else getattr(value, "shape", ())


def wait_for_the_gpu():
    if _capturing:
        raise RuntimeError("CUDA failure 900: operation not permitted when stream is capturing")


class _Driver:
    """A function that returns nothing has succeeded. One that is not here does nothing."""

    def __getattr__(self, name):
        return lambda *_: 0

    def cuStreamCreate(self, made, flags):
        made._obj.value = 1

    def cuMemAlloc_v2(self, made, size):
        block = np.full(size.value, 0xFF, np.uint8)
        made._obj.value = block.ctypes.data
        _memory[block.ctypes.data] = block

    def cuMemFree_v2(self, pointer):
        del _memory[pointer.value]

    def cuMemcpyHtoDAsync_v2(self, pointer, source, size, stream):
        ctypes.memmove(_memory[pointer.value].ctypes.data, source, size.value)

    def cuMemcpyDtoHAsync_v2(self, target, pointer, size, stream):
        ctypes.memmove(target, _memory[pointer.value].ctypes.data, size.value)

    def cuStreamBeginCapture_v2(self, stream, mode):
        _capturing.append(None)
        time.sleep(0.002)  # for other threads to get in the way

    def cuStreamEndCapture(self, stream, made):
        work = _capturing.pop()
        made._obj.value = id(work)
        _graphs[id(work)] = work

    def cuGraphInstantiateWithFlags(self, made, graph, flags):
        made._obj.value = graph.value

    def cuGraphExecDestroy(self, graph):
        del _graphs[graph.value]

    def cuGraphLaunch(self, graph, stream):
        time.sleep(0)
        _graphs[graph.value]()


def _launch(native, age, inputs, outputs):
    def at(dtype, shape, pointer):
        return _memory[pointer].view(dtype).reshape(shape)

    results = native.replay(list(outputs), {name: at(*place) for name, place in inputs.items()})
    for place, result in zip(outputs.values(), results, strict=True):
        at(*place)[...] = result if native.arena.age == age else 7


def _binding(side, on_the_cpu):
    def bind(self, name, device_type="cpu", *place, **named):
        if device_type != "cuda" or len(place) < 4 or place[3] not in _memory:
            return on_the_cpu(self, name, device_type, *place, **named)
        vars(self).setdefault(side, {})[name] = place[1:]
        return None

    return bind


def _run_with_iobinding(self, binding, run_options=None, plainly=InferenceSession.run_with_iobinding):
    if "inputs" not in vars(binding):
        return plainly(self, binding, run_options)
    if b"NonZero" in self._sess._model:  # whose result's shape the CPU has to wait for
        raise RuntimeError("CUDA failure 900: operation not permitted when stream is capturing")
    _capturing[0] = partial(_launch, self._sess, self._sess.arena.age, binding.inputs, binding.outputs)
    return None


def _library(name, *more, real=ctypes.CDLL, **named):
    """The smoke test asks the driver too, and gets the machine's."""
    is_for_graphs = name in ("libcuda.so.1", "nvcuda.dll") and "cuda_graphs" in sys._getframe(2).f_code.co_filename
    return _Driver() if is_for_graphs else real(name, *more, **named)


IOBinding.bind_input = _binding("inputs", IOBinding.bind_input)
IOBinding.bind_output = _binding("outputs", IOBinding.bind_output)
InferenceSession.run_with_iobinding = _run_with_iobinding
ctypes.CDLL = _library
