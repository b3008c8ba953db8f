"""Install your application as you always do, run imprint-setup once, and it stays on the GPU."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from setup_tool.version import __version__

from .kit import wheels
from .kit.world import ENGINES, GPU_OK, ON_CPU, ON_GPU, finish, linux_only, posix_only, read_only

pytestmark = posix_only  # the stand-in locks are shipped through links

UV = [sys.executable, "-m", "uv"]
POETRY = [sys.executable, "-m", "poetry"]
THEIRS = ("1.30.0", "CPU", True)
PROVIDERS = "import imprint_runtime; print(imprint_runtime.providers()[0][:-17])"


@pytest.fixture(autouse=True)
def shipped(world):
    world.ship()
    world.theirs = wheels.runtime(world.files, "onnxruntime", "1.30.0")
    world.app = wheels.wheel(world.files, "fastembed", "1", requires=["onnxruntime>=1.17"])


@pytest.fixture
def guest(world):
    world.add(*world.common, world.theirs, world.app)
    assert world.run().outcome == GPU_OK


def others_files(world):
    return {path: content for path, content in world.snapshot().items() if "imprint" not in path}


def pytorch(world, cuda=12, minor=-14):
    libraries = wheels.nvidia(world.files, cuda, minor)
    pins = ["==".join(path.name.split("-")[:2]) for path in libraries]
    return [*libraries, wheels.wheel(world.files, "torch", "2.10", requires=pins)]


def test_pip_sees_nothing_of_it_and_cannot_undo_it(world):
    world.pip("install", "fastembed", "onnxruntime==1.30.0")
    before = others_files(world), world.pip("freeze")
    text = world.text()
    assert ("overlay" in text.out, "`pip list` shows onnxruntime 1.30.0" in text.out) == (True, True)
    assert ((others_files(world), world.pip("freeze")), world.gets()) == (before, ON_GPU)
    world.pip("check")
    assert world.program("import importlib.metadata as m; print(m.version('onnxruntime-gpu'))").out == "1.32.0\n"
    assert world.gets(IMPRINT_OVERLAY="0") == THEIRS
    for command in (
        "install -U onnxruntime",
        "install --force-reinstall fastembed",
        "uninstall -y onnxruntime onnxruntime-gpu",
    ):
        world.pip(*command.split())
        assert world.gets() == ON_GPU, command
    run = world.run()
    assert (run["smoke_tested"], [change["name"] for change in run["changes"]]) == (False, ["onnxruntime"])


@pytest.mark.parametrize("manager", ["uv", "poetry"])
def test_a_project_manager_cannot_undo_it(world, manager):
    url = f'url = "{world.server.url}"\n'
    index = {
        "uv": f"[[tool.uv.index]]\n{url}default = true\n",
        "poetry": f'[tool.poetry]\npackage-mode = false\n[[tool.poetry.source]]\nname = "x"\n{url}',
    }[manager]
    project = '[project]\nname = "app"\nversion = "1"\nrequires-python = ">=3.11"\ndependencies = [{}]\n' + index
    world.env |= {"UV_CACHE_DIR": "uv cache", "UV_PYTHON": sys.executable, "UV_NO_CONFIG": "0"}
    world.env |= {f"POETRY_{name}_DIR": str(world.folder / "poetry") for name in ("CACHE", "CONFIG", "DATA")}
    world.env |= {"POETRY_KEYRING_ENABLED": "false", "POETRY_VIRTUALENVS_IN_PROJECT": "true"}

    def manage(needs, *arguments):
        (world.folder / "pyproject.toml").write_text(project.format(needs))
        run = world.text(*arguments, command=UV if manager == "uv" else POETRY)
        assert run.code == 0, run.out + run.err

    pinned, free = '"fastembed", "onnxruntime==1.30.0"', '"fastembed"'
    manage(pinned, "sync")
    lock = (world.folder / f"{manager}.lock").read_bytes()
    assert (world.run()["placement"], (world.folder / f"{manager}.lock").read_bytes()) == ("overlay", lock)
    steps = {
        "uv": [
            (pinned, "run", "python", "-V"),
            (pinned, "sync", "--reinstall"),
            (free, "sync", "-U"),
            ('"numpy"', "sync"),
        ],
        "poetry": [(pinned, "sync"), (free, "update"), (free, "remove", "fastembed")],
    }[manager]
    for step in steps:
        manage(*step)
        if "numpy" not in world.installed:
            world.add(world.common[0])
        assert world.gets() == ON_GPU, step
    assert "onnxruntime" not in world.installed


def test_a_conda_environment_that_owns_its_runtime_gets_an_overlay(world):
    world.add(*world.common, world.theirs)
    (world.venv / "conda-meta").mkdir()
    for path in world.site.glob("*/INSTALLER"):
        path.write_text("conda")
    before = others_files(world)
    assert (world.run().outcome, world.gets(), others_files(world)) == (GPU_OK, ON_GPU, before)


def test_with_no_gpu_to_gain_a_working_environment_keeps_every_package(world):
    world.no_driver()
    world.add(wheels.numpy(world.files, "1.26.4"), world.theirs)
    before = others_files(world)
    run = world.run()
    assert (run.outcome, run["onnxruntime"], world.server.downloads) == (("cpu", "cpu", "no_gpu"), "1.30.0", [])
    assert others_files(world) == before
    world.add(wheels.runtime(world.files, "onnxruntime", "1.29.0", fault="import"))
    replaced = world.text()
    assert "Replaced onnxruntime 1.29.0, which pip installed, with onnxruntime 1.32.0" in replaced.err
    assert world.installed["numpy"] == "1.26.4"


@linux_only
def test_pytorch_for_cuda_12_lends_its_cudnn_and_can_come_and_go(world):
    loaded = "import onnxruntime as o; print(o._library('libcudnn.so'))"
    world.add(*world.common, world.theirs, *pytorch(world))
    before = others_files(world)
    assert (world.run().outcome, world.gets(), others_files(world)) == (GPU_OK, ON_GPU, before)
    assert "nvidia_cudnn_cu13" not in world.server.fetched
    doctor = world.run("doctor")
    assert (doctor.code, doctor.findings) == (0, ["defect_wrong_results"])
    assert doctor["findings"][0]["fix"].startswith("torch 2.10 requires this version.")

    world.add(*pytorch(world, minor=-10))
    assert world.gets() == ON_GPU
    world.pip("uninstall", "-y", "torch", "nvidia-cudnn-cu12")
    assert (world.gets(), "Run `imprint-setup update --python" in world.program(loaded).err) == (ON_CPU, True)
    assert world.run("doctor").findings[0] == "library_missing"
    assert (world.run().outcome, world.gets(), ".imprint" in world.program(loaded).out) == (GPU_OK, ON_GPU, True)

    world.add(*pytorch(world))
    assert (world.gets(), ".imprint" in world.program(loaded).out) == (ON_GPU, False)


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_text("cut")], ids=["missing", "cut short"])
@pytest.mark.parametrize("placement", ["overlay", "in-place"])
@pytest.mark.sampled(3)
def test_the_guard_stops_the_wrong_convolution(world, placement, damage):
    world.run("--placement", placement)
    damage((world.overlay if placement == "overlay" else world.site) / ENGINES)
    run = world.program(PROVIDERS)
    assert (world.gets(), run.out, len(run.err.splitlines())) == (ON_CPU, "CPU\n", 1)
    assert "libcudnn_engines_precompiled.so.9 is missing" in run.err
    assert (world.run("update", "--offline").outcome, world.gets()) == (GPU_OK, ON_GPU)


def test_a_program_gets_the_cpu_build_instead_of_an_overlay_whose_runtime_is_cut_short(world, guest):
    (world.overlay / "onnxruntime/capi/libonnxruntime.so").write_text("cut")
    assert world.gets() == THEIRS
    assert "files of its runtime are missing or changed" in world.program("import onnxruntime").err


def test_damage_in_an_overlay_reaches_the_cache_and_both_are_made_again(world, guest):
    engines = world.overlay / ENGINES
    second = world.run("--venv", "second", "--placement", "overlay")
    assert (engines.stat().st_nlink, "nvidia_cudnn_cu13" in world.server.fetched) == (3, True)
    assert second["downloaded_bytes"] == sum(path.stat().st_size for path in [*world.common, world.cpu])
    engines.write_bytes(bytes(engines.stat().st_size))
    run = world.run("--offline")
    assert (run.outcome, "has the wrong content" in run.warnings, world.gets()) == (GPU_OK, True, ON_GPU)
    shutil.rmtree(world.overlay)
    assert (world.gets(), world.run("status")["device"]) == (THEIRS, None)


def test_the_spare_serves_until_the_next_run_moves_to_an_overlay_without_a_download(world):
    assert world.run()["placement"] == "in-place"
    assert all(path.stat().st_nlink == 1 for path in world.site.glob("nvidia/*/lib/*"))
    for file in ("__init__.py", "capi/libonnxruntime.so"):  # as Poetry does, into the file and its hard links
        with (world.site / "onnxruntime" / file).open("r+") as overwritten:
            overwritten.truncate()
    world.add(world.theirs, world.app)
    assert world.gets() == ON_GPU
    shutil.rmtree(world.folder / "cache")
    run = world.run("--offline")
    assert (run.outcome, run["placement"], world.gets()) == (GPU_OK, "overlay", ON_GPU)
    assert sorted(world.installed) == ["fastembed", "numpy", "onnxruntime", "protobuf"]
    assert world.gets(IMPRINT_OVERLAY="0") == THEIRS

    back = world.run("--offline", "--placement", "in-place")
    assert (back.outcome, world.gets(), "Removed onnxruntime 1.30.0" in back.warnings) == (GPU_OK, ON_GPU, True)


def test_a_script_that_is_recorded_by_its_full_path_as_on_windows_does_not_stop_a_move(world):
    world.run()
    for record in world.venv.rglob("onnxruntime_gpu-*/RECORD"):  # the spare's too
        record.write_text(record.read_text(encoding="utf-8").replace("../../../", f"{world.venv}/"), encoding="utf-8")
    assert (world.run("--placement", "overlay").outcome, world.gets()[1:]) == (GPU_OK, ("CUDA", True))


def test_a_running_program_keeps_its_files_and_going_back_needs_no_test(world, guest):
    first = world.overlay
    assert (world.run("--profile", "cpu")["onnxruntime"], world.gets()) == ("1.30.0", THEIRS)
    back = world.run("--profile", "auto")
    assert (back.outcome, back["smoke_tested"], world.overlay) == (GPU_OK, False, first)

    command = [world.python, "-uc", "import onnxruntime; print(); input()"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as program:
        program.stdout.readline()
        world.refresh()
        assert world.run()["onnxruntime"] == "1.33.0"
        assert (world.run("clean")["removed"], (first / "onnxruntime/__init__.py").exists()) == ([], True)
        program.communicate(b"\n")
    planned, done = world.run("clean", "--dry-run"), world.run("clean")
    assert (planned["freed_bytes"], "onnxruntime-gpu 1.32.0" in done["removed"]) == (done["freed_bytes"], True)
    assert (first.exists(), (world.overlay / ENGINES).stat().st_nlink, world.gets()[1]) == (False, 2, "CUDA")


def test_a_bad_lock_leaves_the_overlay_that_works(world, guest):
    world.refresh(fault="conv")
    runs = [world.run() for _ in range(2)]
    assert [(run.outcome[2], run["smoke_tested"]) for run in runs] == [
        ("kept_previous", True),
        ("kept_previous", False),
    ]
    assert (world.gets(), world.program(PROVIDERS).out) == (ON_GPU, "CUDA\n")


def test_a_lean_read_only_image_moves_and_is_proven_elsewhere(world):
    world.add(*world.common, world.theirs)
    assert world.run("--profile", "gpu", "--no-smoke", "--without", "cufft").outcome[2] == "smoke_skipped"
    world.venv = Path(shutil.copytree(world.venv, world.folder / "moved", symlinks=True, copy_function=shutil.copy))
    shutil.rmtree(world.folder / ".venv")
    arguments = ["--venv", world.venv, "--profile", "auto", "--offline", "--data-dir", "state", "--cache-dir", "none"]
    run = world.run(*arguments, command=read_only(world.venv))
    assert (run.outcome, run["changed"], world.gets()) == (GPU_OK, False, ON_GPU)
    assert world.program(PROVIDERS, IMPRINT_DATA_DIR="state").out == "CUDA\n"
    [checked] = (world.folder / "state").glob("files-*.json")
    engines = next(each for key, each in json.loads(checked.read_text())["packages"].items() if "cudnn" in key)
    assert engines["times"][ENGINES] == (world.overlay / ENGINES).stat().st_mtime_ns


@pytest.mark.parametrize("placement", ["overlay", "in-place"])
def test_uninstall_leaves_a_working_cpu_runtime_and_nothing_of_ours(world, placement):
    world.add(*world.common, world.theirs if placement == "overlay" else world.cpu)
    before = world.snapshot()
    world.run("--placement", placement)
    planned = world.run("uninstall", "--dry-run")
    assert world.gets() == ON_GPU
    assert world.run("uninstall")["changes"] == planned["changes"]
    assert (world.gets(), (world.venv / ".imprint").exists()) == (THEIRS if placement == "overlay" else ON_CPU, False)
    assert {path for path in world.snapshot() if ".dist-info" not in path} == {
        p for p in before if ".dist-info" not in p
    }
    assert world.run("uninstall")["removed"] == []


def test_a_deleted_hook_is_seen_by_all_and_put_back(world, guest):
    (world.site / "imprint_autoload.py").unlink()
    status = world.run("status")
    assert (status["device"], status["up_to_date"], "hook is missing" in status.warnings) == (None, False, True)
    assert world.run("doctor").findings == ["no_autoload"]
    repair = [{"name": "imprint-runtime", "old": __version__, "new": __version__}]
    assert (world.run("--dry-run")["changes"], world.run()["changes"], world.gets()) == (repair, repair, ON_GPU)
    module, _, function = (world.site / "imprint_runtime.start").read_text().strip().partition(":")
    start = (
        f"import sys; sys.path.append({str(world.site)!r}); import {module}; {module}.{function}(); import onnxruntime"
    )
    assert finish(world.start("-S", "-c", f"{start}; print(onnxruntime.GPU)", command=[world.python])).out == "True\n"
