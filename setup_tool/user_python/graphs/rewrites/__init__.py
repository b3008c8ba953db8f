"""The rewrites: each turns a model into one that gives the same answers, and is faster on CUDA.

A rewrite is a row of this table, and a file of that name with the function `rewrite`, a `Rule` of `editing.py`. It
sees each node, in branches and loops too, once ONNX Runtime has folded the constants. It leaves alone what it does not
understand, and weights that a call can override. For any finite input, its nodes give the old answer or fail, and the
program's own session then gets the call. The tool reads the table too, so this file imports no `onnx`.
"""

from __future__ import annotations

from typing import NamedTuple


class Rewrite(NamedTuple):
    name: str
    words: str  # for the table of `tune`
    operators: tuple[str, ...]  # it is tried on a model that has one of them
    replaces_cudnn: bool = False  # which builds a plan whenever a shape changes, and is quick where none does
    is_exact: bool = True  # or else the model is rewritten without it, once its answers differ


_QUANTISED = ("MatMulInteger", "ConvInteger", "DynamicQuantizeMatMul", "MatMulIntegerToFloat")
_CONVOLUTIONS = ("Conv", "ConvTranspose", "ConvInteger", "STFT")
_POOLS = ("AveragePool", "MaxPool", "GlobalAveragePool", "GlobalMaxPool")

REWRITES = (  # in the order in which they are applied
    Rewrite("floats", "int8 products in floats", _QUANTISED, is_exact=False),
    Rewrite("rounded", "int8 products in floats, rounded as before", _QUANTISED),
    Rewrite("attention", "attention fused", ("Softmax",)),
    Rewrite("spectrograms", "STFT on the GPU", ("STFT",)),
    Rewrite("transposed", "transposed convolutions split into phases", ("ConvTranspose",), replaces_cudnn=True),
    Rewrite("products", "convolutions as matrix products", _CONVOLUTIONS, replaces_cudnn=True),
    Rewrite("pools", "pools as reductions", _POOLS, replaces_cudnn=True),
    Rewrite("batch_norms", "batch norms as arithmetic", ("BatchNormalization",), replaces_cudnn=True),
)
