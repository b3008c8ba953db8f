"""The last lines of a run, and its exit code."""

import sys

import pytest

from setup_tool.cli.console import Console
from setup_tool.cli.render import describe_driver, show, table, what_programs_get


def reply(code="gpu_ok", **fields):
    empty = {name: [] for name in ("warnings", "origins", "attempts", "beside", "changes")}
    return empty | {
        "reason": {"code": code, "message": "The cause.", "fix": "The fix."},
        "profile": "auto",
        "runtime": "gpu",
        "onnxruntime": "1.32.0",
        "device": "cpu",
        "backend": "cpu",
        "placement": "overlay",
        "pip_shows": None,
        "environment": "/env",
        "changed": True,
        "dry_run": False,
        "would_download_bytes": 0,
        "next_step": None,
        **fields,
    }


@pytest.mark.parametrize(
    ("document", "label", "words"),
    [
        (reply(device="cuda"), "Ready", "onnxruntime-gpu 1.32.0, which works on the GPU"),
        (reply(device="webgpu", runtime="cpu"), "Ready", "through WebGPU"),
        (reply("profile_cpu", runtime="cpu"), "Ready", "onnxruntime 1.32.0, which works on the CPU"),
        (reply("profile_cpu", device=None), "Not tested", "yet to be tested"),
        (reply("smoke_failed"), "CPU only", "onnxruntime-gpu 1.32.0, and run on the CPU"),
        (reply("smoke_inconclusive"), "Not proven", "not proven on the GPU"),
        (reply("smoke_inconclusive", runtime="cpu"), "CPU only", "onnxruntime 1.32.0, and run on the CPU"),
        (reply("smoke_skipped"), "Not tested", "onnxruntime-gpu 1.32.0, which has yet to be tested"),
        (reply(device=None, warnings=["It is damaged."]), "Not proven", "not known to work"),
        (reply("runtime_shadowed", onnxruntime=None), "Not in use", "do not get"),
        (reply(runtime=None), "No runtime", "no usable"),
    ],
)
def test_only_a_proof_or_the_cpu_that_was_asked_for_is_ready(document, label, words):
    shown, sentence = what_programs_get(document)
    assert shown == label
    assert words in sentence


@pytest.mark.parametrize(
    ("document", "code"),
    [
        (reply(device="cuda"), 0),
        (reply("no_gpu"), 3),
        (reply("smoke_inconclusive"), 3),
        (reply("driver_too_old", dry_run=True, device=None), 3),
        (reply("smoke_pending", dry_run=True, device=None), 0),
    ],
)
def test_require_gpu_fails_without_a_proof_and_says_why_even_when_quiet(capsys, document, code):
    assert show(Console(quiet=True), document, require_gpu=True) == code
    assert ("The cause." in capsys.readouterr().err) == bool(code)
    assert show(Console(), document, require_gpu=False) == 0


@pytest.mark.parametrize(
    ("document", "is_a_warning"),
    [
        (reply("no_gpu"), False),
        (reply("platform_unsupported"), False),
        (reply("platform_unsupported", profile="gpu"), True),
        (reply("driver_too_old"), True),
    ],
)
def test_in_a_log_a_fault_is_a_warning_and_a_machine_without_a_gpu_is_not(capsys, document, is_a_warning):
    show(Console(), document, require_gpu=False)
    out, err = capsys.readouterr()
    assert ("The cause." in err, "The cause." in out) == (is_a_warning, not is_a_warning)


def test_a_cause_is_told_once(capsys):
    attempts = [
        {"backend": name, "reason": {"message": text}}
        for name, text in zip("abcd", ["Old.", "Old.", "The cause.", ""], strict=True)
    ]
    show(Console(), reply("no_gpu", attempts=attempts), require_gpu=False)
    out = capsys.readouterr().out
    assert out.count("Old.") == out.count("The cause.") == 1


def test_a_mig_slice_is_named():
    assert describe_driver("580.1", "13.0", mig=True) == "580.1, CUDA 13.0, on a MIG slice"


def test_a_table_keeps_its_columns_in_a_narrow_terminal(capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "40")
    table(Console(), [["Median time", "One shape", "Answers"], ["CUDA cudnn_conv_algo_search", "1 ms", "right"]])
    title, header, setting, cells = capsys.readouterr().out.splitlines()
    assert (title, setting) == ("Median time", "CUDA cudnn_conv_algo_search")
    assert cells.index("right") == header.index("Answers")
