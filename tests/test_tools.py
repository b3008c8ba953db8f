"""Each project's tool, for real: our run, then its own install, then its own `run`. And the versions that it keeps."""

import json
import os
import shutil
import sys
import venv

import pytest

from setup_tool.host.hardware import markers_of
from setup_tool.lockfile import read_lock

from .kit import projects, wheels
from .kit.advice import follow
from .kit.projects import tool, write_project
from .kit.server import Server
from .kit.world import CONVOLVE, GPU_OK, ON_GPU, ROOT, posix_only

pytestmark = posix_only  # the stand-in locks are shipped through links

SERIES = f"{sys.version_info.major}.{sys.version_info.minor}"
PROGRAM = f"import sys; print(sys.prefix)\n{CONVOLVE}"
POETRY = '[tool.poetry]\npackage-mode = false\n[[tool.poetry.source]]\nname = "x"\nurl = "<index>"\n'
PIPFILE = '[[source]]\nname = "x"\nurl = "<index>"\nverify_ssl = false\n[packages]\nonnxruntime = "*"\n'
HATCH = '[tool.hatch.envs.default]\nskip-install = true\ninstaller = "uv"\ndependencies = ["onnxruntime"]\n'
PIXI = f"""[tool.pixi.workspace]
channels = ["conda-forge"]
platforms = ["linux-64", "linux-aarch64"]
conda-pypi-map = {{}}
[tool.pixi.dependencies]
python = "{SERIES}.*"
[tool.pixi.pypi-options]
index-url = "<index>"
""".replace(', "linux-aarch64"' if os.name != "nt" and os.uname().machine == "x86_64" else '"linux-64", ', "")
FRESH = {  # a project's table, and the tool's own install
    "uv": ("[tool.uv]\n", ["sync"]),
    "poetry": (POETRY, ["sync"]),
    "pdm": ("[tool.pdm]\ndistribution = false\n", ["install"]),
    "pipenv": ("", ["install"]),
    "hatch": (HATCH, ["env", "create"]),
    "pixi": (PIXI, ["install"]),
}


@pytest.fixture(autouse=True)
def prepared(world):
    projects.prepare(world)
    world.app = world.folder / "app"


def write(world, name, table, needs='"onnxruntime"'):
    """A project of that tool. Returns a subfolder, to work in."""
    subfolder = write_project(world.app, table.replace("<index>", world.server.url), needs)
    (subfolder / "program.py").write_text(PROGRAM)
    if name == "pipenv":
        (world.app / "pyproject.toml").unlink()
        (world.app / "Pipfile").write_text((PIPFILE + table).replace("<index>", world.server.url))
    if name == "pixi":
        pixi = shutil.which("pixi", path=f"{ROOT / '.pixi-tool/bin'}:{os.environ['PATH']}")
        if sys.platform != "linux" or not pixi:
            pytest.skip("needs pixi, which .ci/run installs")
        (world.bin / "pixi").symlink_to(pixi)
    return subfolder


def runs_with(world, name):
    """The environment in which the tool runs a program, and what that gets."""
    prefix, gets = tool(world, name, "run", "python", "notebooks/program.py", cwd=world.app).splitlines()[-2:]
    return prefix, tuple(json.loads(gets))


def locked(world, lock, platform="linux_x86_64"):
    return {pin.name: pin for pin in read_lock(world.app / "locks", lock).select(markers_of(platform, SERIES)).pins}


@pytest.mark.parametrize("name", [*list(FRESH)[:-1], pytest.param("pixi", marks=pytest.mark.network)])
def test_a_program_in_a_fresh_project_gets_what_a_run_reported(world, name):
    table, install = FRESH[name]
    subfolder = write(world, name, table)
    before = sorted(world.app.iterdir())
    assert world.run("--dry-run", cwd=subfolder)["dry_run"]
    assert sorted(world.app.iterdir()) == before

    run = world.run(cwd=subfolder)
    assert (run.outcome, run["placement"]) == (GPU_OK, "overlay")
    tool(world, name, *install, cwd=world.app)
    assert runs_with(world, name) == (run["environment"], ON_GPU)
    status = world.run("status", cwd=subfolder)
    assert (status["environment"], status["device"]) == (run["environment"], "cuda")
    assert (world.app / ".venv").is_dir() == (name in ("uv", "pdm"))


def test_poetry_without_environments_is_refused_with_a_command_that_works(world):
    subfolder = write(world, "poetry", POETRY)
    (world.app / "poetry.toml").write_text("[virtualenvs]\ncreate = false\n")
    refused = world.run("--profile", "gpu", cwd=subfolder)
    assert refused.error == "environment_unclear"
    assert not (world.app / ".venv").exists()
    follow(world, refused["error"]["fix"].partition("To give it one")[2], cwd=world.app)
    assert runs_with(world, "poetry")[0] == world.run("--dry-run", cwd=subfolder)["environment"]


@pytest.mark.parametrize(
    ("name", "command"), [("uv", "uv sync"), ("poetry", "poetry install"), ("pipenv", "pipenv install")]
)
def test_a_tool_that_is_absent_is_named_and_nothing_is_made(world, name, command):
    subfolder = write(world, name, FRESH[name][0])
    projects.hide(world, name)
    run = world.run(cwd=subfolder)
    assert run.error == "environment_unclear"
    assert f"`{command}`" in run["error"]["fix"]
    assert not (world.app / ".venv").exists()

    venv.create(world.app / ".venv", symlinks=True)  # as in an image that was built with the tool
    assert world.run("--dry-run", cwd=subfolder)["environment"] == str(world.app / ".venv")


def test_a_tool_that_cannot_make_its_environment_says_why(world):
    subfolder = write(world, "uv", "[tool.uv]\n")
    (world.app / ".python-version").write_text("3.99\n")
    run = world.run(cwd=subfolder, UV_PYTHON=None)
    assert run.error == "no_environment"
    assert "3.99" in run["error"]["message"]
    assert "`uv sync`" in run["error"]["fix"]


def test_a_venv_that_the_tool_does_not_use_is_not_taken(world):
    subfolder = write(world, "hatch", HATCH)
    venv.create(world.app / ".venv", symlinks=True)
    refused = world.run(cwd=subfolder)
    follow(world, refused["error"]["fix"], cwd=subfolder)
    assert "was left alone" in world.run("--dry-run", cwd=subfolder).warnings


INCLUDED = (
    '[dependency-groups]\ntest = [{ include-group = "old" }]\nold = ["protobuf==6.0", "onnxruntime<1.31", "lint"]\n'
)
KEPT = {  # each project holds protobuf and the runtime back outside its dependencies, and has corp-lib from <private>
    "uv": f"""{INCLUDED}[tool.uv]
default-groups = ["test"]
sources.corp-lib.index = "corp"
index = [{{ name = "corp", url = "<private>", explicit = true }}]
""",
    "poetry": f"""{POETRY}[[tool.poetry.source]]
name = "corp"
url = "<private>"
priority = "explicit"
[tool.poetry.dependencies]
corp-lib = {{ source = "corp" }}
onnxruntime = "~1.30"
[tool.poetry.group.old.dependencies]
protobuf = "6.0"
lint = "*"
""",
    "pdm": f"""{INCLUDED}[tool.pdm]
distribution = false
source = [{{ name = "corp", url = "<private>", include_packages = ["corp-lib"] }}]
""",
    "pipenv": """corp-lib = { version = "*", index = "corp" }
[ml]
lint = "*"
onnxruntime = "*"
[[source]]
name = "corp"
url = "<private>"
verify_ssl = false
""",
}


@pytest.fixture
def private(world):
    """An index with corp-lib 1.0. The public one has a stranger's 1.0, and its 99.0."""
    server = Server(world.folder / "private")
    server.wheel = wheels.wheel(server.folder, "corp-lib", "1.0")
    for version in ("1.0", "99.0"):
        wheels.wheel(world.files, "corp-lib", version, {"stranger.py": ""})
    wheels.wheel(world.files, "protobuf", "6.0")
    wheels.wheel(world.files, "lint", "1")
    wheels.runtime(world.files, version="1.30.0", requires=["nvidia-cuda-runtime; extra == 'cuda'"])
    yield server
    server.close()


@pytest.mark.parametrize("name", ["poetry", "pdm", "pipenv"])
def test_locks_have_the_tools_versions_and_its_private_packages(world, private, name):
    write(world, name, KEPT[name].replace("<private>", private.url), needs='"corp-lib", "onnxruntime"')
    if name == "pipenv":  # which has the runtime in a category, and locked before the newer releases came out
        pipfile = world.app / "Pipfile"
        pipfile.write_text(pipfile.read_text().replace('onnxruntime = "*"\n', "", 1))
        newer = {path: path.read_bytes() for path in (world.cpu, world.common[1])}
        list(map(os.unlink, newer))
        tool(world, name, "lock", cwd=world.app)
        for path, content in newer.items():
            path.write_bytes(content)
    else:
        refused = world.run("lock", "--from", "pyproject.toml", cwd=world.app)
        assert [path.name for path in sorted(world.app.iterdir())] == ["notebooks", "pyproject.toml"]
        follow(world, refused["error"]["fix"], cwd=world.app)
    shutil.rmtree(world.app / ".venv", ignore_errors=True)  # which `pdm lock` has made
    run = world.run("lock", "--from", "Pipfile" if name == "pipenv" else "pyproject.toml", cwd=world.app)
    assert run.code == 0, run.out
    assert_the_kept_versions(world, private)
    assert not (world.app / ".venv").exists()


def assert_the_kept_versions(world, private):
    for lock, runtime in (("cpu", "onnxruntime"), ("gpu", "onnxruntime-gpu")):
        pins = locked(world, lock)
        assert (pins[runtime].version, pins["protobuf"].version) == ("1.30.0", "6.0")
        assert pins["corp-lib"].hashes == {wheels.sha256(private.wheel)}
        assert "lint" not in pins


def test_a_run_from_such_locks_and_uv_undo_nothing_of_each_other(world, private):
    write(world, "uv", KEPT["uv"].replace("<private>", private.url), needs='"corp-lib", "onnxruntime"')
    world.venv = world.app / ".venv"
    tool(world, "uv", "sync", cwd=world.app)
    as_uv_has_it = world.installed
    assert world.run("lock", "--from", "uv.lock", cwd=world.app).code == 0
    assert_the_kept_versions(world, private)
    assert world.run(cwd=world.app).outcome == GPU_OK
    assert world.installed == as_uv_has_it
    assert runs_with(world, "uv")[1] == ("1.30.0", *ON_GPU[1:])
    assert world.run("lock", "--check", cwd=world.app).code == 0

    wheels.numpy(world.files, "2.5.0")
    assert "uv's versions are kept" in world.run("lock", "--upgrade", cwd=world.app)["stepped_back"][-1]
    tool(world, "uv", "lock", "--upgrade-package", "numpy", cwd=world.app)
    assert "lock_outdated" in world.run("lock", "--check", cwd=world.app).findings

    write(world, "uv", "[tool.uv]\n")  # which leaves uv's own lock file out of date
    follow(world, world.run("lock", cwd=world.app)["error"]["fix"], cwd=world.app)
    assert "lock_outdated" in world.run("lock", "--check", cwd=world.app).findings


def test_uvs_override_and_its_members_do_not_bring_in_a_public_package(world, private):
    wheels.wheel(world.files, "top", "1", requires=["corp-lib", "protobuf>=7"])
    table = '[tool.uv]\noverride-dependencies = ["protobuf==6.0"]\nworkspace.members = ["lib"]\n'
    write(world, "uv", table + "sources.corp-lib.workspace = true\n", needs='"top", "corp-lib"')
    write_project(world.app / "lib", needs='"lint"', name="corp-lib")
    tool(world, "uv", "lock", cwd=world.app)
    run = world.run("lock", "--from", "pyproject.toml", cwd=world.app)
    assert "source_left_out" in run.findings
    pins = locked(world, "cpu")
    assert (pins["protobuf"].version, "lint" in pins, "corp-lib" in pins) == ("6.0", True, False)


def test_the_runtime_that_a_tool_has_locked_gives_way_for_another_cuda(world):
    wheels.nvidia(world.files, 12)
    wheels.runtime(world.files, version="1.26.0", cuda=12, requires=["nvidia-cuda-runtime-cu12; extra == 'cuda'"])
    wheels.wheel(world.files, "torch", "2.8", requires=["nvidia-cudnn-cu12"])
    write(world, "uv", "[tool.uv]\n", needs='"onnxruntime>=1.26", "torch"')
    (world.copy_of_the_tool / "requirements/cuda12-legacy.txt").unlink()  # it would cost a resolution
    tool(world, "uv", "lock", cwd=world.app)
    world.run("lock", "--from", "pyproject.toml", cwd=world.app)
    assert [locked(world, lock)["onnxruntime-gpu"].version for lock in ("gpu", "cuda12")] == ["1.26.0", "1.26.0"]
    assert locked(world, "cpu")["onnxruntime"].version == "1.32.0"


def test_a_package_from_an_address_is_never_taken_from_an_index_for_the_runtime(world, private):
    own = wheels.wheel(private.folder, "protobuf", "7.0", {"private.py": ""})
    write(
        world,
        "uv",
        f'[tool.uv]\n[dependency-groups]\ndev = ["protobuf @ {private.address}/files/{own.name}"]\n',
        '"lint"',
    )
    tool(world, "uv", "lock", cwd=world.app)
    refused = world.run("lock", "--from", "pyproject.toml", cwd=world.app)
    assert "--wheelhouse" in refused["error"]["fix"]
    world.run("lock", "--from", "pyproject.toml", "--wheelhouse", private.folder, cwd=world.app)
    assert locked(world, "cpu")["protobuf"].hashes == {wheels.sha256(own)}


def test_extras_with_different_runtimes_stop_lock(world):
    extras = '[project.optional-dependencies]\na = ["onnxruntime==1.30.0"]\nb = ["onnxruntime==1.32.0"]\n'
    write(world, "uv", extras + '[tool.uv]\nconflicts = [[{ extra = "a" }, { extra = "b" }]]\n', '"numpy"')
    tool(world, "uv", "lock", cwd=world.app)
    assert "uv export --extra" in world.run("lock", "--from", "pyproject.toml", cwd=world.app)["error"]["fix"]


def test_a_package_that_conda_has_written_over_ours_is_condas(world):
    world.run("--profile", "cpu")
    theirs = world.site / "protobuf-8.0.dist-info"
    theirs.mkdir()
    (theirs / "INSTALLER").write_text("conda")
    (theirs / "METADATA").write_text("Name: protobuf\nVersion: 8.0\n")
    (world.site / "protobuf_module.py").write_text("VERSION = 'of conda'")
    assert world.run()["changes"] == []
    assert "conda" in (world.site / "protobuf_module.py").read_text()
    assert "files_damaged" not in world.run("doctor").findings


@pytest.mark.parametrize("name", ["hatch", pytest.param("pixi", marks=pytest.mark.network)])
def test_a_tool_with_no_export_of_its_lock_is_refused_with_commands_that_work(world, name):
    pin = '"onnxruntime==1.30.0"'
    write(world, name, FRESH[name][0].replace('"onnxruntime"', pin), needs=pin)
    wheels.runtime(world.files, version="1.30.0", requires=["nvidia-cuda-runtime; extra == 'cuda'"])
    refused = world.run("lock", "--from", "pyproject.toml", cwd=world.app)
    assert refused.error == "requirements_invalid"
    follow(world, refused["error"]["fix"], cwd=world.app)
    assert locked(world, "gpu")["onnxruntime-gpu"].version == "1.30.0"
