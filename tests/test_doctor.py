"""Each of `doctor`'s findings, on an environment that is really broken in that way."""

import getpass
import os
import re
import shutil
import socket
from pathlib import Path

import pytest
import uv

from .kit import wheels
from .kit.advice import follow
from .kit.world import GPU_OK, GTX, ON_GPU, linux_only, posix_only, snapshot

CUDNN = "nvidia/cudnn/lib/libcudnn_engines_precompiled.so.9"


def cuda_12_build(world):
    world.add(wheels.runtime(world.files, version="1.26.0", cuda=12))


def zero(path):
    path.write_bytes(bytes(path.stat().st_size))


def mask(world):
    (world.bin / "libcudnn.so.9").write_text("the system's")
    world.env["LD_LIBRARY_PATH"] = str(world.bin)


def break_libz(world):
    """For the target alone: our own Python may need it to start."""
    (world.bin / "libz.so.1").write_text("not a library")
    python = world.venv / "bin/python"
    script = f'#!/bin/bash\nLD_LIBRARY_PATH="{world.bin}" exec -a "$0" "{python.resolve()}" "$@"\n'
    python.unlink()
    python.write_text(script)
    python.chmod(0o755)
    if world.program("import ctypes; ctypes.CDLL('libz.so.1')").code == 0:
        pytest.skip("this Python brings a libz of its own, as conda's does")


def cut_short(world):
    (world.venv / ".imprint/swap-000001").mkdir()
    (world.venv / ".imprint/swap-000001/journal.json").write_text('{"schema": 1, "swaps": []}')


def container(world):
    world.no_driver()
    world.env |= {"container": "podman", "NVIDIA_VISIBLE_DEVICES": "all"}


def mig_without_an_instance(world):
    """Until `nvidia-smi -mig 0`."""
    header = world.bin / "header"
    shutil.copy(header, world.bin / "without-mig")
    header.write_text(header.read_text() + "|        |     Enabled |\n|  No MIG devices found    |\n")
    others = (world.bin / "nvidia-smi").read_text().partition("\n")[2]
    world.set_smi(f'if [ "$*" = "-mig 0" ]; then exec cp "${{0%/*}}/without-mig" "${{0%/*}}/header"; fi\n{others}')


BROKEN = [
    ("container_without_gpu", container),
    ("gpu_too_old", lambda world: world.set_driver(gpus=[GTX])),
    ("cpu_build_shadows_gpu", lambda world: world.add(world.cpu)),
    ("builds_clash", lambda world: world.add(world.cpu) or world.add(world.gpu)),
    ("hollow_package", lambda world: world.add(world.cpu) or world.pip("uninstall", "-y", "onnxruntime")),
    ("runtime_missing", lambda world: world.pip("uninstall", "-y", "onnxruntime-gpu")),
    ("nvidia_wheels_clash", lambda world: world.add(wheels.nvidia(world.files, 12)[-1])),
    ("files_damaged", lambda world: zero(world.site / CUDNN)),
    ("cuda_major_mismatch", cuda_12_build),
    ("no_autoload", lambda world: (world.site / "imprint_autoload.py").unlink()),
    ("swap_unfinished", cut_short),
    ("no_kernel", lambda world: world.env.update(STAND_IN_FAULT="209")),
    ("average_pool_defect", lambda world: world.env.update(STAND_IN_FAULT="pool")),
    pytest.param("no_mig_instance", mig_without_an_instance, marks=posix_only),
    pytest.param("system_library_masks_wheel", mask, marks=linux_only),
    pytest.param("system_library_missing", break_libz, marks=linux_only),
]


# What only the machine's keeper can mend, what is only a stand-in's fault, and what no command mends.
NO_COMMAND = "driver|container|gpu_|no_kernel|average_pool|system_library"


@pytest.mark.parametrize(("code", "damage"), BROKEN)
def test_the_root_cause_comes_once_nothing_changes_and_the_advice_works(world, code, damage):
    world.run()
    damage(world)
    before = {path: path.lstat().st_mtime_ns for path in world.venv.rglob("*")}
    run = world.run("doctor")
    assert run.findings[0] == code
    errors = {each["code"] for each in run["findings"] if each["severity"] == "error"}
    assert errors <= {code, "defect_wrong_results"}  # which an old build has, whatever else is wrong
    assert run.code == (run["findings"][0]["severity"] == "error")
    assert all(finding["message"] and finding["fix"] for finding in run["findings"])
    assert {path: path.lstat().st_mtime_ns for path in world.venv.rglob("*")} == before
    if not re.search(NO_COMMAND, code):
        follow(world, run["findings"][0]["fix"])
        assert world.run("doctor").findings == []


@pytest.fixture
def stranger(world):
    """A world whose user and host are in no path, so that `doctor` censors no command, and with no uv on PATH."""
    world.env |= {"USER": "nobody-in-particular", "LOGNAME": "nobody-in-particular"}
    folders = world.env["PATH"].split(os.pathsep)
    world.env["PATH"] = os.pathsep.join(folder for folder in folders if not shutil.which("uv", path=folder))
    return world


@posix_only
def test_the_advice_names_the_environment_and_its_own_tool_and_no_lock(stranger):
    world = stranger
    world.ship()
    world.venv = world.venv.rename(world.folder / "elsewhere")
    world.add(*world.common, world.gpu)
    finding = world.run("doctor", "--python", world.python)["findings"][0]
    assert (finding["code"], "lock" in finding["fix"]) == ("library_missing", False)
    follow(world, finding["fix"])
    assert world.run("doctor", "--python", world.python).findings == []

    next(world.site.glob("protobuf-*/INSTALLER")).write_text("uv")
    (world.bin / "uv").symlink_to(uv.find_uv_bin())
    zero(world.site / "protobuf_module.py")
    fix = world.run("doctor", "--python", world.python)["findings"][0]["fix"]
    assert "`uv " in fix
    follow(world, fix)
    assert world.run("doctor", "--python", world.python).findings == []


@posix_only
@pytest.mark.parametrize("is_required", [False, True])
def test_a_vendors_build_that_was_overwritten_comes_back_in_an_environment_without_pip(stranger, is_required):
    world = stranger
    app = wheels.wheel(world.files, "app", "1", requires=["onnxruntime"] if is_required else [])
    world.add(*world.common, app, wheels.runtime(world.files, "onnxruntime-openvino"))
    world.add(world.cpu)
    diagnosis = world.run("doctor")
    assert diagnosis.findings == ["builds_clash"]
    assert diagnosis["attempts"] == []
    fix = world.run()["error"]["fix"]
    assert fix == diagnosis["findings"][0]["fix"].replace("~/", f"{Path.home()}/")

    follow(world, fix)
    assert "openvino" in (world.site / "onnxruntime/capi/libonnxruntime.so").read_text()
    assert ("onnxruntime" in world.installed) == is_required
    assert world.run("doctor").findings == []


@linux_only
def test_the_drivers_library_off_the_path_is_found_beside_the_real_nvidia_smi(stranger):
    world = stranger
    world.no_driver()
    world.set_driver()
    world.fallbacks()
    world.env["STAND_IN_FAULT"] = "libcuda.so.1"
    driver = world.folder / "driver"
    shutil.copytree(world.bin, driver / "bin")
    world.remove_smi()
    (world.bin / "nvidia-smi").symlink_to(driver / "bin/nvidia-smi")
    for folder, content in (("lib64", b"for another CPU"), ("lib", wheels.shared_library("libcuda.so.1"))):
        (driver / folder).mkdir()
        (driver / folder / "libcuda.so.1").write_bytes(content)

    finding = world.run("doctor")["findings"][1]  # after `runtime_missing`
    assert "driver/lib," in finding["message"]
    for reason in (world.run()["reason"], world.run("status")["reason"]):
        assert "driver/lib," in reason["message"]
        assert "--fallback" not in reason["fix"]

    follow(world, reason["fix"])
    assert world.gets() == ON_GPU


@posix_only
def test_a_test_that_sees_no_gpu_names_mig(world):
    mig_without_an_instance(world)
    reason = world.run("--profile", "gpu", STAND_IN_FAULT="100")["reason"]
    assert "MIG" in reason["message"]
    assert "CUDA_VISIBLE_DEVICES" not in reason["fix"]


@posix_only
def test_no_run_is_predicted_on_an_externally_managed_python(world):
    pretend = f"sys.base_prefix = sys.prefix; p = sysconfig.get_paths(); p['stdlib'] = {str(world.bin)!a}"
    (world.site / "pretend.pth").write_text(f"import sys, sysconfig; {pretend}; sysconfig.get_paths = p.copy\n")
    (world.bin / "EXTERNALLY-MANAGED").touch()
    world.venv = world.venv.rename(world.folder / "system")
    diagnosis = world.run("doctor", "--python", world.python)
    assert diagnosis["attempts"] == []
    assert diagnosis.findings == ["runtime_missing", "externally_managed"]
    follow(world, diagnosis["findings"][1]["fix"])
    assert world.run("status").outcome == GPU_OK


def test_a_defect_that_is_known_and_seen_is_named_once_with_a_fix_that_exists(world):
    runtime = wheels.runtime(world.files, version="1.26.0", cuda=12, fault="pool")
    world.add(*world.common, runtime, *wheels.nvidia(world.files, 12))
    world.set_driver("12.8", "570.1", ["GPU-1, NVIDIA GeForce RTX 5090, 12.0"])
    [warning] = [warning for warning in world.run()["warnings"] if "AveragePool" in warning]
    assert "No release for CUDA 12" in warning
    diagnosis = world.run("doctor")
    assert diagnosis.findings == ["defect_wrong_results", "defect_memory"]
    for finding in diagnosis["findings"][:2]:
        assert "No release for CUDA 12" in finding["fix"]


def test_an_old_cudnn_is_named_by_its_major(world):
    old = wheels.wheel(world.files, "nvidia-cudnn-cu12", "8.9.7", {"nvidia/cudnn/lib/libcudnn.so.8": ""})
    world.add(
        *world.common, wheels.runtime(world.files, version="1.19.0", cuda=12), *wheels.nvidia(world.files, 12)[:-1], old
    )
    finding = world.run("doctor")["findings"][0]
    assert (finding["code"], "needs cuDNN 9" in finding["message"]) == ("cudnn_major_mismatch", True)


def test_a_healthy_gpu_environment_fits_one_screen(world):
    world.run()
    run = world.text("doctor")
    assert (run.code, len(run.out.splitlines()) < 24) == (0, True)
    assert "0 errors, 0 warnings" in run.out
    assert "Ada Lovelace 8.9" in run.out


def test_a_healthy_cpu_machine_that_we_never_touched_has_no_errors(world):
    world.add(*world.common, world.cpu)
    assert world.run("doctor").findings == ["gpu_unused"]
    world.no_driver()
    before = snapshot(world.folder)
    run = world.run("doctor", IMPRINT_LOCKS="nowhere")
    assert (run.code, run.findings, run["checks"]) == (0, [], {"cpu": "passed"})
    assert (snapshot(world.folder), (world.venv / ".imprint").exists()) == (before, False)
    shutil.rmtree(world.venv)
    assert (world.run("doctor", "--venv", ".venv").findings, world.venv.exists()) == (["no_environment"], False)


@posix_only
@pytest.mark.parametrize("whose", ["ours", "theirs"])
def test_a_gpu_build_without_a_driver_is_told_as_that_and_not_as_a_failed_check(stranger, whose):
    world = stranger
    world.no_driver()
    world.env["STAND_IN_FAULT"] = "libcuda.so.1"
    if whose == "theirs":
        world.ship()
        world.add(*world.common, world.gpu, *world.nvidia)
    world.run("--profile", "gpu", "--no-smoke")
    world.run("--profile", "auto")
    run = world.run("doctor")
    assert (run.code, run.findings, run["checks"]) == (1, ["no_driver"], {"cpu": "passed"})
    assert "only on the CPU" in run["findings"][0]["message"]
    assert "install its driver" in run["findings"][0]["fix"]
    follow(world, run["findings"][0]["fix"])
    run = world.run("doctor")
    assert (run.code, run.findings) == (0, [])


def test_a_damaged_record_that_programs_go_by_is_named(world):
    world.run()
    for name, content, code in [
        ("tuned.json", "{", "tuning_lapsed"),
        ("tuned.json", '{"schema": 1, "models": [{"model": 7}]}', "tuning_lapsed"),
        ("gpu_state.json", "{", "profile_invalid"),
    ]:
        path = world.venv / ".imprint" / name
        path.write_text(content)
        run = world.run("doctor")
        assert run.findings == [code]
        assert name in run["findings"][0]["message"]
        path.unlink()


def test_only_the_advisories_for_this_gpu_are_shown(world):
    world.lock("gpu", world.gpu, *world.nvidia[:-1], cudnn(world, "9.17.1.4"))
    world.run("--no-smoke")
    assert world.run("doctor").findings == []
    world.set_driver(gpus=["GPU-1, Tesla T4, 7.5"])
    assert world.run("doctor").findings == ["defect_speed"]


def cudnn(world, version):
    files = {CUDNN: "good", "nvidia/cudnn/lib/libcudnn.so.9": wheels.shared_library("libcudnn.so.9")}
    return wheels.wheel(world.files, "nvidia-cudnn-cu13", version, files)


@posix_only
def test_the_output_is_safe_to_paste(world):
    user, host = getpass.getuser(), socket.gethostname()
    world.venv = world.folder / user / host
    world.run("--venv", world.venv, "--no-smoke")
    for arguments in (["--json"], []):
        run = world.text("doctor", "--venv", world.venv, *arguments, STAND_IN_FAULT="777")
        assert "CUDA failure 777" in run.out
        assert not any(secret in run.out + run.err for secret in (f"/{user}", host, "node7"))
