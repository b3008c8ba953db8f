"""The pure parts of `check` and `tune`: made-up inputs, costs and the choice."""

import math
from collections import Counter
from dataclasses import replace
from operator import attrgetter
from types import SimpleNamespace

import pytest
from hypothesis import given, strategies

from setup_tool.providers import MAIN, ON_CPU, PLUGINS
from setup_tool.tune.choose import choice, judge
from setup_tool.tune.choose.advice import Advice
from setup_tool.tune.choose.choice import Costs
from setup_tool.tune.measure.bench import Fault, Graph, Measured
from setup_tool.tune.measure.series import Series
from setup_tool.tune.record import KeptCall, Recording
from setup_tool.user_python.imprint_runtime.tuned.setting import Setting
from setup_tool.user_python.measure.made_up import generated

CPU, CUDA = Setting(ON_CPU.name), Setting(MAIN.name)
MS, GB = attrgetter("ms"), 10**9
PAST = ["batch_size", 12, "past_sequence_length", 64]


def made_up(**shapes):
    kinds = {"sr": "int64", "sample_rate": "int64", "input_ids": "int64"}
    signature = [SimpleNamespace(name=n, shape=s, type=f"tensor({kinds.get(n, 'float')})") for n, s in shapes.items()]
    return generated(signature, {})


@pytest.mark.parametrize(
    ("declared", "expected"),
    [
        ({"x": [None, None, None, 3]}, [(1, 224, 224, 3)]),
        ({"x": ["N", "unk_1", "unk_2", 1]}, [(1, 224, 224, 1)]),
        ({"x": [None, 3, "?", "?"]}, [(1, 3, 224, 224)]),
        ({"input": [None, None], "state": [2, None, 128], "sr": []}, [(1, 512), (2, 1, 128), ()]),
        ({"input_ids": ["batch_size", "sequence_length"], "past.0.key": PAST}, [(1, 128), (1, 12, 0, 64)]),
        (
            {"mask": ["batch_size", "past_sequence_length + 1"], "past_0": [None, 8, None, 64]},
            [(1, 128), (1, 8, 0, 64)],
        ),
    ],
)
def test_open_sizes_get_plain_defaults(declared, expected):
    assert [array.shape for array in made_up(**declared).values()] == expected


@pytest.mark.parametrize("name", ["sr", "sample_rate"])
def test_a_sample_rate_is_one_that_sound_has(name):
    assert made_up(**{name: []})[name] == 16000


def test_of_near_equals_the_one_with_less_memory_wins_and_then_the_plainer():
    own = Measured(CPU, ms=100)
    plain, option = (
        Measured(CUDA, ms=10.5, gpu_memory=GB),
        Measured(CUDA.with_options({"a": "1"}), ms=10, gpu_memory=GB - 9),
    )
    small = Measured(Setting(PLUGINS[0].name), ms=10.9, gpu_memory=GB // 5)
    assert judge.best_of(own, [plain, option], MS, 1.15) is plain
    assert judge.best_of(own, [plain, option, small], MS, 1.15) is small
    assert judge.best_of(plain, [option], MS, 1.15) is plain


def test_a_setting_that_needs_many_times_the_others_memory_is_out():
    runs = [
        Measured(CUDA, ms=ms, gpu_memory=int(gb * GB), agrees=True)
        for ms, gb in ((9, 0.06), (8, 0.1), (5, 1.5), (1, 62))
    ]
    assert judge.usable(runs, MS) == runs[:3]


def test_running_out_of_time_is_not_a_failure_on_cuda():
    runs = [Measured(CPU, ms=5), Measured(CUDA, timed_out=True)]
    assert Advice(runs, False, False).reason().code == "out_of_time"


def test_a_setting_is_as_good_only_if_it_is_as_fast_right_and_on_the_same_provider():
    own = Measured(CUDA, ms=100, agrees=False)
    equal, slower = (Measured(CUDA.with_options({"x": str(ms)}), ms=ms, agrees=True) for ms in (104, 106))
    assert judge.as_good_as(own, [equal, slower, Measured(CPU, ms=100)], lambda run: run.ms) == [equal]


def costs_of(*, long_running=False, new_shapes=0, shares=None, processes=1, sessions=1, replacements=0):
    """1,000 later calls, of which 10 were replayed, each with a new shape."""
    recording = Recording(
        name="m",
        provider=ON_CPU.name,
        calls=1000 + sessions,
        processes=processes,
        counts=Counter(
            sessions=sessions, first_calls=sessions, later_calls=1000, new_shapes=new_shapes, replacements=replacements
        ),
        seconds={"sessions": 0, "first_calls": 0, "later_calls": 10.0},
        latest_new_share=new_shapes / 1000,
        timed=[KeptCall("", 0.01, is_new=True)] * 11,
    )
    return Costs(recording, 11, long_running, shares or {})


SLOW_START = Measured(CUDA, start_ms=500, load_ms=300, first_pass=[200], again_ms=50, ms=1, changing_ms=21)


@pytest.mark.parametrize(
    ("run", "expected"),
    [
        ({}, 1000 + 1000),
        ({"shares": {MAIN.name: 0.5}}, 750 + 1000),
        ({"processes": 4, "sessions": 6}, 4 * 1000 + 2 * 50 + 1000),
        ({"new_shapes": 100}, 1000 + 900 * 1 + 100 * 21),
        ({"long_running": True}, 1),
        ({"long_running": True, "new_shapes": 1000}, 21),
        ({"long_running": True, "processes": 2, "sessions": 4, "replacements": 2}, 1),
        ({"long_running": True, "sessions": 1001, "replacements": 1000}, (50 + 1) / 2),
    ],
)
def test_the_cost_of_the_recorded_run(run, expected):
    assert costs_of(**run).of(SLOW_START) == pytest.approx(expected)


@pytest.mark.parametrize(("ms", "wins"), [(86, True), (88, False)])
def test_a_setting_must_be_faster_by_a_clear_margin(ms, wins):
    assert decided(ms_on_cpu=100, ms=ms, agrees=True).provider == (MAIN if wins else ON_CPU).name


@pytest.mark.parametrize(
    ("share", "ms_on_cpu", "is_moved"), [(0.01, 104, True), (0.01, 120, False), (0.1, 900, True), (math.inf, 900, True)]
)
def test_a_programs_wrong_setting_is_its_own_choice_only_for_a_small_error_and_a_clear_gain(share, ms_on_cpu, is_moved):
    finding = decided(ms_on_cpu, own=MAIN, ms=100, agrees=False, fault=Fault(share, "its figures"))
    assert finding.provider == (ON_CPU if is_moved else MAIN).name
    assert "its figures" in finding.reason.message


@pytest.mark.parametrize("doubt", [{"agrees": None}, {"agrees": True, "defect": "Pad is wrong"}])
def test_a_setting_that_is_not_shown_to_be_right_never_wins(doubt):
    assert decided(ms_on_cpu=100, ms=1, **doubt).winner is None


def series_of(recording, runs):
    series = Series.__new__(Series)
    vars(series).update(recording=recording, runs=runs, reference=runs[0], barred={}, graph=Graph(), is_corrected=False)
    return series


def decided(ms_on_cpu, own=ON_CPU, **on_cuda):
    first_pass = [0] * 11
    runs = [
        Measured(CPU, ms=ms_on_cpu, first_pass=first_pass),
        Measured(CUDA, first_pass=first_pass, **on_cuda),
    ]
    series = series_of(replace(costs_of().recording, provider=own.name), runs)
    series.once_more = lambda run: run
    [finding] = choice.choose([series], [], is_long_running=True)
    return finding


def test_after_how_many_calls_the_gpu_pays():
    on_cpu = Measured(CPU, load_ms=90, first_pass=[10], ms=10, changing_ms=10)
    assert costs_of().calls_to_pay(on_cpu, SLOW_START) == pytest.approx(101, abs=1)
    assert costs_of(new_shapes=1000).calls_to_pay(on_cpu, SLOW_START) is None


@given(strategies.lists(strategies.tuples(strategies.booleans(), strategies.floats(-1, 2)), min_size=1, max_size=6))
def test_sharing_a_start_never_makes_a_program_slower(models):
    """Each model is on the GPU or not, and gains some time there. The start takes 1."""
    own = ["gpu" if is_there else "cpu" for is_there, _ in models]
    gains = [gain for _, gain in models]

    def choose(shares):
        return ["gpu" if gain > shares["gpu"] else "cpu" for gain in gains]

    def time(providers):
        return ("gpu" in (*own, *providers)) - sum(
            gain for gain, each in zip(gains, providers, strict=True) if each == "gpu"
        )

    shares = choice.settled(choice.lowest_shares(["gpu"], own), choose)
    assert time(choose(shares)) <= time(own) + 1e-9
