"""`check`: is this model right, and faster, on this GPU, and with which setting?"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._plumbing import signals
from ..diagnose import judge
from ..diagnose.advice import for_this_environment, with_this_environment
from ..diagnose.examine import gpu_build, tolerant_survey
from ..diagnose.measure import Bench, Measured
from ..documents import storage
from ..documents.reports import Checked, Setting
from ..documents.stored import SavedModel, SavedModels
from ..engine.current import Current, current
from ..engine.models import key_in_force
from ..engine.record import data_folder_locked, require_data_folder
from ..engine.survey import Snapshot
from ..environment.locate import locate_to_look
from ..errors import SetupError
from ..host.advisories import advisories_for
from ..host.driver import Driver, Probe
from ..host.driver_faults import driver_fault
from ..host.smi import Gpu
from ..messages import Event, Progress, Reason, now
from ..options import Options
from ..packages import CUDNN_OPTIONAL_FROM, WEBGPU_PLUGIN
from ..smoke.run import smoke_test
from ..target.imprint_runtime.names import CPU, CUDA, WEBGPU
from ..target.imprint_runtime.records import model_identity
from ..versions import release

_SEARCHES = ("HEURISTIC", "DEFAULT")  # for cuDNN's algorithm; CUDA's own default tries them all for each new shape
_NOT_REPEATABLE = (
    "This model gives other answers on each run, on the CPU too, so the GPU's cannot be compared. To compare them, "
    "turn its noise off in --inputs (for a Piper voice, scales=[0, 1, 0]), or export it without its random operators."
)


@dataclass(frozen=True)
class Request:
    model: Path
    inputs: Sequence[Path]
    shapes: dict[str, list[int]]
    timeout: float
    save: bool


def check(request: Request, options: Options, progress: Progress) -> Checked:
    deadline = time.monotonic() + request.timeout
    for path in (request.model, *request.inputs):
        if not path.is_file():
            raise SetupError("file_missing", f"There is no file {path}.", "Check the path.")
    environment = locate_to_look(options)
    environment.require()
    with Probe() as probe:
        snapshot, _ = tolerant_survey(options, environment, probe)
        driver = probe.driver()
    if request.save:
        _require_somewhere_to_save(snapshot)
    model = model_identity(request.model)  # now, since it may be replaced while it is measured
    runtime = current(snapshot)
    gpu = gpu_build(snapshot, runtime).gpu_to_test(driver)
    bench = Bench(
        environment.python, runtime.view, driver.selecting(gpu), request.model, request.inputs, request.shapes, deadline
    )

    progress(Event("step", "Testing the runtime"))
    no_cuda = _why_no_cuda(snapshot, runtime, driver, bench)
    has_webgpu = _webgpu_works(snapshot, runtime, bench)
    if no_cuda and not has_webgpu:
        progress(Event("step", f"There is no GPU to compare with, so only the CPU is timed. {no_cuda.message}"))
    runs = _measure(bench, runtime, not no_cuda, has_webgpu, progress)

    on_cpu, repeatable = runs[0], runs[0].is_repeated_exactly
    settings, timing = [judge.setting_of(run, repeatable) for run in runs], judge.timing_for(on_cpu)
    best = judge.best_of(settings, timing)
    reason = no_cuda if no_cuda and not has_webgpu else judge.advise(runs, settings, best, timing)
    reason = with_this_environment(reason, environment)
    best = best if reason.code == "gpu_faster" else settings[0]
    warnings = [] if repeatable else [_NOT_REPEATABLE]
    why_not = _why_not_measured(settings, best, timing) or _why_not_in_force(snapshot, runs, driver, gpu)
    if not request.model.is_file() or model_identity(request.model) != model:
        why_not = "the model changed while it was measured"
    if request.save and why_not:
        warnings.append(f"Nothing was saved, because {why_not}.")
    saves = request.save and not why_not
    if saves:
        _save(snapshot, model, best)
    on_cuda = Measured(CUDA, {}) if no_cuda else runs[1]
    return Checked(
        model=str(request.model),
        inputs=on_cpu.inputs,
        precision=on_cpu.precision,
        cuda_available=not no_cuda,
        gpu=gpu.name if gpu and not no_cuda else None,
        cpu_ms=on_cpu.ms,
        cuda_ms=on_cuda.ms,
        speedup=on_cpu.ms / on_cuda.ms if on_cpu.ms and on_cuda.ms else None,
        cpu_operators=on_cuda.on_cpu,
        outputs=on_cuda.judged_outputs() if repeatable else [],
        agrees=judge.setting_of(on_cuda, repeatable).agrees,
        needs_cudnn=_needs_cudnn(on_cuda),
        repeatable=repeatable,
        settings=settings,
        judged_by=timing,
        best=best,
        providers=judge.providers_argument(best),
        saved=saves,
        reason=reason,
        recommendation=reason.message if len(runs) > 1 else f"Only the CPU was tested. {reason.message}",
        warnings=warnings + judge.if_shapes_change(settings, best) + _known_defects(snapshot, runtime, runs),
    )


def _why_no_cuda(snapshot: Snapshot, runtime: Current, driver: Driver, bench: Bench) -> Reason | None:
    reason = driver_fault(driver) or gpu_build(snapshot, runtime).gate(driver)
    if not (reason or runtime.is_gpu_build):
        reason = Reason("cpu_build", "This environment has no GPU build.", "Run `imprint-setup --profile auto`.")
    has_cudnn = "cudnn" not in snapshot.settings.without and "cudnn" in runtime.library_names
    timeout = snapshot.options.smoke_timeout
    outcome = smoke_test(
        bench.python, bench.view, CPU if reason else CUDA, timeout, cudnn=has_cudnn, env=bench.variables
    )
    failure = outcome.failure
    if failure and not outcome.ran_on_cpu:
        raise SetupError(
            "runtime_broken", failure.message, for_this_environment("Run `imprint-setup`.", snapshot.environment)
        )
    return Reason(failure.code, failure.message, failure.fix) if failure else reason


def _webgpu_works(snapshot: Snapshot, runtime: Current, bench: Bench) -> bool:
    if _plugin_version(snapshot, runtime) is None:
        return False
    return not smoke_test(bench.python, bench.view, WEBGPU, snapshot.options.smoke_timeout).failure


def _plugin_version(snapshot: Snapshot, runtime: Current) -> str | None:
    packages = [*(runtime.overlay.packages if runtime.overlay else ()), *snapshot.contents.inventory.all]
    return next((package.version for package in packages if package.name == WEBGPU_PLUGIN), None)


def _measure(bench: Bench, runtime: Current, has_cuda: bool, has_webgpu: bool, progress: Progress) -> list[Measured]:
    """The CPU, then the few settings that matter."""

    def measure(provider: str, options: dict[str, str], still_to_come: int, without_cudnn: bool = False) -> Measured:
        words = [provider.removesuffix("ExecutionProvider"), *(f"{name}={value}" for name, value in options.items())]
        progress(Event("step", f"Timing {bench.model.name} on {' '.join(words)}"))
        return bench.measure(provider, options, 1 / (1 + still_to_come), without_cudnn)

    runs = [measure(CPU, {}, 3 * has_cuda + has_webgpu)]
    if runs[0].ms is None:
        raise _unusable(bench.model, runs[0])
    if has_cuda and runtime.build:
        runs += _on_cuda(measure, runs[0], release(runtime.build.version) >= release(CUDNN_OPTIONAL_FROM), has_webgpu)
    if has_webgpu:
        runs.append(measure(WEBGPU, {}, 0))
    return runs


def _on_cuda(measure: Callable[..., Measured], on_cpu: Measured, cudnn_is_optional: bool, more: int) -> list[Measured]:
    has_convolutions = not on_cpu.operators or any("Conv" in name for name in on_cpu.operators)
    searches = [{"cudnn_conv_algo_search": search} for search in _SEARCHES if has_convolutions]
    runs = [measure(CUDA, {}, len(searches) + 1 + more, cudnn_is_optional)]
    for number, options in enumerate(searches if runs[0].ms else ()):
        runs.append(measure(CUDA, options, len(searches) - number + more))
    differing = [run for run in runs if judge.setting_of(run, on_cpu.is_repeated_exactly).agrees is False]
    for number, run in enumerate(differing, start=1):
        runs.append(measure(CUDA, {**run.options, "use_tf32": "0"}, len(differing) - number + more))
    return runs


def _needs_cudnn(on_cuda: Measured) -> bool | None:
    if on_cuda.ms:
        return not on_cuda.runs_without_cudnn
    return True if "cuDNN" in on_cuda.error else None


def _known_defects(snapshot: Snapshot, runtime: Current, runs: Sequence[Measured]) -> list[str]:
    """Inputs that we made up may not show them."""
    tried = {run.provider for run in runs}
    versions = {runtime.build.name: runtime.build.version} if runtime.build and CUDA in tried else {}
    if WEBGPU in tried:
        versions[WEBGPU_PLUGIN] = _plugin_version(snapshot, runtime) or ""
    operators = {name for run in runs for name in (*run.operators, *(run.on_gpu or ()))}
    return [
        f"This model uses {', '.join(advisory.operators)}. In {name} {version}, {advisory.summary}."
        for name, version in versions.items()
        for advisory in advisories_for(name, version)
        if operators.intersection(advisory.operators)
    ]


def _require_somewhere_to_save(snapshot: Snapshot) -> None:
    if not snapshot.active.content:
        fix = for_this_environment("Run `imprint-setup` first, or leave out --save.", snapshot.environment)
        raise SetupError("not_set_up", "Programs here have no `imprint_runtime` that could use a saved setting.", fix)
    require_data_folder(snapshot)


def _why_not_measured(settings: Sequence[Setting], best: Setting, timing: judge.Timing) -> str | None:
    """The CPU wins only against a GPU that was slower or wrong. One that failed may only have been full or busy."""
    on_gpu = settings[1:]
    if not on_gpu:
        return "there was no GPU to compare with"
    for setting in on_gpu:
        is_measured = setting.agrees is False or getattr(setting, timing)
        if best.provider == CPU and not is_measured:
            return "the GPU could not be timed with every setting"
    return None


def _why_not_in_force(snapshot: Snapshot, runs: Sequence[Measured], driver: Driver, gpu: Gpu | None) -> str | None:
    """A setting is saved under the verdict that programs go by, so that must be about what was measured."""
    provider, key = snapshot.decision.provider, key_in_force(snapshot.decision)
    if all(run.provider != provider for run in runs):
        return f"programs get {provider}, which could not be measured"
    if provider == CUDA and key and (key.gpu, key.driver) != (gpu.name if gpu else None, driver.version):
        return "the GPU or its driver is not the one of the last test: run `imprint-setup update` first"
    return None


def _save(snapshot: Snapshot, model: dict[str, Any], best: Setting) -> None:
    key = key_in_force(snapshot.decision)
    entry = SavedModel(**model, key=key, provider=best.provider, options=best.options, time=now())
    with data_folder_locked(snapshot):
        signals.past_undoing()
        file = storage.read(snapshot.models.path, SavedModels)
        others = [saved for saved in file.document.models if saved.model != entry.model]
        file.write(SavedModels(models=[*others, entry]))


def _unusable(model: Path, run: Measured) -> SetupError:
    if run.timed_out:
        message = f"{model} did not finish its first runs on the CPU within --timeout."
        return SetupError("inputs_invalid", message, "Allow more time, or give smaller sizes with --shape.")
    if run.stage in ("start", "load"):
        fix = "Check that it is a whole ONNX file, with any external data beside it."
        return SetupError("model_invalid", f"{model} cannot be loaded: {run.cause}.", fix)
    shapes = ", ".join(f"{name}={'x'.join(map(str, shape))}" for name, shape in run.inputs.items())
    return SetupError(
        "inputs_invalid",
        f"{model} does not run on {shapes}: {run.cause}." if shapes else f"{run.cause}.",
        "Give sizes with --shape NAME=1x3x224x224 or --shape DIMENSION=32, or real data with --inputs FILE.npz.",
    )
