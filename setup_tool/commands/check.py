"""`check`: is this model right, and faster, on this GPU, and with which setting?"""

import re
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._plumbing import signals
from .._plumbing.files import writable
from ..documents import storage
from ..documents.reports import Checked
from ..documents.stored import SavedModel, SavedModels
from ..environment.advice import for_this_environment, with_this_environment
from ..environment.locate import locate_to_look
from ..errors import SetupError
from ..host.driver import Driver, Gpu, Probe
from ..host.driver_faults import driver_fault
from ..install.apply.records import data_folder_locked, require_data_folder
from ..messages import Event, Progress, Reason, now
from ..options import Options
from ..providers import MAIN, ON_CPU, PLUGINS, Provider
from ..smoke.run import SmokeResult, SmokeTest
from ..state.current_runtime import Current, current, gpu_build, is_cudnn_optional, tolerant_survey
from ..state.survey import Snapshot
from ..state.tuned import MODELS_FILE, key_in_force
from ..tune.choose import advice, judge
from ..tune.measure.bench import Bench, Measured, Subject
from ..tune.measure.graphs import Graphs
from ..tune.measure.series import Series
from ..tune.record.folder import recording_folder
from ..user_python.imprint_runtime.names import CUDA
from ..user_python.imprint_runtime.records import model_identity
from ..wheels.cache import Cache

_UNKNOWN_OPERATOR = re.compile(r"(\S+)\(-?\d+\) is not a registered function/op")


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
    bench = Bench(environment.python, runtime.view, driver, gpu, deadline, runtime.kernel_versions)

    progress(Event("step", "Testing the runtime"))
    no_cuda = _why_no_cuda(snapshot, runtime, driver, bench)
    providers = _working_plugins(snapshot, runtime, bench)
    no_gpu = None
    if no_cuda is None:
        providers.insert(0, MAIN)
    elif not providers:
        no_gpu = no_cuda
        progress(Event("step", f"There is no GPU to compare with, so only the CPU is timed. {no_gpu.message}"))
    series = _measured(request, snapshot, bench, providers, progress)

    runs, on_cpu = series.runs, series.reference
    timing = advice.timing_for(runs)
    best = advice.best_of(runs, timing)
    reason = no_gpu or advice.advise(runs, best, timing, series.why_not_compared())
    reason = with_this_environment(reason, environment)
    if reason.code != "gpu_faster":
        best = on_cpu

    warnings = list(dict.fromkeys(run.defect for run in runs if run.defect))  # made-up inputs may not show it
    is_saved = False
    if request.save:
        why_not = (
            _why_another_model(request.model, model)
            or _why_not_measured(runs, best, timing)
            or _why_not_in_force(snapshot, runs, driver, gpu)
        )
        if why_not:
            warnings.append(f"Nothing was saved, because {why_not}.")
        else:
            _save(snapshot, model, best)
            is_saved = True

    on_cuda = Measured(MAIN, {}) if no_cuda else runs[1]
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
        outputs=list(on_cuda.judged_outputs),
        agrees=on_cuda.agrees,
        needs_cudnn=_needs_cudnn(on_cuda),
        repeatable=bool(on_cpu.agrees) and not (series.graph and series.graph.is_random),
        settings=[judge.setting_of(run) for run in runs],
        judged_by=timing,
        best=judge.setting_of(best),
        providers=advice.providers_argument(best),
        saved=is_saved,
        reason=reason,
        recommendation=f"Only the CPU was tested. {reason.message}" if no_gpu else reason.message,
        warnings=warnings + advice.if_shapes_change(runs, timing),
    )


def _measured(
    request: Request, snapshot: Snapshot, bench: Bench, providers: Sequence[Provider], progress: Progress
) -> Series:
    workload = {"kind": "given", "inputs": [str(path.absolute()) for path in request.inputs], "shapes": request.shapes}
    cache = Cache(snapshot.options.cache_dir).folder
    with recording_folder(cache) if writable(cache) else tempfile.TemporaryDirectory() as folder:
        subject = Subject(str(request.model.absolute()), workload, Path(folder))
        graphs, is_optional = Graphs(snapshot, subject.folder, progress), is_cudnn_optional(current(snapshot))
        series = Series(bench, subject, graphs, request.model.name, providers, progress, is_optional)
        if providers:
            series.read_graph()
        if series.on_cpu().ms is None:
            raise _unusable(request.model, series.reference)
        for provider in providers:
            series.on_gpu(provider)
    return series


def _why_no_cuda(snapshot: Snapshot, runtime: Current, driver: Driver, bench: Bench) -> Reason | None:
    """Raises an error if the runtime does not even work on the CPU."""
    reason = driver_fault(driver) or gpu_build(snapshot, runtime).gate(driver)
    if reason is None and not runtime.is_gpu_build:
        reason = Reason("cpu_build", "This environment has no GPU build.", "Run `imprint-setup --profile auto`.")
    provider = ON_CPU if reason else MAIN
    has_cudnn = "cudnn" not in snapshot.settings.without and "cudnn" in runtime.library_names
    test = _smoke_test(snapshot, bench, provider, cudnn=has_cudnn)
    if test.failure is None:
        return reason
    if not test.ran_on_cpu:
        fix = for_this_environment("Run `imprint-setup`.", snapshot.environment)
        raise SetupError("runtime_broken", test.failure.message, fix)
    return Reason(test.failure.code, test.failure.message, test.failure.fix)


def _working_plugins(snapshot: Snapshot, runtime: Current, bench: Bench) -> list[Provider]:
    working = []
    for provider in PLUGINS:
        if provider.name not in runtime.plugins:
            continue
        if _smoke_test(snapshot, bench, provider).failure is None:
            working.append(provider)
    return working


def _smoke_test(snapshot: Snapshot, bench: Bench, provider: Provider, cudnn: bool = True) -> SmokeResult:
    timeout = min(snapshot.options.smoke_timeout, bench.seconds_left)
    test = SmokeTest(bench.python, provider, timeout, cudnn=cudnn, env=bench.variables).run(bench.view)
    if test.failure and not bench.seconds_left:
        message = f"--timeout ran out while the runtime was tested on {provider.title}."
        raise SetupError("out_of_time", message, "Allow more time with --timeout.")
    return test


def _needs_cudnn(on_cuda: Measured) -> bool | None:
    if on_cuda.ms:
        return not on_cuda.runs_without_cudnn
    if on_cuda.lacks_cudnn:
        return True
    return None


def _require_somewhere_to_save(snapshot: Snapshot) -> None:
    if not snapshot.active.content:
        fix = for_this_environment("Run `imprint-setup` first, or leave out --save.", snapshot.environment)
        raise SetupError("not_set_up", "Programs here have no `imprint_runtime` that could use a saved setting.", fix)
    require_data_folder(snapshot)


def _why_another_model(path: Path, measured: dict[str, Any]) -> str | None:
    if path.is_file() and model_identity(path) == measured:
        return None
    return "the model changed while it was measured"


def _why_not_measured(runs: Sequence[Measured], best: Measured, timing: advice.Timing) -> str | None:
    """The CPU wins only against a GPU that was slower or wrong. One that failed may only have been full or busy."""
    on_gpu = runs[1:]
    if not on_gpu:
        return "there was no GPU to compare with"
    for run in on_gpu:
        if not best.provider.is_cpu or run.agrees is False or run.defect:
            continue
        if not getattr(run, timing):
            return "the GPU could not be timed with every setting"
        if run.agrees is None:
            return "the GPU's answers could not be compared"
    return None


def _why_not_in_force(snapshot: Snapshot, runs: Sequence[Measured], driver: Driver, gpu: Gpu | None) -> str | None:
    """A setting is saved under the verdict that programs go by, so that must be about what was measured."""
    provider, key = snapshot.decision.provider, key_in_force(snapshot.decision)
    if all(run.provider.name != provider for run in runs):
        return f"programs get {provider}, which could not be measured"
    if provider == CUDA and key and (key.gpu, key.driver) != (gpu.name if gpu else None, driver.version):
        return "the GPU or its driver is not the one of the last test: run `imprint-setup update` first"
    return None


def _save(snapshot: Snapshot, model: dict[str, Any], best: Measured) -> None:
    key = key_in_force(snapshot.decision)
    entry = SavedModel(**model, key=key, provider=best.provider.name, options=best.options, time=now())
    with data_folder_locked(snapshot):
        signals.past_undoing()
        file = storage.read(snapshot.settings.data_dir / MODELS_FILE, SavedModels)
        others = [saved for saved in file.document.models if saved.model != entry.model]
        file.write(SavedModels(models=[*others, entry]))


def _unusable(model: Path, run: Measured) -> SetupError:
    if run.timed_out:
        message = f"{model} did not finish its first runs on the CPU within --timeout."
        return SetupError("inputs_invalid", message, "Allow more time, or give smaller sizes with --shape.")
    unknown = _UNKNOWN_OPERATOR.search(run.error)
    if unknown:
        message = f"{model} uses the operator {unknown[1]}, which is not part of this ONNX Runtime."
        fix = "It needs a library of custom operators, such as onnxruntime-extensions, and `check` loads none."
        return SetupError("model_invalid", message, fix)
    if run.stage in ("start", "load"):
        fix = "Check that it is a whole ONNX file, with any external data beside it."
        return SetupError("model_invalid", f"{model} cannot be loaded: {run.cause}.", fix)
    shapes = ", ".join(f"{name}={'x'.join(map(str, shape))}" for name, shape in run.inputs.items())
    return SetupError(
        "inputs_invalid",
        f"{model} does not run on {shapes}: {run.cause}." if shapes else f"{run.cause}.",
        "Give sizes with --shape NAME=1x3x224x224 or --shape DIMENSION=32, or real data with --inputs FILE.npz. "
        + advice.TUNE,
    )
