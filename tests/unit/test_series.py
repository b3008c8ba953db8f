"""Which settings are measured, and what `tune` and `check` make of them. A table stands in for the children."""

import threading
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest

from setup_tool.environment.launch import Ended
from setup_tool.messages import Reason, silent
from setup_tool.providers import MAIN, ON_CPU, PLUGINS
from setup_tool.tune.choose.advice import Advice
from setup_tool.tune.choose.choice import Finding, choose
from setup_tool.tune.measure.bench import Copy, Graph, Measured, calls_of
from setup_tool.tune.measure.search import candidates, measure_candidates
from setup_tool.tune.measure.series import Series
from setup_tool.tune.record import KeptCall, Recording
from setup_tool.tune.reply import verification, warnings_of
from setup_tool.user_python.imprint_runtime.tuned.setting import Setting

CPU, CUDA = Setting(ON_CPU.name), Setting(MAIN.name)
HEURISTIC, DEFAULT = (CUDA.with_options({"cudnn_conv_algo_search": name}) for name in ("HEURISTIC", "DEFAULT"))
NO_TF32 = {"use_tf32": "0"}


def recorded(own=CPU, calls=100, seconds_for_a_call=0.1, **fields):
    counts = Counter(sessions=1, first_calls=1, later_calls=calls - 1, new_shapes=fields.pop("new_shapes", 0))
    return Recording(
        name="m",
        provider=own.provider,
        options=own.options,
        calls=calls,
        counts=counts,
        seconds={"sessions": 0, "first_calls": 0, "later_calls": seconds_for_a_call * (calls - 1), "recording": 0},
        timed=[KeptCall("call", seconds_for_a_call, is_new=False)] * 2,
        **fields,
    )


def comparison(error):
    facts = {"name": "y", "call": 0, "unequal": [], "unequal_count": 0, "has_its_shape": True, "is_blank": False}
    return {**facts, "has_new_nan": False, "shares": {"all": [error, error]}}


class Bench:
    """`figures(trial)` gives the fields of each measurement that differ from those of a right one of 100 ms."""

    seconds_left, stop = 100, None
    runtime = SimpleNamespace(build=None, kernel_versions={})

    def __init__(self, folder, figures, graph):
        self.folder, self.figures, self.graph, self.progress, self.trials = folder, figures, graph, silent, []

    def ask_onnx(self, job, model, folder):
        return self.graph

    def rewrite(self, model, names, guards, folder):
        return Copy([name for name in names if name != "rounded" or "floats" not in names])

    def measure(self, model, calls, trial):
        self.trials.append(trial)
        fields = {"ms": 100, "first_pass": [0, 0], "operators": ["Conv"], "error": 0, **self.figures(trial)}
        outputs = [comparison(fields.pop("error"))]
        return Measured(trial.setting, finished=True, answered=[0], varied=[0], outputs=outputs, **fields)


@pytest.fixture
def measured(tmp_path):
    def measure(recording, figures, **graph):
        series = Series(recording, Bench(tmp_path, figures, Graph(**graph)))
        series.read_graph()
        series.measure_reference()
        measure_candidates(series, ON_CPU)
        measure_candidates(series, MAIN)
        return series

    return measure


def on_cuda(**fields):
    return lambda trial: fields if trial.setting.provider == CUDA.provider else {}


@pytest.mark.parametrize(
    ("operators", "new_shapes", "expected"),
    [
        (["MatMul"], 90, [CUDA]),
        (["FusedConv"], 0, [CUDA, HEURISTIC, DEFAULT]),
        ([], 0, [CUDA, HEURISTIC, DEFAULT]),
        (["Conv"], 1, [CUDA, HEURISTIC, DEFAULT]),
        (["Conv"], 90, [HEURISTIC, DEFAULT]),
    ],
)
def test_cudnns_searches_are_for_convolutions_and_its_slowest_not_for_changing_shapes(operators, new_shapes, expected):
    recording = recorded(new_shapes=new_shapes, latest_new_share=0.9)
    assert candidates(MAIN, recording, operators) == expected


def test_once_answers_differ_every_later_setting_is_more_precise(measured):
    def figures(trial):
        is_wrong = trial.setting.provider == CUDA.provider and "use_tf32" not in trial.setting.options
        return {"error": 0.01 * is_wrong}

    series = measured(recorded(), figures)
    precise = [setting.with_options(NO_TF32) for setting in (CUDA, HEURISTIC, DEFAULT)]
    assert [run.setting for run in series.runs] == [CPU, CUDA, *precise]
    assert [run.agrees for run in series.runs] == [True, False, True, True, True]


CHANGING = {"is_on_disk": True, "new_shapes": 90, "latest_new_share": 0.9}
PRODUCTS = Setting(MAIN.name, NO_TF32, ["products"])


def by_setting(rewritten=None, graphs=None, plain=None):
    def figures(trial):
        if trial.setting.provider == CPU.provider:
            return {}
        fields = rewritten if trial.setting.rewrites else plain
        return {**(fields or {}), **((trial.setting.cuda_graphs and graphs) or {})}

    return figures


def settings_of(series):
    return [run.setting for run in series.runs[1:]]


@pytest.mark.parametrize(
    ("recording", "rewritten", "expected"),
    [
        (CHANGING, {"ms": 1}, [PRODUCTS]),
        (CHANGING, {"ms": 20}, [PRODUCTS, PRODUCTS._replace(options={})]),
        (CHANGING, {"ms": 1, "changing_ms": 500}, [PRODUCTS, HEURISTIC, DEFAULT]),
        (CHANGING, {"ms": 1, "error": 0.01}, [PRODUCTS, HEURISTIC, DEFAULT]),
        (CHANGING, {"ms": 1, "description": "other"}, [PRODUCTS, HEURISTIC, DEFAULT]),
        ({**CHANGING, "is_on_disk": False}, {}, [HEURISTIC, DEFAULT]),
        ({"is_on_disk": True}, {}, [CUDA, HEURISTIC, DEFAULT]),
    ],
)
def test_cudnn_is_tried_only_where_products_could_lose(measured, recording, rewritten, expected):
    assert settings_of(measured(recorded(**recording), by_setting(rewritten), operators=["Conv"])) == expected


@pytest.mark.parametrize(("plain", "expected"), [(1.6e9, PRODUCTS), (1.4e9, HEURISTIC), (0, PRODUCTS)])
def test_a_copy_may_take_twice_the_memory_of_plain_cuda(measured, plain, expected):
    figures = by_setting({"ms": 1, "gpu_memory": 3e9}, plain={"ms": 50, "gpu_memory": plain})
    [finding] = choose([measured(recorded(**CHANGING), figures, operators=["Conv"])], [], is_long_running=True)
    assert finding.winner.setting == expected


@pytest.mark.parametrize(
    ("cores", "size", "free", "is_beside"),
    [(16, 1e6, 1e9, True), (4, 1e6, 1e9, False), (16, 2e9, 1e12, False), (16, 0, 1e9, False), (16, 1e6, 5e6, False)],
)
def test_copies_are_made_once_and_beside_the_first_gpu_run_only_with_cores_and_disk_to_spare(
    measured, monkeypatch, cores, size, free, is_beside
):
    made, made_by_then, all_three = [], [], threading.Barrier(3, timeout=20)

    def note(job, answer):
        made.append(job)
        if is_beside:
            all_three.wait()
        return answer

    def figures(trial):
        if trial.setting == CUDA:
            if is_beside:
                all_three.wait()
            made_by_then.extend(made)
        return {"error": 0.01 * (trial.setting == CUDA)}

    graph = Graph(operators=["Conv"])
    monkeypatch.setattr("setup_tool.user_python.imprint_runtime.cores.usable", lambda: cores)
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=free))
    monkeypatch.setattr(Recording, "size", size)
    monkeypatch.setattr(Bench, "ask_onnx", lambda _, job, *__: graph if job == "facts" else note(job, graph))
    monkeypatch.setattr(Bench, "rewrite", lambda *_: note("rewrite", Copy(["products"])))
    series = measured(recorded(CUDA, **CHANGING), figures)
    assert (sorted(made), len(made_by_then)) == (["nudge", "rewrite"], 2 * is_beside)
    assert [(run.setting, run.agrees) for run in series.runs[1:3]] == [(CUDA, False), (PRODUCTS, True)]


def test_int8_keeps_its_rounding_if_its_answers_differ_without(measured):
    def figures(trial):
        return {"ms": 1 if trial.setting.rewrites else 100, "error": 0.01 * ("floats" in trial.setting.rewrites)}

    series = measured(recorded(**CHANGING), figures, operators=["MatMulInteger"])
    assert [setting.rewrites for setting in settings_of(series)[:2]] == [["floats"], ["rounded"]]
    assert choose([series], [], is_long_running=True)[0].winner.setting.rewrites == ["rounded"]


@pytest.mark.parametrize(
    ("ms", "new_share", "graph", "is_tried"),
    [(1, 0, {}, True), (20, 0, {}, False), (1, 0.9, {}, False), (1, 0, {"is_random": True}, False)],
)
def test_graphs_are_for_short_calls_whose_shapes_recur_and_that_draw_no_numbers(
    measured, ms, new_share, graph, is_tried
):
    series = measured(recorded(latest_new_share=new_share), on_cuda(ms=ms), **graph)
    assert any(setting.cuda_graphs for setting in settings_of(series)) is is_tried


def test_a_copy_or_a_graph_that_fails_is_no_reason_to_give(measured):
    figures = by_setting({"ms": 0}, {"ms": 0}, {"ms": 1})
    series = measured(recorded(CUDA, is_on_disk=True), figures, operators=["Softmax"])
    [finding] = choose([series], [], is_long_running=True)
    assert [run.ms for run in series.runs if not run.setting.is_only_providers] == [0, 0]
    assert (finding.reason.code, finding.is_settled) == ("no_faster", True)


def test_cudnns_searches_are_tried_while_a_copy_has_convolutions(measured):
    figures = by_setting({"ms": 1.5, "on_gpu": {"Conv": 1}}, plain={"ms": 50})
    assert DEFAULT in settings_of(measured(recorded(is_on_disk=True), figures, operators=["Conv", "Softmax"]))


def test_an_earlier_setting_is_shown_wrong_although_the_search_left_it_in_doubt(measured):
    series = measured(recorded(is_on_disk=True), by_setting({"ms": 50}, plain={"error": 0.5}), operators=["Softmax"])
    assert series.run_of(CUDA).doubt
    assert series.compare(CUDA).fault
    assert series.run_of(CUDA).fault


def test_a_copy_that_ran_out_of_time_ends_no_earlier_setting(measured):
    series = measured(recorded(**CHANGING), by_setting({"ms": 0, "timed_out": True}), operators=["Conv"])
    [finding] = choose([series], [], is_long_running=True)
    assert (finding.reason.code, finding.is_settled) == ("out_of_time", False)
    assert "No rewritten copy of m could be used" in warnings_of([finding])[0]


def test_the_replayed_calls_took_the_program_a_few_seconds():
    calls = [KeptCall("call", 1.0, sizes={"x": size}) for size in (5, 5, 5, 5, 5, 1, 9, 5, 5, 5)]
    recording = replace(recorded(), timed=calls)
    needed, sample = recording.to_compare()
    assert (recording.most_to_time, sorted(needed), len({*needed, *sample})) == (3, [5, 6], 6)


def test_a_provider_that_fails_is_tried_once(measured):
    assert [run.setting for run in measured(recorded(), on_cuda(ms=0)).runs] == [CPU, CUDA]


def test_the_programs_own_options_hold_and_its_setting_is_never_cut_short_or_timed_twice(measured):
    own = HEURISTIC.with_options({"gpu_mem_limit": "9"})
    _, first, second = measured(recorded(own), on_cuda()).bench.trials
    assert (first.setting, first.give_up_ms) == (own, None)
    assert second.setting == DEFAULT.with_options({"gpu_mem_limit": "9"})
    assert second.give_up_ms


def test_a_model_that_is_slower_on_its_programs_gpu_goes_to_the_cpu(measured):
    [finding] = choose([measured(recorded(CUDA, seconds_for_a_call=0.3), on_cuda(ms=300))], [], is_long_running=True)
    assert finding.winner.setting == CPU


@pytest.mark.parametrize(
    ("ms", "recorded_seconds", "is_random", "is_timed_again"),
    [(30, 0.1, False, False), (35, 0.2, False, True), (30, 0.1, True, True)],
)
def test_a_setting_far_ahead_of_the_replay_and_the_recording_is_timed_once(
    measured, ms, recorded_seconds, is_random, is_timed_again
):
    series = measured(recorded(seconds_for_a_call=recorded_seconds), on_cuda(ms=ms), is_random=is_random)
    assert choose([series], [], is_long_running=True)[0].winner.setting == CUDA
    assert any(trial.purpose == "time" for trial in series.bench.trials) is is_timed_again


@pytest.mark.parametrize(("recording", "expected"), [(CHANGING, ("out_of_time", False)), ({}, ("tuned", True))])
def test_one_timed_call_settles_nothing_for_a_model_whose_shapes_change(measured, recording, expected):
    series = measured(recorded(**recording), lambda trial: {"first_pass": [0], **on_cuda(ms=1)(trial)})
    [finding] = choose([series], [], is_long_running=True)
    assert (finding.reason.code, finding.is_settled) == expected


def test_a_setting_must_win_twice(measured):
    def lucky(trial):
        return {"ms": 50} if trial.purpose == "compare" else {}

    [finding] = choose([measured(recorded(), lucky)], [], is_long_running=True)
    assert (finding.winner, finding.reason.message) == (None, "CUDA won once, and not a second time.")


@pytest.mark.parametrize(("recorded_seconds", "is_timed_again"), [(0.1, False), (0.124, True), (0.2, False)])
def test_the_recording_is_a_second_measurement_only_if_it_is_like_the_replay_or_far_behind(
    measured, recorded_seconds, is_timed_again
):
    series = measured(recorded(seconds_for_a_call=recorded_seconds), on_cuda(ms=70))
    [finding] = choose([series], [], is_long_running=True)
    assert finding.winner.setting == CUDA
    assert any(trial.purpose == "time" and trial.setting == CPU for trial in series.bench.trials) is is_timed_again


@pytest.mark.parametrize(
    ("own", "start_ms", "expected"), [(CUDA, 60_000, CUDA), (CPU, 12_000, CUDA), (CPU, 60_000, CPU)]
)
def test_models_share_the_start_of_a_provider(measured, own, start_ms, expected):
    """Each of the two takes 10 s on the CPU."""
    models = [measured(recorded(own), on_cuda(ms=1, start_ms=start_ms)) for _ in range(2)]
    findings = choose(models, [], is_long_running=False)
    assert [finding.provider for finding in findings] == [expected.provider] * 2


def advice(*on_gpu, varies=False, is_open=False):
    runs = [Measured(CPU, ms=100, changing_ms=100)]
    for setting, ms, changing_ms in on_gpu:
        runs.append(Measured(setting, ms=ms, changing_ms=changing_ms, agrees=True))
    return Advice(runs, varies, is_open)


@pytest.mark.parametrize(("ms", "code"), [(83, "gpu_faster"), (84, "gpu_no_faster")])
def test_check_advises_the_gpu_from_a_speed_up_of_a_fifth(ms, code):
    assert advice((CUDA, ms, 0)).reason().code == code


def test_check_goes_by_new_shapes_where_they_vary_or_are_open():
    settings = (CUDA, 10, 900), (DEFAULT, 20, 30)
    assert advice(*settings, varies=True).best.setting == DEFAULT
    left_open = advice(*settings, is_open=True)
    assert (left_open.best.setting, "imprint-setup tune" in left_open.reason().fix) == (DEFAULT, True)
    assert advice(*settings).best.setting == CUDA


@pytest.mark.parametrize(
    ("on_gpu", "why"),
    [
        ({"ms": 200, "agrees": True}, None),
        ({"ms": 1, "agrees": False}, None),
        ({"ms": 1}, "the GPU's answers could not be compared"),
        ({}, "the GPU could not be timed with every setting"),
    ],
)
def test_check_saves_the_cpu_only_against_a_gpu_that_was_slower_or_wrong(on_gpu, why):
    runs = [Measured(CPU, ms=100), Measured(CUDA, **on_gpu)]
    assert Advice(runs, False, False).why_unsettled() == why


@pytest.mark.parametrize(
    ("second", "again", "is_long_running", "why_not"),
    [
        (Ended(0, 10.1, False), {}, False, None),
        (Ended(0, 10.3, False), {}, False, "it was slower with them"),
        (Ended(0, 99, False), {}, True, None),
        (Ended(0, 1, False), {"seconds_for_any_call": 0.11}, True, "its calls were slower with them"),
        (Ended(0, 1, False), {"untuned_calls": 1}, True, "m did not keep its setting in the second run"),
        (Ended(0, 1, False), {"calls": 0}, True, "the second run did not use m"),
        (Ended(2, 1, False), {}, True, "the second run did not end as the first did (exit code 2)"),
    ],
)
def test_what_verify_keeps(second, again, is_long_running, why_not):
    recording = recorded(seconds_for_any_call=0.1)
    finding = Finding(recording=recording, reason=Reason("tuned", ""), winner=Measured(CUDA))
    runs = Ended(0, 10, False), second
    verified = verification([finding], *runs, [replace(recording, **again)], is_long_running=is_long_running)
    assert (verified.kept, verified.why_not) == (why_not is None, why_not)


def test_an_error_is_only_a_doubt_where_the_cpus_rounding_could_not_be_measured(measured):
    series = measured(recorded(CUDA), on_cuda(error=0.2), error=Reason("model_invalid", "onnx cannot read its graph"))
    [finding] = choose([series], [], is_long_running=True)
    assert (finding.winner, finding.is_settled) == (None, False)
    assert "its rounding could not be measured" in finding.reason.message


@pytest.mark.parametrize(
    ("fields", "code"),
    [
        ({"ms": 1, "error": 0.01}, "outputs_differ"),
        ({"ms": 0}, "replay_failed"),
        ({"ms": 0, "timed_out": True}, "out_of_time"),
        ({"ms": 95}, "no_faster"),
    ],
)
def test_why_a_model_stays_and_whether_that_ends_an_earlier_setting(measured, fields, code):
    [finding] = choose([measured(recorded(), on_cuda(**fields))], [], is_long_running=True)
    assert (finding.winner, finding.reason.code, finding.is_settled) == (None, code, bool(fields["ms"]))


def test_check_compares_every_sample_and_tune_names_only_the_calls_that_it_replays(tmp_path):
    others = [KeptCall(str(number), sizes={"x": 1}) for number in range(5000)]
    calls = calls_of(recorded(others=others), tmp_path)
    assert set(calls["files"]) == {0, 1, *calls["needed"], *calls["sample"]}
    assert len(calls["files"]) < 200
    calls = calls_of(recorded(others=others[:200], is_made_up=True, resized=["longer"]), tmp_path)
    assert (calls["needed"], calls["resized"], calls["files"][202]) == (list(range(202)), [202], "longer")


def test_check_warns_if_its_setting_is_bad_for_changing_shapes():
    runs = [Measured(CPU, ms=50, changing_ms=50), Measured(CUDA, ms=5, changing_ms=150, agrees=True)]
    advice = Advice([*runs, Measured(DEFAULT, ms=9, changing_ms=9, agrees=True)], False, False)
    assert advice.best.setting == CUDA
    assert "DEFAULT" in advice.if_shapes_change()[0]
    advice = Advice(runs, True, False)
    assert advice.if_shapes_change() == []
    assert "pad inputs" in advice.reason().fix


def test_a_provider_that_hides_nan_gets_no_model_that_could_make_one(measured):
    series = measured(recorded(), on_cuda(), partial_operators=["Sqrt"])
    [webgpu] = [plugin for plugin in PLUGINS if plugin.needs_ordinary_inputs]
    assert ("Sqrt" in series.defect_of(webgpu), series.defect_of(MAIN)) == (True, None)
