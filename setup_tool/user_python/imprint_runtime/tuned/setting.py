"""All that `tune` can give a session. The measuring child and the program make and run it with this one code."""

from __future__ import annotations

import os
from contextlib import ExitStack

from ..names import CPU
from ..sessions import plain_session
from . import identity, protobuf, session_options
from .guards import Guards

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# On a GPU, its fused kernel reads past the table of positions when a text is too long.
_UNCHECKED_FUSION = "EmbedLayerNormFusion"
_ITSELF = "imprint-weights"  # the name of a model's own bytes, as a file of external data


class RefusedError(Exception):
    """The CPU must answer this call, which it probably refuses."""


class Setting:
    def __init__(self, provider: str, options: dict[str, Any], guards: dict[str, Any]) -> None:
        self.provider, self.options = provider, options
        self._guards = Guards(guards)
        self._is_guarded = bool(guards)

    def session(self, onnxruntime: Any, source: identity.Source, copy: dict[str, Any], path: str | None) -> Any:
        """`copy` has the program's options, and `path` is the model's as ONNX Runtime is to get it."""
        model = path or source.content
        named = {**copy["named"], "enable_fallback": 0}
        if self._is_guarded:
            named["disabled_optimizers"] = [*named.get("disabled_optimizers", ()), _UNCHECKED_FUSION]
        providers = [CPU] if self.provider == CPU else [(self.provider, self.options), CPU]
        if path and self._guards.outputs:  # for the external data of a branch, which is not taken from memory
            copy = session_options.with_entry(copy, session_options.DATA_FOLDER, os.path.dirname(path) or os.curdir)
        options = session_options.rebuilt(onnxruntime, copy)
        with ExitStack() as mapped_files:
            if self._guards.outputs:
                model = _in_memory(source, options, mapped_files) + self._guards.added_to_the_model()
            session = plain_session(onnxruntime, model, options, providers, **named)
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
            raise RefusedError("only the CPU can be trusted with one of its inputs")
        if not guards.outputs:
            return method(session, output_names, feeds, run_options)
        if isinstance(output_names, (str, bytes)):  # which would be taken for a list of letters
            raise RefusedError("the outputs' names are no list")
        names = list(output_names or [output.name for output in session.get_outputs()])
        outputs = method(session, names + guards.outputs, feeds, run_options)
        if not guards.admit_outputs(outputs[len(names) :]):
            raise RefusedError("an index is out of range")
        return outputs[: len(names)]


def _in_memory(source: identity.Source, options: Any, mapped_files: ExitStack) -> bytes:
    """The model without its weights, which `options` are given instead. To pass them in its bytes takes twice as long.

    ONNX Runtime copies them as it loads, so the session does not depend on the files.
    """
    content = mapped_files.enter_context(_mapped(source.path)) if source.path else source.content
    model = protobuf.without_weights(content, _ITSELF)
    files = {_ITSELF: content}
    for name in identity.data_file_names(identity.Source(model, source.folder)):
        files[name] = mapped_files.enter_context(_mapped(source.data_file(name)))
    buffers = list(files.values())
    options.add_external_initializers_from_files_in_memory(list(files), buffers, [len(each or b"") for each in buffers])
    return model


def _mapped(path: str) -> Any:
    """Reading the file would make one more copy of it."""
    import mmap

    with open(path, "rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
