"""Machines and locales that are less common than a desktop with one NVIDIA card."""

import json
import shutil
import sys

from .kit.world import GPU_OK, TOOL, linux_only

pytestmark = linux_only

LISTED = "import json, onnxruntime; print(json.dumps(onnxruntime.get_available_providers()))"


def lists_cuda(world, **env):
    run = world.program(LISTED, **env)
    is_listed = "CUDAExecutionProvider" in json.loads(run.out.splitlines()[-1])
    assert is_listed or run.err == ""
    return is_listed


def test_under_the_profile_cpu_a_gpu_build_of_the_users_lists_no_cuda(world):
    world.ship()
    world.add(*world.common, world.gpu)
    world.no_driver()
    world.run()
    assert lists_cuda(world)  # a login node shares its environment with GPU nodes
    assert not lists_cuda(world, IMPRINT_PROFILE="cpu")
    assert world.run("--profile", "cpu").outcome[1] == "cpu"
    assert "onnxruntime-gpu" in world.installed
    assert not lists_cuda(world)

    world.set_driver()
    assert world.run("--profile", "auto").outcome == GPU_OK
    assert lists_cuda(world)


def test_a_path_with_other_letters_works_in_an_ascii_locale(world):
    world.run("--data-dir", "données")
    for locale in ({"LC_ALL": "C"}, {"LC_ALL": None, "LC_CTYPE": None, "LANG": "C"}):
        variables = {"PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", **locale}
        shutil.rmtree(world.folder / "cache")  # or the second would only repeat the reply
        status = world.run("status", command=[sys.executable, "-B", *TOOL[1:]], **variables)
        assert (status["environment"], status["device"], status["up_to_date"]) == (str(world.venv), "cuda", True)


def test_status_says_that_programs_get_a_mig_slice(world):
    assert "on a MIG slice" in world.text("status", CUDA_VISIBLE_DEVICES="MIG-1f292bf8").out


def test_a_machine_without_nvidias_driver_hears_of_webgpu(world):
    world.no_driver()
    world.lock("webgpu", world.cpu)
    assert "--fallback webgpu" in world.run()["next_step"]
    assert any("--fallback webgpu" in finding["fix"] for finding in world.run("doctor")["findings"])
