"""What a recording keeps of a run, and its bounds. Each `Copies` stands for another process of the program."""

import numpy as np
import pytest

from setup_tool.user_python.imprint_runtime.record import copies, tallies
from setup_tool.user_python.imprint_runtime.record.copies import BoundReachedError, Copies, read_ledger
from setup_tool.user_python.imprint_runtime.tuned.identity import Source


def keep(folder, use, size, *, is_needed=False, is_timed=True):
    return Copies(folder).keep_call(use, [None, {"x": np.zeros(size, np.uint8)}], {}, is_timed, is_needed)


def test_only_a_call_that_is_needed_passes_its_models_bound_on_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr(copies, "MOST_INPUT_BYTES", 1000)
    keep(tmp_path, "large", 5000, is_needed=True)
    keep(tmp_path, "small", 400), keep(tmp_path, "small", 400)
    for use in ("large", "small"):
        with pytest.raises(BoundReachedError, match="bytes"):
            keep(tmp_path, use, 400)
    assert [line["use"] for line in read_ledger(tmp_path)[0]] == ["large", "small", "small"]


def test_half_of_the_room_is_left_for_the_calls_that_later_models_need(tmp_path, monkeypatch):
    monkeypatch.setattr(copies, "MOST_BYTES", 1000)
    first = keep(tmp_path, "first", 400, is_timed=False)
    with pytest.raises(BoundReachedError, match="bytes"):
        keep(tmp_path, "first", 400)
    keep(tmp_path, "last", 400, is_needed=True)
    with pytest.raises(BoundReachedError, match="bytes"):
        keep(tmp_path, "last", 400, is_needed=True)
    Copies(tmp_path).drop_call(first)
    keep(tmp_path, "last", 400, is_needed=True)


def test_models_in_memory_are_copied_once_and_have_a_bound_of_their_own(tmp_path, monkeypatch):
    monkeypatch.setattr(copies, "MOST_BYTES", 1000)
    for _ in range(2):
        Copies(tmp_path).keep_model("first", Source(bytes(600)), [])
    with pytest.raises(BoundReachedError, match="bytes"):
        Copies(tmp_path).keep_model("second", Source(bytes(600)), [])


def test_the_sample_is_bounded_has_every_extreme_and_comes_from_the_whole_run():
    sample, held = tallies.Sample(), set()
    for number in range(5000):
        shape = {700: (64, 2), 1500: (1, 99), 4000: (1, 1)}.get(number, (8, 8))
        places = sample.extremes_of(tallies.sizes_of({"x": np.ones(shape)}), is_varied=True) + sample.draw()
        if places:
            held.add(number)
            held.difference_update(sample.give(places, number))
    assert {700, 1500, 4000} < held
    assert len(held) <= tallies.DRAWN_CALLS + 8
    assert {number // 1000 for number in held - {700, 1500, 4000}} == set(range(5))


@pytest.mark.parametrize(
    ("feeds", "is_varied"),
    [
        ({"x": np.zeros((3, 9))}, False),
        ({"x": np.ones((3, 0))}, False),
        ({"x": np.full((3, 9), 7), "scales": np.array([0.6, 1, 0.8])}, False),
        ({"ids": np.arange(9), "mask": np.ones((9, 9))}, True),
        ({"text": ["a", "b"]}, True),
        ({"rows": [{"a": 1.0, "b": 2.0}]}, True),
        ({"x": np.array(3.5)}, True),
    ],
)
def test_empty_and_constant_inputs_prove_nothing(feeds, is_varied):
    assert tallies.is_varied(feeds) is is_varied
