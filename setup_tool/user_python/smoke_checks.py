"""The smoke test's checks: small models, with answers that are computed without ONNX Runtime."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np


class Check(NamedTuple):
    name: str
    operator: str
    inputs: dict[str, Any]
    expected: Any
    tolerance: float  # of the largest error, as a share of the largest value
    attributes: dict[str, Any]


def on_cpu() -> Check:
    return _matmul()._replace(name="cpu")


def on_gpu() -> list[Check]:
    x, y = _values(1, 4, 64), _values(2, 4, 64)
    a, b = (_values(3, 32, 64) * 16).astype(np.int8), (_values(4, 64, 32) * 16).astype(np.int8)
    return [
        Check("mul", "Mul", {"x": x, "y": y}, x * y, 1e-6, {}),
        _matmul(),
        Check("matmul_int8", "MatMulInteger", {"a": a, "b": b}, a.astype(np.int32) @ b, 0, {}),
        _conv("conv_fp32", np.float32, 5e-3),
        _conv("conv_fp16", np.float16, 2e-2),
        *_pools(),
    ]


def _values(seed: int, *shape: int) -> Any:
    """Irregular numbers in -1..1, without the time it takes to import numpy.random."""
    steps = np.arange(1, 1 + np.prod(shape), dtype=np.float64)
    return np.sin(steps * steps * 0.37 + seed).reshape(shape).astype(np.float32)


def _matmul() -> Check:
    a, b = _values(5, 64, 128), _values(6, 128, 64)
    expected = np.einsum("ij,jk", a.astype(np.float64), b).astype(np.float32)
    # TF32, which is on by default, gives a relative error of about 3e-4.
    return Check("matmul_fp32", "MatMul", {"a": a, "b": b}, expected, 5e-3, {})


def _conv(name: str, dtype: Any, tolerance: float) -> Check:
    x, w = _values(7, 1, 8, 16, 16).astype(dtype), _values(8, 16, 8, 3, 3).astype(dtype)
    windows = np.lib.stride_tricks.sliding_window_view(x.astype(np.float64), (3, 3), axis=(2, 3))
    expected = np.einsum("nchwij,ocij->nohw", windows, w.astype(np.float64)).astype(dtype)
    return Check(name, "Conv", {"x": x, "w": w}, expected, tolerance, {})


def _pools() -> list[Check]:
    def pool(name: str, x: Any, expected: Any, **attributes: Any) -> Check:
        answer = np.array([[expected]], np.float32)
        return Check(name, "AveragePool", {"x": x[None, None].astype(np.float32)}, answer, 1e-4, attributes)

    line, square = np.arange(1, 10), np.arange(1, 82).reshape(9, 9)
    padded = {"ceil_mode": 1, "count_include_pad": 1}
    return [
        pool("pool_1d", line, [4, 5.5714283, 4], kernel_shape=[7], strides=[3], pads=[0, 3], **padded),
        pool(
            "pool_2d",
            square,
            [[31, 28.714286, 17.5], [45.857143, 41.142857, 24.642857], [33.5, 29.785714, 17.75]],
            kernel_shape=[7, 7],
            strides=[3, 3],
            pads=[0, 0, 3, 3],
            **padded,
        ),
        pool("pool_dilated", line, [2, 3, 3, 4, 5, 6, 7, 7, 8], kernel_shape=[3], dilations=[2], pads=[2, 2]),
    ]
