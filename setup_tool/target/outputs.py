"""Measures how far one output of a model is from another."""

from __future__ import annotations

from typing import Any

import numpy as np


def _flat(output: Any) -> Any:
    """Sequences and maps of tensors count as one long tensor."""
    parts = list(output.values()) if isinstance(output, dict) else output
    return np.concatenate([_flat(part) for part in parts]) if isinstance(parts, list) and parts else np.ravel(parts)


def compare(right: Any, actual: Any) -> dict[str, Any]:
    a, b = _flat(right), _flat(actual)
    if a.shape != b.shape:
        return {"exact": True, "equal_share": 0.0}
    exact = a.dtype.kind != "f"
    same = (a == b) | ((a != a) & (b != b))
    measures = {"exact": exact, "equal_share": float(same.mean()) if a.size else 1.0}
    if a.dtype.kind not in "fiub":
        return measures
    a, b = a.astype(np.float64), b.astype(np.float64)
    finite = np.isfinite(a) & np.isfinite(b)
    if not (finite | same).all():  # NaN or infinity on one side only
        return measures
    a, b = a[finite], b[finite]
    norms, error = float(np.linalg.norm(a) * np.linalg.norm(b)), float(np.abs(a - b).max(initial=0))
    cosine = float(a @ b) / norms if norms else float(error == 0)
    return {**measures, "max_error": error, "scale": float(np.abs(a).max(initial=0)), "cosine": cosine}
