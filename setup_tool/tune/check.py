"""`check`: the steps of `tune` for one model file, on made-up calls."""

import os
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._plumbing.files import writable
from .._plumbing.words import shapes_in_words
from ..documents.reports import Checked
from ..documents.stored import SavedModel
from ..environment.advice import for_this_environment, with_this_environment
from ..environment.locate import locate_to_look
from ..errors import SetupError
from ..host.driver import Driver, detect
from ..host.driver_faults import driver_fault
from ..install.apply.records import require_data_folder
from ..messages import Event, Progress, Reason, now
from ..options import Options
from ..providers import MAIN, ON_CPU, PLUGINS, Provider
from ..smoke.run import SmokeResult, SmokeTest
from ..state.current_runtime import gpu_build, tolerant_survey
from ..state.survey import Snapshot
from ..user_python.imprint_runtime.records import as_key
from ..user_python.imprint_runtime.tuned.setting import Setting
from ..user_python.imprint_runtime.tuned.store import stamp_for_check
from ..wheels.cache import Cache
from .choose.advice import TUNE_INSTEAD, Advice, as_argument
from .measure.bench import MORE_TIME, Bench, Measured
from .measure.search import measure_candidates
from .measure.series import PLAIN_CPU, Series
from .record import KeptCall, Recording, recording_folder
from .save import changing


@dataclass(frozen=True)
class Request:
    model: Path
    inputs: Sequence[Path]
    shapes: dict[str, list[int]]
    timeout: float
    save: bool


def check(request: Request, options: Options, progress: Progress) -> Checked:
    model, deadline = request.model, time.monotonic() + request.timeout
    for path in (model, *request.inputs):
        if not path.is_file():
            raise SetupError("file_missing", f"There is no file {path}.", "Check the path.")
    environment = locate_to_look(options)
    environment.require()
    snapshot, _ = tolerant_survey(options, environment)
    driver = snapshot.driver or detect()
    if request.save and (snapshot.outdated_hook or not snapshot.active.content):
        message = "Programs here lack this release's `imprint_runtime`, which would read the saved setting."
        fix = for_this_environment("Run `imprint-setup` first, or leave out --save.", environment)
        raise SetupError("not_set_up", message, fix)
    if request.save:
        require_data_folder(snapshot)
    stamp = stamp_for_check(model)  # now, since the file may be replaced while it is measured
    cache = Cache(options.cache_dir).folder
    with recording_folder(cache) if writable(cache) else tempfile.TemporaryDirectory() as folder:
        bench = Bench(snapshot, driver, deadline, Path(folder), progress)
        why_no_gpu, providers = _proven_providers(snapshot, driver, bench)
        recording, made_up = _make_calls_up(request, bench)
        series = Series(recording, bench)
        if providers:
            series.read_graph()
        on_cpu = series.measure_reference()
        if not on_cpu.ms:
            raise _unusable(f"{model} does not run on {shapes_in_words(made_up['inputs'])}", on_cpu)
        for provider in providers:
            measure_candidates(series, provider)

    advice = Advice(series.runs, made_up["varies_in_use"], made_up["has_open_sizes"])
    reason = why_no_gpu or advice.reason(series.why_not_compared())
    best = advice.best if reason.code == "gpu_faster" else on_cpu
    warnings = list(filter(None, map(series.defect_of, providers)))  # made-up inputs may not show those
    warnings += advice.if_shapes_change()
    why_not = advice.why_unsettled() or _why_not_in_force(snapshot, series, driver)
    if not model.is_file() or stamp_for_check(model) != stamp:
        why_not = "the model changed while it was measured"
    if request.save and why_not:
        warnings.append(f"Nothing was saved, because {why_not}.")
    elif request.save:
        key = snapshot.decision.verdict.get("key")
        entry = SavedModel.model_construct(**stamp, **best.setting._asdict(), key=key, time=now())
        with changing(snapshot, warnings) as store:
            store.checked[:] = [other for other in store.checked if other.model != entry.model] + [entry]

    on_cuda, needs_cudnn = series.first_on(MAIN.name) or Measured(Setting(MAIN.name)), None
    if on_cuda.ms or on_cuda.lacks_cudnn:
        needs_cudnn = not on_cuda.runs_without_cudnn
    return Checked(
        model=str(model),
        inputs=made_up["inputs"],
        precision=on_cpu.precision,
        cuda_available=MAIN in providers,
        gpu=bench.gpu.name if bench.gpu and MAIN in providers else None,
        cpu_ms=on_cpu.ms,
        cuda_ms=on_cuda.ms or None,
        speedup=on_cpu.ms / on_cuda.ms if on_cuda.ms else None,
        cpu_operators=on_cuda.on_cpu,
        outputs=list(on_cuda.judged_outputs),
        agrees=on_cuda.agrees,
        needs_cudnn=needs_cudnn,
        repeatable=bool(on_cpu.agrees) and not series.graph.is_random,
        settings=[run.timing for run in series.runs],
        judged_by=advice.judged_by,
        best=best.timing,
        providers=as_argument(best.setting),
        saved=request.save and not why_not,
        reason=with_this_environment(reason, environment),
        recommendation=reason.message if providers else f"Only the CPU was tested. {reason.message}",
        warnings=warnings,
    )


def _make_calls_up(request: Request, bench: Bench) -> tuple[Recording, dict[str, Any]]:
    """With the reply of `user_python/measure/made_up.py`."""
    path, inputs = str(request.model.absolute()), list(map(os.path.realpath, request.inputs))
    asked = {"folder": str(bench.folder), "inputs": inputs, "shapes": request.shapes}
    reply = bench.ask_runtime("make up", path, asked)
    if "has_open_sizes" not in reply:  # which comes last
        failed = Measured(PLAIN_CPU, timed_out=reply["timed_out"], error=reply.get("error", ""))
        if reply.get("is_loaded") or failed.timed_out:
            raise _unusable(f"No inputs could be made for {request.model}", failed)
        fix = "It must be a whole ONNX file, with any external data beside it, and need no library of custom operators."
        raise SetupError("model_invalid", f"{request.model} cannot be loaded: {failed.cause}.", fix)
    first, *others = [KeptCall(**call) for call in reply["samples"]]
    calls = {"timed": [first], "others": others, "resized": reply["resized"]}
    return Recording(name=path, model_file=path, provider=ON_CPU.name, is_made_up=True, **calls), reply


def _unusable(what: str, run: Measured) -> SetupError:
    fix = "Give sizes with --shape NAME=1x3x224x224 or --shape DIMENSION=32, or real data with --inputs FILE.npz."
    if run.timed_out:
        fix = f"{MORE_TIME} {fix}"
    return SetupError("inputs_invalid", f"{what}: {run.cause}.", f"{fix} {TUNE_INSTEAD}")


def _proven_providers(snapshot: Snapshot, driver: Driver, bench: Bench) -> tuple[Reason | None, list[Provider]]:
    """The GPU providers that pass the smoke test now, after the reason if there is none."""
    bench.progress(Event("step", "Testing the runtime"))
    runtime = bench.runtime
    no_cuda = driver_fault(driver) or gpu_build(snapshot, runtime).gate(driver)
    if no_cuda is None and not runtime.is_gpu_build:
        no_cuda = Reason("cpu_build", "This environment has no GPU build.", "Run `imprint-setup --profile auto`.")
    has_cudnn = "cudnn" not in snapshot.settings.without and "cudnn" in runtime.library_names
    test = _smoke_test(snapshot, bench, ON_CPU if no_cuda else MAIN, cudnn=has_cudnn)
    if test.failure and not test.ran_on_cpu:
        fix = for_this_environment("Run `imprint-setup`.", snapshot.environment)
        raise SetupError("runtime_broken", test.failure.message, fix)
    if test.failure:
        no_cuda = Reason(test.failure.code, test.failure.message, test.failure.fix)
    providers = [] if no_cuda else [MAIN]
    for plugin in PLUGINS:
        if plugin.name in runtime.plugins and not _smoke_test(snapshot, bench, plugin).failure:
            providers.append(plugin)
    if no_cuda and not providers:
        bench.progress(Event("step", f"There is no GPU to compare with, so only the CPU is timed. {no_cuda.message}"))
        return no_cuda, []
    return None, providers


def _smoke_test(snapshot: Snapshot, bench: Bench, provider: Provider, cudnn: bool = True) -> SmokeResult:
    timeout = min(snapshot.options.smoke_timeout, bench.seconds_left)
    test = SmokeTest(bench.python, provider, timeout, cudnn=cudnn, env=bench.variables).run(bench.runtime.view)
    if test.failure and not bench.seconds_left:
        message = f"--timeout ran out while the runtime was tested on {provider.title}."
        raise SetupError("out_of_time", message, MORE_TIME)
    return test


def _why_not_in_force(snapshot: Snapshot, series: Series, driver: Driver) -> str | None:
    """A setting is saved under the verdict that programs go by, so that must be about what was measured."""
    provider, key, gpu = snapshot.decision.provider, as_key(snapshot.decision.verdict.get("key")), series.bench.gpu
    if series.first_on(provider) is None:
        return f"programs get {provider}, which could not be measured"
    gpu_name = gpu.name if gpu else None
    if provider == MAIN.name and key and (key.get("gpu"), key.get("driver")) != (gpu_name, driver.version):
        return "the GPU or its driver is not the one of the last test: run `imprint-setup update` first"
    return None
