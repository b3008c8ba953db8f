"""The wheel tags that this interpreter accepts, best first."""

from __future__ import annotations

import importlib
import sys
import types


def answer(packaging: str) -> list[str]:
    # The environment may have no `packaging` yet, so the parent lends its own, and nothing else.
    for name in [name for name in sys.modules if name.partition(".")[0] == "packaging"]:
        del sys.modules[name]
    lent = sys.modules["packaging"] = types.ModuleType("packaging")
    lent.__path__ = [packaging]
    return [str(tag) for tag in importlib.import_module("packaging.tags").sys_tags()]
