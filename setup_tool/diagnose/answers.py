"""Whether a setting's answers are the CPU's. Pure.

Each comparison is one output of one call, as `target/outputs.py` measures it.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..documents.reports import Output, Precision
from .measure import Measured

Comparison = Mapping[str, Any]

# The largest error as a share of the largest value, and the least cosine. A GPU does fp32 in TF32, with fp16's
# ten bits, and a quantized model rounds every small difference up to a whole step.
TOLERANCES: dict[Precision, tuple[float, float]] = {
    "fp32": (0.02, 0.999),
    "fp16": (0.05, 0.995),
    "quantized": (0.5, 0.95),
}
_NEGLIGIBLE = 1e-6
_EQUAL_SHARE = 0.99  # of whole numbers, where a tie can fall either way
_LIKE_SIZE, _LIKE_SCALE = 1.5, 2.0  # the largest ratios between outputs whose values cannot be compared


def judged(run: Measured, precision: Precision, unstable: Collection[str]) -> Measured:
    """The run with its judgement. `unstable` names the outputs in which the CPU differs from itself."""
    by_name: dict[str, list[Comparison]] = {}
    for comparison in run.outputs:
        by_name.setdefault(comparison["name"], []).append(comparison)
    outputs = []
    for name, comparisons in by_name.items():
        if name not in unstable:
            outputs.append(_worst_of(comparisons, precision))
        elif not _are_alike(comparisons):
            outputs.append(Output(name, agrees=False, max_error=None, cosine=None))

    agrees = None
    if not all(output.agrees for output in outputs):
        agrees = False
    elif outputs and len(outputs) == len(by_name):
        agrees = True
    return replace(run, agrees=agrees, judged_outputs=outputs)


def differing(run: Measured, precision: Precision) -> list[Comparison]:
    """The comparisons that are outside the tolerances, the worst first."""
    outside = [comparison for comparison in run.outputs if not _agrees(comparison, precision)]
    return sorted(outside, key=lambda comparison: comparison.get("cosine", -1))


def is_repeated_exactly(reference: Measured) -> bool:
    """Whether the CPU's second run gave the answers of its first. Threads can add in another order."""
    return all(each["equal_share"] == 1 or _is_within(each, 1e-4, 0) for each in reference.outputs)


def _worst_of(comparisons: Sequence[Comparison], precision: Precision) -> Output:
    outputs = []
    for each in comparisons:
        outputs.append(Output(each["name"], _agrees(each, precision), each.get("max_error"), each.get("cosine")))
    return max(outputs, key=lambda output: (not output.agrees, output.max_error or 0))


def _agrees(comparison: Comparison, precision: Precision) -> bool:
    if comparison["exact"]:
        return bool(comparison["equal_share"] >= _EQUAL_SHARE)
    return _is_within(comparison, *TOLERANCES[precision])


def _is_within(comparison: Comparison, share: float, cosine: float) -> bool:
    error = comparison.get("max_error")
    if error is None:
        return False
    return bool(error <= _NEGLIGIBLE or (error <= share * comparison["scale"] and comparison["cosine"] >= cosine))


def _are_alike(comparisons: Sequence[Comparison]) -> bool:
    """Whether the values are finite, and over all calls about as many and as large as the CPU's.

    The scale is their mean magnitude. A root mean square follows a few peaks, which chaos moves on the CPU too.
    """
    if not all(each.get("is_finite", True) for each in comparisons):
        return False
    sizes, scales = [], []
    for side in (0, 1):
        size = sum(each["sizes"][side] for each in comparisons)
        magnitude = sum(each.get("magnitudes", (0, 0))[side] for each in comparisons)
        sizes.append(size)
        scales.append(magnitude / max(size, 1))
    return max(sizes) <= _LIKE_SIZE * min(sizes) and max(scales) <= _LIKE_SCALE * min(scales)
