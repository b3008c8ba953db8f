"""What `tune` makes of a program's concurrency, and which threads it chooses. A table stands in for the child."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import given, strategies

from setup_tool.documents.runs import ModelSetting
from setup_tool.messages import Reason, silent
from setup_tool.state.tuned_here import warnings_on_lapsed
from setup_tool.tune import save
from setup_tool.tune.choose.choice import Finding
from setup_tool.tune.choose.cpu_threads import NO_GPU, with_threads
from setup_tool.tune.measure.bench import Measured
from setup_tool.tune.measure.workload import Workload, overlaps, taking_turns
from setup_tool.tune.record import KeptCall
from setup_tool.user_python.imprint_runtime import cores
from setup_tool.user_python.imprint_runtime.record.tallies import Tally
from setup_tool.user_python.imprint_runtime.tuned import store

from .test_series import CPU, CUDA, DEFAULT, recorded
from .test_tune_save import DECISION, MODEL, entry, finding


@pytest.fixture(autouse=True)
def on_16_cores(monkeypatch):
    monkeypatch.setattr(cores, "usable", lambda: 16)
    monkeypatch.setattr(cores, "threads_for", lambda number: max(1, number))


def tally(spans=((1, 1),), process=1, **fields):
    counted = Tally("", {})
    for span in spans:
        counted.add_span(*span)
    facts = {"use": "m", "cores": 16, "workers": 1, "own_threads": 0, "follows": [], "process": process}
    facts |= {"calls_by_size": {"0": 100}, "counts": {"sessions": 1, "replacements": 0}, **fields}
    return {**facts, "ticks": counted._ticks, "tick_seconds": counted._tick_seconds}


def program(*tallies, pause_ms=0, calls=100, is_idle=True):
    recording = recorded(calls=calls, tallies=tallies or [tally()], identity=MODEL)
    pauses = pause_ms * calls / 1000
    seconds = {**recording.seconds, "pauses": pauses, "idle": pauses * is_idle}
    return replace(recording, seconds=seconds, processes=len(recording.tallies))


def most_at_once(recordings):
    calls, processes = overlaps(recordings)
    return max(calls), processes


def four(**fields):
    return program(*(tally(process=number, **fields) for number in range(4)))


@given(strategies.integers(1, 5), strategies.integers(1, 3), strategies.sampled_from([0.002, 0.3, 40]))
def test_calls_that_overlap_are_seen_in_a_run_of_any_length_and_those_that_take_turns_are_not(
    workers, threads, seconds
):
    def spans(number, step):
        return [(5000 + (call * step + number * (step > 1)) * seconds, seconds * 0.9) for call in range(100)]

    together = [tally(spans(number, 1) * threads, number) for number in range(workers)]
    assert most_at_once([program(*together)]) == (workers * threads, workers)
    in_turns = [tally(spans(number, workers + 1), number) for number in range(workers)]
    assert most_at_once([program(*in_turns)]) == (1, 1)
    assert all(len(each["ticks"]) < 300 for each in together)


def test_models_are_one_workload_only_if_their_sessions_took_turns():
    uses = {"a": [], "b": [], "apart": ["apart"], "c": ["a", "b"]}
    recordings = [replace(program(tally(use=use, follows=follows)), name=use) for use, follows in uses.items()]
    assert [[each.name for each in group] for group in taking_turns(recordings)] == [["a", "b", "c"], ["apart"]]


@pytest.mark.parametrize(
    ("recording", "expected"),
    [
        (program(), [16, 8, 4, 2, 1]),
        (four(workers=4), [4, 2, 1]),
        (four(workers=1), [0]),  # a later session could not tell that it is one of them
        (program(tally([(1, 1)] * 4)), [16]),  # nor that threads will call it at once
    ],
)
def test_counts_are_tried_only_for_concurrency_that_a_session_can_see(recording, expected):
    assert [settings[0].threads for settings in Workload([recording], None).candidates()] == expected


def chosen(table, recording=None, second=None, is_long_running=True, reason=NO_GPU):
    """`table` has a call's time and its processor time, by threads and spinning. Any other setting is slow.

    A row can be a function of the number of callers and the call's file.
    """
    asked = []

    def ask_runtime(job, model, request):
        is_second = bool(asked) and CPU in request["settings"]
        asked.extend(request["settings"])
        figures = second if is_second and second is not None else table
        if not figures:
            return {"timed_out": True}
        times, pause_ms = [], request["models"][0]["pause"] * 1000
        for setting in request["settings"]:
            row = figures.get((setting.threads, setting.spinning), (999, 999))
            times.append([])
            for callers in request["callers"]:
                steps = [row(callers, file) if callable(row) else row for _, file in request["steps"]]
                ms, burnt = zip(*steps, strict=True)
                times[-1].append({"ms": ms, "cores": sum(burnt) / (sum(ms) + pause_ms * len(ms))})
        return {"times": times}

    bench = SimpleNamespace(ask_runtime=ask_runtime, progress=silent, folder="")
    [found] = with_threads([Finding(recording or program(), reason)], bench, is_long_running)
    return found, asked


OWN, MOST, NEVER, HALF = (0, ""), (16, "in_calls"), (16, "never"), (8, "in_calls")


@pytest.mark.parametrize(
    ("table", "pause_ms", "expected"),
    [
        ({OWN: (10, 160), MOST: (8, 160)}, 0, MOST),
        ({OWN: (10, 160), MOST: (9.5, 150)}, 0, None),
        ({OWN: (10, 160), MOST: (8, 128), NEVER: (8.2, 50)}, 0, NEVER),
        ({OWN: (10, 160), MOST: (8, 128), NEVER: (8.5, 50)}, 0, MOST),
        ({OWN: (10, 160), NEVER: (10.1, 50)}, 0, NEVER),
        ({OWN: (10, 160), NEVER: (10.4, 50)}, 0, None),
        ({OWN: (2, 80), NEVER: (2.3, 5)}, 3, None),
        ({OWN: (2, 800), NEVER: (4, 5)}, 48, NEVER),
        ({OWN: (2, 800), NEVER: (9, 5)}, 48, None),
        ({OWN: (1, 800), NEVER: (1.2, 3), HALF: (1, 1)}, 48, NEVER),  # both burn next to nothing
        ({OWN: (10, 160), HALF: (9, 72), (4, "never"): (9, 30), (2, "never"): (9.1, 17)}, 0, (2, "never")),
    ],
)
def test_the_fastest_wins_and_of_near_equals_the_one_that_burns_less(table, pause_ms, expected):
    winner = chosen(table, program(pause_ms=pause_ms))[0].winner
    assert (winner and (winner.setting.threads, winner.setting.spinning)) == expected


def test_a_program_that_works_between_its_calls_or_keeps_starting_workers_is_not_made_slower():
    table = {OWN: (2, 800), NEVER: (4, 5)}
    assert chosen(table, program(pause_ms=48, is_idle=False))[0].winner is None
    table = {OWN: (10, 160), (4, "never"): (5, 20)}
    assert chosen(table, four(workers=4))[0].winner
    assert chosen(table, four(workers=4), is_long_running=False)[0].winner is None
    assert chosen(table, replace(four(workers=4), processes=5))[0].winner is None


@pytest.mark.parametrize(("large_calls", "is_tuned"), [(1, True), (30, False)])
def test_calls_count_as_often_as_their_size_came_in_the_whole_run(large_calls, is_tuned):
    recording = program(tally(calls_by_size={"0": 1000, "9": large_calls}))
    recording = replace(recording, others=[KeptCall("large", sizes={"all": 1000})])
    table = {OWN: lambda _, file: (100, 0) if file == "large" else (2, 0)}
    table[HALF] = lambda _, file: (200, 0) if file == "large" else (1, 0)
    assert bool(chosen(table, recording)[0].winner) == is_tuned


@pytest.mark.parametrize(("seconds_alone", "expected"), [(0, HALF), (0.3, HALF), (20, None)])
def test_workers_that_are_mostly_busy_one_at_a_time_keep_the_threads_for_that(seconds_alone, expected):
    recording = program(tally([(1, 1 + seconds_alone)], workers=2), tally(process=2, workers=2))
    table = {OWN: lambda callers, _: ([10, 40][callers - 1], 0), HALF: (19, 0)}
    winner = chosen(table, recording)[0].winner
    assert (winner and (winner.setting.threads, winner.setting.spinning)) == expected


def test_why_a_gpu_was_no_good_is_still_said():
    on_gpu = Reason("outputs_differ", "It differs.")
    won, failed = (chosen(table, reason=on_gpu)[0] for table in ({OWN: (10, 160), MOST: (8, 160)}, {}))
    assert (won.reason.code, won.why_no_gpu, failed.reason.code) == ("tuned", on_gpu, "outputs_differ")
    assert won.reason.message.startswith("Its threads are for 1 worker on 16 cores.")
    assert all(each.reason.message.endswith(". It differs.") for each in (won, failed))


def test_threads_do_not_hide_that_a_gpus_setting_has_lapsed():
    on_gpu = ModelSetting(model="m", provider=CUDA.provider, options={}, source="tune", applies=False, lapsed="old")
    threads = on_gpu.model_copy(update={"applies": True, "lapsed": None, "holds_for": {"cores": 2}})
    assert warnings_on_lapsed([on_gpu, threads]) == ["The tuned setting of m has lapsed: old."]


def test_a_winner_has_to_win_twice_and_by_enough_and_fewer_threads_are_tried_only_while_they_keep_up():
    table = {OWN: (10, 160), MOST: (8, 160)}
    found, asked = chosen(table)
    assert {setting.threads for setting in asked} == {0, 16, 8}
    assert (found.before_ms, found.after_ms) == pytest.approx((100, 80))
    assert chosen(table, second={OWN: (8, 160), MOST: (8, 160)})[0].winner is None
    assert chosen(table, program(calls=5), is_long_running=False)[0].winner is None
    cut_short = chosen(table, second={})[0]
    assert (cut_short.reason.code, cut_short.thread_runs) == ("out_of_time", ())


def threads_found(count, **fields):
    winner = count and CPU._replace(threads=count)
    return finding(winner=winner or None, recording={"tallies": [tally(**fields)]}, thread_runs=[Measured(CPU)])


def test_threads_replace_only_those_for_the_same_cores_and_workers_and_no_providers_setting():
    def after(*findings):
        models = save.with_findings([entry(DEFAULT, {"moves": False})], findings, DECISION)
        assert all(store.is_valid(model.entry) for model in models)
        return [model.as_is or model.threads or model.provider for model in models]

    assert after(threads_found(8), threads_found(4)) == [CUDA.provider, 4]
    assert after(threads_found(8), threads_found(4, workers=4), threads_found(2, cores=2)) == [CUDA.provider, 8, 4, 2]
    assert after(threads_found(8), threads_found(4, workers=4), threads_found(0)) == [CUDA.provider, 4, "no_faster"]
    assert after(threads_found(8), replace(threads_found(0), thread_runs=())) == [CUDA.provider, 8]


@pytest.mark.parametrize(
    "change",
    [
        {"threads": 17},
        {"threads": -1},
        {"spinning": "often"},
        {"holds_for": None},
        {"holds_for": {"cores": 16}},
        {"provider": CUDA.provider},
        {"cuda_graphs": True},
    ],
)
def test_an_entry_with_threads_that_tune_would_not_write_is_not_valid(change):
    [model] = save.with_findings([], [threads_found(8)], DECISION)
    assert not store.is_valid(model.entry | change)
