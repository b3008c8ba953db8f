"""`check`: the steps of `tune` for one model file, on made-up calls."""

import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from .._plumbing.files import writable
from .._plumbing.words import shapes_in_words
from ..documents.reports import Checked
from ..environment.advice import for_this_environment, with_this_environment
from ..environment.locate import locate_to_look
from ..errors import SetupError
from ..host.driver import Driver, Probe
from ..host.driver_faults import driver_fault
from ..install.apply.records import require_data_folder
from ..messages import Event, Progress, Reason
from ..options import Options
from ..providers import MAIN, ON_CPU, PLUGINS, Provider
from ..smoke.run import SmokeResult, SmokeTest
from ..state.current_runtime import gpu_build, tolerant_survey
from ..state.survey import Snapshot
from ..user_python.imprint_runtime.names import CUDA
from ..user_python.imprint_runtime.records import as_key
from ..user_python.imprint_runtime.tuned.setting import Setting
from ..user_python.imprint_runtime.tuned.store import stamp_for_check
from ..wheels.cache import Cache
from . import save
from .choose.advice import Advice, as_argument
from .measure.bench import Bench, Measured
from .measure.graphs import Graphs
from .measure.series import Series
from .record import made_up_recording, recording_folder, unusable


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
    stamp = stamp_for_check(request.model)  # now, since the file may be replaced while it is measured
    bench = Bench(snapshot, driver, deadline)
    progress(Event("step", "Testing the runtime"))
    no_cuda = _why_no_cuda(snapshot, driver, bench)
    providers = [] if no_cuda else [MAIN]
    for plugin in PLUGINS:
        if plugin.name in bench.runtime.plugins and not _smoke_test(snapshot, bench, plugin).failure:
            providers.append(plugin)
    if no_cuda and not providers:
        progress(Event("step", f"There is no GPU to compare with, so only the CPU is timed. {no_cuda.message}"))

    series = _record_and_measure(request, snapshot, bench, providers, progress)
    on_cpu, made_up = series.reference, series.recording.made_up
    assert made_up
    advice = Advice(series.runs, made_up)
    reason = no_cuda if no_cuda and not providers else advice.reason(series.why_not_compared())
    best = advice.best if reason.code == "gpu_faster" else on_cpu
    warnings = list(dict.fromkeys(run.defect for run in series.runs if run.defect))  # made-up inputs may not show it
    is_saved = False
    if request.save:
        why_not = advice.why_unsettled() or _why_not_in_force(snapshot, series, driver)
        if not request.model.is_file() or stamp_for_check(request.model) != stamp:
            why_not = "the model changed while it was measured"
        if why_not:
            warnings.append(f"Nothing was saved, because {why_not}.")
        else:
            save.save_checked(snapshot, stamp, best.setting, warnings)
            is_saved = True

    on_cuda = series.first_on(CUDA) or Measured(Setting(CUDA))
    return Checked(
        model=str(request.model),
        inputs=made_up.inputs,
        precision=on_cpu.precision,
        cuda_available=not no_cuda,
        gpu=bench.gpu.name if bench.gpu and not no_cuda else None,
        cpu_ms=on_cpu.ms,
        cuda_ms=on_cuda.ms,
        speedup=on_cpu.ms / on_cuda.ms if on_cpu.ms and on_cuda.ms else None,
        cpu_operators=on_cuda.on_cpu,
        outputs=list(on_cuda.judged_outputs),
        agrees=on_cuda.agrees,
        needs_cudnn=not on_cuda.runs_without_cudnn if on_cuda.ms or on_cuda.lacks_cudnn else None,
        repeatable=bool(on_cpu.agrees) and not (series.graph and series.graph.is_random),
        settings=[run.timing for run in series.runs],
        judged_by=advice.judged_by,
        best=best.timing,
        providers=as_argument(best.setting),
        saved=is_saved,
        reason=with_this_environment(reason, environment),
        recommendation=reason.message if providers else f"Only the CPU was tested. {reason.message}",
        warnings=warnings + advice.warnings(),
    )


def _record_and_measure(
    request: Request, snapshot: Snapshot, bench: Bench, providers: Sequence[Provider], progress: Progress
) -> Series:
    cache, model = Cache(snapshot.options.cache_dir).folder, request.model
    with recording_folder(cache) if writable(cache) else tempfile.TemporaryDirectory() as name:
        folder, inputs = Path(name), [str(path.absolute()) for path in request.inputs]
        calls = {"folder": str(folder), "inputs": inputs, "shapes": request.shapes}
        recording = made_up_recording(model, bench.ask("make up", str(model.absolute()), calls))
        series = Series(recording, model.name, folder, bench, Graphs(snapshot, folder, progress), progress)
        if providers:
            series.read_graph()
        on_cpu = series.measure_reference(providers)
        if on_cpu.ms is None:
            assert recording.made_up
            cause = f"{model} does not run on {shapes_in_words(recording.made_up.inputs)}: {on_cpu.cause}"
            raise unusable(model, cause, is_loaded=True, timed_out=on_cpu.timed_out)
        for provider in providers:
            series.measure_candidates(provider)
    return series


def _why_no_cuda(snapshot: Snapshot, driver: Driver, bench: Bench) -> Reason | None:
    """Raises an error if the runtime does not even work on the CPU."""
    runtime = bench.runtime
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


def _smoke_test(snapshot: Snapshot, bench: Bench, provider: Provider, cudnn: bool = True) -> SmokeResult:
    timeout = min(snapshot.options.smoke_timeout, bench.seconds_left)
    test = SmokeTest(bench.python, provider, timeout, cudnn=cudnn, env=bench.variables).run(bench.runtime.view)
    if test.failure and not bench.seconds_left:
        message = f"--timeout ran out while the runtime was tested on {provider.title}."
        raise SetupError("out_of_time", message, "Allow more time with --timeout.")
    return test


def _require_somewhere_to_save(snapshot: Snapshot) -> None:
    if not snapshot.active.content:
        fix = for_this_environment("Run `imprint-setup` first, or leave out --save.", snapshot.environment)
        raise SetupError("not_set_up", "Programs here have no `imprint_runtime` that could use a saved setting.", fix)
    require_data_folder(snapshot)


def _why_not_in_force(snapshot: Snapshot, series: Series, driver: Driver) -> str | None:
    """A setting is saved under the verdict that programs go by, so that must be about what was measured."""
    provider, key, gpu = snapshot.decision.provider, as_key(snapshot.decision.verdict.get("key")), series.bench.gpu
    if series.first_on(provider) is None:
        return f"programs get {provider}, which could not be measured"
    if provider == CUDA and key and (key.get("gpu"), key.get("driver")) != (gpu and gpu.name, driver.version):
        return "the GPU or its driver is not the one of the last test: run `imprint-setup update` first"
    return None
