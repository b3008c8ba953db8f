"""The bounds on what a recording copies. Each `Copies` stands for another process of the program."""

import numpy as np
import pytest

from setup_tool.target.imprint_runtime import copies
from setup_tool.target.imprint_runtime.copies import BoundReachedError, Copies, read_ledger


def call_of(size):
    return [None, {"x": np.zeros(size, np.uint8)}]


def test_the_33rd_model_is_not_copied_and_a_known_one_is_no_news(tmp_path):
    for number in [*range(32), 0]:
        Copies(tmp_path).keep_use(f"use {number}", f"model {number}", b"model", None)
    with pytest.raises(BoundReachedError, match="models"):
        Copies(tmp_path).keep_use("another use", "another model", b"model", None)
    assert len(list(tmp_path.glob("*.in-memory"))) == 32


def test_a_models_first_call_may_pass_its_bound_on_bytes_and_no_later_one(tmp_path, monkeypatch):
    monkeypatch.setattr(copies, "MOST_INPUT_BYTES", 1000)
    for use, size in [("large", 5000), ("small", 400), ("small", 400)]:
        Copies(tmp_path).keep_call(use, call_of(size), {})
    for use in ("large", "small"):
        with pytest.raises(BoundReachedError, match="bytes"):
            Copies(tmp_path).keep_call(use, call_of(400), {})
    assert [entry["use"] for entry in read_ledger(tmp_path)] == ["large", "small", "small"]


def test_inputs_and_models_each_have_a_bound_on_all_their_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr(copies, "MOST_BYTES", 1000)
    Copies(tmp_path).keep_use("first", "first", bytes(600), None)
    Copies(tmp_path).keep_call("first", call_of(600), {})
    with pytest.raises(BoundReachedError, match="bytes"):
        Copies(tmp_path).keep_use("second", "second", bytes(600), None)
    with pytest.raises(BoundReachedError, match="bytes"):
        Copies(tmp_path).keep_call("second", call_of(600), {})
