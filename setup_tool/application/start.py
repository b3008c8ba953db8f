"""`enable_gpu()`. A start with nothing to do ends in this file, which imports only the standard library."""

import importlib
import os
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

from .._plumbing.system import is_frozen
from ..install.memo import Memo

if TYPE_CHECKING:
    from ..documents.runs import Result
    from ..messages import Progress

_HOOK = "imprint_autoload"


def enable_gpu(
    consent: Callable[[int], object] | None = None,
    progress: "Progress | None" = None,
    fallback: str | Iterable[str] | None = None,
    without: str | Iterable[str] | None = None,
    tune: bool = False,
) -> "Result":
    """Give this process the GPU, if it has one that works. Call it before anything imports onnxruntime.

    `consent(bytes)` is asked before a GPU download, and a no is remembered. Without it the user is asked in the
    terminal, if there is one. With no GPU, network, space or permission, the result says so and is on the CPU.
    With `tune`, models that have no setting are recorded, and tuned in the background once the application has ended.
    """
    name, script = _caller(sys._getframe(1).f_globals)
    arguments = {"fallback": _as_text(fallback), "without": _as_text(without), "tune": "auto" if tune else None}
    request = ["enable_gpu", name, script, repr(arguments)]
    memo = Memo(request, os.environ.get("IMPRINT_CACHE_DIR"), for_any_folder=True)
    kept = None if is_frozen() else memo.recall()
    if kept:
        reply = kept["document"]
    else:
        from .setting_up import set_up_application

        reply = set_up_application(name, script, arguments, consent, progress, memo)
    reply["restart_needed"] = _is_too_late(reply)
    _start_hook()
    return cast("Result", RecalledResult(reply))


def _caller(its_globals: dict[str, Any]) -> tuple[str, str]:
    """The calling package's or script's name, which outlasts an environment that an upgrade or `uvx` makes anew.

    And its file, unless it is installed: many programs that are not have the same name, such as `main`.
    """
    spec, file = its_globals.get("__spec__"), its_globals.get("__file__") or ""
    name = spec.name.partition(".")[0] if spec else os.path.basename(file).removesuffix(".py")
    if "site-packages" in file:
        file = ""
    return name or "python", file


def _as_text(names: str | Iterable[str] | None) -> str | None:
    if names is None or isinstance(names, str):
        return names
    return ",".join(names)


def _is_too_late(reply: dict[str, Any]) -> bool:
    """Whether this process already has another runtime than the GPU's that a new process gets."""
    process = getattr(sys.modules.get("imprint_runtime"), "importing", None)
    decided = getattr(process, "_decided", None)  # the hook decides once
    if reply["device"] == "cpu" or not (decided or "onnxruntime" in sys.modules):
        return False
    if process is None or decided is None:
        return True
    layout, decision = decided
    has_new_record = layout.record != process.records.active(process.HOME)
    return bool(has_new_record or decision.provider == "CPUExecutionProvider")


def _start_hook() -> None:
    """Does what the `.pth` file would have done, had it been there when Python started."""
    importlib.invalidate_caches()  # Python remembers which files site-packages had
    if "onnxruntime" not in sys.modules and _HOOK not in sys.modules:
        with suppress(ModuleNotFoundError):  # nothing could be set up
            importlib.import_module(_HOOK).install()


class RecalledResult:
    """A `Result` that delays importing pydantic, which takes longer than the rest of an idle start.

    It answers from the document where that has the field's own type, and else becomes the model.
    """

    def __init__(self, document: dict[str, Any]) -> None:
        self._document = document

    @cached_property
    def _model(self) -> "Result":
        from ..documents.runs import Result

        return Result.model_validate(self._document)

    def __getattr__(self, name: str) -> Any:
        value = self._document.get(name, ())
        if name == "reason":
            from ..messages import Reason

            return Reason(**value)
        if name == "warnings" or (name != "schema" and isinstance(value, str | int | None)):
            return value
        return getattr(self._model, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance` and `match`."""
        return type(self._model)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return RecalledResult, (self._document,)

    def __eq__(self, other: object) -> bool:
        return self._model == getattr(other, "_model", other)

    def __repr__(self) -> str:
        return repr(self._model)
