"""The calls that `check` replays: made up from a model's signature, or read from the user's files."""

from __future__ import annotations

import itertools
import os
import pickle
import re
from contextlib import suppress
from typing import Any, Iterator

import numpy as np

from ..imprint_runtime.names import CPU
from ..imprint_runtime.record.copies import size_of
from ..imprint_runtime.record.tallies import is_varied, sizes_of
from ..protocol import reply

_TYPES = {"float": "float32", "double": "float64", "string": "object"}
# Sizes for dimensions that nobody gave, by what their names say.
_USUAL = {r"\+|total": 128, "past|cache": 0, "batch": 1, "channel": 3, "height|width|^[hw]$": 224, "sample": 16000}
_SAMPLE_RATE = re.compile(r"^sr$|sampl.*rate", re.IGNORECASE)
_CACHE = re.compile(r"past|cache", re.IGNORECASE)
_STATE = re.compile(r"^(state|hidden|cell|[hc])_?[\dn]?$", re.IGNORECASE)
_RESIZED_CALLS, _RESIZED_BYTES = 12, 1_000_000_000
_AUDIO_FRAME = 512  # samples, for a model that takes a stream of sound and its state


def write_calls(
    report: dict[str, Any], onnxruntime: Any, model: str, folder: str, inputs: list[str], shapes: dict[str, list[int]]
) -> None:
    """Writes them as a recording does: the samples, and then the same in other sizes."""
    signature = onnxruntime.InferenceSession(model, providers=[CPU]).get_inputs()
    report["is_loaded"] = True
    reply(report)
    samples = [_from_file(path, signature) for path in inputs] or [generated(signature, shapes)]
    axes, kind = _varying_axes(signature, shapes)
    report["samples"] = [_write_call(sample, folder) for sample in samples]
    report["resized"] = []
    most = min(_RESIZED_CALLS, _RESIZED_BYTES // max(1, size_of(samples[0])))
    with suppress(IndexError, MemoryError):  # an axis that is empty cannot be stretched
        for feeds in itertools.islice(_resized_in_turn(samples, axes), most):
            report["resized"].append(_write_call(feeds, folder)["file"])
    report["inputs"] = dict(zip(samples[0], _shapes_of(samples[0])))
    report["varies_in_use"] = kind == "free sequence" if len(samples) == 1 else len(set(map(_shapes_of, samples))) > 1
    report["has_open_sizes"] = kind in ("free sequence", "free image") and not inputs


def _write_call(feeds: dict[str, Any], folder: str) -> dict[str, Any]:
    name = os.urandom(8).hex()
    with open(os.path.join(folder, name), "xb") as file:
        pickle.dump([None, feeds], file, protocol=5)
    return {"file": name, "sizes": sizes_of(feeds), "is_varied": is_varied(feeds)}


def _from_file(path: str, signature: list[Any]) -> dict[str, Any]:
    try:
        with np.load(path, allow_pickle=False) as archive:
            arrays = dict(archive)
    except Exception as error:
        raise ValueError(f"{path} is not an .npz file of plain arrays") from error
    feeds = {}
    for tensor in signature:
        if tensor.name not in arrays:
            raise ValueError(f"{path} lacks {tensor.name}; it has {', '.join(arrays) or 'nothing'}")
        array, dtype = arrays[tensor.name], _dtype(tensor)
        if np.can_cast(array.dtype, dtype, "same_kind"):  # numpy's defaults, such as float64, are rarely the model's
            array = array.astype(dtype)
        feeds[tensor.name] = array
    return feeds


def generated(signature: list[Any], shapes: dict[str, list[int]]) -> dict[str, Any]:
    """Made-up inputs for a model. `shapes` gives whole inputs, or single dynamic dimensions, by name."""
    sizes = _given_sizes(signature, shapes)
    random = np.random.default_rng(0)
    is_audio = any(_SAMPLE_RATE.search(tensor.name) for tensor in signature)
    feeds = {}
    for tensor in signature:
        shape = shapes.get(tensor.name) or _shape(tensor, sizes, is_audio)
        feeds[tensor.name] = _values(tensor, shape, random)
    return _with_true_lengths(feeds)


def _given_sizes(signature: list[Any], shapes: dict[str, list[int]]) -> dict[str, int]:
    """The dynamic dimensions that `shapes` sets: by name, or within an input's whole shape."""
    declared = {tensor.name: tensor.shape for tensor in signature}
    dimensions = {size for shape in declared.values() for size in shape if isinstance(size, str)}
    sizes: dict[str, int] = {}
    for name, given in shapes.items():
        if name in dimensions and len(given) == 1:
            sizes.setdefault(name, given[0])
        elif name in dimensions or name not in declared:
            known = ", ".join(sorted(dimensions.union(declared)))
            raise ValueError(f"--shape {name} fits no input or dynamic dimension; the model has {known}")
        else:
            pairs = list(zip(declared[name], given))
            differs = any(isinstance(size, int) and size != value for size, value in pairs)
            if declared[name] and (differs or len(given) != len(declared[name])):  # an unknown rank is an empty list
                raise ValueError(f"{name} has the shape {declared[name]}, which {given} does not fit")
            sizes.update({size: value for size, value in pairs if size in dimensions})
    return sizes


def _is_batch(tensor: Any, axis: int) -> bool:
    if "batch" in str(tensor.shape[axis]).lower():
        return True
    if _STATE.search(tensor.name) and len(tensor.shape) == 3:  # layers, batch, width
        return axis == 1
    return axis == 0 and len(tensor.shape) > 1


def _channel_axis(shape: Any) -> int:
    """Of a batch of images: the last if its size says so, or else the second."""
    is_last = shape[3] in (1, 3, 4) or "channel" in str(shape[3]).lower()
    return 3 if is_last and shape[1] not in (1, 3, 4) else 1


def _with_true_lengths(feeds: dict[str, Any]) -> dict[str, Any]:
    """Sets each input such as `input_lengths` to the length of its sequence: the one of that name, or the first."""
    sequences = [name for name, array in feeds.items() if array.ndim > 1]
    for name, array in feeds.items():
        if sequences and array.ndim <= 1 and array.dtype.kind in "iu" and re.search(r"len(gth)?s?$", name.lower()):
            its_own = [sequence for sequence in sequences if name.startswith(sequence.partition("_")[0])]
            feeds[name] = np.full(array.shape, max(feeds[(its_own or sequences)[0]].shape[1:]), array.dtype)
    return feeds


def _shape(tensor: Any, sizes: dict[str, int], is_audio: bool) -> list[int]:
    """A shape without dynamic dimensions. A guess for a named one is added to `sizes`, so that all inputs agree."""
    shape = []
    for axis, size in enumerate(tensor.shape):
        if isinstance(size, int):
            shape.append(size)
        elif size and size != "?":
            shape.append(sizes.setdefault(size, _usual_size(tensor, axis, is_audio)))
        else:
            shape.append(_usual_size(tensor, axis, is_audio))
    return shape


def _usual_size(tensor: Any, axis: int, is_audio: bool) -> int:
    """A guess for a dynamic dimension: by its name, or else by its place in the shape."""
    for pattern, size in _USUAL.items():
        if re.search(pattern, tensor.shape[axis] or "", re.IGNORECASE):
            return size
    if _is_batch(tensor, axis):
        return 1
    if _CACHE.search(tensor.name):  # a decoder's first step
        return 0
    if len(tensor.shape) == 4:
        return 3 if axis == _channel_axis(tensor.shape) else 224
    return _AUDIO_FRAME if is_audio else 128


def _dtype(tensor: Any) -> Any:
    name = re.sub(r"^tensor\((\w+)\)$", r"\1", tensor.type)
    try:
        return np.dtype(_TYPES.get(name, name))
    except (TypeError, ValueError, SyntaxError):  # numpy reads the comma of a map as one between fields
        raise ValueError(f"{tensor.name} is a {tensor.type}, which numpy cannot hold") from None


def _values(tensor: Any, shape: list[int], random: Any) -> Any:
    """Plausible values for an input, going by its type and its name."""
    name = tensor.name.lower()
    dtype = _dtype(tensor)
    if dtype.kind == "O":
        return np.full(shape, "a short example", dtype)
    if _SAMPLE_RATE.search(name):
        return np.full(shape, 16000, dtype)
    if _STATE.search(name):
        return np.zeros(shape, dtype)
    if name == "scales" and shape == [3]:  # a VITS voice's noise, pace and pace noise, as Piper sets them
        return np.array([0.667, 1, 0.8], dtype)
    if "mask" in name or (dtype.kind == "f" and re.search("scale|speed|temperature", name)):
        return np.ones(shape, dtype)
    if dtype.kind == "f":
        return np.asarray(random.standard_normal(shape), dtype)
    if dtype.kind == "b" or re.search("type|segment|^sid$|speaker", name):
        return np.zeros(shape, dtype)
    if "position" in name and shape:
        return np.broadcast_to(np.arange(shape[-1], dtype=dtype), shape).copy()
    # Small enough for nearly any vocabulary, and never the padding token.
    return np.asarray(random.integers(1, 100 if shape else 2, shape), dtype)


def _varying_axes(signature: list[Any], shapes: dict[str, list[int]]) -> tuple[dict[str, list[int]], str | None]:
    """The axes of each input to change from call to call, and their kind: the one most likely to change in use."""
    for kind in ("free sequence", "free image", "fixed sequence", "batch", "fixed image"):
        axes: dict[str, list[int]] = {}
        for tensor in signature:
            for axis in range(len(tensor.shape)):
                if _kind_of_axis(tensor, axis, shapes) == kind:
                    axes.setdefault(tensor.name, []).append(axis)
        if axes:
            return axes, kind
    return {}, None


def _kind_of_axis(tensor: Any, axis: int, shapes: dict[str, list[int]]) -> str | None:
    """What an axis seems to measure; or None for one that must not change, being static or the channels."""
    size = tensor.shape[axis]
    if isinstance(size, int):
        return None
    name = str(size or "").lower()
    is_image = len(tensor.shape) == 4
    if "channel" in name or (is_image and axis == _channel_axis(tensor.shape)):
        return None
    if _is_batch(tensor, axis):
        return "batch"
    if _CACHE.search(tensor.name):
        return None
    freedom = "fixed" if size in shapes or tensor.name in shapes else "free"
    return f"{freedom} image" if is_image else f"{freedom} sequence"


def _resized_in_turn(samples: list[dict[str, Any]], axes: dict[str, list[int]]) -> Iterator[dict[str, Any]]:
    """The samples in turn, stretched or cut so that no shape comes twice: cuDNN remembers those it has seen."""
    seen = {_shapes_of(samples[0])}
    for distance in range(200):
        for change in dict.fromkeys((-distance, distance)):
            for sample in samples:
                feeds = _resized(sample, axes, change)
                if _shapes_of(feeds) not in seen:
                    seen.add(_shapes_of(feeds))
                    yield feeds


def _shapes_of(feeds: dict[str, Any]) -> tuple[tuple[int, ...], ...]:
    return tuple(array.shape for array in feeds.values())


def _resized(sample: dict[str, Any], axes: dict[str, list[int]], change: int) -> dict[str, Any]:
    """A copy of the sample with each of the `axes` longer or shorter by `change` steps."""
    feeds = dict(sample)
    if not change:
        return feeds
    for name, its_axes in axes.items():
        for axis in its_axes:
            is_image_side = feeds[name].ndim == 4 and axis > 0
            step = 32 if is_image_side else 1  # networks halve an image five times
            size = max(step, feeds[name].shape[axis] + change * step)
            feeds[name] = np.take(feeds[name], range(size), axis, mode="wrap")
    return _with_true_lengths(feeds)
