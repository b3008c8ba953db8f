"""Every command takes the environment that the project's own tool would use."""

import json
import os
import re
import shutil
import sys
import venv

import pytest

from .kit import projects, wheels
from .kit.advice import follow
from .kit.manual import blocks
from .kit.projects import tool, write_project
from .kit.world import CONVOLVE, GPU_OK, ON_GPU, ROOT, TOOL, posix_only

pytestmark = posix_only  # the stand-in locks are shipped through links

TELLS_ITS_PYTHON = "import sys; raise ImportError('in Python {}.{}'.format(*sys.version_info))"


@pytest.fixture(autouse=True)
def prepared(world):
    projects.prepare(world)


def gets_under(world, name, cwd, **env):
    """What a program gets that the project's tool runs."""
    return tuple(json.loads(tool(world, name, "run", "python", "-c", CONVOLVE, cwd=cwd, **env)))


def environments_in(folder):
    return sorted(path.parent for path in folder.rglob("pyvenv.cfg"))


def test_every_command_finds_a_uv_project_from_a_subfolder(world):
    subfolder = write_project(world.folder)
    tool(world, "uv", "sync")
    assert world.run(cwd=subfolder).outcome == GPU_OK
    assert gets_under(world, "uv", subfolder) == ON_GPU
    for command in ("status", "doctor", "uninstall"):
        assert world.run(command, cwd=subfolder)["environment"].endswith("x/.venv"), command
    assert not world.state_file.exists()
    assert list(subfolder.iterdir()) == []


def test_a_workspaces_member_has_the_environment_of_its_root(world):
    write_project(world.folder, '[tool.uv.workspace]\nmembers = ["libs/*"]\nexclude = ["libs/apart"]\n', needs="")
    member = write_project(world.folder / "libs/ocr", name="ocr")
    apart = write_project(world.folder / "libs/apart", name="apart")
    for folder in (member, apart):
        tool(world, "uv", "sync", cwd=folder)
        prefix = tool(world, "uv", "run", "python", "-c", "import sys; print(sys.prefix)", cwd=folder)
        assert world.run("--dry-run", cwd=folder)["environment"] == prefix.strip()
    assert len(environments_in(world.folder)) == 2


def test_uvs_variable_names_the_environment_from_the_projects_root(world):
    subfolder = write_project(world.folder)
    world.env["UV_PROJECT_ENVIRONMENT"] = "envs/app"
    tool(world, "uv", "sync")
    assert world.run(cwd=subfolder)["placement"] == "overlay"
    assert gets_under(world, "uv", subfolder) == ON_GPU
    assert environments_in(world.folder) == [world.folder / "envs/app"]


@pytest.mark.sampled(2)
@pytest.mark.parametrize("variables", [{"UV_PROJECT": "app/pyproject.toml"}, {"UV_WORKING_DIR": "app/notebooks"}])
def test_uvs_variables_name_the_project(world, variables):
    write_project(world.folder / "app", "[tool.uv]\n")
    world.env |= variables
    assert world.run()["environment"] == str(world.folder / "app/.venv")
    assert gets_under(world, "uv", world.folder) == ON_GPU


def test_uvs_central_environment_is_made_by_uv(world):
    write_project(world.folder)
    world.env["UV_PREVIEW_FEATURES"] = "centralized-project-envs"
    tool(world, "uv", "lock")
    assert "environments-v2" in world.run()["environment"]
    assert gets_under(world, "uv", world.folder) == ON_GPU


@pytest.mark.parametrize("table", ["", "[tool.uv]\n"])
def test_a_venv_that_is_a_file_names_the_environment(world, table):
    subfolder = write_project(world.folder / "app", table)
    venv.create(world.folder / "elsewhere", symlinks=True)
    (world.folder / "app/.venv").write_bytes(b"../elsewhere\r\n")
    assert world.run(cwd=subfolder)["environment"] == str(world.folder / "elsewhere")
    assert gets_under(world, "uv", subfolder) == ON_GPU


@pytest.mark.parametrize("has_uv", [True, False])
@pytest.mark.parametrize("file", [".python-version", "pyproject.toml"])
def test_a_new_environment_has_the_projects_python(world, file, has_uv):
    series = projects.another_python(world)
    write_project(world.folder)
    if not has_uv:
        projects.hide(world, "uv")
    path = world.folder / file
    path.write_text(path.read_text().replace(">=3.11", f"=={series}.*") if path.exists() else f"{series}\n")
    world.common = [wheels.wheel(world.files, "numpy", "2.4.0", {"numpy.py": TELLS_ITS_PYTHON})]
    world.lock("cpu", wheels.wheel(world.files, "onnxruntime", "1.32.0", {"onnxruntime/__init__.py": TELLS_ITS_PYTHON}))
    assert f"in Python {series}" in world.run("--profile", "cpu")["error"]["message"]


def test_no_environment_is_made_with_a_python_that_the_project_rules_out(world):
    write_project(world.folder)
    projects.hide(world, "uv")
    (world.folder / ".python-version").write_text("# ours\n3.99\n")
    run = world.run()
    assert run.error == "python_unsupported"
    assert ".python-version names Python 3.99" in run["error"]["message"]
    assert environments_in(world.folder) == []


@pytest.mark.parametrize("is_locked", [True, False])
def test_an_environment_that_uv_is_going_to_replace_is_not_set_up(world, is_locked):
    write_project(world.folder, "[tool.uv]\n")
    tool(world, "uv", "sync" if is_locked else "venv")
    (world.folder / ".python-version").write_text(projects.another_python(world))
    run = world.run()
    assert "uv is going to replace" in run["error"]["message"]
    assert run["error"]["fix"].startswith("Run `uv sync` first")
    assert not (world.venv / ".imprint").exists()


def test_a_deleted_environment_that_is_still_active_is_made_by_the_projects_tool(world):
    write_project(world.folder, "[tool.uv]\n")
    run = world.run(VIRTUAL_ENV=world.venv)
    assert "uv = " in (world.venv / "pyvenv.cfg").read_text()
    assert "`uv sync`" in run["next_step"]


def test_a_project_with_no_tool_yet_keeps_the_gpu_when_it_takes_one_up(world):
    write_project(world.folder)
    assert world.run().outcome == GPU_OK
    tool(world, "uv", "sync")
    assert gets_under(world, "uv", world.folder) == ON_GPU


def test_a_project_that_is_not_synced_is_not_mistaken_for_the_python_on_path(world):
    subfolder = write_project(world.folder, "[tool.uv]\n")
    assert world.run("status", cwd=subfolder)["environment"] == str(world.venv)
    frozen = world.text("status", "--freeze", cwd=subfolder)
    assert frozen.code == 1
    assert frozen.out == ""
    assert "UV_PROJECT" in world.run(UV_PROJECT="typo")["error"]["message"]


def test_a_venv_that_has_lost_its_configuration_does_not_lead_to_the_base_python(world):
    venv.create(world.venv, symlinks=True)
    (world.venv / "pyvenv.cfg").unlink()
    assert world.run("--dry-run").error == "not_an_environment"


def test_the_home_folders_venv_is_not_taken_through_a_link_either(world):
    venv.create(world.venv, symlinks=True)
    (world.folder / "link").symlink_to(world.folder)
    (world.folder / "work").mkdir()
    run = world.run("--dry-run", cwd=world.folder / "work", HOME=world.folder / "link")
    assert run["environment"] == str(world.folder / "work/.venv")


def test_a_pin_in_poetrys_notation_is_named(world):
    write_project(world.folder, '[tool.poetry.dependencies]\nonnxruntime = "~1.30"\n')
    assert "lock --from" in world.run("--venv", ".venv").warnings


def test_under_pixi_run_its_environment_comes_before_one_that_was_active(world):
    of_pixi = world.folder / ".pixi/envs/default"
    for place in (world.venv, of_pixi):
        venv.create(place, symlinks=True)
    world.env |= {"VIRTUAL_ENV": str(world.venv), "PIXI_PROJECT_ROOT": str(world.folder), "CONDA_PREFIX": str(of_pixi)}
    for first in (of_pixi, world.venv):
        assert world.run("--dry-run", PATH=f"{first / 'bin'}:{world.env['PATH']}")["environment"] == str(first)


def test_locks_that_are_made_after_the_first_run_are_named_until_one_is_chosen(world):
    write_project(world.folder)
    for _ in range(3):  # the last repeats a reply
        assert world.run()["warnings"] == []
    shutil.copytree(world.locks, world.folder / "locks")
    follow(world, world.run().warnings)
    assert world.run()["locks"] == str(world.folder / "locks")
    world.run("--locks", "shipped")
    assert world.run()["warnings"] == []


def test_an_environment_by_another_usual_name_stops_the_run(world):
    subfolder = write_project(world.folder)
    world.venv = world.folder / "venv"
    venv.create(world.venv, symlinks=True)
    run = world.run(cwd=subfolder)
    assert run.error == "environment_unclear"
    follow(world, run["error"]["fix"], cwd=subfolder)
    assert world.gets() == ON_GPU
    assert environments_in(world.folder) == [world.venv]


def test_no_project_is_taken_from_a_folder_that_anyone_can_write_to(world):
    shared = world.folder / "tmp"
    mine = write_project(shared, '[tool.imprint-setup]\nprofile = "cpu"\n')
    shared.chmod(0o1777)
    run = world.run("--dry-run", cwd=mine)
    assert run["environment"] == str(mine / ".venv")
    assert run["profile"] == "auto"


def test_a_new_environment_beside_a_python_with_its_own_runtime_names_that_python(world):
    world.venv = world.folder / "elsewhere"
    venv.create(world.venv, symlinks=True)
    world.add(*world.common, world.cpu)
    world.env["PATH"] = f"{world.venv / 'bin'}{os.pathsep}{world.env['PATH']}"
    [warning] = world.run()["warnings"]
    follow(world, warning.partition("To set that one up")[2])
    assert world.gets() == ON_GPU


CELLS = """
import sys
from jupyter_client.manager import KernelManager
from jupyter_client.kernelspec import KernelSpec
manager = KernelManager(transport="ipc", ip="kernel")
manager._kernel_spec = KernelSpec(argv=[sys.argv[1], "-m", "ipykernel_launcher", "-f", "{connection_file}"])
manager.start_kernel()
client = manager.client()
client.wait_for_ready(600)
for cell in sys.argv[2:]:
    client.execute_interactive(cell, timeout=600)
manager.shutdown_kernel(now=True)
"""


def test_a_notebook_is_told_its_kernels_environment_and_then_to_restart(world):
    subfolder = write_project(world.folder, "[tool.uv]\n")
    world.venv = world.folder / "kernel"
    venv.create(world.venv, symlinks=True)
    (world.site / "jupyter.pth").write_text(f"import sys; sys.path.append({wheels.SITE!r})\n")
    (world.bin / "imprint-setup").write_text(f'#!/bin/sh\nexec "{TOOL[0]}" -m setup_tool "$@"\n')
    (world.bin / "imprint-setup").chmod(0o755)
    cells = [
        "said = !imprint-setup --json 2>/dev/null",
        "import json; error = json.loads(said.n)['error']; print(error['code'])",
        "command = error['fix'].split('`')[1]",
        *blocks(ROOT / "docs/setup.md", "ipython"),
        "!{command}",
    ]
    run = world.text("-c", CELLS, world.python, *cells, command=[sys.executable], cwd=subfolder, HOME=world.folder)
    assert "environment_unclear" in run.out, run.err
    assert re.search(r"Restart\s+\S*python", run.out)
    assert re.search(r"Nothing\s+changed", run.out)  # so the manual's cell and the advice mean one environment
    assert world.gets() == ON_GPU
    assert environments_in(world.folder) == [world.venv]


@pytest.mark.sampled(2)
@pytest.mark.parametrize("is_a_package", [True, False])
def test_a_pin_that_is_added_later_is_named_with_the_way_to_its_gpu_build(world, is_a_package):
    """A project that is installed itself has its pin in site-packages, which makes it a conflict."""
    subfolder = write_project(world.folder, '[build-system]\nrequires = ["uv_build"]\nbuild-backend = "uv_build"\n')
    if not is_a_package:
        write_project(world.folder)
    (world.folder / "src/app").mkdir(parents=True)
    (world.folder / "src/app/__init__.py").touch()
    tool(world, "uv", "sync")
    world.run()
    tool(world, "uv", "add", "onnxruntime==1.30.0")
    wheels.wheel(world.files, "protobuf", "99")  # which is newer than the one in uv.lock
    as_uv_has_it = world.installed
    assert "taken back to 1.30.0" in world.program("import onnxruntime").err
    run = world.run(cwd=subfolder)
    assert "lock --from" in (run["reason"]["fix"] if is_a_package else run.warnings)
    status = world.text("status", COLUMNS=1000).out

    wheels.runtime(world.files, version="1.30.0", requires=["nvidia-cuda-runtime; extra == 'cuda'"])
    follow(world, status[status.index("For that version's GPU build") :].splitlines()[0], cwd=subfolder)
    run = world.run(cwd=subfolder)
    assert run.outcome == GPU_OK
    assert "lock --from" not in run.warnings
    assert gets_under(world, "uv", subfolder) == ("1.30.0", *ON_GPU[1:])
    assert world.installed == as_uv_has_it
    assert world.run(cwd=subfolder)["changes"] == []
