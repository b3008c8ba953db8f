"""Inputs for a user's model: made from its signature, or read from a file."""

from __future__ import annotations

import re
from typing import Any, Iterator

import numpy as np

_TYPES = {"float": "float32", "double": "float64", "string": "object"}
# Sizes for dimensions that nobody gave, by what their names say.
_USUAL = {"batch": 1, "channel": 3, "height|width|^[hw]$": 224, "sample": 16000}


class InputError(Exception):
    """The inputs cannot be made as asked."""


def from_file(path: str, signature: list[Any]) -> dict[str, Any]:
    try:
        with np.load(path, allow_pickle=False) as archive:
            arrays = dict(archive)
    except Exception as error:
        raise InputError(f"{path} is not an .npz file of plain arrays") from error
    missing = [each.name for each in signature if each.name not in arrays]
    if missing:
        raise InputError(f"{path} lacks {', '.join(missing)}; it has {', '.join(arrays) or 'nothing'}")
    feeds = {}
    for each in signature:  # numpy's defaults (float64, and int32 on Windows) are rarely the model's
        array, dtype = arrays[each.name], _dtype(each)
        feeds[each.name] = array.astype(dtype) if np.can_cast(array.dtype, dtype, "same_kind") else array
    return feeds


def generated(signature: list[Any], shapes: dict[str, list[int]]) -> dict[str, Any]:
    """`shapes` gives whole inputs, or single dynamic dimensions, by name."""
    symbols = {size for each in signature for size in each.shape if isinstance(size, str)}
    known = sorted({each.name for each in signature} | symbols)
    for name, shape in shapes.items():
        if name not in known or (name in symbols and len(shape) != 1):
            raise InputError(f"--shape {name} fits no input or dynamic dimension; the model has {', '.join(known)}")
    sizes = {name: shape[0] for name, shape in shapes.items() if name in symbols}
    for each in signature:
        given = shapes.get(each.name)
        if given and each.shape:
            fits = all(not isinstance(size, int) or size == value for size, value in zip(each.shape, given))
            if len(given) != len(each.shape) or not fits:
                raise InputError(f"{each.name} has the shape {each.shape}, which {given} does not fit")
            sizes.update({size: value for size, value in zip(each.shape, given) if isinstance(size, str)})
    random = np.random.default_rng(0)
    feeds = {each.name: _values(each, shapes.get(each.name) or _shape(each.shape, sizes), random) for each in signature}
    return _with_true_lengths(feeds)


def varying_axes(signature: list[Any], shapes: dict[str, list[int]]) -> tuple[dict[str, list[int]], bool]:
    """The axes of each input to change from call to call, and whether they are likely to change in use too.

    A sequence's length is, unless --shape fixed it. A batch's or an image's size usually is not.
    """
    free: dict[str, list[int]] = {}
    batches: dict[str, list[int]] = {}
    others: dict[str, list[int]] = {}
    for each in signature:
        for axis, size in enumerate(each.shape):
            name, is_image = str(size or "").lower(), len(each.shape) == 4
            if isinstance(size, int) or "channel" in name or (is_image and axis == 1):
                continue
            if "batch" in name or (axis == 0 and len(each.shape) > 1):
                group = batches
            elif is_image or size in shapes or each.name in shapes:
                group = others
            else:
                group = free
            group.setdefault(each.name, []).append(axis)
    sequences = {name: axes for name, axes in others.items() if not _is_image(signature, name)}
    return free or sequences or batches or others, bool(free)


def changing(samples: list[dict[str, Any]], axes: dict[str, list[int]]) -> Iterator[dict[str, Any]]:
    """The samples in turn, stretched or cut so that no shape comes twice: cuDNN remembers those it has seen."""
    seen = {_shapes_of(samples[0])}
    for distance in range(200):
        for change in dict.fromkeys((-distance, distance)):
            for sample in samples:
                feeds = _resized(sample, axes, change)
                if _shapes_of(feeds) not in seen:
                    seen.add(_shapes_of(feeds))
                    yield feeds


def _is_image(signature: list[Any], name: str) -> bool:
    return any(each.name == name and len(each.shape) == 4 for each in signature)


def _shapes_of(feeds: dict[str, Any]) -> tuple[tuple[int, ...], ...]:
    return tuple(array.shape for array in feeds.values())


def _resized(sample: dict[str, Any], axes: dict[str, list[int]], change: int) -> dict[str, Any]:
    feeds = dict(sample)
    for name, its_axes in axes.items() if change else ():
        for axis in its_axes:
            step = 32 if feeds[name].ndim == 4 and axis > 1 else 1  # networks halve an image five times
            size = max(step, feeds[name].shape[axis] + change * step)
            feeds[name] = np.take(feeds[name], range(size), axis, mode="wrap")
    return _with_true_lengths(feeds) if change else feeds


def _with_true_lengths(feeds: dict[str, Any]) -> dict[str, Any]:
    """An input such as `input_lengths` holds the length of the sequence beside it."""
    sequences = [name for name, array in feeds.items() if array.ndim > 1]
    for name, array in feeds.items():
        if sequences and array.ndim < 2 and array.dtype.kind in "iu" and re.search(r"len(gth)?s?$", name.lower()):
            its_own = max(sequences, key=lambda other: name.startswith(other.partition("_")[0]))
            feeds[name] = np.full(array.shape, max(feeds[its_own].shape[1:]), array.dtype)
    return feeds


def _shape(declared: list[Any], sizes: dict[str, int]) -> list[int]:
    shape = []
    for axis, size in enumerate(declared):
        if not isinstance(size, int):
            by_place = (1, 3, 224, 224)[axis] if len(declared) == 4 else 128 if axis or len(declared) == 1 else 1
            by_name = (value for words, value in _USUAL.items() if re.search(words, size or "", re.IGNORECASE))
            guess = next(by_name, by_place)
            size = sizes.setdefault(size, guess) if size else guess
        shape.append(size)
    return shape


def _dtype(tensor: Any) -> Any:
    match = re.fullmatch(r"tensor\((\w+)\)", tensor.type)
    try:
        return np.dtype(_TYPES.get(match[1], match[1]) if match else "unknown")
    except TypeError:
        raise InputError(f"{tensor.name} is a {tensor.type}, which numpy cannot hold") from None


def _values(tensor: Any, shape: list[int], random: Any) -> Any:
    name, dtype = tensor.name.lower(), _dtype(tensor)
    if dtype.kind == "O":
        return np.full(shape, "a short example", dtype)
    if "mask" in name:
        return np.ones(shape, dtype)
    if name == "scales" and shape == [3]:  # a VITS voice's noise, pace and pace noise, as Piper sets them
        return np.array([0.667, 1, 0.8], dtype)
    if dtype.kind == "f" and re.search("scale|speed|temperature", name):
        return np.ones(shape, dtype)
    if dtype.kind == "f":
        return np.asarray(random.standard_normal(shape), dtype)
    if dtype.kind == "b" or re.search("type|segment|^sid$|speaker", name):
        return np.zeros(shape, dtype)
    if "position" in name and shape:
        return np.broadcast_to(np.arange(shape[-1], dtype=dtype), shape).copy()
    # Small enough for nearly any vocabulary, and never the padding token.
    return np.asarray(random.integers(1, 100 if shape else 2, shape), dtype)
