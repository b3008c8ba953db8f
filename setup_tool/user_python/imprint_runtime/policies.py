"""What the wrapper does to a program's sessions, and in which order."""

from __future__ import annotations

import os
import sys

from . import loading, records
from .names import CPU, CUDA, ON_CUDA, ON_GPU, TENSORRT
from .output import short_command, warn
from .sessions import Policy, Request

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .decision import Decision

why_providers_gave_the_cpu: str | None = None  # set by `imprint_runtime.providers()`, for the trace


def for_program(onnxruntime: Any, decision: Decision, home: str) -> list[Policy]:
    """The policies that apply, in their order."""
    policies: list[Policy] = []
    if decision.withheld:
        policies.append(WithholdCuda())
    elif TENSORRT in onnxruntime.get_available_providers():
        policies.append(LeaveOutTensorRT(os.path.dirname(onnxruntime.__file__)))
    folder = records.folder_of_settings(home)
    if folder:
        from .tuned import store

        entries = store.entries_in(folder)
        if entries:
            from .tuned.applying import ApplyTunedSetting

            policies.append(ApplyTunedSetting(onnxruntime, decision, entries, home))
    if records.is_on("IMPRINT_STRICT"):
        policies.append(RaiseInsteadOfFallingBack(onnxruntime, decision))
    if records.is_on("IMPRINT_TRACE"):
        policies.append(Trace(onnxruntime, decision))
    folder = records.recording_folder()
    if folder and os.path.isdir(folder):
        from .record.recorder import Record

        policies.append(Record(onnxruntime, decision, folder, home))
    return policies


class WithholdCuda(Policy):
    """For ONNX Runtime alone. Hiding the GPU with a variable would take it from PyTorch too."""

    def offered(self, names: list[str]) -> list[str]:
        return [name for name in names if name not in ON_CUDA]

    def before(self, request: Request) -> None:
        request.providers = [(name, options) for name, options in request.providers if name not in ON_CUDA]


class LeaveOutTensorRT(Policy):
    """The GPU build lists it first, and no lock has its libraries. A session that names it alone runs on the CPU.

    They are looked for each time, since a program can bring its own with `import tensorrt` at any moment.
    """

    def __init__(self, package: str) -> None:
        self._capi = os.path.join(package, "capi")
        self._libraries: list[str] = []

    def offered(self, names: list[str]) -> list[str]:
        if TENSORRT not in names or self._loads():
            return names
        return [name for name in names if name != TENSORRT]

    def before(self, request: Request) -> None:
        names = [name for name, _ in request.providers]
        if TENSORRT not in names or self._loads():
            return
        place = names.index(TENSORRT)
        options = request.providers[place][1]
        if CUDA in names[:place]:
            request.providers.pop(place)
        elif CUDA in names:
            request.providers[place] = request.providers.pop(names.index(CUDA))
        elif isinstance(options, dict) and "device_id" in options:  # the one option that means the same to CUDA
            request.providers[place] = CUDA, {"device_id": options["device_id"]}
        else:
            request.providers[place] = CUDA, None

    def _loads(self) -> bool:
        """Loading the provider itself would tell too, but can crash outside a session."""
        self._libraries = self._libraries or self._needed_libraries()
        for name in self._libraries:
            if not (loading.can_load(name) or loading.can_load(os.path.join(self._capi, name))):
                return False
        return True

    def _needed_libraries(self) -> list[str]:
        """Their names have TensorRT's major version, which the provider's file tells."""
        import re

        if sys.platform == "win32":
            provider, usual = "onnxruntime_providers_tensorrt.dll", "nvinfer_10.dll"
        else:
            provider, usual = "libonnxruntime_providers_tensorrt.so", "libnvinfer.so.10"
        try:
            with open(os.path.join(self._capi, provider), "rb") as file:
                content = file.read()
        except OSError:
            return [usual]
        names = re.findall(rb"nv(?:infer|onnxparser)(?:\.so\.\d+|(?:_\d+)?\.dll)", content)
        prefix = "" if sys.platform == "win32" else "lib"
        return sorted({prefix + name.decode() for name in names}) or [usual]


class RaiseInsteadOfFallingBack(Policy):
    def __init__(self, onnxruntime: Any, decision: Decision) -> None:
        self._onnxruntime, self._decision = onnxruntime, decision

    def after(self, request: Request, session: Any) -> None:
        if not _asks_for_a_gpu(request.asked, self._decision):
            return
        if not _asks_for_a_gpu(request.got, self._decision):
            why = _why_on_cpu(self._onnxruntime, self._decision, request)
            raise RuntimeError(f"IMPRINT_STRICT is set, and {request.name} would run on the CPU: {why}.")
        if hasattr(session, "disable_fallback"):  # or a run that fails would move the session to the CPU
            session.disable_fallback()


class Trace(Policy):
    def __init__(self, onnxruntime: Any, decision: Decision) -> None:
        self._onnxruntime, self._decision = onnxruntime, decision

    def after(self, request: Request, session: Any) -> None:
        got = request.got[0]
        why = f": {_why_on_cpu(self._onnxruntime, self._decision, request)}" if got == CPU else ""
        if request.tuned:
            got = " ".join([request.tuned.provider, *str(request.tuned).split(" ")[1:]])
            why = ": `imprint-setup tune` chose that"
        elif request.why_not_tuned:
            why += f". Its tuned setting is not used: {request.why_not_tuned}"
        warn(f"{request.name} runs on {got}{why}.")


def _asks_for_a_gpu(names: list[str], decision: Decision) -> bool:
    """The CPU takes every node that is left, so a provider after it gets none."""
    plugins = [plugin.name for plugin in (decision.plugin, *decision.beside) if plugin]
    for name in names:
        if name == CPU:
            return False
        if name in ON_GPU or name in plugins:
            return True
    return False


def _why_on_cpu(onnxruntime: Any, decision: Decision, request: Request) -> str:
    asked = request.asked
    if request.is_malformed:
        return "`providers` must be a list of names, or of (name, options) tuples"
    if not asked:
        return f"the program named no providers (to try the GPU, see {short_command('tune --help')})"
    if decision.withheld:
        return f"CUDA is off, because {decision.withheld.because}"
    if asked == [CPU] and why_providers_gave_the_cpu:
        return f"imprint_runtime.providers() gives the CPU, because {why_providers_gave_the_cpu}"
    if asked[0] == CPU:
        return "the program asked for the CPU"
    if not any(name in ON_CUDA for name in asked):
        return f"{asked[0]} failed to load"
    if CUDA not in onnxruntime.get_available_providers():
        return f"this build has no CUDA ({short_command('status')} says why)"
    return f"CUDA failed to load ({short_command('doctor')} says why)"
