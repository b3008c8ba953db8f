"""What the wrapper does to a program's sessions, and in which order."""

from __future__ import annotations

import os
import re
import sys
from functools import lru_cache
from typing import Any

from . import cores, cuda, records
from .decision import Decision
from .logs import command, warn
from .names import CPU, CUDA, ON_CUDA, ON_GPU, TENSORRT
from .sessions import Policy, Request

why_providers_gave_the_cpu: str | None = None  # set by `imprint_runtime.providers()`, for the trace


def for_program(onnxruntime: Any, decision: Decision) -> list[Policy]:
    """The policies that apply, in their order."""
    policies: list[Policy] = []
    if decision.withheld:
        policies.append(WithholdCuda(onnxruntime, decision))
    elif TENSORRT in onnxruntime.get_available_providers():
        policies.append(LeaveOutTensorRT(onnxruntime, decision))
    tuner, entries = records.tuner(), None
    if records.has_settings():
        from .tuned import store

        entries = store.entries_for_programs(decision)
        of_providers, of_threads = store.by_kind(entries)
        if of_providers:
            from .tuned.applying import ApplyTunedSetting

            policies.append(ApplyTunedSetting(onnxruntime, decision, entries))
        if of_threads:
            from .tuned.thread_pool import ApplyTunedThreads

            policies.append(ApplyTunedThreads(onnxruntime, decision, of_threads))
    if not records.is_tuning_off() and cores.are_limited():
        policies.append(FitThreadsToCores(onnxruntime, decision))
    if records.is_on("IMPRINT_STRICT"):
        policies.append(RaiseInsteadOfFallingBack(onnxruntime, decision))
    if (entries is not None or tuner or records.is_tuning_required()) and not records.is_under_tune():
        from .tuned.outcomes import AccountForSessions

        policies.append(AccountForSessions(onnxruntime, decision, entries or [], may_record=bool(tuner)))
    if records.is_on("IMPRINT_TRACE"):
        policies.append(Trace(onnxruntime, decision))
    if tuner:
        from .record.unasked import RecordUnasked

        policies.append(RecordUnasked(onnxruntime, decision, tuner))
    folder = os.environ.get(records.RECORDING_VARIABLE, "")
    if os.path.isdir(folder):
        from .record.recorder import Record

        policies.append(Record(onnxruntime, decision, folder))
    return policies


class FitThreadsToCores(Policy):
    """ONNX Runtime starts a spinning thread for each of the machine's cores, and those use a quota up in no time.

    So a session gets one for each core that its process may use. They are not pinned, and do not spin between calls.
    A process that has no limit when it imports onnxruntime is not touched.
    """

    def __init__(self, onnxruntime: Any, decision: Decision) -> None:
        from . import option_calls

        super().__init__(onnxruntime, decision)
        option_calls.start(onnxruntime)

    def make(self, request: Request, session: Any) -> bool:
        from .tuned.thread_pool import make_by_default  # only now, since importing onnxruntime must stay quick

        request.default_threads = make_by_default(self._onnxruntime, request, session)
        return request.default_threads > 0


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
        capi = os.path.join(os.path.dirname(self._onnxruntime.__file__), "capi")
        for name in _libraries_of_tensorrt(capi):
            if not (cuda.can_load(name) or cuda.can_load(os.path.join(capi, name))):
                return False
        return True


@lru_cache(maxsize=None)
def _libraries_of_tensorrt(capi: str) -> list[str]:
    """Their names have TensorRT's major version, which the provider's file tells."""
    prefix, suffix, usual = "lib", ".so", "libnvinfer.so.10"
    if sys.platform == "win32":
        prefix, suffix, usual = "", ".dll", "nvinfer_10.dll"
    try:
        with open(os.path.join(capi, f"{prefix}onnxruntime_providers_tensorrt{suffix}"), "rb") as file:
            names = re.findall(rb"nv(?:infer|onnxparser)(?:\.so\.\d+|(?:_\d+)?\.dll)", file.read())
    except OSError:
        return [usual]
    return sorted({prefix + name.decode() for name in names}) or [usual]


class RaiseInsteadOfFallingBack(Policy):
    def after(self, request: Request, session: Any) -> None:
        if not _asks_for_a_gpu(request.asked, self._decision):
            return
        if not _asks_for_a_gpu(request.got, self._decision):
            why = _why_on_cpu(self._onnxruntime, self._decision, request)
            raise RuntimeError(f"IMPRINT_STRICT is set, and {request.name} would run on the CPU: {why}.")
        if hasattr(session, "disable_fallback"):  # or a run that fails would move the session to the CPU
            session.disable_fallback()


class Trace(Policy):
    def after(self, request: Request, session: Any) -> None:
        got, why = request.got[0], ""
        if got == CPU:
            why = f": {_why_on_cpu(self._onnxruntime, self._decision, request)}"
        if request.default_threads:
            why += f". It gets threads={request.default_threads}, since this process may not use every core"
        if request.tuned:
            got = " ".join([request.tuned.provider, *request.tuned.details])
            why = ": `imprint-setup tune` chose that"
            if request.entry.get("machine"):
                why += f", by {records.SHARED_FILE}"
        elif request.why_not_tuned:
            why += f". It gets no tuned setting: {request.why_not_tuned}"
        warn(f"{request.name} runs on {got}{why}.")


def _asks_for_a_gpu(names: list[str], decision: Decision) -> bool:
    """The CPU takes every node that is left, so a provider after it gets none."""
    plugins = [plugin.name for plugin in decision.plugins]
    for name in names:
        if name in (CPU, *ON_GPU, *plugins):
            return name != CPU
    return False


def _why_on_cpu(onnxruntime: Any, decision: Decision, request: Request) -> str:
    asked = request.asked
    if request.is_malformed:
        return "`providers` must be a list of names, or of (name, options) tuples"
    if not asked and request.entry:
        return "the program named no providers"
    if not asked:
        return f"the program named no providers (to make it faster, see {command('tune --help')})"
    if decision.withheld:
        return f"CUDA is off, because {decision.withheld.because}"
    if asked == [CPU] and why_providers_gave_the_cpu:
        return f"imprint_runtime.providers() gives the CPU, because {why_providers_gave_the_cpu}"
    if asked[0] == CPU:
        return "the program asked for the CPU"
    if not any(name in ON_CUDA for name in asked):
        return f"{asked[0]} failed to load"
    if CUDA not in onnxruntime.get_available_providers():
        return f"this build has no CUDA ({command('status')} says why)"
    return f"CUDA failed to load ({command('doctor')} says why)"
