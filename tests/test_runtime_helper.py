"""`imprint_runtime` and its start-up hook, inside the environment."""

import numpy as np

from setup_tool.user_python import graph

from .kit.world import ENGINES

PROVIDERS = "import imprint_runtime; print(imprint_runtime.providers())"
PRELOADED = "import onnxruntime; print(onnxruntime.preloaded)"


def test_importing_onnxruntime_preloads_and_keeps_stdout_clean(world):
    world.run()
    run = world.program(f"import importlib.util as u; u.find_spec('onnxruntime'); {PRELOADED}")
    assert (run.out, run.err.count("a banner on stdout\n")) == ("True\n", 1)


def test_other_programs_load_nothing_but_the_hook(world):
    modules = "import sys; print(*sys.modules)"
    before = set(world.program(modules).out.split())
    world.run()
    added = set(world.program(modules).out.split()) - before
    assert {name for name in added if not name.startswith("encodings")} == {"imprint_autoload"}


def test_the_hook_never_fails_an_import(world):
    world.run()
    assert world.program(PRELOADED, STAND_IN_LOADS="no such library").code == 0
    next(world.site.glob("imprint_runtime/*/cuda.py")).unlink()
    assert world.program(PRELOADED).out == "False\n"
    assert world.program(f"import sys; sys.stderr = None; {PRELOADED}").out == "False\n"


def test_the_trace_says_what_each_session_got_and_why(world):
    world.run()
    x = np.ones(1, np.float32)
    (world.folder / "m.onnx").write_bytes(graph.model("Relu", {"x": x}, x, {}))
    source = "import onnxruntime as o\nfor p in None, [o.CPU], [o.CUDA]: o.InferenceSession('m.onnx', providers=p)"
    assert "imprint" not in world.program(source).err
    lines = [line for line in world.program(source, IMPRINT_TRACE=1).err.splitlines() if "m.onnx" in line]
    assert ["named no providers" in lines[0], "asked for the CPU" in lines[1], "on CUDA" in lines[2]] == [True] * 3
    (world.site / ENGINES).unlink()
    assert "CPUExecutionProvider: CUDA is off, because libcudnn_engines" in world.program(source, IMPRINT_TRACE=1).err


def test_no_autoload_is_saved_and_preload_still_works(world):
    world.run("--no-autoload")
    assert world.run("update")["changed"] is False
    assert list(world.site.glob("*.pth")) == []
    assert world.program(PRELOADED).out == "False\n"
    assert world.program(f"import imprint_runtime; imprint_runtime.preload(); {PRELOADED}").out == "True\n"
    assert world.run("--autoload")["smoke_tested"] is False
    assert world.program(PRELOADED).out == "True\n"


def test_providers_follow_the_proven_device(world):
    cpu, cuda = "['CPUExecutionProvider']\n", "['CUDAExecutionProvider', 'CPUExecutionProvider']\n"
    world.run("--data-dir", "elsewhere")
    assert world.program(PROVIDERS).out == cuda
    assert world.program(PROVIDERS, CUDA_VISIBLE_DEVICES="-1").out == cpu
    world.run("--profile", "cpu")
    assert (world.program(PROVIDERS).out, world.program(PROVIDERS).err) == (cpu, "")
    world.run("--profile", "gpu", STAND_IN_FAULT="conv")
    assert world.program(PROVIDERS).out == cpu
