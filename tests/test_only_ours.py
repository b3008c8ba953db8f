"""We delete only what we can show that we wrote. A name or a place is no proof."""

import json
import shutil
import subprocess
import sys
import venv

import pytest

from .kit import wheels
from .kit.world import (
    ENGINES,
    GPU_OK,
    ON_CPU,
    ON_GPU,
    TOOL,
    finish,
    let_the_clock_tick,
    linux_only,
    posix_only,
    read_only,
    wait_for,
    with_mounts,
)

pytestmark = posix_only

OVERLAY = ["--placement", "overlay"]


def plant(folder, *names):
    """The user's own files. Returns a check that they are all still there."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f'["{name}"]')

    def assert_kept():
        for name in names:
            assert (folder / name).read_text() == f'["{name}"]'

    return assert_kept


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize("link", [".imprint", ".imprint/overlays"])
def test_the_users_files_behind_a_link_outlive_every_command(world, link):
    disk = world.folder / "disk"
    names = ["notes.txt", "holder", "photos/a.jpg", "20240101/in-use", "20240101/onnxruntime/__init__.py"]
    names += [
        "swap-abc123/1/notes",
        "swap-trades/journal.json",
        "overlays/deadbeef/in-use",
        "locks-0123456789ab/cpu.lock.txt",
    ]
    assert_kept = plant(disk, *names)
    (disk / "20240102").mkdir()
    (world.venv / link).parent.mkdir(exist_ok=True)
    (world.venv / link).symlink_to(disk)
    assert world.run(*OVERLAY).outcome == GPU_OK
    first = world.overlay
    world.refresh()
    assert world.run().outcome == GPU_OK
    assert not first.exists()
    assert world.run("clean").code == 0
    assert world.run("uninstall").code == 0
    assert_kept()
    assert files_in(disk) == sorted(names)
    assert (disk / "20240102").is_dir()
    assert (world.venv / link).is_symlink()
    assert world.gets() == ON_CPU
    assert world.run("uninstall")["removed"] == []


@linux_only
@pytest.mark.parametrize("link", [".imprint/overlays", ".imprint"])
@pytest.mark.sampled(2)
def test_a_link_to_another_file_system_works(world, link):
    (world.folder / "disk").mkdir()
    (world.venv / link).parent.mkdir(exist_ok=True)
    (world.venv / link).symlink_to(world.folder / "disk")
    script = '"$@" --placement overlay --require-gpu && "$@" --placement in-place --require-gpu && "$@" uninstall'
    command = ["sh", "-c", f"{script} && echo left: && ls -A disk", "sh", *TOOL]
    run = world.text(command=with_mounts(["-t", "tmpfs", "none", "disk"], command=command))
    assert run.code == 0, run.err
    assert run.out.endswith("left:\n")


def test_environments_that_link_to_one_folder_keep_each_others_overlays(world):
    (world.folder / "disk").mkdir()
    (world.venv / ".imprint").mkdir()
    (world.venv / ".imprint/overlays").symlink_to(world.folder / "disk")
    world.run(*OVERLAY)
    shutil.copytree(world.venv, world.folder / "copy", symlinks=True)
    assert world.run("--venv", "copy").outcome == GPU_OK
    assert world.run("uninstall", "--venv", "copy").code == 0
    assert list((world.folder / "disk").iterdir()) == [world.overlay.resolve()]
    assert world.gets() == ON_GPU


@pytest.mark.parametrize("is_of_an_earlier_release", [True, False])
@pytest.mark.sampled(2)
def test_a_moved_environment_keeps_its_overlay_from_the_one_that_takes_its_place(world, is_of_an_earlier_release):
    def set_up_with_a_link():
        (world.venv / ".imprint").mkdir()
        (world.venv / ".imprint/overlays").symlink_to(world.folder / "disk")
        assert world.run(*OVERLAY).outcome == GPU_OK

    (world.folder / "disk").mkdir()
    set_up_with_a_link()
    if is_of_an_earlier_release:
        (world.overlay / "in-use").write_text("")
    moved = world.venv.rename(world.folder / "moved")
    venv.create(world.venv, symlinks=True)
    set_up_with_a_link()
    assert world.run("status", "--venv", moved).outcome == GPU_OK
    world.run("uninstall")
    world.venv = moved
    assert world.gets() == ON_GPU
    world.run("uninstall", "--venv", moved)
    assert list((world.folder / "disk").iterdir()) == []


@linux_only
@pytest.mark.parametrize("stuck", ["onnxruntime/__pycache__", "onnxruntime/capi"])
def test_a_file_that_cannot_be_deleted_does_not_keep_the_others(world, stuck):
    world.run(*OVERLAY)
    overlay = world.overlay
    world.gets()
    run = world.run("uninstall", command=read_only(overlay / stuck))
    assert not (overlay / "nvidia").exists()
    assert ("Cannot delete" in run.warnings) == stuck.endswith("capi")
    assert "running program" not in run.warnings


def test_what_the_user_put_into_an_overlay_or_linked_from_it_stays(world):
    world.run(*OVERLAY)
    first = world.overlay
    assert_kept = plant(first, "onnxruntime/capi/my_operator.so")
    moved = shutil.move(first / "nvidia", world.folder / "moved")
    (first / "nvidia").symlink_to(moved)
    run = world.run("uninstall")
    assert_kept()
    assert "my_operator.so" in run.warnings
    assert (moved / ENGINES.removeprefix("nvidia/")).exists()
    assert files_in(world.venv / ".imprint") == [f"overlays/{first.name}/onnxruntime/capi/my_operator.so"]


@pytest.mark.parametrize("has_record", [False, True])
@pytest.mark.sampled(2)
def test_the_users_files_in_the_runtimes_folder_outlive_a_swap(world, has_record):
    world.run()
    names = ["mine.py", "capi/libonnxruntime_providers_mine.so", "capi/libonnxruntime.so.patched"]
    assert_kept = plant(world.site / "onnxruntime", *names)
    in_the_way = world.site / "onnxruntime/capi/libonnxruntime_providers_cuda.so"
    in_the_way.write_text("unlisted")
    if not has_record:
        next(world.site.glob("onnxruntime*/RECORD")).unlink()
    run = world.run("--profile", "cpu")
    assert_kept()
    assert not in_the_way.exists()
    [aside] = in_the_way.parent.glob("*.old")
    assert aside.read_text() == "unlisted"
    assert aside.name in run.warnings
    assert world.gets() == ON_CPU


@pytest.mark.parametrize("link", [".venv/.imprint", ".venv/.imprint/overlays", "cache"])
def test_a_link_to_a_disk_that_is_not_mounted_is_named(world, link):
    (world.folder / link).parent.mkdir(exist_ok=True)
    (world.folder / link).symlink_to(world.folder / "disk")
    assert f"is a link to {world.folder / 'disk'}, which is missing" in world.run(*OVERLAY)["error"]["message"]


def test_a_data_folder_inside_stays(world):
    data = world.venv / ".imprint/data"
    world.run("--data-dir", data, "--profile", "auto")
    assert_kept = plant(data, "application.db")
    before = files_in(data)
    assert f"The data folder {data} stays" in world.run("uninstall").warnings
    assert_kept()
    assert files_in(world.venv / ".imprint") == [f"data/{name}" for name in before]


def test_records_that_are_unreadable_or_hold_an_applications_keys_stay(world):
    world.run("--profile", "auto")
    world.state_file.write_text(json.dumps(world.state | {"theme": "dark"}))
    (world.venv / ".imprint/models.json").write_text("{")
    run = world.run("uninstall")
    assert files_in(world.venv / ".imprint") == ["gpu_state.json", "models.json"]
    assert "gpu_state.json, models.json" in run.warnings


def test_clean_keeps_every_overlay_while_the_pointer_is_in_doubt(world):
    world.run(*OVERLAY)
    overlay, path = world.overlay, world.venv / ".imprint/runtime.json"
    right = json.loads(path.read_text())
    for text in [json.dumps(right | {"overlay": None}), None]:
        path.write_text(text) if text else path.unlink()
        run = world.run("clean")
        assert run["removed"] == [], text
        assert "all of them stay" in run.warnings
    assert world.run("--offline").outcome == GPU_OK
    assert world.overlay == overlay


def test_clean_leaves_the_users_files_in_the_cache(world):
    world.run(*OVERLAY)
    world.run("uninstall")
    cache, named = world.folder / "cache", "a" * 64
    entry, wheel = next(cache.glob("unpacked-v1/*")).name, next(cache.glob("wheels-v1/*/*.whl")).parent.name
    names = ["wheels-v1/mine/a.whl", f"wheels-v1/{named}/a.whl", "wheels-v1/film.part", f"wheels-v1/{wheel}/notes"]
    names += ["unpacked-v1/mine/a", f"unpacked-v1/{named}/files/a", "unpacked-v1/scratch-00000000/a"]
    names += ["runs-v1/mine.json", f"runs-v1/{named}.json", f"unpacked-v1/{entry}/files/notes"]
    assert_kept = plant(cache, *names)
    assert world.run("clean")["cache_bytes"] > 0
    assert_kept()
    assert [name for name in files_in(cache) if not name.endswith(".lock")] == sorted(names)


def test_clean_leaves_the_cache_to_a_run_that_uses_it_until_that_run_is_killed(world):
    world.server.faults["nvidia_cudnn"] = ["stall"]
    install = world.start(*OVERLAY, PIP_TIMEOUT=600)
    wait_for(lambda: world.server.stalled.is_set() and list(world.folder.glob("cache/unpacked-v1/*/wheel.json")))
    run = world.run("clean", "--venv", "another")
    install.kill()
    finish(install)
    assert run["cache_bytes"] == 0
    assert "Another run is using the cache" in run.warnings
    assert world.run("clean")["cache_bytes"] > 0
    assert list(world.folder.glob("cache/unpacked-v1/*")) == []


def test_uninstall_leaves_the_libraries_that_pytorch_needs(world):
    world.run("--placement", "in-place")
    world.add(wheels.wheel(world.files, "torch", "2.10", requires=["nvidia-cudnn-cu13"]))
    assert world.run("uninstall").code == 0
    assert [name for name in sorted(world.installed) if "nvidia" in name] == ["nvidia-cublas", "nvidia-cudnn-cu13"]
    assert (world.site / ENGINES).exists()


def test_uninstall_leaves_a_library_that_the_user_installed(world):
    world.add(world.nvidia[0])
    before = [name for name in world.installed if "nvidia" in name]
    world.run("--placement", "in-place")
    assert world.run("uninstall").code == 0
    assert [name for name in world.installed if "nvidia" in name] == before


def test_uninstall_leaves_an_overlay_to_the_program_that_uses_it(world):
    world.run(*OVERLAY)
    overlay = world.overlay
    command = [world.python, "-uc", "import onnxruntime; print(); input()"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as program:
        program.stdout.readline()
        before = files_in(overlay)
        assert "A running program still uses" in world.run("uninstall").warnings
        assert files_in(overlay) == before
        program.communicate(b"\n")
    assert world.run("uninstall").code == 0
    assert not (world.venv / ".imprint").exists()


@pytest.mark.parametrize(("placement", "build"), [("overlay", "onnxruntime"), ("in-place", "onnxruntime-gpu")])
def test_uninstall_needs_no_wheel_once_the_user_has_removed_the_runtime(world, placement, build):
    world.run("--placement", placement)
    arguments = ["uninstall", "--offline", "--cache-dir", "empty"]
    if placement == "in-place":
        assert world.run(*arguments).error == "wheel_missing"
        assert world.gets() == ON_GPU
    world.pip("uninstall", "-y", build)
    planned, run = world.run(*arguments, "--dry-run"), world.run(*arguments)
    assert run.code == 0, run.err
    assert planned.json | {"dry_run": False} == run.json
    assert run["onnxruntime"] is None
    assert sorted(world.installed) == ["numpy", "protobuf"]
    assert [path.name for path in world.venv.rglob("*imprint_*")] == []
    assert not (world.venv / ".imprint").exists()


def test_a_program_that_started_before_uninstall_imports_the_cpu_build_in_silence(world):
    world.run(*OVERLAY)
    command = [world.python, "-uc", "print(); input(); import onnxruntime; print(onnxruntime.GPU)"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as program:
        program.stdout.readline()
        world.run("uninstall")
        out, err = program.communicate(b"\n")
    assert out == b"False\n"
    assert b"imprint" not in err


KILLED_WITH_ONE_RECORD_OUT = """
import os, sys
from setup_tool.cli.main import main
def kill(event, arguments):
    if event == "os.rename" and "site-packages" in str(arguments[0]) and str(arguments[0]).endswith("METADATA"):
        os._exit(9)
sys.addaudithook(kill)
main()
"""


def test_a_package_that_was_installed_anew_after_a_kill_leaves_no_empty_dist_info(world):
    world.run("--placement", "in-place")
    world.refresh()
    assert world.text(command=[sys.executable, "-c", KILLED_WITH_ONE_RECORD_OUT]).code == 9
    let_the_clock_tick()
    world.add(world.cpu)
    assert world.run("clean").code == 0
    assert [info.name for info in world.site.glob("*.dist-info") if not (info / "RECORD").exists()] == []
    assert world.run().outcome == GPU_OK
