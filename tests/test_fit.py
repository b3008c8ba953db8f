"""A file is reused only if it fits: this interpreter's tags, and an owner and mode that suit this environment."""

import json
import os
import re
import sys

import pytest

from .kit import wheels
from .kit.world import ENGINES, GPU_OK, ON_CPU, ON_GPU, TOOL, posix_only, with_mounts

pytestmark = posix_only

HERE = f"cp{sys.version_info.major}{sys.version_info.minor}"
needs_root = pytest.mark.skipif(os.name == "nt" or os.geteuid() != 0, reason="needs root")


@pytest.mark.parametrize("placement", ["overlay", "in-place"])
@pytest.mark.parametrize("other", ["cp399-cp399-any", f"{HERE}-{HERE}t-any", f"{HERE}-{HERE}-linux_s390x"])
@pytest.mark.sampled(3)
def test_a_runtime_for_another_interpreter_is_not_reused(world, placement, other):
    """It stands in for an environment that was made again around its `.imprint`: a test has only one Python."""
    theirs = wheels.runtime(world.files, fault="import", tag=other)
    world.lock("gpu", world.gpu, theirs, *world.nvidia)
    world.run("--placement", placement)
    [folder] = (world.venv / ".imprint/overlays").iterdir()
    world.pip("uninstall", "-y", "onnxruntime-gpu")
    wheels.put_in_place_of(theirs, folder)
    run = world.run("--offline", "--retry-gpu")
    assert run.outcome == GPU_OK
    assert world.gets() == ON_GPU
    assert not folder.exists()


def test_a_program_of_another_python_does_not_get_the_overlay(world):
    world.run("--placement", "overlay")
    pointer = world.venv / ".imprint/runtime.json"
    pointer.write_text(json.dumps(json.loads(pointer.read_text()) | {"python": "3.99"}))
    assert world.gets() == ON_CPU


def test_a_program_that_may_not_read_the_overlay_gets_the_cpu_build(world):
    world.run("--placement", "overlay")
    (world.overlay / "onnxruntime/__init__.py").chmod(0)
    without_roots_rights = with_mounts(command=["unshare", "--user", world.python])
    run = world.text("-c", "import onnxruntime; print(onnxruntime.GPU)", command=without_roots_rights)
    assert run.out == "False\n"
    assert "The GPU is off" in run.err


def change_all(folder, change):
    for path in (folder, *folder.rglob("*")):
        if not path.is_symlink():
            change(path)


def modes_and_owners(folder):
    files = [path for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc"]
    return {(path.stat().st_mode & 0o666, path.stat().st_uid) for path in files}


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        (lambda path: path.chmod(path.stat().st_mode & 0o700), "cannot be read by all"),
        (lambda path: path.chmod(path.stat().st_mode | 0o022), "can be changed by other users"),
        pytest.param(lambda path: os.chown(path, 1234, 1234), "belongs to another user", marks=needs_root),
    ],
    ids=["go-rwx", "go+w", "chown"],
)
@pytest.mark.sampled(3)
def test_a_change_to_one_environment_is_repaired_in_the_other_and_reaches_no_new_one(world, change, fault):
    tool = ["sh", "-c", 'umask 022; exec "$@"', "sh", *TOOL]
    change_all(world.venv, lambda path: path.chmod(path.stat().st_mode & 0o755 | 0o055))
    world.run("--placement", "overlay", command=tool)
    world.run("--placement", "overlay", "--venv", "changed", command=tool)
    assert world.run(command=tool)["changed"] is False
    [changed] = (world.folder / "changed/.imprint/overlays").iterdir()
    change_all(world.folder / "changed", change)
    as_changed = modes_and_owners(changed)

    status = world.run("status")
    assert status["device"] is None
    assert fault in status.warnings
    assert world.run("--offline", "--placement", "overlay", "--venv", "new", command=tool).outcome == GPU_OK
    run = world.run("--offline", command=tool)
    assert run.outcome == GPU_OK
    assert re.search(f"Repaired nvidia-cudnn-cu13: [^ ]+ {fault}", run.warnings)
    for overlays in (world.venv / ".imprint/overlays", world.folder / "new/.imprint/overlays"):
        assert modes_and_owners(overlays) == {(0o644, os.geteuid())}
    assert (world.overlay / ENGINES).stat().st_nlink == 3
    assert world.run("--offline", "--venv", "changed", command=tool)["changed"] is False
    assert modes_and_owners(changed) == as_changed


@needs_root
def test_a_file_that_its_new_owner_has_changed_is_not_taken_from_the_cache(world):
    world.run("--placement", "overlay")
    engines = world.overlay / ENGINES
    before = engines.stat()
    os.chown(engines, 1234, 1234)
    engines.write_bytes(bytes(before.st_size))
    os.utime(engines, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert world.run("--offline", "--no-smoke").code == 0
    assert world.gets() == ON_GPU


@needs_root
def test_an_environment_that_only_another_group_may_read_is_not_repaired_for_ever(world):
    (world.venv / ".imprint/overlays").mkdir(parents=True)
    change_all(world.venv, lambda path: (os.chown(path, 0, 1234), path.chmod(path.stat().st_mode & 0o750)))
    tool = ["sh", "-c", 'umask 027; exec "$@"', "sh", *TOOL]
    world.run("--placement", "overlay", command=tool)
    assert world.run(command=tool)["changed"] is False


@pytest.mark.parametrize("umask", ["002", "077", "000"])
@pytest.mark.parametrize("placement", ["overlay", "in-place"])
@pytest.mark.sampled(3)
def test_no_umask_makes_an_overlay_or_a_spare_that_needs_repair(world, umask, placement):
    (world.venv / ".imprint/overlays").mkdir(0o755, parents=True)
    tool = ["sh", "-c", f'umask {umask}; exec "$@"', "sh", *TOOL]
    assert world.run("--placement", placement, command=tool).outcome == GPU_OK
    overlays = list(world.venv.glob(".imprint/overlays/*"))
    assert world.run(command=tool)["warnings"] == []
    assert list(world.venv.glob(".imprint/overlays/*")) == overlays
