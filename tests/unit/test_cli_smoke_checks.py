"""Each of the smoke test's checks catches an answer that is only slightly wrong, and that no other check sees."""

from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest

from setup_tool.providers import MAIN
from setup_tool.smoke.causes import Report, name_cause
from setup_tool.smoke.run import _warnings
from setup_tool.user_python import smoke

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
# A few times what a healthy GPU is off by, as a share of the largest value. For whole numbers, one.
ERRORS = {
    "cpu": 0.01,
    "mul": 1e-5,
    "matmul_fp32": 0.01,
    "matmul_int8": 0,
    "conv_fp32": 0.01,
    "conv_fp16": 0.04,
    "pool_1d": 1e-3,
    "pool_2d": 1e-3,
    "pool_dilated": 1e-3,
}


def run_with_one_wrong_value(check, monkeypatch):
    report = {"provider": CUDA, "checks": {}, "load_errors": {}}

    class Session:
        def __init__(self, model, options, providers, enable_fallback):
            self._real, self.get_providers = onnxruntime.InferenceSession(model, providers=[CPU]), providers.copy

        def run(self, names, feeds):
            [output] = self._real.run(names, feeds)
            if report["stage"] == check:
                output.flat[output.size // 2] += ERRORS[check] * np.abs(output).max() or 1
            return [output]

    runtime = SimpleNamespace(
        __file__=__file__,
        InferenceSession=Session,
        SessionOptions=onnxruntime.SessionOptions,
        get_available_providers=lambda: [CUDA],
    )
    monkeypatch.setattr(smoke, "import_runtime", lambda view, decision: (runtime, {}))
    view = {"staged": [], "sites": [], "leaving": [], "overlay": None, "found": None}
    smoke._run(report, view, plugin=None, skipped=[], cudnn=True)
    return Report(**report, finished=True)


@pytest.mark.parametrize("check", ERRORS)
def test_a_slightly_wrong_answer_is_caught(monkeypatch, check):
    report = run_with_one_wrong_value(check, monkeypatch)
    assert [name for name, result in report.checks.items() if result != "passed"] == [check]
    cause = name_cause(report, 0, windows=False)
    if check.startswith("pool"):
        assert cause is None
        assert [warning.code for warning in _warnings(report, MAIN, [])] == ["average_pool_defect"]
    else:
        assert (cause.code, cause.lasting) == ("wrong_results", True)


def test_right_answers_pass_every_check(monkeypatch):
    assert run_with_one_wrong_value(None, monkeypatch).checks == dict.fromkeys(ERRORS, "passed")
