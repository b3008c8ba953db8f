"""Which settings are measured for a model, and in which order. Each takes seconds, so only those that could win are.

On CUDA a rewritten copy comes first, with TF32 off; convolutions are rewritten only for changing shapes or short calls.
Then comes the model as it is, with each of cuDNN's three searches if it has convolutions, and with TF32 off once
answers differ. Last come CUDA graphs, for short calls whose shapes recur, in a model that draws no random numbers.
"""

from collections.abc import Sequence

from ...providers import Provider
from ...user_python.graphs.rewrites import REWRITES
from ...user_python.imprint_runtime.tuned.setting import Setting
from ..record import Recording
from .bench import Measured
from .series import Series

_SHORT_CALL_MS = 10  # in a longer one, launching its kernels is a small part
_REPLAY_MS = 0.03  # the least that a graph takes
_ARITHMETIC_COUNTS_MS = 2  # TF32 saves nothing in a shorter call
_QUICKER_THAN_PLANS_MS = 100  # cuDNN takes about this long to plan a network for a new shape
_MOST_NEW_SHAPES = 0.5  # of the calls, for graphs to pay
_TIMES_PLAIN_MEMORY = 2  # a copy or a graph that needs more than this many times the model's memory on CUDA is out
_LEAST_PLAIN_MEMORY = 800e6  # bytes, which CUDA takes for even a small model


def candidates(provider: Provider, recording: Recording, operators: Sequence[str]) -> list[Setting]:
    """The settings on this provider that could win for the model as it is, the plainest first.

    `operators` is empty where the runtime is too old to tell them.
    """
    plain = Setting(provider.name)
    found = [plain]
    for row in provider.settings:
        if operators and not any(row.only_for in operator for operator in operators):
            continue
        found.append(plain.with_options(row.options))
        if row.beats_defaults_on_new_shapes and recording.shapes_keep_changing and plain in found:
            found.remove(plain)
    return found


def rewrites_for(recording: Recording, operators: Sequence[str], cpu_ms: float) -> list[str]:
    """Those that could win. A model that is not on the user's disk is not to be put there."""
    if not recording.is_on_disk:
        return []
    names = []
    for rewrite in REWRITES:
        could_win = not rewrite.replaces_cudnn or recording.shapes_alternate or cpu_ms < _SHORT_CALL_MS
        if could_win and set(rewrite.operators).intersection(operators):
            names.append(rewrite.name)
    return names


def needs_too_much_memory(run: Measured, runs: Sequence[Measured]) -> bool:
    plain = [each.gpu_memory for each in runs if each.provider.is_cuda and each.setting.is_only_providers]
    if run.setting.is_only_providers or plain[:1] == [0]:  # as where the model itself does not run, for want of cuDNN
        return False
    return run.gpu_memory > _TIMES_PLAIN_MEMORY * max([_LEAST_PLAIN_MEMORY, *plain[:1]])


def measure_candidates(series: Series, provider: Provider) -> None:
    recording, plain = series.recording, Setting(provider.name)
    series.to_rewrite = rewrites_for(recording, series.graph.operators, series.reference.ms) if provider.is_cuda else []
    if provider.name in (recording.provider, *recording.providers):  # if only to learn what the program has now
        as_it_is = series.compare(plain)
        if not (as_it_is.ms or as_it_is.gave_up):
            return
    rewritten = _measure_rewritten(series, provider)
    _measure_as_it_is(series, provider, rewritten)
    is_sensitive = series.rounding or _is_imprecise(series, provider)
    if rewritten and rewritten.ms > _ARITHMETIC_COUNTS_MS and not is_sensitive:  # with TF32, then
        series.compare(rewritten.setting._replace(options={}), may_measure_rounding=False)
    if provider.is_cuda and not recording.is_made_up:
        _measure_graphs(series, provider)


def _measure_rewritten(series: Series, provider: Provider) -> Measured | None:
    """Returns its run if that is right."""
    exact = [rewrite.name for rewrite in REWRITES if rewrite.name in series.to_rewrite and rewrite.is_exact]
    for asked in (series.to_rewrite, exact):
        rewrites = series.rewrite(asked)
        if rewrites:
            run = series.compare(Setting(provider.name, dict(provider.precise_options), rewrites))
            if run.ms and run.agrees:
                return run
    return None


def _measure_as_it_is(series: Series, provider: Provider, rewritten: Measured | None) -> None:
    """Its first setting, and the others if that ran. Once answers differ, all go on more precisely."""
    could_win = candidates(provider, series.recording, series.reference.operators)
    if series.recording.is_made_up:  # `check` advises a `providers=` argument
        could_win = [setting for setting in could_win if setting.is_only_providers]
    for setting in could_win:
        if rewritten and _is_out_of_reach(rewritten, series):
            return
        if not _is_imprecise(series, provider):
            run = series.compare(setting, may_measure_rounding=not rewritten)
            if run is series.first_on(provider.name) and not (run.ms or run.gave_up):
                return
            if run.gave_up:
                continue
        if _is_imprecise(series, provider):
            series.compare(setting.with_options(provider.precise_options), may_measure_rounding=not rewritten)


def _is_out_of_reach(rewritten: Measured, series: Series) -> bool:
    """Whether no setting of the model as it is could take the place of its rewritten copy."""
    if needs_too_much_memory(rewritten, series.runs) or any("Conv" in name for name in rewritten.on_gpu or ()):
        return False
    if "products" in rewritten.setting.rewrites and series.recording.shapes_alternate:
        return rewritten.changing_ms < _QUICKER_THAN_PLANS_MS
    plain = series.first_on(rewritten.setting.provider)
    return plain is not None and (plain.gave_up or rewritten.ms < plain.ms)


def _is_imprecise(series: Series, provider: Provider) -> bool:
    """Whether its answers have differed without its precise options."""
    for run in series.runs:
        is_precise = provider.precise_options.items() <= run.setting.options.items()
        if run.provider == provider and not is_precise and (run.fault or run.doubt):
            return True
    return False


def _measure_graphs(series: Series, provider: Provider) -> None:
    """On top of the quickest right setting so far. A graph would repeat a model's random numbers."""
    if series.graph.error or series.graph.is_random or series.recording.latest_new_share > _MOST_NEW_SHAPES:
        return
    right = [run for run in series.runs if run.provider == provider and run.ms and run.agrees]
    right = [run for run in right if not needs_too_much_memory(run, series.runs)]
    quickest = min(right, key=lambda run: run.ms, default=None)
    if quickest and _REPLAY_MS < quickest.ms < _SHORT_CALL_MS:
        series.compare(quickest.setting._replace(cuda_graphs=True))
