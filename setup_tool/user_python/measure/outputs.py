"""Measures how far one output of a model is from the CPU's. `tune/measure/answers.py` judges the figures.

An output can mix quantities, as a detector's boxes and scores do, and an error in the small ones would vanish beside
the large. So the places along an axis are grouped by the size of their values, and each group has its own scale. So
have outliers, wherever they stand.
"""

from __future__ import annotations

import math
from typing import Any, Iterable, NamedTuple

import numpy as np

MOST_PLACES = 200  # that a comparison lists

_GAP = 4  # the least ratio between the sizes of two quantities
_ENOUGH_VALUES = 16  # to have a scale: fewer can all be small by chance
_LARGE_SHARE_OF_AN_AXIS = 1 / 8  # then it is a quantity, however few values there are
_LEAST_OUTLIER, _LEAST_ORDINARY = 64, 0.001  # below the second, a value may be what rounding left of a zero
_BLOCK = 1 << 18
_LEAST_SCALE = 1000 * float(np.finfo(np.float32).eps)  # of the output's: 0.1% of it is the largest value's last bit


class Quantity(NamedTuple):
    """A part of an output, with its scales over all calls."""

    name: str
    axis: int | None  # None for the whole output
    places: Any
    largest: float
    rms: float


class Extent:
    """Gathers how large one output's values are, along each axis that has the same length in every call."""

    def __init__(self) -> None:
        self._axes: dict[int | None, _Sums] = {}

    def add(self, output: Any) -> None:
        array = _as_array(output)
        if array.dtype.kind != "f" or not array.size:
            return
        array = _finite(array)
        outliers = _outliers_in(array)
        if outliers is not None:
            array = np.where(outliers, 0, array)
        if not self._axes:
            self._axes = {axis: _Sums.of(array, axis) for axis in (None, *range(array.ndim))}
            return
        for axis, sums in list(self._axes.items()):
            if axis is None or (axis < array.ndim and array.shape[axis] == len(sums.largest)):
                self._axes[axis] = sums.plus(_Sums.of(array, axis))
            else:
                del self._axes[axis]

    def quantities(self) -> list[Quantity]:
        """The whole output comes first."""
        found = []
        for axis, sums in self._axes.items():
            groups = _groups(sums)
            if axis is None or len(groups) > 1:
                for number, places in enumerate(groups):
                    name = "all" if axis is None else f"axis {axis}, group {number}"
                    found.append(Quantity(name, axis, places, *sums.scales(places)))
        return found


def compare(right: Any, actual: Any, quantities: list[Quantity], has_own_scale: bool = True) -> dict[str, Any]:
    """`unequal` lists the places where whole numbers or strings differ, or where only one has NaN or infinity.

    Without `has_own_scale`, errors are shares of all calls' values. The answer to zeros can be mere rounding.
    """
    a, b = _as_array(right), _as_array(actual)
    is_float = a.dtype.kind == b.dtype.kind == "f"
    measures: dict[str, Any] = {"size": a.size, "is_float": is_float, "unequal": [], "unequal_count": 0, "shares": {}}
    measures["has_its_shape"] = _form_of(right) == _form_of(actual) and a.dtype == b.dtype
    is_finite = [not is_float or bool(np.isfinite(each).all()) for each in (a, b)]
    measures["has_new_nan"] = is_finite[0] and not is_finite[1]
    measures["is_blank"] = not (_finite(a).any() if is_float else a.size)
    if not measures["has_its_shape"] or not a.size:
        return measures
    if not (is_float and all(is_finite)):
        unequal = _unequal_places(a, b, is_float)
        measures.update(unequal=unequal[:MOST_PLACES].tolist(), unequal_count=len(unequal))
    if not all(is_finite):
        both = np.isfinite(a) & np.isfinite(b)
        a, b = np.where(both, a, 0), np.where(both, b, 0)
    if a.dtype.kind in "fiub":
        with np.errstate(over="ignore"):
            errors = np.subtract(a, b, dtype=np.result_type(a.dtype, np.float32))
        measures.update(max_error=abs(float(_Sums.of(errors, None).largest[0])), cosine=_cosine(a, b))
        if is_float:
            measures["shares"] = _shares(a, errors, quantities, has_own_scale)
    return measures


class _Sums(NamedTuple):
    """For each place along an axis."""

    largest: Any
    squares: Any
    values: int  # how many at each place

    @classmethod
    def of(cls, array: Any, axis: int | None) -> _Sums:
        """It makes no copy of the array, which can be large."""
        if axis is None:
            array = array.reshape(1, 1, -1)
        else:
            array = array.reshape(int(np.prod(array.shape[:axis])), array.shape[axis], -1)
        largest = np.maximum(array.max(axis=(0, 2)), -array.min(axis=(0, 2))).astype(np.float64)
        return cls(largest, np.einsum("ijk,ijk->j", array, array, dtype=np.float64), array.size // array.shape[1])

    def plus(self, other: _Sums) -> _Sums:
        return _Sums(np.maximum(self.largest, other.largest), self.squares + other.squares, self.values + other.values)

    def scales(self, places: Any) -> tuple[float, float]:
        """The largest value at these places, and the root mean square."""
        return float(self.largest[places].max()), float(np.sqrt(self.squares[places].mean() / self.values))


def _groups(sums: _Sums) -> list[Any]:
    """The places of each quantity, the largest first."""
    order = np.argsort(-sums.largest, kind="stable")
    sizes = np.maximum(sums.largest[order], sums.largest.max() * _LEAST_SCALE / _GAP**2)
    first, *others = np.split(order, np.flatnonzero(sizes[:-1] > _GAP * sizes[1:]) + 1)
    groups = [first]
    for places in others:
        if len(places) * sums.values >= _ENOUGH_VALUES or len(places) >= len(order) * _LARGE_SHARE_OF_AN_AXIS:
            groups.append(places)
        else:
            groups[-1] = np.concatenate([groups[-1], places])
    return groups


def _shares(right: Any, errors: Any, quantities: list[Quantity], has_own_scale: bool) -> dict[str, list[float]]:
    """For each quantity, its largest error and its errors' root mean square, as shares of the same of its values."""
    shares, outliers = {}, _outliers_in(right)
    if outliers is not None:
        pairs = zip(*(_Sums.of(each[outliers], None).scales([0]) for each in (errors, right)))
        shares["outliers"] = [error / scale for error, scale in pairs]
        right, errors = np.where(outliers, 0, right), np.where(outliers, 0, errors)
    axes = {quantity.axis for quantity in quantities}
    of_values = {axis: _Sums.of(right, axis) for axis in axes}
    of_errors = {axis: _Sums.of(errors, axis) for axis in axes}
    for name, axis, places, *over_all_calls in quantities:
        values = of_values[axis]
        scales: Iterable[float] = over_all_calls
        if has_own_scale and len(places) * values.values >= _ENOUGH_VALUES:
            scales = values.scales(places)
        least = max(quantities[0].largest * _LEAST_SCALE, float(np.finfo(np.float32).tiny))
        shares[name] = [error / max(scale, least) for error, scale in zip(of_errors[axis].scales(places), scales)]
    return shares


def _outliers_in(array: Any) -> Any:
    """Where it has values far beyond all its others, as a mask of -1e9 leaves among logits. None if nowhere."""
    if max(array.max(), -array.min()) < _LEAST_OUTLIER:
        return None
    flat, exponents = array.reshape(-1), set()
    for start in range(0, flat.size, _BLOCK):
        block = np.abs(flat[start : start + _BLOCK])
        exponents.update(np.unique(np.frexp(block[block >= _LEAST_ORDINARY])[1]).tolist())
    in_order = sorted(exponents)
    for lower, upper in zip(in_order, in_order[1:]):
        least = 2.0 ** (upper - 1)
        if least >= max(_LEAST_OUTLIER, 2.0**lower * _GAP**2):
            return (array >= least) | (array <= -least)
    return None


def _unequal_places(right: Any, actual: Any, is_float: bool) -> Any:
    unequal = right != actual
    if is_float:
        unequal &= ~(np.isfinite(right) & np.isfinite(actual)) & ~(np.isnan(right) & np.isnan(actual))
    return np.flatnonzero(unequal)


def _cosine(right: Any, actual: Any) -> float:
    def dot(one: Any, other: Any) -> float:
        return float(np.einsum("i,i", one.ravel(), other.ravel(), dtype=np.float64))

    norms = math.sqrt(dot(right, right)) * math.sqrt(dot(actual, actual))
    if not norms:  # a tensor of zeros has no direction
        return float(np.array_equal(right, actual))
    return dot(right, actual) / norms


def _finite(array: Any) -> Any:
    is_finite = np.isfinite(array)
    return array if is_finite.all() else np.where(is_finite, array, 0)


def _as_array(output: Any) -> Any:
    """Sequences and maps of tensors count as one long tensor."""
    if isinstance(output, dict):
        output = list(output.values())
    if isinstance(output, list) and output:
        return np.concatenate([_as_array(part).ravel() for part in output])
    return np.atleast_1d(output)


def _form_of(output: Any) -> Any:
    """Its shape, with the keys of a map and the shapes in a sequence."""
    if isinstance(output, dict):
        return list(output)
    if isinstance(output, list):
        return list(map(_form_of, output))
    return np.shape(output)
