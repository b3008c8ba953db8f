"""What `tune` saves, which earlier settings it ends, and what its reply says of them."""

from dataclasses import replace
from pathlib import Path

import pytest

from setup_tool.documents.reports import Verification
from setup_tool.messages import Reason
from setup_tool.tune import reply, save
from setup_tool.tune.choose.choice import Finding
from setup_tool.tune.measure.bench import Fault, Graph, Measured
from setup_tool.tune.tuner import BEYOND_THE_LIMIT
from setup_tool.user_python.imprint_runtime.decision import Decision
from setup_tool.user_python.imprint_runtime.tuned.store import why_lapsed

from .test_series import CPU, CUDA, DEFAULT, recorded

PACKAGES = {"onnxruntime-gpu": "1.30", "nvidia-cublas": "13", "nvidia-cudnn-cu13": "9", "numpy": "2"}
VERDICT = {"result": "ok", "key": {"gpu": "H100"}, "packages": PACKAGES}
DECISION = Decision()
DECISION.provider, DECISION.verdict = CUDA.provider, VERDICT
MODEL = {"size": 1, "sha256": "a", "data_files": {}}


def finding(own=CPU, winner=None, recording=None, **fields):
    recording = recorded(own, **{"identity": MODEL, **(recording or {})})
    reason = Reason("tuned" if winner else "no_faster", "So it is.")
    found = Finding(recording, reason, is_settled=True, own=Measured(own), winner=winner and Measured(winner))
    return replace(found, **fields)


def entry(setting=CUDA, changes=None, **fields):
    [model] = save.with_findings([], [finding(winner=setting, **fields)], DECISION)
    return model.model_copy(update=changes)


def after(earlier, found):
    return [model.setting for model in save.with_findings([earlier], [found], DECISION) if not model.as_is]


@pytest.mark.parametrize(("build", "holds"), [("onnxruntime-1.30", True), ("onnxruntime-1.31", False)])
def test_threads_hold_for_either_build_of_one_version(build, holds):
    threads = {
        "provider": CPU.provider,
        "gpu": None,
        "holds_for": {"cores": 2},
        "packages": {"onnxruntime-gpu": "1.30"},
    }
    on_the_cpu = Decision()
    on_the_cpu.build = f"{build}.dist-info"
    assert (why_lapsed(entry(changes=threads).entry, on_the_cpu) is None) == holds


def test_a_winner_replaces_only_the_entry_of_the_same_bytes_options_and_gpu():
    assert after(entry(), finding(winner=DEFAULT)) == [DEFAULT]
    for other in ({"sha256": "b"}, {"conditions": {"level": "0"}}, {"gpu": "RTX"}):
        assert after(entry(changes=other), finding(winner=DEFAULT)) == [CUDA, DEFAULT]


@pytest.mark.parametrize("winner", [None, DEFAULT])
def test_what_is_not_settled_changes_nothing(winner):
    assert after(entry(), finding(winner=winner, is_settled=False)) == [CUDA]


NO_ONNX, NOT_ONNX = (Graph(error=Reason(code, "")) for code in ("wheel_missing", "model_invalid"))


@pytest.mark.parametrize(
    ("code", "fields", "has_an_entry"),
    [
        ("replay_failed", {"runs": [Measured(CUDA, error="no kernel for it")]}, True),
        ("replay_failed", {"runs": [Measured(CUDA, error="CUDA failure 2: out of memory")]}, False),
        ("replay_failed", {"runs": [Measured(CUDA, error="cuDNN is unavailable")]}, False),
        ("replay_failed", {"threads_failure": Measured(CPU, error="std::bad_alloc")}, False),
        ("not_compared", {"graph": NOT_ONNX}, True),
        ("not_compared", {"graph": NO_ONNX}, False),
        ("not_compared", {"runs": [Measured(CUDA, timed_out=True)]}, False),
        ("not_recorded", {}, False),
        ("out_of_time", {}, False),
    ],
)
def test_a_model_that_was_not_measured_stays_as_it_is_unless_the_user_can_mend_that(code, fields, has_an_entry):
    found = finding(reason=Reason(code, "", "Do this."), is_settled=False, **fields)
    assert [model.as_is for model in save.with_findings([], [found], DECISION)] == [code] * has_an_entry
    assert after(entry(), found) == [CUDA]


def test_a_model_beyond_the_limit_stays_as_it_is():
    [model] = save.with_findings([], [finding(reason=BEYOND_THE_LIMIT, is_settled=False)], DECISION)
    assert model.as_is == "not_recorded"


def test_a_model_that_is_best_as_it_is_keeps_only_a_harmless_setting_or_a_correction():
    as_fast = finding(own=CUDA, harmless=[Measured(DEFAULT)])
    assert after(entry(DEFAULT), as_fast) == [DEFAULT]
    assert after(entry(DEFAULT, {"packages": {"onnxruntime-gpu": "1.0"}}), as_fast) == []
    assert after(entry(CPU), as_fast) == []
    assert after(entry(CPU, is_a_correction=True), as_fast) == [CPU]
    assert after(entry(changes={"moves": False}), finding()) == [CUDA]  # which never reaches this program
    assert "loses its earlier setting" in reply.warnings_on_dropped([entry(CPU)], [as_fast], DECISION)[0]


@pytest.mark.parametrize(
    ("run", "why"),
    [
        ({"finished": True}, None),
        ({"timed_out": True}, None),
        ({"finished": True, "error": "the GPU is full"}, None),
        ({}, "it crashes on this program's inputs"),
        ({"finished": True, "fault": Fault(1, "y is wrong")}, "with it, y is wrong"),
        ({"finished": True, "defect": "Pad"}, "its provider has a known defect in one of its operators"),
    ],
)
def test_which_earlier_settings_go_at_once(run, why):
    assert save.why_harmful(Measured(CUDA, **run)) == why


@pytest.mark.parametrize(
    ("graph", "moves", "is_random"),
    [
        (Graph(), True, False),
        (Graph(is_random=True), True, True),
        (Graph(unguarded=["Gather"]), False, False),
        (Graph(error=Reason("model_invalid", "")), False, True),
    ],
)
def test_a_setting_moves_only_a_model_whose_indices_can_be_checked(graph, moves, is_random):
    assert (entry(graph=graph).moves, entry(graph=graph).is_random) == (moves, is_random)
    assert entry(CPU, graph=graph).moves


def test_an_entry_has_its_guards_the_packages_that_it_runs_on_and_every_programs_signs_of_forking():
    assert entry(graph=Graph(ranges={"ids": [0, 9]})).guards["ranges"] == {"ids": [0, 9]}
    assert list(entry(CPU).packages) == ["onnxruntime-gpu"]
    assert list(entry().packages) == ["onnxruntime-gpu", "nvidia-cublas", "nvidia-cudnn-cu13"]
    assert "nvidia-cudnn-cu13" not in entry(runs=[Measured(CUDA, runs_without_cudnn=True)]).packages
    earlier = entry(recording={"fork_signs": ["torch"]})
    [model] = save.with_findings([earlier], [finding(winner=CUDA, recording={"fork_signs": ["fork"]})], DECISION)
    assert model.fork_signs == ["fork", "torch"]


def test_an_earlier_setting_is_reported_with_times_only_if_it_is_the_programs_own():
    own = Measured(CUDA)
    same = reply.result_of(replace(finding(CUDA, before_ms=5, after_ms=5), own=own, harmless=[own]), [entry()], Path())
    assert (same.tuned, same.after_ms) == (True, 5)
    other = reply.result_of(finding(CPU, before_ms=5, after_ms=5), [entry()], Path())
    assert (other.tuned, other.provider, other.after_ms) == (True, CUDA.provider, None)
    assert reply.unneeded_by_all([finding(CPU)], [other], []) == []  # that setting may need them
    left_alone = reply.result_of(finding(CPU, reason=Reason("left_alone", "")), [entry()], Path())
    assert (left_alone.tuned, left_alone.provider) == (False, CPU.provider)


def test_a_model_that_is_run_in_two_ways_or_with_a_session_for_each_call_gets_a_warning():
    assert reply.warnings_of([finding()]) == []
    found = finding()
    [warning] = reply.warnings_of([replace(found, recording=replace(found.recording, calls=120))])
    assert "Only the costliest was timed: 100 of its 120 calls, on CPU" in warning
    found.recording.counts["replacements"], found.recording.seconds["sessions"] = 4, 60
    assert "Make the session once" in reply.warnings_of([found])[0]


@pytest.mark.parametrize(("ended_as_before", "may_lack_input"), [(False, True), (False, False), (True, True)])
def test_verify_blames_a_pipe_only_if_there_is_one_and_the_second_run_failed(ended_as_before, may_lack_input):
    reason = reply.not_kept(Verification(1, None, 1, None, ended_as_before, False, "it failed"), may_lack_input)
    assert bool(reason.fix) is (may_lack_input and not ended_as_before)
    assert reply.without_its_winner(finding(winner=CUDA), reason).provider == CPU.provider
