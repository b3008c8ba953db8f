"""What `check` advises. It has no program's run to go by, so it goes by the time of one call. Pure."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Literal

from ...messages import Reason
from ...user_python.imprint_runtime.tuned.setting import Setting
from ..measure.bench import Measured
from ..record import TUNE_INSTEAD, MadeUp
from . import judge

Time = Literal["ms", "changing_ms"]

_WORTH_A_GPU = 1.2
_MUCH_SLOWER = 2


class Advice:
    def __init__(self, runs: Sequence[Measured], calls: MadeUp) -> None:
        """`runs` has the CPU's first, and the GPU's default second."""
        self._runs, self._calls, self._on_cpu = runs, calls, runs[0]
        self.judged_by: Time = "ms"
        if self._on_cpu.changing_ms and (calls.varies_in_use or self._depends_on_open_sizes()):
            self.judged_by = "changing_ms"
        self.best = self._best_by(self.judged_by)

    def reason(self, why_not_compared: Reason | None = None) -> Reason:
        default = self._runs[1]
        if not judge.usable(self._runs[1:], attrgetter("ms")):
            return _why_unusable(default, why_not_compared)
        is_faster = not self.best.provider.is_cpu and default.on_gpu != {}
        if self._depends_on_open_sizes():
            message = "The best setting depends on the inputs' sizes, which this model leaves open."
            fix = f"{TUNE_INSTEAD} Until then, the setting below is safe when they change."
            return Reason("gpu_faster" if is_faster else "gpu_no_faster", message, fix)
        if is_faster:
            speedup = getattr(self._on_cpu, self.judged_by) / getattr(self.best, self.judged_by)
            how = "" if self.best is default else " with the setting below"
            message = f"Use the GPU{how}: the answers agree, and it is {speedup:.1f} times as fast."
            if default.runs_without_cudnn:
                return Reason("gpu_faster", message, "It needs no cuDNN: `imprint-setup --without cudnn` would do.")
            return Reason("gpu_faster", message)
        if self.judged_by == "changing_ms" and not self._best_by("ms").provider.is_cpu:
            message = "Keep this model on CPU: with a new input length on each call, the GPU is no faster."
            fix = f"If you pad inputs to one length, check again with --shape. {TUNE_INSTEAD}"
            return Reason("gpu_no_faster", message, fix)
        fix = "A larger batch (--shape) may change that."
        if self._on_cpu.precision == "quantized":
            fix = "Try its fp32 or fp16 export on the GPU."
        if self._calls.has_open_sizes:
            fix += f" {TUNE_INSTEAD}"
        return Reason("gpu_no_faster", "Keep this model on CPU: the GPU is no faster at this size.", fix)

    def warnings(self) -> list[str]:
        """Where the best setting at one shape is a bad one for a program whose shapes change after all."""
        if self.judged_by != "ms" or not (self.best.changing_ms and self._on_cpu.changing_ms):
            return []
        other = self._best_by("changing_ms")
        if (other.changing_ms or 0) * _MUCH_SLOWER >= self.best.changing_ms:
            return []
        advice = f"take providers={as_argument(other.setting)} instead"
        return [f"If the input's shape keeps changing in use, {advice}. {TUNE_INSTEAD}"]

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
        if not (self._calls.has_open_sizes and self._on_cpu.ms and self._on_cpu.changing_ms):
            return False
        quickest = self._best_by("changing_ms").changing_ms or 0
        for run in judge.usable(self._runs[1:], attrgetter("changing_ms")):
            at_one_shape, changing = run.ms or 0, run.changing_ms or 0
            if at_one_shape < self._on_cpu.ms and changing > _MUCH_SLOWER * max(at_one_shape, quickest):
                return True
        return False


def as_argument(setting: Setting) -> str:
    """The `providers=` to paste."""
    return repr(setting.providers).replace("'", '"')


def _why_unusable(default: Measured, why_not_compared: Reason | None) -> Reason:
    title = default.provider.title
    if default.agrees is False:
        wrong = ", ".join(output.name for output in default.judged_outputs if not output.agrees)
        message = f"Do not use the GPU for this model: {title}'s {wrong} differs from the CPU's."
        return Reason("outputs_differ", message, "Run `imprint-setup doctor`, and try real data with --inputs.")
    if default.ms and default.defect:
        return Reason("known_defect", f"Keep this model off {title}. {default.defect}")
    if default.ms:
        return why_not_compared or judge.why_unproven(default)
    if default.timed_out:
        return Reason("out_of_time", f"--timeout ran out before {title} was timed.", "Allow more time with --timeout.")
    fix = "Add cuDNN with `imprint-setup --without none`." if default.lacks_cudnn else "Run `imprint-setup doctor`."
    return Reason("model_fails_on_cuda", f"This model fails on {title} ({default.cause}).", fix)
