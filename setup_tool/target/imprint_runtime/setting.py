"""All that `tune` can give a session. The measuring child and the program make and run it with this one code."""

from __future__ import annotations

import os

from . import session_options
from .guards import Guards
from .names import CPU
from .sessions import plain_session

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .identity import Source

# On a GPU, its fused kernel reads past the table of positions when a text is too long.
_UNCHECKED_FUSION = "EmbedLayerNormFusion"


class RefusedError(Exception):
    """The CPU must answer this call, which it probably refuses."""


class Setting:
    def __init__(self, provider: str, options: dict[str, Any], guards: dict[str, Any]) -> None:
        self.provider, self.options = provider, options
        self._guards = Guards(guards)
        self._is_guarded = bool(guards)

    def session(self, onnxruntime: Any, source: Source, copy: dict[str, Any], path: str | None) -> Any:
        """`copy` has the program's options, and `path` is the model's as ONNX Runtime is to get it."""
        model = path or source.content
        named = {**copy["named"], "enable_fallback": 0}
        if self._is_guarded:
            named["disabled_optimizers"] = [*named.get("disabled_optimizers", ()), _UNCHECKED_FUSION]
        if self._guards.outputs:
            model = _content_with(self._guards.added_to_the_model(), source)
            if path:
                folder = os.path.dirname(path) or os.curdir
                copy = session_options.with_entry(copy, session_options.DATA_FOLDER, folder)
        providers = [CPU] if self.provider == CPU else [(self.provider, self.options), CPU]
        session = plain_session(onnxruntime, model, session_options.rebuilt(onnxruntime, copy), providers, **named)
        if self.provider not in session.get_providers():
            raise RuntimeError(f"{self.provider} did not load")
        if self._guards.outputs:
            session._outputs_meta = session.get_outputs()[: -len(self._guards.outputs)]
            session._model_bytes = None
        return session

    def run(self, method: Any, session: Any, output_names: Any, feeds: Any, run_options: Any = None) -> Any:
        """Raises RefusedError rather than answer a call that the CPU would not."""
        guards = self._guards
        if not guards.admit_inputs(feeds):
            raise RefusedError("an input is out of range")
        if not guards.outputs:
            return method(session, output_names, feeds, run_options)
        if isinstance(output_names, (str, bytes)):  # which would be taken for a list of letters
            raise RefusedError("the outputs' names are no list")
        names = list(output_names or [output.name for output in session.get_outputs()])
        outputs = method(session, names + guards.outputs, feeds, run_options)
        if not guards.admit_outputs(outputs[len(names) :]):
            raise RefusedError("an index is out of range")
        return outputs[: len(names)]


def _content_with(addition: bytes, source: Source) -> bytes:
    import mmap

    if source.path is None:
        return (source.content or b"") + addition
    with open(source.path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return b"".join([content, addition])  # one copy, where reading the file would make two
