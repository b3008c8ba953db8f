"""A dynamically quantised product in floats, as `floats` makes it, but with its input rounded to 8 bits as before."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..editing import Editor
from .floats import product_of

_NEARLY_ZERO = np.float32(1e-30)  # so that a tensor of zeros has a step to divide by


def rewrite(node: Any, editor: Editor) -> str | None:
    product = product_of(node, editor)
    return product.of(_rounded(editor, product.x), editor) if product else None


def _rounded(editor: Editor, x: str) -> str:
    """255 steps reach from its least value to its greatest, and include 0.

    One reduction could find both ends, as two long rows. But cuDNN takes a hundred times as long for that.
    """
    greatest = editor.add("Clip", editor.add("ReduceMax", x, keepdims=0), _NEARLY_ZERO)
    least = editor.add("Clip", editor.add("ReduceMin", x, keepdims=0), "", np.float32(0))
    step = editor.add("Div", editor.add("Sub", greatest, least), np.float32(255))
    return editor.add("Mul", editor.add("Round", editor.add("Div", x, step)), step)
