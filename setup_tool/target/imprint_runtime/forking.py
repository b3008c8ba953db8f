"""Signs that a program may fork children that want CUDA. They cannot have it once their parent has started it.

`tune` sees whether its program forks. Another program with the same model gets CUDA unasked only if it shows no sign
that the tuned ones did not.
"""

from __future__ import annotations

import _thread
import sys
from types import CodeType, FrameType

_MODULES = ("multiprocessing", "gunicorn", "torch", "cupy", "jax", "tensorflow", "paddle")


def signs() -> list[str]:
    """Those that the program has imported, or that its main script names; and `fork`, if the script names that."""
    named = _names_in_the_main_script()
    found = [name for name in _MODULES if name in sys.modules or name in named]
    torch = sys.modules.get("torch.version")
    if torch and not getattr(torch, "cuda", None) and "torch" in found:  # its CPU build
        found.remove("torch")
    if "fork" in named:
        found.append("fork")
    return found


def _names_in_the_main_script() -> set[str]:
    main = getattr(sys.modules.get("__main__"), "__dict__", None)
    waiting: list[CodeType] = []
    threads = sys._current_frames()
    threads[_thread.get_ident()] = sys._getframe(1)  # a frame that holds itself would keep its callers' sessions alive
    for innermost in threads.values():
        frame: FrameType | None = innermost
        while frame:
            if frame.f_globals is main:
                waiting.append(frame.f_code)
            frame = frame.f_back
    names: set[str] = set()
    while waiting:
        code = waiting.pop()
        names.update(code.co_names)
        waiting += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return names
