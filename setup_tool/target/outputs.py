"""Measures how far one output of a model is from another."""

from __future__ import annotations

from typing import Any

import numpy as np


def compare(right: Any, actual: Any) -> dict[str, Any]:
    a, b = _flat(right), _flat(actual)
    measures: dict[str, Any] = {"sizes": [a.size, b.size], "exact": True, "equal_share": 0.0}
    is_numeric = a.dtype.kind in "fiub" and b.dtype.kind in "fiub"
    if a.shape == b.shape:
        same = (a == b) | ((a != a) & (b != b))
        measures.update(exact=a.dtype.kind != "f", equal_share=float(same.mean()) if a.size else 1.0)
    if not is_numeric:
        return measures

    a, b = a.astype(np.float64), b.astype(np.float64)
    finite_a, finite_b = np.isfinite(a), np.isfinite(b)
    is_finite = bool(finite_a.all() and finite_b.all())
    is_comparable = a.shape == b.shape and bool(is_finite or ((finite_a & finite_b) | same).all())
    if not is_finite:
        a, b = a[finite_a], b[finite_b]
    magnitudes = [float(np.abs(a).sum()), float(np.abs(b).sum())]
    measures.update(magnitudes=magnitudes, is_finite=bool(finite_b.all() or not finite_a.all()))
    if not is_comparable:  # another size, or NaN or infinity on one side only
        return measures
    norms, error = (float(a @ a) * float(b @ b)) ** 0.5, float(np.abs(a - b).max(initial=0))
    cosine = float(a @ b) / norms if norms else float(error == 0)
    return {**measures, "max_error": error, "scale": float(np.abs(a).max(initial=0)), "cosine": cosine}


def _flat(output: Any) -> Any:
    """Sequences and maps of tensors count as one long tensor."""
    parts = list(output.values()) if isinstance(output, dict) else output
    return np.concatenate([_flat(part) for part in parts]) if isinstance(parts, list) and parts else np.ravel(parts)
