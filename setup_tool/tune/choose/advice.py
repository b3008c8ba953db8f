"""What `check` advises, from its measurements. Pure. `runs` has the CPU's first, and the GPU's default second."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Literal

from ...messages import Reason
from ...user_python.imprint_runtime.names import CPU
from ..measure.bench import Measured
from . import judge

Timing = Literal["ms", "changing_ms"]

TUNE = "`imprint-setup tune -- COMMAND` measures it on your program's own inputs."

_WORTH_A_GPU = 1.2
_MUCH_SLOWER = 2


def timing_for(runs: Sequence[Measured]) -> Timing:
    on_cpu = runs[0]
    if on_cpu.changing_ms and (on_cpu.varies_in_use or depends_on_open_sizes(runs)):
        return "changing_ms"
    return "ms"


def best_of(runs: Sequence[Measured], timing: Timing) -> Measured:
    cost = attrgetter(timing)
    return judge.best_of(runs[0], judge.usable(runs[1:], cost), cost, _WORTH_A_GPU)


def depends_on_open_sizes(runs: Sequence[Measured]) -> bool:
    """Whether sizes were guessed, and a setting that beats the CPU at one shape falls far behind when they change."""
    on_cpu = runs[0]
    if not (on_cpu.has_open_sizes and on_cpu.ms and on_cpu.changing_ms):
        return False
    quickest = best_of(runs, "changing_ms").changing_ms or 0
    for run in judge.usable(runs[1:], attrgetter("changing_ms")):
        at_one_shape, changing = run.ms or 0, run.changing_ms or 0
        if at_one_shape < on_cpu.ms and changing > _MUCH_SLOWER * max(at_one_shape, quickest):
            return True
    return False


def if_shapes_change(runs: Sequence[Measured], timing: Timing) -> list[str]:
    """A warning, where the best setting at one shape is a bad one for a program whose shapes change after all."""
    other = _better_if_shapes_change(runs)
    if other is None or timing != "ms":
        return []
    return [f"If the input's shape keeps changing in use, take providers={providers_argument(other)} instead. {TUNE}"]


def providers_argument(run: Measured) -> str:
    providers: list[object] = [run.provider.name]
    if run.options:
        providers = [(run.provider.name, run.options)]
    if not run.provider.is_cpu:
        providers.append(CPU)
    return repr(providers).replace("'", '"')


def advise(runs: Sequence[Measured], best: Measured, timing: Timing, why_not_compared: Reason | None = None) -> Reason:
    on_cpu, default = runs[0], runs[1]
    if not judge.usable(runs[1:], attrgetter("ms")):
        return _why_unusable(default, why_not_compared)
    is_faster = not best.provider.is_cpu and default.on_gpu != {}
    if depends_on_open_sizes(runs):
        message = "The best setting depends on the inputs' sizes, which this model leaves open."
        fix = f"{TUNE} Until then, the setting below is safe when they change."
        return Reason("gpu_faster", message, fix) if is_faster else Reason("gpu_no_faster", message, fix)
    if is_faster:
        return _use_the_gpu(runs, best, timing)
    fix = "A larger batch (--shape) may change that."
    if on_cpu.precision == "quantized":
        fix = "Try its fp32 or fp16 export on the GPU."
    if on_cpu.has_open_sizes:
        fix += f" {TUNE}"
    if timing == "changing_ms" and not best_of(runs, "ms").provider.is_cpu:
        message = "Keep this model on CPU: with a new input length on each call, the GPU is no faster."
        return Reason("gpu_no_faster", message, f"If you pad inputs to one length, check again with --shape. {TUNE}")
    return Reason("gpu_no_faster", "Keep this model on CPU: the GPU is no faster at this size.", fix)


def _better_if_shapes_change(runs: Sequence[Measured]) -> Measured | None:
    at_one_shape = best_of(runs, "ms")
    if not (at_one_shape.changing_ms and runs[0].changing_ms):
        return None
    other = best_of(runs, "changing_ms")
    if other.changing_ms and other.changing_ms * _MUCH_SLOWER < at_one_shape.changing_ms:
        return other
    return None


def _use_the_gpu(runs: Sequence[Measured], best: Measured, timing: Timing) -> Reason:
    speedup = getattr(runs[0], timing) / getattr(best, timing)
    how = "" if best is runs[1] else " with the setting below"
    message = f"Use the GPU{how}: the answers agree, and it is {speedup:.1f} times as fast."
    if runs[1].runs_without_cudnn:
        return Reason("gpu_faster", message, "It needs no cuDNN: `imprint-setup --without cudnn` would do.")
    return Reason("gpu_faster", message)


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
