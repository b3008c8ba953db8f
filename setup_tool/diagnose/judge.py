"""Which of a model's settings is the best, and what to advise. Pure."""

from collections.abc import Sequence
from typing import Literal

from ..documents.reports import Setting
from ..messages import Reason
from ..target.imprint_runtime.names import CPU
from .measure import Measured

Timing = Literal["ms", "changing_ms"]

_WORTH_A_GPU = 1.2
_WORTH_AN_OPTION = 1.1


def setting_of(run: Measured, repeatable: bool) -> Setting:
    outputs = run.judged_outputs()
    agrees = None
    if outputs and repeatable:
        agrees = all(output.agrees for output in outputs)
    error = None if run.ms else run.cause
    return Setting(run.provider.name, run.options, run.ms, run.changing_ms, agrees, error)


def timing_for(on_cpu: Measured) -> Timing:
    if on_cpu.varies_in_use and on_cpu.changing_ms:
        return "changing_ms"
    return "ms"


def best_of(settings: Sequence[Setting], timing: Timing) -> Setting:
    """The CPU comes first, and each plainer setting before a less plain one."""
    on_cpu, *on_gpu = settings
    usable = _usable(on_gpu, timing)
    if not usable:
        return on_cpu
    fastest = min(getattr(each, timing) for each in usable)
    if getattr(on_cpu, timing) < fastest * _WORTH_A_GPU:
        return on_cpu
    return next(each for each in usable if getattr(each, timing) <= fastest * _WORTH_AN_OPTION)


def if_shapes_change(settings: Sequence[Setting], best: Setting) -> list[str]:
    """A warning, where the best setting at one shape is a bad one for a program whose shapes change after all."""
    if not (best.changing_ms and settings[0].changing_ms):
        return []
    other = best_of(settings, "changing_ms")
    if other.changing_ms and other.changing_ms * 2 < best.changing_ms:
        return [f"If the input's shape keeps changing in use, take providers={providers_argument(other)} instead."]
    return []


def providers_argument(setting: Setting) -> str:
    providers: list[object] = [setting.provider]
    if setting.options:
        providers = [(setting.provider, setting.options)]
    if setting.provider != CPU:
        providers.append(CPU)
    return repr(providers).replace("'", '"')


def advise(runs: Sequence[Measured], settings: Sequence[Setting], best: Setting, timing: Timing) -> Reason:
    """`runs` and `settings` have the CPU's first, and the GPU's default second."""
    on_cpu, default = runs[0], runs[1]
    if best.provider != CPU and default.on_gpu != {}:
        return _use_the_gpu(default, settings, best, timing)
    if not _usable(settings[1:], "ms"):
        return _why_unusable(default, settings[1])
    if timing == "changing_ms" and best_of(settings, "ms").provider != CPU:
        message = "Keep this model on CPU: with a new input length on each call, the GPU is no faster."
        return Reason("gpu_no_faster", message, "If you pad inputs to one length, check again with --shape.")
    fix = "A larger batch (--shape) may change that."
    if on_cpu.precision == "quantized":
        fix = "Try its fp32 or fp16 export on the GPU."
    return Reason("gpu_no_faster", "Keep this model on CPU: the GPU is no faster at this size.", fix)


def _usable(settings: Sequence[Setting], timing: Timing) -> list[Setting]:
    return [each for each in settings if each.agrees is not False and getattr(each, timing)]


def _use_the_gpu(default: Measured, settings: Sequence[Setting], best: Setting, timing: Timing) -> Reason:
    speedup = getattr(settings[0], timing) / getattr(best, timing)
    how = "" if best is settings[1] else " with the setting below"
    answers = "the answers agree, and " if best.agrees else ""
    message = f"Use the GPU{how}: {answers}it is {speedup:.1f} times as fast."
    if default.runs_without_cudnn:
        return Reason("gpu_faster", message, "It needs no cuDNN: `imprint-setup --without cudnn` would do.")
    return Reason("gpu_faster", message)


def _why_unusable(default: Measured, setting: Setting) -> Reason:
    title = default.provider.title
    if setting.agrees is False:
        wrong = ", ".join(output.name for output in default.judged_outputs() if not output.agrees)
        message = f"Do not use the GPU for this model: {title}'s {wrong} differs from the CPU's."
        return Reason("outputs_differ", message, "Run `imprint-setup doctor`, and try real data with --inputs.")
    if default.timed_out:
        fix = "Allow more time with --timeout."
    elif default.lacks_cudnn:
        fix = "Add cuDNN with `imprint-setup --without none`."
    else:
        fix = "Run `imprint-setup doctor`."
    return Reason("model_fails_on_cuda", f"This model fails on {title} ({default.cause}).", fix)
