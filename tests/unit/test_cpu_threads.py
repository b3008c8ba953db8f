"""What `tune` makes of a program's concurrency, and which threads it chooses. A table stands in for the child."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import given, strategies

from setup_tool.messages import Reason, silent
from setup_tool.tune import save
from setup_tool.tune.choose.choice import Finding
from setup_tool.tune.choose.cpu_threads import with_threads
from setup_tool.tune.measure.bench import Measured
from setup_tool.tune.measure.workload import Workload, most_at_once, taking_turns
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
    facts |= {"counts": {"sessions": 1, "replacements": 0}, **fields}
    return {**facts, "ticks": counted._ticks, "tick_seconds": counted._tick_seconds}


def program(*tallies, pause_ms=0, calls=100):
    recording = recorded(calls=calls, tallies=tallies or [tally()], identity=MODEL)
    return replace(recording, seconds={**recording.seconds, "pauses": pause_ms * calls / 1000})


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


def chosen(table, recording=None, second=None, is_long_running=True):
    """`table` has a call's time and its processor time, by threads and spinning. Any other setting is slow."""
    asked = []

    def ask_runtime(job, model, request):
        is_second = bool(asked) and CPU in request["settings"]
        asked.extend(request["settings"])
        figures = second if is_second and second is not None else table
        if not figures:
            return {"timed_out": True}
        rows = [figures.get((each.threads, each.spinning), (999, 999)) for each in request["settings"]]
        return {"times": [{"ms": [ms], "processor_ms": burnt} for ms, burnt in rows]}

    bench = SimpleNamespace(ask_runtime=ask_runtime, progress=silent, folder="")
    [found] = with_threads([Finding(recording or program(), Reason("no_faster", ""))], bench, is_long_running)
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
        ({OWN: (1, 800), NEVER: (1, 2), HALF: (2, 1)}, 48, NEVER),  # both burn next to nothing
        ({OWN: (10, 160), HALF: (9, 72), (4, "never"): (9, 30), (2, "never"): (9.1, 17)}, 0, (2, "never")),
    ],
)
def test_the_fastest_wins_and_of_near_equals_the_one_that_burns_less(table, pause_ms, expected):
    winner = chosen(table, program(pause_ms=pause_ms))[0].winner
    assert (winner and (winner.setting.threads, winner.setting.spinning)) == expected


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
        return [model.threads or model.provider for model in models]

    assert after(threads_found(8), threads_found(4)) == [CUDA.provider, 4]
    assert after(threads_found(8), threads_found(4, workers=4), threads_found(2, cores=2)) == [CUDA.provider, 8, 4, 2]
    assert after(threads_found(8), threads_found(4, workers=4), threads_found(0)) == [CUDA.provider, 4]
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
