"""What a released version stored opens today: offline, whole, and with nothing to download."""

import io
import json
import subprocess
import sys
import tarfile

import pytest

from .kit.world import CONVOLVE, GPU_OK, ON_CPU, ON_GPU, PROVEN, ROOT, read_only

RELEASE = "842ac38"
RELEASE_WITH_OVERLAYS = "f18ee6f"
KILLED_AT_THE_RUNTIME = """
import os, sys
from setup_tool.cli.main import main
sys.addaudithook(lambda event, a: event == "os.rename" and str(a[1]).endswith("libonnxruntime.so") and os._exit(9))
main()
"""
PROVIDERS = "import imprint_runtime; imprint_runtime.preload(); print(imprint_runtime.providers()[0])"


def checked_out(commit, folder):
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs a clone that has commit {commit}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    return checked_out(RELEASE, tmp_path_factory.mktemp("release"))


@pytest.fixture
def old(world, release):
    def run(*arguments, **options):
        return world.run(*arguments, PYTHONPATH=release, **options)

    assert world.text("--version", PYTHONPATH=release).out.split()[1] == "0.1.0"
    return run


def today(world, *arguments, **options):
    world.server.close()
    run = world.run("--offline", *arguments, **options)
    assert (run.code, run["downloaded_bytes"]) == (0, 0), run.err
    return run


def has_the_fields_of(earlier, later):
    return all(
        name in later and (value is None or type(later[name]) in (type(value), type(None)))
        for name, value in earlier.items()
    )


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
    assert (run.outcome, run["smoke_tested"], status["device"]) == (outcome, False, outcome[1])
    assert ([change["name"] for change in run["changes"]], world.installed) == (["imprint-runtime"], packages)
    assert has_the_fields_of(before[0].json, run.json) and has_the_fields_of(before[1].json, status.json)
    assert world.program(PROVIDERS).out == f"{outcome[1].upper()}ExecutionProvider\n"
    assert today(world)["changed"] is False


def test_its_gpu_environment_becomes_an_overlay_with_nothing_but_its_cpu_wheel(world, old):
    old("--profile", "cpu")
    old("--profile", "auto")
    for path in (world.folder / "cache").rglob("*.whl"):
        if not path.name.startswith("onnxruntime-"):
            path.unlink()
    assert (today(world, "--placement", "overlay").outcome, world.gets()) == (GPU_OK, ON_GPU)


def test_its_read_only_image_is_proven_and_its_helper_reads_our_verdict(world, old):
    old("--profile", "gpu", "--no-smoke")
    run = today(world, "--profile", "auto", "--data-dir", "state", command=read_only(world.venv))
    assert (run.outcome, run["changed"]) == (GPU_OK, False)
    assert world.program(PROVIDERS, IMPRINT_DATA_DIR="state").out == "CUDAExecutionProvider\n"


def test_its_bundle(world, old):
    old("bundle", "usb", "--no-tool", "--without", "cudnn")
    run = today(world, "--wheelhouse", "usb", "--locks", "usb", "--cache-dir", "empty")
    assert (run.outcome, run["without"]) == (GPU_OK, ["cudnn"])


def test_its_interrupted_swap(world, old):
    old("--profile", "cpu")
    before = {path: content for path, content in world.snapshot().items() if "imprint" not in path}
    assert old("--profile", "gpu", command=[sys.executable, "-c", KILLED_AT_THE_RUNTIME]).code == 9
    assert json.loads(next(world.venv.glob(".imprint/swap-*/journal.json")).read_text())["swaps"]
    assert "Undid" in today(world).err
    assert {path: content for path, content in world.snapshot().items() if "imprint" not in path} == before


def test_an_overlay_of_0_2_0_is_kept_also_by_a_program_that_started_with_its_hook(world, tmp_path):
    world.run("--placement", "overlay", PYTHONPATH=checked_out(RELEASE_WITH_OVERLAYS, tmp_path / "release"))
    overlay = world.overlay
    assert world.run("status")["device"] == "cuda"
    command = [world.python, "-uc", f"print(); input(){CONVOLVE}"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=world.env) as program:
        program.stdout.readline()
        run = today(world)
        assert tuple(json.loads(program.communicate(b"\n")[0])) == ON_GPU
    assert run.outcome == GPU_OK
    assert not run["smoke_tested"]
    assert world.overlay == overlay
    assert world.gets(PROVEN) == ON_GPU


def test_wrong_numbers_that_0_2_0_found_are_withheld_without_another_test(world, tmp_path):
    world.env["STAND_IN_FAULT"] = "conv"
    world.run("--profile", "gpu", PYTHONPATH=checked_out(RELEASE_WITH_OVERLAYS, tmp_path / "release"))
    assert not today(world, "--no-smoke")["smoke_tested"]
    assert world.gets() == ON_CPU
