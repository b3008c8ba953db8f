"""The shipped CPU lock, from the index that pip is configured with, and the tool as its users install it."""

import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from .kit.world import ROOT, Machine, linux_only, posix_only, without_network

pytestmark = pytest.mark.network

NO_GPU = ("cpu", "cpu", "no_gpu")
KILL_WHILE_MOVING_PACKAGING = """
import os, sys
from setup_tool.cli.main import main
last = "site-packages/packaging/tags.py"
sys.addaudithook(lambda event, a: event == "os.rename" and str(a[1]).endswith(last) and os._exit(9))
main()
"""


@pytest.fixture
def machine(tmp_path, shared):
    made = Machine(tmp_path, {name: value for name, value in os.environ.items() if not name.startswith("IMPRINT_")})
    made.env["IMPRINT_CACHE_DIR"] = str(shared / "cache")
    made.no_driver()
    return made


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The checkout as it is now, committed or not."""
    folder = tmp_path_factory.mktemp("repository")
    for name in ("setup_tool", "locks", "requirements", "data"):
        shutil.copytree(ROOT / name, folder / name)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    return folder


def install_tool(machine, *arguments):
    """Into the machine's own `.venv`. Returns the command."""
    venv.create(machine.venv, symlinks=os.name != "nt")
    machine.pip("install", "--no-compile", *arguments)
    return [str(Path(machine.python).with_name("imprint-setup"))]


def test_installed_outside_the_checkout_it_does_the_main_job(machine, repository, bundle):
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", "--outdir", machine.bin, repository], check=True)
    [package] = machine.bin.glob("*.whl")
    tool = install_tool(machine, "--find-links", bundle, package)
    machine.venv = machine.folder / "app"
    first, second = (machine.run("--venv", "app", command=tool) for _ in range(2))
    assert (first.outcome, first["locks"], first["changed"], second["changed"]) == (NO_GPU, "shipped", True, False)
    assert not any(name.startswith("nvidia") for name in machine.installed)
    assert machine.text("-m", "pip", "check", command=[machine.python]).code == 0
    doctor = machine.run("doctor", "--venv", "app", command=tool)
    assert (doctor.code, doctor["checks"], doctor["damaged"]) == (0, {"cpu": "passed"}, {})


def test_installed_from_a_git_url_it_does_the_main_job(machine, repository):
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.test", "-c", "commit.gpgsign=false"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-q", "-m", "All"]):
        subprocess.run([*git, *command], cwd=repository, check=True)
    installed = machine.folder / "installed"  # beside the dependencies that the tests have
    install = ["-m", "pip", "install", "-q", "--no-deps", "--no-build-isolation", "--target", installed]
    subprocess.run([sys.executable, *install, f"git+{repository.as_uri()}"], check=True)
    tool = [sys.executable, installed / "bin/imprint-setup"]
    assert machine.run("--venv", "app", command=tool, PYTHONPATH=installed).outcome == NO_GPU
    shutil.rmtree(installed / "setup_tool/_shipped")
    assert machine.text("--venv", "app", command=tool, PYTHONPATH=installed).code == 1, "it ran from the checkout"


@linux_only
def test_a_bundle_installs_the_tool_and_the_runtime_with_the_network_cut(machine, bundle):
    tool = without_network(install_tool(machine, "--no-index", "--find-links", bundle, "imprint-setup"))
    run = machine.run("--offline", "--wheelhouse", bundle, "--locks", bundle, "--cache-dir", "empty", command=tool)
    assert run.outcome == ("cpu", "cpu", "profile_cpu")


def test_a_bundle_for_python_3_12_has_a_setuptools_that_runs_there(machine):
    wheels = machine.run("bundle", "usb", "--profile", "cpu", "--python-version", "3.12")["wheels"]
    assert [int(name.split("-")[1].split(".")[0]) > 66 for name in wheels if name.startswith("setuptools-")] == [True]


@posix_only
def test_the_tool_can_live_in_the_target_and_be_killed_while_it_swaps_its_own_dependency(machine, bundle):
    tool = install_tool(machine, "--no-index", "--find-links", bundle, "imprint-setup")
    next(machine.site.glob("packaging-*/INSTALLER")).write_text("imprint-setup")  # so that it follows the lock
    (machine.site / "packaging/tags.py").write_text((machine.site / "packaging/tags.py").read_text() + "\n")
    assert machine.program(KILL_WHILE_MOVING_PACKAGING).code == 9
    assert machine.program("import packaging.version, packaging.tags").code == 1
    run = machine.run(command=tool)
    assert (run.outcome, "Undid" in run.err, "Repaired packaging" in run.warnings) == (NO_GPU, True, True)
    assert machine.run(command=tool)["changed"] is False


def another_python():
    names = [f"python3.{minor}" for minor in range(11, 15) if minor != sys.version_info.minor]
    beside = [path for name in names for path in Path(sys.base_prefix).parent.glob(f"*/bin/{name}")]  # pyenv, uv
    for python in filter(None, [*beside, *map(shutil.which, names)]):
        if subprocess.run([python, "-c", "import venv"], capture_output=True).returncode == 0:
            return python
    return pytest.skip("this machine has no second Python from 3.11 to 3.14")


def test_the_targets_python_can_differ_from_ours(machine):
    subprocess.run([another_python(), "-m", "venv", "--without-pip", machine.venv], check=True)
    assert machine.run().outcome == NO_GPU
    run = machine.program("import onnxruntime, sys; print(sys.version_info.minor)")
    assert int(run.out) != sys.version_info.minor
