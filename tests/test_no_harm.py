"""Nothing of the user's is lost, and no verdict is false."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from setup_tool.environment import journal

from .kit import wheels
from .kit.world import ENGINES, GPU_OK, ON_GPU, TOOL, linux_only, posix_only, snapshot, wait_for, with_mounts

KILLED_BEFORE_ITS_RECORDS = """
import os, sys
from setup_tool.cli.main import main
sys.addaudithook(lambda event, a: event == "os.rename" and str(a[1]).endswith("runtime.json") and os._exit(9))
main()
"""


@posix_only
def test_a_link_to_the_users_own_build_goes_and_the_build_stays(world):
    world.add(*world.common, world.cpu)
    own = Path(shutil.move(world.site / "onnxruntime", world.folder / "my build"))
    (world.site / "onnxruntime").symlink_to(own)
    before = snapshot(own)
    assert world.run("--data-dir", world.cpu / "x").code == 1
    assert (world.site / "onnxruntime").is_symlink()
    run = world.run()
    assert (run.outcome, snapshot(own), f"{own}, is untouched" in run.warnings) == (GPU_OK, before, True)


@linux_only
def test_other_file_systems_and_a_linked_nvidia_folder_work_as_with_pip(world):
    for name in ("disk", "big disk"):
        (world.folder / name).mkdir()
    script = f'ln -s "$PWD/big disk" "{world.site}/nvidia" && "$@" && "$@" --profile cpu && "$@" clean'
    script += ' && find "big disk" -mindepth 1'
    mounts = [["-t", "tmpfs", "none", folder] for folder in (world.site, "big disk")]
    run = world.text(command=with_mounts(*mounts, command=["sh", "-c", script, "sh", *TOOL]))
    assert run.code == 0, run.err
    assert "works on the GPU" in run.out
    assert run.out.splitlines()[-1].startswith("Freed")


@posix_only
def test_someone_elses_files_behind_a_link_are_left_alone(world):
    (world.folder / "shared").mkdir()
    (world.site / "nvidia").symlink_to(world.folder / "shared")
    world.add(*wheels.nvidia(world.files, minor=1))
    before = snapshot(world.folder / "shared")
    assert (world.run().error, snapshot(world.folder / "shared")) == ("conflict", before)


def test_recovery_leaves_what_pip_has_installed_since(world):
    world.add(wheels.wheel(world.files, "protobuf", "5.0", {"protobuf_module.py": "5", "only_in_5.py": ""}))
    assert world.text(command=[sys.executable, "-c", KILLED_BEFORE_ITS_RECORDS]).code == 9
    assert "cut short" in world.run("status").warnings
    world.add(wheels.wheel(world.files, "protobuf", "8.0"))
    journal.recover(world.venv / ".imprint")
    assert world.installed == {"protobuf": "8.0"}
    assert ("8.0" in (world.site / "protobuf_module.py").read_text(), (world.site / "only_in_5.py").exists()) == (
        True,
        False,
    )


def test_a_failed_run_keeps_the_records_of_an_emptied_environment(world):
    world.run("--profile", "auto")
    for path in world.venv.glob("[!.]*"):
        path.unlink() if path.is_symlink() or path.is_file() else shutil.rmtree(path)
    before = {path.name: path.read_bytes() for path in (world.venv / ".imprint").glob("*.json")}
    assert world.run("--offline", "--cache-dir", "empty").error == "wheel_missing"
    assert {path.name: path.read_bytes() for path in (world.venv / ".imprint").glob("*.json")} == before


@pytest.mark.skipif(os.name == "nt" or os.geteuid() != 0, reason="needs root")
@pytest.mark.parametrize("placement", ["in-place", "overlay"])
def test_root_with_a_strict_umask_leaves_everything_to_the_owner(world, placement):
    for path in (world.venv, *world.venv.rglob("*")):
        os.lchown(path, 1234, 1234)
    run = world.run("--placement", placement, command=["sh", "-c", 'umask 077; exec "$@"', "sh", *TOOL])
    files = {path: path.lstat() for path in world.venv.rglob("*")}
    assert run.outcome == GPU_OK
    assert [path for path, status in files.items() if status.st_uid != 1234 or status.st_mode & 0o444 != 0o444] == []
    assert all(path.stat().st_uid == 0 for path in (world.folder / "cache").rglob("*"))


def test_a_profile_that_cannot_be_read_stops_the_run_and_names_the_line(world):
    (world.venv / ".imprint").mkdir()
    (world.venv / ".imprint/profile.json").write_text('{"profile": "cpu",\n}')
    run = world.run()
    assert (run.error, "line " in run["error"]["message"], world.installed) == ("profile_invalid", True, {})
    assert "is kept as profile.json.unreadable-1" in world.run("--profile", "cpu").warnings


def zero(path, keep_time=False):
    status = path.stat()
    path.write_bytes(bytes(status.st_size))
    if keep_time:
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_damage_that_keeps_the_size_is_repaired_by_a_plain_run(world):
    world.run()
    zero(world.site / ENGINES)
    assert world.run("status")["device"] is None
    run = world.run("--offline")
    assert (run.outcome, "has the wrong content" in run.warnings, world.gets()) == (GPU_OK, True, ON_GPU)

    zero(world.site / ENGINES, keep_time=True)  # only the failing test leads to it, and that is no verdict
    assert (world.run("--retry-gpu").outcome, world.gets()) == (GPU_OK, ON_GPU)
    assert [verdict["result"] for verdict in world.state["verdicts"]] == ["ok"]


@linux_only
def test_files_are_hashed_once_after_a_restart(world):
    world.run()
    (world.folder / "boot").write_text("another")
    rebooted = with_mounts(["--bind", world.folder / "boot", "/proc/sys/kernel/random/boot_id"])
    zero(world.site / "protobuf_module.py", keep_time=True)
    assert "Repaired protobuf" in world.run(command=rebooted).warnings
    packages = json.loads((world.venv / ".imprint/files.json").read_text())["packages"]
    assert [Path(name).name for name, package in packages.items() if package["boot"]] == ["protobuf-7.0.dist-info"]


@posix_only
def test_a_failure_under_a_memory_limit_or_one_that_does_not_come_again_is_no_verdict(world):
    assert world.run(STAND_IN_FAULT="once", STAND_IN_MARKER=world.folder / "failed").outcome == GPU_OK
    limited = ["sh", "-c", 'ulimit -v 8000000; exec "$@"', "sh", *TOOL]
    run = world.run("--retry-gpu", command=limited, STAND_IN_FAULT="abort")
    assert (run.outcome, world.state["ort_gpu"]) == (("gpu", "cpu", "smoke_inconclusive"), "ok")
    assert "ulimit" in run["reason"]["fix"]


@pytest.mark.parametrize("placement", ["in-place", "overlay"])
@pytest.mark.sampled(2)
def test_no_program_gets_a_runtime_whose_test_has_not_ended(world, placement):
    world.run("--profile", "cpu", "--placement", placement)
    log = world.folder / "log"
    with world.start("--profile", "auto", STAND_IN_FAULT="hang", STAND_IN_LOG=log) as process:
        wait_for(log.exists)
        during = world.gets()
        process.kill()
    assert during == world.gets() == ("1.32.0", "CPU", True)
