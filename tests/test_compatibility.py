"""What a released version stored opens today: offline, whole, and with nothing to download."""

import json
import shutil
import sys

import numpy as np
import pytest

from setup_tool.user_python import graph

from .kit.projects import write_project
from .kit.world import DEFINE_CONVOLVE, GPU_OK, ON_CPU, ON_GPU, PROVEN, RELEASES, checked_out, posix_only, read_only

KILLED_AT_THE_RUNTIME = """
import os, sys
from setup_tool.cli.main import main
runtime = os.path.join("site-packages", "onnxruntime", "capi", "libonnxruntime.so")
sys.addaudithook(lambda event, a: event == "os.rename" and str(a[1]).endswith(runtime) and os._exit(9))
main()
"""
PROVIDERS = "import imprint_runtime; imprint_runtime.preload(); print(imprint_runtime.providers()[0])"


def made_by(*versions):
    return pytest.mark.parametrize("old", versions, indirect=True)


every_release = made_by(*RELEASES)


@pytest.fixture
def old(world, shared, request):
    """Runs a release as `world.run` does this one."""
    release = checked_out(request.param, shared)
    return lambda *arguments, **options: world.run(*arguments, PYTHONPATH=release, **options)


def today(world, *arguments, **options):
    world.server.close()
    run = world.run("--offline", *arguments, **options)
    assert run.code == 0, run.err
    assert run["downloaded_bytes"] == 0
    return run


def has_the_fields_of(earlier, later):
    return all(
        name in later and (value is None or type(later[name]) in (type(value), type(None)))
        for name, value in earlier.items()
    )


@every_release
@pytest.mark.parametrize(
    ("arguments", "fault", "outcome"),
    [
        (["--profile", "cpu"], "", ("cpu", "cpu", "profile_cpu")),
        (["--without", "cufft", "--data-dir", "state"], "", GPU_OK),
        ([], "209", ("cpu", "cpu", "verdict_broken")),
    ],
)
def test_its_environments_and_verdicts(world, old, arguments, fault, outcome):
    before = old(*arguments, STAND_IN_FAULT=fault), old("status")
    packages = {name: version for name, version in world.installed.items() if name != "imprint-runtime"}
    status, run = world.run("status"), today(world, "--cache-dir", "empty")
    assert run.outcome == outcome
    assert not run["smoke_tested"]
    assert status["device"] == outcome[1]
    assert [change["name"] for change in run["changes"]] == ["imprint-runtime"]
    assert world.installed == packages
    assert has_the_fields_of(before[0].json, run.json)
    assert has_the_fields_of(before[1].json, status.json)
    assert world.program(PROVIDERS).out == f"{outcome[1].upper()}ExecutionProvider\n"
    assert today(world)["changed"] is False


@made_by("0.1.0")
def test_its_gpu_environment_becomes_an_overlay_with_nothing_but_its_cpu_wheel(world, old):
    old("--profile", "cpu")
    old("--profile", "auto")
    for path in (world.folder / "cache").rglob("*.whl"):
        if not path.name.startswith("onnxruntime-"):
            path.unlink()
    assert today(world, "--placement", "overlay").outcome == GPU_OK
    assert world.gets() == ON_GPU


@every_release
def test_its_read_only_image_is_proven_and_its_helper_reads_our_verdict(world, old):
    old("--profile", "gpu", "--no-smoke")
    run = today(world, "--profile", "auto", "--data-dir", "state", command=read_only(world.venv))
    assert run.outcome == GPU_OK
    assert not run["changed"]
    assert world.program(PROVIDERS, IMPRINT_DATA_DIR="state").out == "CUDAExecutionProvider\n"


@every_release
def test_its_bundle(world, old):
    old("bundle", "usb", "--no-tool", "--without", "cudnn")
    run = today(world, "--wheelhouse", "usb", "--locks", "usb", "--cache-dir", "empty")
    assert run.outcome == GPU_OK
    assert run["without"] == ["cudnn"]


@every_release
def test_its_interrupted_swap(world, old):
    old("--profile", "cpu")
    before = {path: content for path, content in world.snapshot().items() if "imprint" not in path}
    assert old("--profile", "gpu", command=[sys.executable, "-c", KILLED_AT_THE_RUNTIME]).code == 9
    assert json.loads(next(world.venv.glob(".imprint/swap-*/journal.json")).read_text())["swaps"]
    assert "Undid" in today(world).err
    assert {path: content for path, content in world.snapshot().items() if "imprint" not in path} == before


@made_by("0.2.0", "0.3.0")
def test_its_overlay_is_kept_and_uninstall_takes_its_hook_too(world, old):
    old("--placement", "overlay")
    overlay = world.overlay
    assert world.run("status")["device"] == "cuda"
    run = today(world)
    assert run.outcome == GPU_OK
    assert not run["smoke_tested"]
    assert world.overlay == overlay
    assert world.gets(PROVEN) == ON_GPU
    assert world.run("uninstall", "--offline").code == 0
    assert not list(world.site.glob("imprint_*"))


@made_by("0.2.0", "0.3.0")
def test_its_read_only_image_still_finds_its_saved_model(world, old):
    old("--data-dir", "state")
    x = np.ones((2, 2), np.float32)
    (world.folder / "m.onnx").write_bytes(graph.model("MatMul", {"a": x, "b": x}, x, {}))
    assert old("check", "m.onnx", "--save", STAND_IN_SLOW="CUDAExecutionProvider")["saved"]
    assert today(world, command=read_only(world.venv)).outcome == GPU_OK
    assert world.gets("__import__('imprint_runtime').providers('m.onnx')") == ON_CPU


@made_by("0.2.0", "0.3.0")
def test_its_spare_and_its_saved_model_still_serve(world, old):
    old()
    x = np.ones((2, 2), np.float32)
    (world.folder / "m.onnx").write_bytes(graph.model("MatMul", {"a": x, "b": x}, x, {}))
    assert old("check", "m.onnx", "--save", STAND_IN_SLOW="CUDAExecutionProvider")["saved"]
    assert world.run("check", "m.onnx", "--save").error == "not_set_up", "its hook would no longer find the entry"
    overlays = list(world.venv.glob(".imprint/overlays/*"))
    today(world)
    assert list(world.venv.glob(".imprint/overlays/*")) == overlays
    assert world.run("status")["models"][0]["applies"]
    (world.venv / ".imprint/models.json").unlink()  # its entry has been copied
    assert world.gets("__import__('imprint_runtime').providers('m.onnx')") == ON_CPU
    world.add(world.cpu)
    assert world.gets() == ON_GPU


@made_by("0.2.0", "0.3.0")
def test_its_unpacked_wheels_make_a_new_overlay(world, old):
    old("--placement", "overlay")
    shutil.rmtree(world.venv / ".imprint")
    shutil.rmtree(world.folder / "cache/wheels-v1")
    assert today(world, "--placement", "overlay").outcome == GPU_OK


@made_by("0.2.0")
def test_a_list_of_providers_that_it_left_as_it_was_does_not_count(world, old):
    world.run("--profile", "cpu")
    old("--profile", "auto")
    assert json.loads((world.venv / ".imprint/runtime.json").read_text())["providers"][0]["backend"] == "cpu"
    (world.venv / ".imprint/profile.json").write_text('{"profile": "cpu"}')
    assert world.run("status")["device"] == "cuda"


@made_by("0.2.0")
def test_wrong_numbers_that_it_found_are_withheld_without_another_test(world, old):
    world.env["STAND_IN_FAULT"] = "conv"
    old("--profile", "gpu")
    assert not today(world, "--no-smoke")["smoke_tested"]
    assert world.gets() == ON_CPU


@made_by("0.3.0")
def test_its_table_holds_in_the_project_and_in_an_image_without_the_file(world, old):
    write_project(world.folder, '[tool.imprint-setup]\nwithout = ["cufft"]\ndata-dir = ".gpu"\n')
    before = old()
    assert before["without"] == ["cufft"]
    in_the_project = today(world)
    assert in_the_project["origins"] == before["origins"]
    assert not in_the_project["smoke_tested"]
    old()
    (world.folder / "pyproject.toml").unlink()
    assert today(world)["without"] == ["cufft"]
    assert world.run("status")["state_file"] == str(world.folder / ".gpu/gpu_state.json")


@posix_only
@made_by("0.3.0")
def test_clean_takes_its_cache_and_the_recording_that_its_killed_tune_left(world, old):
    old()
    kills_tune = f"{DEFINE_CONVOLVE}convolve(['CPUExecutionProvider']); import os; os.kill(os.getppid(), 9)"
    assert old("tune", "--", "python", "-c", kills_tune).code == -9
    assert list(world.folder.glob("cache/recordings-v1/*/*"))
    assert world.run("clean")["warnings"] == []
    assert [path for path in (world.folder / "cache").rglob("*") if path.is_file() and path.stat().st_size] == []
