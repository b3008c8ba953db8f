"""A provider is one descriptor and one lock. The product has never heard of the one that these tests add."""

import json
import shutil

import numpy as np
import pytest

from setup_tool.user_python import graph

from .kit import wheels
from .kit.world import ENGINES, GPU_OK, ON_GPU, PROVEN, read_only

ACME, CUDA, CPU = "AcmeExecutionProvider", "CUDAExecutionProvider", "CPUExecutionProvider"
DESCRIPTOR = """
[acme]
device = "acme"
title = "Acme"
name = "AcmeExecutionProvider"
build = "onnxruntime"
plugin = {{ distribution = "{name}", module = "{module}" }}
skipped_checks = ["conv_fp16"]
settings = [{{ options = {{ gear = "high" }} }}]
"""
ON_ACME, NOT_ON_ACME = ("1.32.0", "Acme", True), ("1.32.0", "CPU", True)


def add_acme(world, name="onnxruntime-ep-acme"):
    world.ship()
    with (world.folder / "tool/data/providers.toml").open("a") as table:
        table.write(DESCRIPTOR.format(name=name, module=name.replace("-", "_")))
    world.lock("acme", world.cpu, wheels.plugin(world.files, name, ACME))


def beside(run):
    return {each["backend"]: f"{each['outcome']}: {each['reason']['code']}" for each in run["beside"]}


def changes(run):
    return [change["name"] for change in run["changes"]]


def plugin_overlay(world):
    home = world.venv / ".imprint"
    return home / json.loads((home / "runtime.json").read_text())["providers"][1]["plugin"]["folder"]


def test_a_plugin_is_installed_proven_offered_shown_timed_and_uninstalled(world):
    name = "acme-ep"  # which is not named as ONNX Runtime's own plugins are
    add_acme(world, name)
    run = world.run("--beside", "acme", "--placement", "in-place")
    assert run.outcome == GPU_OK
    assert beside(run) == {"acme": "chosen: gpu_ok"}
    assert name in changes(run)
    assert name not in world.installed

    verdicts = {verdict["backend"]: verdict for verdict in world.state["verdicts"]}
    assert verdicts["acme"]["result"] == "ok"
    assert [check for check, result in verdicts["acme"]["checks"].items() if result != "passed"] == ["conv_fp16"]
    assert world.state["ort_gpu_env"] == verdicts["cuda13"]["key"]

    assert world.gets([ACME, CPU]) == ON_ACME
    assert world.gets() == ON_GPU
    assert world.gets(PROVEN) == ON_GPU

    status, doctor = world.run("status"), world.run("doctor")
    assert beside(status) == beside(doctor) == {"acme": "chosen: gpu_ok"}
    assert status["up_to_date"]
    assert doctor.findings == []

    x = np.ones((2, 2), np.float32)
    (world.folder / "m.onnx").write_bytes(graph.model("MatMul", {"a": x, "b": x}, x, {}))
    check = world.run("check", "m.onnx", "--save", STAND_IN_SLOW=f"{CPU} {CUDA}")
    timed = [(each["provider"], each["options"]) for each in check["settings"] if each["ms"]]
    assert timed == [(CPU, {}), (CUDA, {}), (ACME, {}), (ACME, {"gear": "high"})]
    assert check["best"]["provider"] == ACME
    assert world.gets("__import__('imprint_runtime').providers('m.onnx')") == ON_ACME

    world.run("--beside", "none")
    assert world.gets("__import__('imprint_runtime').providers('m.onnx')") == ON_GPU
    assert not world.run("status")["models"][0]["applies"]
    world.run("--beside", "all")

    assert name in changes(world.run("uninstall"))
    assert not (world.venv / ".imprint").exists()
    assert ACME not in world.program("import onnxruntime; print(onnxruntime.get_available_providers())").out


def test_a_plugin_comes_is_repaired_and_goes_while_the_runtime_stays(world):
    add_acme(world)
    world.run("--placement", "overlay")
    runtime = world.overlay
    planned, run = world.run("--beside", "acme", "--dry-run"), world.text("--beside", "acme")
    assert changes(planned) == ["onnxruntime-ep-acme"]
    assert beside(planned) == {"acme": "chosen: smoke_pending"}
    assert "Testing CUDA" not in run.err
    assert f"A session can name {ACME}." in run.out

    own_import = (
        "import onnxruntime_ep_acme as plugin, importlib.metadata, onnxruntime\n"
        "onnxruntime.register_execution_provider_library('acme', plugin.get_library_path())\n"
        "print(importlib.metadata.version('onnxruntime-ep-acme'))"
    )
    assert world.program(own_import).out == "1.0\n"
    (world.folder / "libplugin.so").write_text("OtherExecutionProvider")
    another = (
        "import onnxruntime as o; o.register_execution_provider_library('other', 'libplugin.so'); print(o._plugins)"
    )
    assert "OtherExecutionProvider" in world.program(another).out
    assert world.run("clean")["removed"] == []
    assert world.run("doctor", STAND_IN_PLUGIN_FAULT="wrong").findings == ["wrong_results"]

    (plugin_overlay(world) / "onnxruntime_ep_acme/libplugin.so").write_text("cut")
    assert "Acme is off: files of its plugin" in world.program("import onnxruntime").err
    status = world.run("status")
    assert status["device"] == "cuda"
    assert "onnxruntime-ep-acme is damaged" in status.warnings
    assert "Would repair onnxruntime-ep-acme" in world.run("--dry-run").warnings
    assert "Repaired onnxruntime-ep-acme" in world.run().warnings
    assert world.gets([ACME, CPU]) == ON_ACME

    shutil.rmtree(plugin_overlay(world))
    assert world.run("doctor").findings == ["files_damaged"]
    world.run()
    assert changes(world.run("--beside", "none")) == ["onnxruntime-ep-acme"]
    assert list(runtime.parent.iterdir()) == [runtime]
    assert world.gets([ACME, CPU]) == NOT_ON_ACME


def test_a_plugin_that_fails_is_not_offered_and_cuda_is(world):
    add_acme(world)
    world.env["STAND_IN_PLUGIN_FAULT"] = "full"
    assert beside(world.run("--beside", "acme")) == {"acme": "failed: smoke_inconclusive"}
    assert world.gets([ACME, CPU]) == NOT_ON_ACME

    world.env["STAND_IN_PLUGIN_FAULT"] = "wrong"
    first, second = world.run("--require-gpu"), world.run()
    assert first.code == 0
    assert first.outcome == GPU_OK
    assert beside(first) == {"acme": "failed: smoke_failed"}
    assert beside(second) == {"acme": "skipped: verdict_broken"}
    assert "Acme was passed over" in second.warnings
    assert world.state["ort_gpu"] == "ok"
    assert world.gets([ACME, CPU]) == NOT_ON_ACME


def test_a_plugin_from_a_bundle_is_built_into_an_image_and_proven_later(world):
    add_acme(world)
    world.run("bundle", "usb", "--no-tool", "--beside", "acme")
    world.server.close()
    built = world.run("--offline", "--wheelhouse", "usb", "--locks", "usb", "--profile", "gpu", "--no-smoke")
    assert beside(built) == {"acme": "chosen: smoke_skipped"}
    world.env["IMPRINT_DATA_DIR"] = "state"
    assert world.gets([ACME, CPU]) == NOT_ON_ACME
    proven = world.run("--profile", "auto", "--offline", command=read_only(world.venv))
    assert beside(proven) == {"acme": "chosen: gpu_ok"}
    assert world.gets([ACME, CPU]) == ON_ACME
    unwanted = world.run("--beside", "none", "--offline", command=read_only(world.venv))
    assert unwanted["changes"] == []
    assert "Acme stays on offer" in unwanted.warnings


def test_a_plugin_that_works_stays_until_its_successor_does(world):
    add_acme(world)
    world.run("--beside", "acme")
    newer = wheels.plugin(world.files, "onnxruntime-ep-acme", ACME, "2.0")
    world.lock("acme", world.cpu, newer)
    aside = newer.rename(world.folder / newer.name)
    (world.site / ENGINES).unlink()
    run = world.run()
    assert "Repaired nvidia-cudnn-cu13" in run.warnings
    assert [each["reason"]["code"] for each in run["beside"]] == ["wheel_missing", "gpu_ok"]

    aside.rename(newer)
    run = world.run(STAND_IN_PLUGIN_FAULT="wrong")
    assert [each["reason"]["code"] for each in run["beside"]] == ["smoke_failed", "gpu_ok"]
    assert run["changes"] == []
    assert world.gets([ACME, CPU]) == ON_ACME
    assert world.run("--retry-gpu")["changes"] == [{"name": "onnxruntime-ep-acme", "old": "1.0", "new": "2.0"}]


def test_a_login_node_leaves_the_plugin_to_the_gpu_nodes(world):
    add_acme(world)
    world.run("--beside", "acme")
    world.lock("acme", world.cpu, wheels.plugin(world.files, "onnxruntime-ep-acme", ACME, "2.0"))
    world.no_driver()
    run = world.run()
    assert beside(run) == {"acme": "skipped: no_gpu_runtime"}
    assert run["changes"] == []
    assert world.gets([ACME, CPU]) == ON_ACME


@pytest.mark.parametrize("placement", ["in-place", "overlay"])
@pytest.mark.sampled(2)
def test_a_plugin_is_a_fallback_too(world, placement):
    add_acme(world)
    world.set_driver("12.8")
    run = world.run("--fallback", "acme", "--beside", "acme", "--placement", placement, "--require-gpu")
    assert run.code == 0
    assert run.outcome == ("cpu", "acme", "gpu_ok")
    assert run["beside"] == []
    assert "ort_gpu" not in world.state
    assert world.gets(PROVEN) == ON_ACME
    assert "works on the GPU, through Acme" in world.text("status").out
    assert world.run("--beside", "cuda12").code == 2


@pytest.mark.parametrize(
    ("mistake", "words"), [('gate = "amd"', "a gate is"), ('colour = "red"', "colour"), ('like = "rocm"', "rocm")]
)
def test_a_mistake_in_a_descriptor_is_named(world, mistake, words):
    add_acme(world)
    with (world.folder / "tool/data/providers.toml").open("a") as table:
        table.write(mistake)
    run = world.run("status")
    assert run.error == "provider_invalid"
    assert "providers.toml, [acme]" in run.err
    assert words in run.err
