"""What `check` advises. It has no program's run to go by, so it goes by the median time of one call. Pure.

That is the time at one shape. The time with a new shape for each call decides where a sequence's length is left open
or the user's samples differ in shape; and where an image's size is left open, and the choice depends on it.
"""

from collections.abc import Sequence
from dataclasses import replace
from operator import attrgetter
from typing import Literal

from ...messages import Reason
from ...user_python.imprint_runtime.tuned.setting import Setting
from ..measure.bench import Measured
from . import judge

Time = Literal["ms", "changing_ms"]

TUNE_INSTEAD = "`imprint-setup tune -- COMMAND` measures it on your program's own inputs."
_WORTH_A_GPU = 1.2  # the GPU wins from this speed-up
_MUCH_SLOWER = 2  # the choice depends on the sizes if new shapes slow a winner down this much, and another not


class Advice:
    def __init__(self, runs: Sequence[Measured], varies_in_use: bool, has_open_sizes: bool) -> None:
        """`runs` has the CPU's first, and the GPU's default second. Sizes are open if they had to be guessed."""
        self._runs, self._has_open_sizes, self._on_cpu = runs, has_open_sizes, runs[0]
        self.judged_by: Time = "ms"
        if self._on_cpu.changing_ms and (varies_in_use or self._depends_on_open_sizes()):
            self.judged_by = "changing_ms"
        self.best = self._best_by(self.judged_by)

    def reason(self, why_not_compared: Reason | None = None) -> Reason:
        default = self._runs[1]
        if not judge.usable(self._runs[1:], attrgetter("ms")):
            reason = judge.why_unusable(default, self._runs)
            if reason.code == "replay_failed":
                return Reason("model_fails_on_cuda", reason.message, reason.fix)
            if reason.code == "not_compared" and why_not_compared:
                return why_not_compared
            if reason.code == "outputs_differ":
                fix = "Keep it on the CPU. Try real data with --inputs, and `imprint-setup doctor`."
                return replace(reason, fix=fix)
            return reason
        is_faster = not self.best.provider.is_cpu and default.on_gpu != {}
        if self._depends_on_open_sizes():
            message = "The best setting depends on the inputs' sizes, which this model leaves open."
            fix = f"{TUNE_INSTEAD} Until then, the setting below is safe when they change."
            return Reason("gpu_faster" if is_faster else "gpu_no_faster", message, fix)
        if is_faster:
            speedup = getattr(self._on_cpu, self.judged_by) / getattr(self.best, self.judged_by)
            message = f"Use the GPU with the setting below: the answers agree, and it is {speedup:.1f} times as fast."
            if default.runs_without_cudnn:
                return Reason("gpu_faster", message, "It needs no cuDNN: `imprint-setup --without cudnn` would do.")
            return Reason("gpu_faster", message)
        if not self._best_by("ms").provider.is_cpu and self.judged_by == "changing_ms":
            message = "Keep this model on the CPU: the GPU is no faster when the inputs' shapes keep changing."
            fix = f"If you pad inputs to one length, check again with --shape. {TUNE_INSTEAD}"
            return Reason("gpu_no_faster", message, fix)
        fix = f"A larger batch (--shape) may change that. {TUNE_INSTEAD}"
        if self._on_cpu.precision == "quantized":
            fix = "Try its fp32 or fp16 export on the GPU."
        return Reason("gpu_no_faster", "Keep this model on the CPU: the GPU is no faster at this size.", fix)

    def if_shapes_change(self) -> list[str]:
        """A warning, where the best setting at one shape is a bad one for a program whose shapes change after all."""
        other = self._best_by("changing_ms")
        if not 0 < other.changing_ms * _MUCH_SLOWER < self.best.changing_ms:
            return []
        return [f"If the inputs' shapes keep changing in use, take providers={as_argument(other.setting)} instead."]

    def why_unsettled(self) -> str | None:
        """The CPU wins only against a GPU that was slower or wrong. One that failed may only have been full or busy."""
        if len(self._runs) == 1:
            return "there was no GPU to compare with"
        for run in self._runs[1:]:
            if not self.best.provider.is_cpu or run.agrees is False or run.defect:
                continue
            if not getattr(run, self.judged_by):
                return "the GPU could not be timed with every setting"
            if run.agrees is None:
                return "the GPU's answers could not be compared"
        return None

    def _best_by(self, time: Time) -> Measured:
        cost = attrgetter(time)
        return judge.best_of(self._on_cpu, judge.usable(self._runs[1:], cost), cost, _WORTH_A_GPU)

    def _depends_on_open_sizes(self) -> bool:
        """Whether sizes were guessed, and a setting that wins at one shape falls far behind when they change."""
        if not (self._has_open_sizes and self._on_cpu.ms and self._on_cpu.changing_ms):
            return False
        quickest = self._best_by("changing_ms").changing_ms
        for run in judge.usable(self._runs[1:], attrgetter("changing_ms")):
            if run.ms < self._on_cpu.ms and run.changing_ms > _MUCH_SLOWER * max(run.ms, quickest):
                return True
        return False


def as_argument(setting: Setting) -> str:
    """The `providers=` to paste."""
    return repr(setting.providers).replace("'", '"')
