"""Wherever another onnxruntime lies, the run, `status` and `doctor` report what a real program gets."""

import json
import os
import random
import shutil
import sys
import sysconfig
import venv
import zipfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from .kit import wheels
from .kit.desk import unzip_into
from .kit.world import CONVOLVE, DEFINE_CONVOLVE, GPU_OK, ON_GPU, PROVEN, linux_only

pytestmark = linux_only

OURS, THEIRS = "1.32.0", "1.30.0"
LIB = "lib/python{}.{}".format(*sys.version_info)
FILLED_BY_INSTALLERS = ("site", "base", "user site", "layer")
CHOSEN_BY_THE_USER = ("PYTHONPATH", "working folder", "pth file", "sitecustomize")
CPU_BUILD, GPU_BUILD, OPENVINO = "onnxruntime", "onnxruntime-gpu", "onnxruntime-openvino"
PROGRAM = f"""{DEFINE_CONVOLVE}
named, proven = convolve(["CUDAExecutionProvider"]), convolve({PROVEN})
print(json.dumps({{"file": onnxruntime.__file__, "version": named[0], "is_right": named[2], "device": proven[1]}}))
"""


@dataclass(frozen=True)
class Layout:
    place: str  # of the other copy
    build: str
    came: str  # before or after the first run
    placement: str
    variable: str
    fault: str

    def __str__(self):
        return "-".join(filter(None, vars(self).values()))

    @property
    def version_in_the_manual(self):
        """What the manual's table promises before a second run, where it does not depend on Python's own order."""
        if self.place in CHOSEN_BY_THE_USER:
            return THEIRS
        if self.variable == "IMPRINT_OVERLAY":
            return None
        if self.build == CPU_BUILD:
            return OURS
        return THEIRS if self.place == "site" and self.came == "after" else None


def generated(seed):
    """Each place once, and site-packages once with each build. The rest is drawn."""
    draw = random.Random(seed)
    pairs = [("site", build) for build in (CPU_BUILD, GPU_BUILD, OPENVINO)]
    pairs += [(place, draw.choice([CPU_BUILD, CPU_BUILD, OPENVINO])) for place in FILLED_BY_INSTALLERS[1:]]
    pairs += [(place, draw.choice([CPU_BUILD, GPU_BUILD, OPENVINO])) for place in CHOSEN_BY_THE_USER]
    for place, build in pairs:
        came = "after" if place == "site" and build != CPU_BUILD else draw.choice(["before", "after"])
        placement = "overlay" if place == "site" else draw.choice(["overlay", "in-place"])
        variable = draw.choice(["", "", "IMPRINT_OVERLAY", "LD_LIBRARY_PATH"])
        if place == "site":  # with the overlay off, these three would all show the same
            variable = variable.replace("IMPRINT_OVERLAY", "")
        yield Layout(place, build, came, placement, variable, draw.choice(["", "", "", "conv"]))
    yield Layout("site", CPU_BUILD, "before", "overlay", "IMPRINT_OVERLAY", "")


@pytest.fixture
def world(world):
    """Its environment sees the packages of a base Python of its own, and the user's."""
    world.ship()
    base, real = world.folder / "base", Path(sysconfig.get_path("stdlib"))
    (base / LIB / "site-packages").mkdir(parents=True)
    for path in real.iterdir():
        if path.name not in ("site-packages", "sitecustomize.py", "EXTERNALLY-MANAGED"):
            (base / LIB / path.name).symlink_to(path)
    (base / "bin").mkdir()
    (world.venv / "pyvenv.cfg").write_text(f"home = {base / 'bin'}\ninclude-system-site-packages = true\n")
    world.env["HOME"] = str(world.folder / "home")
    if world.program("import sys; print(sys.base_prefix)").out != f"{base}\n":
        pytest.skip("this Python cannot be given another base")
    return world


def put_copy(world, place, build):
    folder = {
        "site": world.site,
        "base": world.folder / "base" / LIB / "site-packages",
        "user site": world.folder / "home/.local" / LIB / "site-packages",
        "working folder": world.folder,
    }.get(place, world.folder / "elsewhere" / LIB / "site-packages")
    with zipfile.ZipFile(wheels.runtime(world.files, build, THEIRS)) as wheel:
        wheel.extractall(folder)
    start_up = f"import sys; sys.path.insert(0, {str(folder)!a})"
    if place == "layer":  # as `uv run --with` adds one, before the environment's own packages
        start_up = f"import sys; sys.path.insert(sys.path.index({str(world.site)!a}), {str(folder)!a})"
    if place in ("layer", "pth file"):
        (world.site / "z.pth").write_text(start_up)
    elif place == "sitecustomize":
        (world.site / "sitecustomize.py").write_text(start_up)
    elif place == "PYTHONPATH":
        world.env["PYTHONPATH"] += f"{os.pathsep}{folder}"


def set_variable(world, variable):
    if variable == "IMPRINT_OVERLAY":
        world.env[variable] = "0"
    elif variable == "LD_LIBRARY_PATH":
        for name, content in wheels.cudnn_files("theirs").items():
            (world.bin / name).write_bytes(content)
        world.env[variable] = str(world.bin)


def assert_is_true_of_programs(reply, world):
    run = world.program(PROGRAM)
    assert run.code == 0, run.err
    program = json.loads(run.out)
    assert program["is_right"]
    assert reply["onnxruntime"] == program["version"]
    assert reply["device"] == program["device"].lower()
    assert reply.code == (0 if program["device"] == "CUDA" else 3)
    if reply["reason"]["code"] == "runtime_shadowed":
        assert program["file"] in reply["reason"]["message"]
    return program


@pytest.mark.parametrize("layout", list(generated(seed=int(os.environ.get("LAYOUT_SEED", "0")))), ids=str)
@pytest.mark.sampled(3)
def test_reports_equal_what_a_program_gets(world, layout):
    world.lock("gpu", wheels.runtime(world.files, fault=layout.fault), *world.nvidia)
    if layout.came == "before":
        put_copy(world, layout.place, layout.build)
    set_variable(world, layout.variable)
    first = world.run("--profile", "gpu", "--placement", layout.placement, "--require-gpu")
    if layout.came == "before":
        assert_is_true_of_programs(first, world)
    else:
        world.run("status")  # a reply that is kept must not outlive the change
        put_copy(world, layout.place, layout.build)

    status = world.run("status", "--require-gpu")
    program = assert_is_true_of_programs(status, world)
    assert layout.version_in_the_manual in (program["version"], None)
    is_shadowed = program["version"] != OURS or not program["file"].startswith(str(world.venv))
    is_shadowed |= layout.variable == "IMPRINT_OVERLAY" and layout.placement == "overlay"
    assert (status["reason"]["code"] == "runtime_shadowed") == is_shadowed
    assert ("runtime_shadowed" in world.run("doctor").findings) == is_shadowed

    again = world.run("--require-gpu")
    if (layout.place, layout.build) == ("site", OPENVINO):
        assert again.error == "other_vendor"
    else:
        assert_is_true_of_programs(again, world)


def test_a_gpu_build_that_the_user_installs_later_is_kept_and_one_that_was_there_stays_covered(world):
    unzip_into(world.site, *world.common, wheels.runtime(world.files, version="1.29.0", fault="209"))
    assert world.run().outcome == GPU_OK
    assert world.gets() == ON_GPU
    world.add(wheels.runtime(world.files, CPU_BUILD, THEIRS))
    world.add(wheels.runtime(world.files, version=THEIRS))
    assert world.gets() == (THEIRS, "CUDA", True)
    for is_first in (True, False):
        run = world.run("--offline")
        assert run.outcome == GPU_OK
        assert run["smoke_tested"] == is_first
        assert world.gets(PROVEN) == (THEIRS, "CUDA", True)


def test_a_kept_reply_notices_a_module_of_that_name_and_start_up_code_that_goes_by_a_variable(world):
    world.run()
    front = world.folder / "front"
    front.mkdir()
    (world.site / "a.pth").write_text(f"import os, sys; 'FRONT' in os.environ and sys.path.insert(0, {str(front)!a})")
    (front / "onnxruntime.py").write_text("")
    assert world.run("--require-gpu").outcome == GPU_OK
    assert world.run("--require-gpu", FRONT=1).outcome == ("cpu", "cpu", "runtime_shadowed")
    assert world.run().outcome == GPU_OK
    (front / "onnxruntime.py").rename(world.folder / "onnxruntime.py")
    assert str(world.folder / "onnxruntime.py") in world.run()["reason"]["message"]
    assert world.state["ort_gpu"] == "ok"


def test_a_hook_that_fails_and_an_import_that_finds_nothing_are_no_gpu(world):
    world.run("--placement", "overlay")
    (world.folder / "json.py").write_text("open('was run', 'w')")
    from_elsewhere = [sys.executable, "-P", "-m", "setup_tool"]
    assert world.run("status", command=from_elsewhere)["device"] == "cuda"
    assert not (world.folder / "was run").exists()
    (world.folder / "json.py").unlink()

    shutil.rmtree(world.site / "onnxruntime")
    assert "find no ONNX Runtime" in world.run("status", IMPRINT_OVERLAY="0")["reason"]["message"]
    next(world.site.glob("imprint_runtime/*/decision.py")).write_text("")
    status = world.run("status", "--require-gpu")
    assert status.code == 3
    assert status["reason"]["code"] == "no_autoload"
    assert world.run("--require-gpu").outcome == GPU_OK


def test_an_overlay_is_proven_with_the_numpy_that_it_will_rest_on(world):
    unzip_into(world.site, wheels.runtime(world.files, CPU_BUILD, THEIRS))
    assert world.run().outcome == GPU_OK
    assert world.run("status")["device"] == "cuda"


def test_a_python_that_reads_no_pth_files_is_told_so(world):
    """As the embeddable one for Windows is shipped."""
    base = world.folder / "base"
    python = base / "bin/python"
    python.symlink_to(Path(sys.executable).resolve())
    folders = [base / LIB, base / LIB / "lib-dynload", base / "bin" / LIB / "site-packages"]
    (base / "bin/python._pth").write_text("".join(f"{folder}\n" for folder in folders))
    run = world.run("--python", python, "--placement", "overlay", "--require-gpu")
    assert run.code == 3
    assert run["reason"]["code"] == "no_autoload"
    assert "import site" in run["reason"]["fix"]
    assert world.run("status", "--python", python)["device"] == "cpu"
    assert world.run("doctor", "--python", python).findings == ["no_autoload"]

    (base / "bin/python._pth").write_text("".join(f"{line}\n" for line in [*folders, "import site"]))
    assert world.run("--python", python, "--require-gpu").outcome == GPU_OK


@pytest.mark.parametrize("placement", ["overlay", "in-place"])
def test_uv_run_with_a_package_that_needs_the_cpu_build(world, placement):
    venv.create(world.venv, clear=True, symlinks=True)
    world.run("--placement", placement)
    wheels.runtime(world.files, CPU_BUILD, THEIRS)
    uv = [sys.executable, "-m", "uv", "run", "--cache-dir", "uv cache", "--default-index", world.server.url]
    run = world.text("--python", world.python, "--with", f"onnxruntime=={THEIRS}", "python", "-c", CONVOLVE, command=uv)
    assert tuple(json.loads(run.out)) == ON_GPU, run.err
