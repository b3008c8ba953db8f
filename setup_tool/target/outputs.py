"""Measures how far one output of a model is from another."""

from __future__ import annotations

from typing import Any

import numpy as np


def compare(right: Any, actual: Any) -> dict[str, Any]:
    a, b = _flat(right), _flat(actual)
    measures: dict[str, Any] = {"sizes": [a.size, b.size], "exact": True, "equal_share": 0.0}
    is_comparable = a.shape == b.shape
    if is_comparable:
        same = (a == b) | ((a != a) & (b != b))  # NaN counts as equal to NaN
        measures["exact"] = a.dtype.kind != "f"
        measures["equal_share"] = float(same.mean()) if a.size else 1.0
    if not (_is_numeric(a) and _is_numeric(b)):
        return measures

    a, b = a.astype(np.float64), b.astype(np.float64)
    finite_a, finite_b = np.isfinite(a), np.isfinite(b)
    measures["is_finite"] = bool(finite_b.all() or not finite_a.all())  # unless the right answer is not
    if not (finite_a.all() and finite_b.all()):
        if is_comparable:  # each NaN and infinity must be on both sides
            is_comparable = ((finite_a & finite_b) | same).all()
        a, b = a[finite_a], b[finite_b]
    measures["magnitudes"] = [float(np.abs(a).sum()), float(np.abs(b).sum())]
    if is_comparable:
        measures.update(_distances(a, b))
    return measures


def _distances(right: Any, actual: Any) -> dict[str, float]:
    error = float(np.abs(right - actual).max(initial=0))
    norms = (float(right @ right) * float(actual @ actual)) ** 0.5
    cosine = float(error == 0)  # a tensor of zeros has no direction
    if norms:
        cosine = float(right @ actual) / norms
    return {"max_error": error, "scale": float(np.abs(right).max(initial=0)), "cosine": cosine}


def _is_numeric(array: Any) -> bool:
    return array.dtype.kind in "fiub"


def _flat(output: Any) -> Any:
    """Sequences and maps of tensors count as one long tensor."""
    if isinstance(output, dict):
        output = list(output.values())
    if isinstance(output, list) and output:
        return np.concatenate([_flat(part) for part in output])
    return np.ravel(output)
