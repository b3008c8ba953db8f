"""The main job, from the command line."""

import json
import shutil
import sys

import pytest

from .kit.world import GPU_OK, GTX, ON_GPU, RTX, linux_only, posix_only, snapshot

OLD_STATE = {
    "ort_gpu": "broken",
    "ort_gpu_reason": "a library was missing",
    "ort_gpu_env": {"gpu": "NVIDIA GeForce RTX 4080", "driver": "580.65.06", "python": "3.11"},
    "llama_cuda_failed": {"env": {"nvcc": "12.4"}, "ts": "2026-10-20T09:00:00Z"},
}


def test_without_a_gpu_the_cpu_build_runs_and_a_second_run_changes_nothing(world):
    world.no_driver()
    shutil.rmtree(world.venv)
    first = world.run()
    assert first.outcome == ("cpu", "cpu", "no_gpu")
    assert (first.code, first["changed"], first["smoke_tested"]) == (0, True, False)
    assert first["downloaded_bytes"] == sum(path.stat().st_size for path in [*world.common, world.cpu])
    assert world.server.fetched == ["numpy", "onnxruntime", "protobuf"]
    assert world.text("-m", "pip", "check", command=[world.python]).code == 0
    assert not world.state_file.exists()

    stamps = {path: path.stat().st_mtime_ns for path in world.venv.rglob("*") if path.is_file()}
    world.server.requests.clear()
    second = world.run()
    assert (second["changed"], second["downloaded_bytes"], world.server.requests) == (False, 0, [])
    assert stamps == {path: path.stat().st_mtime_ns for path in world.venv.rglob("*") if path.is_file()}


def test_a_working_gpu_is_proven_once_and_remembered(world):
    first = world.run("--require-gpu")
    assert (first.code, first.outcome, first["smoke_tested"]) == (0, GPU_OK, True)
    assert first["driver"] == {"version": "580.65.06", "cuda": "13.0", "mig": False}
    key = world.state["ort_gpu_env"]
    assert world.state["ort_gpu"] == "ok"
    assert key.pop("runtime").startswith("sha256:")
    python = "{}.{}".format(*sys.version_info)
    assert key == {"gpu": "NVIDIA GeForce RTX 4080", "driver": "580.65.06", "cuda": "13.0", "python": python}
    assert set(world.state["verdicts"][0]["checks"].values()) == {"passed"}
    assert len(world.state["verdicts"][0]["checks"]) == 9

    second = world.run()
    assert (second.outcome, second["changed"], second["smoke_tested"]) == (GPU_OK, False, False)
    assert world.run("--retry-gpu")["smoke_tested"]


def test_an_old_driver_gets_the_cpu_build_and_is_told_what_it_needs(world):
    world.set_driver("12.8", "570.133.20")
    run = world.run("--require-gpu")
    assert (run.code, run.outcome) == (3, ("cpu", "cpu", "driver_too_old"))
    assert ("CUDA 13" in run["reason"]["message"], "580" in run["reason"]["fix"], "warning:" in run.err) == (True,) * 3
    assert world.server.fetched == ["numpy", "onnxruntime", "protobuf"]


def test_going_to_cpu_and_back_reuses_the_nvidia_wheels(world):
    world.run()
    library = world.site / "nvidia/cudnn/lib/libcudnn.so.9"
    inode = library.stat().st_ino
    world.set_driver("12.8", "570.1")
    assert world.run().outcome == ("cpu", "cpu", "driver_too_old")
    assert "onnxruntime-gpu" not in world.installed
    assert not (world.site / "onnxruntime/capi/libonnxruntime_providers_cuda.bin").exists()
    world.set_driver()
    back = world.run("--offline")
    assert (back.outcome, back["downloaded_bytes"], library.stat().st_ino) == (GPU_OK, 0, inode)
    assert "onnxruntime" not in world.installed


def test_a_broken_gpu_is_recorded_and_retried_only_when_the_key_changes(world):
    world.env["STAND_IN_FAULT"] = "209"
    first = world.run()
    assert first.outcome == ("cpu", "cpu", "smoke_failed")
    assert "no kernels" in first["reason"]["message"]
    assert world.state["ort_gpu"] == "broken"
    assert sorted(world.installed) == ["numpy", "onnxruntime", "protobuf"]
    assert "node7" not in first.out + first.err + world.state_file.read_text()

    again = world.run()
    assert (again.outcome[2], again["smoke_tested"], again["changed"]) == ("verdict_broken", False, False)
    for change in (world.refresh, lambda: world.set_driver(version="590.1")):
        change()
        assert [world.run()["smoke_tested"] for _ in range(2)] == [True, False]


def test_the_gpu_profile_tests_on_every_run_and_keeps_its_build(world):
    world.no_driver()
    for _ in range(2):
        run = world.run("--profile", "gpu", STAND_IN_FAULT="35")
        assert (run.outcome, run["smoke_tested"]) == (("gpu", "cpu", "smoke_failed"), True)
    assert world.state["ort_gpu_env"]["driver"] is None


def test_a_verdict_without_a_runtime_is_retried_once_and_other_keys_survive(world):
    world.state_file.parent.mkdir()
    world.state_file.write_text(json.dumps(OLD_STATE))
    assert world.run("status")["applies"] is False
    assert [world.run(STAND_IN_FAULT="209")["smoke_tested"] for _ in range(2)] == [True, False]
    assert world.state["llama_cuda_failed"] == OLD_STATE["llama_cuda_failed"]


@pytest.mark.parametrize(("fault", "words"), [("abort", "crashed"), ("conv", "wrong numbers in the Conv check")])
def test_a_crash_or_a_wrong_answer_is_a_broken_verdict(world, fault, words):
    run = world.run(STAND_IN_FAULT=fault)
    assert run.outcome == ("cpu", "cpu", "smoke_failed")
    assert words in run["reason"]["message"]
    assert "\0" not in run.out + run.err
    assert "Invalid handle" not in run.out + run.err


def test_a_missing_nvidia_library_is_named_and_not_guessed_at(world):
    world.lock("gpu", world.gpu, *(path for path in world.nvidia if "cublas" not in path.name))
    run = world.run()
    message = run["reason"]["message"].replace(", nvcuda.dll", "")  # on Windows, the missing driver is named too
    assert message == "libcublas.so.13 could not be loaded."
    assert "nvidia_cublas" not in world.server.fetched


@linux_only
def test_a_verdict_that_blamed_a_system_library_lapses_once_it_loads(world):
    world.no_driver()
    world.set_driver()
    world.env["STAND_IN_FAULT"] = "libcuda.so.1"
    assert [world.run().outcome[2] for _ in range(2)] == ["smoke_failed", "verdict_broken"]
    shutil.copy(any_shared_library(), world.bin / "libcuda.so.1")
    assert world.run(LD_LIBRARY_PATH=world.bin).outcome == GPU_OK


def any_shared_library():
    with open("/proc/self/maps") as maps:
        return next(line.split()[-1] for line in maps if "/libm.so" in line or "/libm-" in line)


@linux_only
def test_a_system_copy_of_a_cuda_library_is_a_warning_that_names_the_file(world):
    stray = shutil.copy(any_shared_library(), world.bin / "libcublasLt.so.13")
    run = world.run(STAND_IN_LOADS=stray)
    assert run.outcome == GPU_OK
    assert "bin/libcublasLt.so.13" in run.warnings


@linux_only
@pytest.mark.parametrize("fault", ["links", "old"])
def test_a_build_that_links_cuda_or_lacks_preload_dlls_gets_the_wheels_libraries(world, fault):
    """As 1.27.0 does, and as builds before 1.21 do."""
    world.refresh("1.32.0", fault=fault)
    assert (world.run().outcome, world.gets()) == (GPU_OK, ON_GPU)


def test_the_average_pool_defect_is_a_warning_on_every_run(world):
    world.refresh(fault="pool")
    for _ in range(2):
        run = world.run()
        assert run.outcome == GPU_OK
        assert "AveragePool" in run.warnings
        assert "1.29.0" in run.warnings


def test_a_full_gpu_records_no_verdict_and_is_tested_again(world):
    run = world.run(STAND_IN_FAULT="2")
    assert run.outcome == ("gpu", "cpu", "smoke_inconclusive")
    assert not world.state_file.exists()
    assert world.run().outcome == GPU_OK


def test_auto_backs_off_after_three_timeouts(world):
    world.run(STAND_IN_FAULT="2")
    world.env |= {"STAND_IN_FAULT": "hang", "IMPRINT_SMOKE_TIMEOUT": "0.5"}
    runs = [world.run() for _ in range(4)]
    assert {run.outcome for run in runs} == {("gpu", "cpu", "smoke_inconclusive")}
    assert [run["smoke_tested"] for run in runs] == [True, True, True, False]
    assert "ort_gpu" not in world.state


def test_a_login_node_keeps_the_gpu_build_unless_it_is_damaged(world):
    world.run()
    state = world.state_file.read_bytes()
    assert world.run(CUDA_VISIBLE_DEVICES="-1").outcome == ("gpu", "cpu", "driver_unavailable")
    world.no_driver()
    world.refresh()
    run = world.run()
    assert (run.outcome, run["changed"]) == (("gpu", "cpu", "no_gpu"), False)
    (world.site / "nvidia/cudnn/lib/libcudnn.so.9").unlink()
    assert world.run().outcome == ("cpu", "cpu", "no_gpu")
    assert world.state_file.read_bytes() == state


def test_with_mixed_gpus_the_first_supported_one_is_tested_and_named(world):
    world.set_driver(gpus=[GTX, RTX])
    run = world.run(STAND_IN_LOG=world.folder / "log")
    uuid = RTX.split(",")[0]
    assert run["gpu"] == "NVIDIA GeForce RTX 4080"
    assert uuid in run.warnings
    assert (world.folder / "log").read_text().split()[1] == uuid


@posix_only
def test_the_cpu_profile_probes_no_hardware_and_is_saved(world):
    world.run()
    world.set_smi('touch "${0%/*}/asked"')
    assert world.run("--profile", "CPU").outcome == ("cpu", "cpu", "profile_cpu")
    assert world.run("update")["profile"] == world.run("status")["profile"] == "cpu"
    assert not (world.bin / "asked").exists()
    assert world.run("--dry-run", IMPRINT_PROFILE="Gpu")["profile"] == "gpu"
    assert world.run("--dry-run", "--profile", "auto", IMPRINT_PROFILE="gpu")["profile"] == "auto"


def test_the_environment_remembers_its_locks_and_data_folder(world):
    del world.env["IMPRINT_LOCKS"]
    locks = world.locks.rename(world.folder / "locks")
    assert world.run()["locks"] == str(locks)
    assert (world.folder / "data/gpu_state.json").exists()
    status = world.run("--venv", world.venv, "status", cwd=world.bin)
    assert (status["locks"], status["applies"], status["device"]) == (str(locks), True, "cuda")
    assert world.run("update", cwd=world.bin, VIRTUAL_ENV=world.venv)["changed"] is False
    assert world.run("update", "--python", world.python, cwd=world.bin)["changed"] is False


def test_a_dry_run_writes_nothing_and_needs_no_network(world):
    shutil.rmtree(world.venv)
    before = snapshot(world.folder)
    run = world.run("--dry-run")
    assert run.outcome == ("gpu", None, "smoke_pending")
    assert {"name": "onnxruntime-gpu", "old": None, "new": "1.32.0"} in run["changes"]
    assert run["would_download_bytes"] == sum(p.stat().st_size for p in [*world.common, world.gpu, *world.nvidia])
    world.server.close()
    assert world.run("--dry-run")["would_download_bytes"] is None
    assert "size is not known" in world.text("--dry-run").out
    assert snapshot(world.folder) == before


def test_status_says_which_part_of_the_key_changed(world):
    assert (world.run("status")["verdict"], world.run("status", "--require-gpu").code) == (None, 3)
    world.run()
    status = world.run("status", "--require-gpu")
    assert (status.code, status["applies"], status["up_to_date"], status.outcome) == (0, True, True, GPU_OK)
    world.set_driver(version="590.1")
    assert world.run("status")["key_changes"] == ["driver"]
    assert "the driver was 580.65.06 and is 590.1" in world.text("status").out
    world.set_driver()
    (world.site / "nvidia/cudnn/lib/libcudnn.so.9").unlink()
    status = world.run("status")
    assert (status["applies"], status["device"], status["up_to_date"]) == (True, None, False)
    world.run()
    world.refresh()
    status = world.run("status")
    assert (status["key_changes"], status["up_to_date"]) == (["runtime"], False)


def test_the_lean_install_is_saved_keyed_and_can_be_undone(world):
    assert world.run("--without", "cuDNN,cufft").outcome == GPU_OK
    assert [name for name in world.server.fetched if "nvidia" in name] == ["nvidia_cublas", "nvidia_cuda_runtime"]
    assert world.state["verdicts"][0]["checks"]["conv_fp32"] == "skipped"
    lean = world.state["ort_gpu_env"]["runtime"]
    assert world.run("update")["changed"] is False
    assert "convolution" in world.text("status").out
    assert world.run("--without", "none")["smoke_tested"]
    assert world.state["ort_gpu_env"]["runtime"] != lean
    assert "nvidia-cudnn-cu13" in world.installed
    assert world.run("--without", "cudnn").outcome == GPU_OK
    assert "nvidia-cudnn-cu13" not in world.installed


def test_a_gpu_build_that_cannot_run_on_cpu_does_not_stay(world):
    world.refresh(fault="import")
    assert world.run("--profile", "gpu").outcome == ("cpu", "cpu", "smoke_failed")


def test_pip_and_uv_can_list_check_and_uninstall_what_we_install(world):
    empty = world.snapshot()
    world.run()
    names = list(world.installed)
    assert "imprint" not in world.pip("freeze")
    world.pip("check")
    assert world.text(command=[str(next(world.venv.glob("*/onnxruntime_test*")))]).code == 0
    uv = [sys.executable, "-m", "uv", "--no-cache", "pip"]
    assert world.text("check", "--python", world.python, command=uv).code == 0
    assert world.text("uninstall", "--python", world.python, *names[::2], command=uv).code == 0
    world.pip("uninstall", "-y", *names[1::2])
    left = [path for path, content in world.snapshot().items() if content and path not in empty]
    assert [path for path in left if "imprint_" not in path] in ([], [".lock"])
