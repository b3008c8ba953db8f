"""Each of `doctor`'s findings, on an environment that is really broken in that way."""

import getpass
import os
import re
import shlex
import shutil
import socket
import sys
from pathlib import Path

import pytest

from .kit import wheels
from .kit.world import GTX, TOOL, linux_only, posix_only, snapshot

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
    (world.venv / ".imprint/swap-1").mkdir()
    (world.venv / ".imprint/swap-1/journal.json").write_text('{"schema": 1, "swaps": []}')


def container(world):
    world.no_driver()
    world.env |= {"container": "podman", "NVIDIA_VISIBLE_DEVICES": "all"}


def smi_says(text):
    return lambda world: (world.no_driver(), world.set_driver(says=text))


BROKEN = [
    ("no_driver", lambda world: world.no_driver()),
    ("driver_mismatch", smi_says("Failed to initialize NVML: Driver/library version mismatch")),
    ("driver_unavailable", smi_says("Failed to initialize NVML: Insufficient Permissions")),
    ("container_without_gpu", container),
    ("driver_too_old", lambda world: world.set_driver("12.8", "570.1")),
    ("gpu_too_old", lambda world: world.set_driver(gpus=[GTX])),
    ("gpu_hidden", lambda world: world.env.update(CUDA_VISIBLE_DEVICES="-1")),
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
    ("defect_wrong_results", lambda world: world.add(wheels.runtime(world.files, version="1.27.0"))),
    pytest.param("system_library_masks_wheel", mask, marks=linux_only),
    pytest.param("system_library_missing", break_libz, marks=linux_only),
]


# What only the machine's keeper can mend, what is only a stand-in's fault, and what no command mends.
NO_COMMAND = "driver|container|gpu_|no_kernel|average_pool|defect_|system_library"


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


def follow(world, fix):
    program, *arguments = shlex.split(
        re.search("`(.+?)`", fix)[1].replace("~/", f"{Path.home()}/"), posix=os.name != "nt"
    )
    command = {"imprint-setup": TOOL, "uv": [sys.executable, "-m", "uv", "--no-cache"]}[program]
    run = world.text(*arguments, command=command, UV_DEFAULT_INDEX=world.server.url)
    assert run.code == 0, run.err


@posix_only
def test_the_advice_names_the_environment_and_its_own_tool_and_no_lock(world):
    world.ship()
    world.env |= {"USER": "nobody-in-particular", "LOGNAME": "nobody-in-particular"}  # or the path would be censored
    world.venv = world.venv.rename(world.folder / "elsewhere")
    world.add(*world.common, world.gpu)
    finding = world.run("doctor", "--python", world.python)["findings"][0]
    assert (finding["code"], "lock" in finding["fix"]) == ("library_missing", False)
    follow(world, finding["fix"])
    assert world.run("doctor", "--python", world.python).findings == []

    next(world.site.glob("protobuf-*/INSTALLER")).write_text("uv")
    zero(world.site / "protobuf_module.py")
    follow(world, world.run("doctor", "--python", world.python)["findings"][0]["fix"])
    assert world.run("doctor", "--python", world.python).findings == []


def test_an_old_cudnn_is_named_by_its_major(world):
    old = wheels.wheel(world.files, "nvidia-cudnn-cu12", "8.9.7", {"nvidia/cudnn/lib/libcudnn.so.8": ""})
    world.add(
        *world.common, wheels.runtime(world.files, version="1.19.0", cuda=12), *wheels.nvidia(world.files, 12)[:-1], old
    )
    finding = world.run("doctor")["findings"][0]
    assert (finding["code"], "needs cuDNN 9" in finding["message"]) == ("cudnn_major_mismatch", True)


def test_a_healthy_gpu_environment_fits_one_screen(world):
    world.run()
    assert world.run("doctor").findings == []
    run = world.text("doctor")
    assert (run.code, len(run.out.splitlines()) < 24) == (0, True)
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


def test_only_the_advisories_for_this_gpu_are_shown(world):
    world.lock("gpu", world.gpu, *world.nvidia[:-1], cudnn(world, "9.17.1.4"))
    world.run()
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
    world.run("--venv", world.venv)
    for arguments in (["--json"], []):
        run = world.text("doctor", "--venv", world.venv, *arguments, STAND_IN_FAULT="777")
        assert "CUDA failure 777" in run.out
        assert not any(secret in run.out + run.err for secret in (f"/{user}", host, "node7"))
