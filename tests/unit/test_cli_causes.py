"""The naming of a failed smoke test's cause."""

import sys

import pytest

from setup_tool.environment.interpreter import describe
from setup_tool.smoke.causes import Cause, Report, name_cause, unloadable
from setup_tool.smoke.run import SmokeResult, judged_without_foreign_copies


def cause(exit_code=0, windows=False, **report):
    return name_cause(Report(**{"stage": "mul", "finished": "error" in report} | report), exit_code, windows=windows)


def test_only_the_libraries_that_do_not_load_are_unloadable():
    present = {"linux": "libm.so.6", "darwin": "libSystem.dylib", "win32": "kernel32.dll"}[sys.platform]
    assert unloadable(describe(sys.executable), [present, "no-such-library"]) == ["no-such-library"]


@pytest.mark.parametrize(
    "number", [2, 3, 46, 100, 214, 304, 500, 702, 801, 805, 802, 803, 804, 999, 35, 209, 222, 20, 1000]
)
def test_cuda_errors_by_number(number):
    found = cause(error=f"/src/cuda_call.cc:154 void f(int) CUDA failure {number}: why ; GPU=0 ; hostname=node7 ; x")
    assert found.lasting == (number in (35, 209, 222, 20, 1000))
    assert ("--repair" in found.fix) == (number in (20, 1000))
    assert "node7" not in found.message


@pytest.mark.parametrize(
    ("facts", "code", "lasting"),
    [
        ({"error": "CUBLAS failure 3: CUBLAS_STATUS_ALLOC_FAILED"}, "gpu_memory_full", False),
        ({"error": "CUDNN failure 4000: CUDNN_STATUS_INTERNAL_ERROR", "free_memory": 9}, "gpu_memory_full", False),
        ({"error": "CUDNN failure 4000: CUDNN_STATUS_INTERNAL_ERROR"}, "smoke_error", True),
        ({"error": "CUDA error cudaErrorNoKernelImageForDevice"}, "no_kernel", True),
        (
            {"error": "dlopen failed for libcudnn.so: libz.so.1: cannot open shared object"},
            "system_library_missing",
            True,
        ),
        ({"error": "dlopen failed for libcudnn.so: /lib/libcudnn.so: file too short"}, "library_missing", True),
        (
            {"error": "DLL load failed", "stage": "import", "load_errors": {"msvcp140.dll": "x"}},
            "system_library_missing",
            True,
        ),
        ({"error": "CUDA failure 801: (null)", "load_errors": {"nvcuda.dll": "x"}}, "system_library_missing", True),
        ({"error": "CUDA failure 35: old", "load_errors": {"nvcuda.dll": "x"}}, "system_library_missing", True),
        ({"error": "a fault", "stage": "cpu", "load_errors": {"nvcuda.dll": "x"}}, "smoke_error", True),
        ({"error": "CUDA failure 35: old", "load_errors": {"libcuda.so.1": "x"}}, "system_library_missing", True),
        ({"error": "libcublas.so.13: failed to map segment from shared object"}, "memory_limit", False),
        ({"error": "ImportError: AttributeError: _ARRAY_API not found", "stage": "import"}, "numpy_too_new", True),
        ({"error": "CUDA failure 100: No MIG devices found"}, "no_mig_instance", False),
        ({"exit_code": None}, "smoke_timeout", False),
        ({"exit_code": -9}, "smoke_killed", False),
        ({"exit_code": 1, "windows": True}, "smoke_killed", False),
        ({"exit_code": -6}, "smoke_crashed", True),
        ({"exit_code": 0xC0000005, "windows": True}, "smoke_crashed", True),
        ({"exit_code": 0}, "smoke_crashed", True),
    ],
)
def test_other_causes(facts, code, lasting):
    assert (cause(**facts).code, cause(**facts).lasting) == (code, lasting)


def test_every_library_that_did_not_load_is_named():
    preload = (
        "Failed to load /env/nvidia/libcublas.so.13: libcublasLt.so.13: cannot open shared object file: No such file\n"
        "Failed to load libcublas.so.13: libcublas.so.13: cannot open shared object file: No such file\n"
    )
    assert cause(error="fallback", preload=preload).message == "libcublasLt.so.13, libcublas.so.13 could not be loaded."


def test_under_a_limit_on_memory_only_what_the_limit_can_explain_is_put_down_to_it():
    def code(error):
        return name_cause(Report(error=error, finished=True), 0, windows=False, memory_limited=True).code

    assert code("CUDA failure 2: out of memory") == code("a fault") == "memory_limit"
    assert code("CUDA failure 209: no kernel image") == "no_kernel"


WRONG, CRASHED = Cause("wrong_results", "", ""), Cause("smoke_crashed", "", "")
FOREIGN = ["/system/libcudnn.so.9"]


@pytest.mark.parametrize(
    ("control", "code", "fails_with"),
    [
        (SmokeResult(), None, FOREIGN),
        (SmokeResult(WRONG), "wrong_results", ()),
        (SmokeResult(WRONG, foreign=FOREIGN), "foreign_library", FOREIGN),
        (SmokeResult(CRASHED), "foreign_library", FOREIGN),
    ],
    ids=["passes", "fails alike", "still has the copy", "fails otherwise"],
)
def test_a_failure_with_a_foreign_copy_is_the_runtimes_only_if_it_recurs_without(control, code, fails_with):
    judged = judged_without_foreign_copies(SmokeResult(WRONG, foreign=FOREIGN), lambda variables: control)
    assert (judged.failure and judged.failure.code) == code
    assert judged.fails_with == fails_with
