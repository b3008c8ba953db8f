"""`lock --from`, on the files that applications have, with the real pip-tools and a loopback index."""

import hashlib
import re
import sys

import pytest

from setup_tool import shipped
from setup_tool.errors import SetupError
from setup_tool.host.hardware import markers_of
from setup_tool.lockfile import Lock, Pin, digest, read_lock
from setup_tool.locking.requirements import recipes_in

from .kit import wheels

HERE = f"{sys.version_info.major}.{sys.version_info.minor}"
WINDOWS_AND_LINUX = "linux_x86_64,win_amd64"


@pytest.fixture
def app(world):
    """A world with no locks yet, whose index also has older runtimes. As in reality, 1.22.1 has no GPU build."""
    for path in world.locks.iterdir():
        path.unlink()
    world.locks.rmdir()
    world.locks = world.folder / "locks"
    del world.env["IMPRINT_LOCKS"]
    wheels.runtime(world.files, requires=["nvidia-cuda-runtime; extra == 'cuda'"])
    wheels.nvidia(world.files, 12)
    for version in ("1.22.0", "1.24.4"):
        wheels.runtime(world.files, version=version, cuda=12, requires=["nvidia-cuda-runtime-cu12; extra == 'cuda'"])
    for version in ("1.22.0", "1.22.1", "1.24.4"):
        wheels.runtime(world.files, "onnxruntime", version)
    return world


def lock_from(app, name, text, *arguments):
    (app.folder / name).write_text(text, encoding="utf-8")
    return app.run("lock", "--from", name, *arguments)


def versions(app, lock, platform="linux_x86_64", python="3.12"):
    selected = read_lock(app.locks, lock).select(markers_of(platform, python))
    return {pin.name: pin.version for pin in selected.pins}


def said(run, code):
    """The text of each finding with this code."""
    return [f"{each['message']} {each['fix']}" for each in run["findings"] if each["code"] == code]


def cpu_recipe(folder, name, text):
    (folder / name).write_text(text, encoding="utf-8")
    return recipes_in(shipped.REQUIREMENTS, folder / name, [])[0]


def test_targets_come_from_requires_python_and_not_from_the_tools_python(app):
    newer = "3.13" if HERE == "3.14" else "3.14"
    wheels.wheel(app.files, "scipy", "1.18", requires=[f"helper; python_version == '{newer}'"], tag=_only(newer))
    wheels.wheel(app.files, "helper", "1")
    project = f'[project]\nrequires-python = "=={newer}.*"\ndependencies = ["scipy>=1.18"]\n'

    run = lock_from(app, "pyproject.toml", project)
    assert run.code == 0, run.out
    assert said(run, "wheel_missing") == []
    assert versions(app, "gpu", python=newer)["scipy"] == "1.18"
    assert versions(app, "gpu", python=newer)["helper"] == "1"
    assert "onnxruntime" not in versions(app, "cpu", python=HERE)

    refused = app.run("lock", "--python-version", HERE)
    assert refused.error == "requirements_invalid"
    assert "pyproject.toml, line 2" in refused["error"]["message"]


def _only(python):
    return f"cp{python.replace('.', '')}-none-any"


def test_an_included_pin_with_a_marker_gives_that_gpu_build_with_its_cuda_and_its_defect(app):
    (app.folder / "runtime.txt").write_text("# for the GPU\nonnxruntime-gpu==1.22.0 ; sys_platform == 'linux'\n")
    run = lock_from(app, "requirements.txt", "-r runtime.txt\n", "--platform", WINDOWS_AND_LINUX)
    assert run.code == 0, run.out

    on_linux = versions(app, "gpu")
    assert on_linux["onnxruntime-gpu"] == "1.22.0"
    libraries = sorted(name for name in on_linux if name.startswith("nvidia"))
    assert libraries == ["nvidia-cublas-cu12", "nvidia-cuda-runtime-cu12", "nvidia-cudnn-cu12"]
    assert versions(app, "cpu")["onnxruntime"] == "1.22.0"
    on_windows = versions(app, "gpu", "win_amd64")
    assert on_windows["onnxruntime-gpu"] == "1.32.0"
    assert "nvidia-cudnn-cu12" not in on_windows

    [defect] = said(run, "defect_wrong_results")
    assert "AveragePool" in defect
    assert "runtime.txt, line 2" in defect


def test_a_dependencys_cap_is_followed_and_a_conflict_with_it_names_both_lines(app):
    wheels.wheel(app.files, "embed", "1", requires=["onnxruntime<1.25"])
    run = lock_from(app, "requirements.txt", "embed\n")
    assert versions(app, "gpu")["onnxruntime-gpu"] == "1.24.4"
    assert "brings in embed 1, which requires onnxruntime-gpu<1.25" in said(run, "defect_wrong_results")[0]

    run = lock_from(app, "requirements.txt", "embed\nonnxruntime>=1.30\n")
    assert run.error == "resolution_failed"
    assert "`embed` (requirements.txt, line 1)" in run["error"]["message"]
    assert "`onnxruntime>=1.30` (requirements.txt, line 2)" in run["error"]["message"]


def test_the_runtime_steps_back_to_the_cuda_that_another_package_brings_in(app):
    wheels.wheel(app.files, "torch", "2.8", requires=["nvidia-cudnn-cu12==9.29.0"])
    run = lock_from(app, "requirements.txt", "torch==2.8\n")
    assert run.code == 0, run.out
    assert versions(app, "gpu")["onnxruntime-gpu"] == "1.24.4"
    assert "nvidia-cudnn-cu13" not in versions(app, "gpu")


def test_a_release_without_a_gpu_build_gets_the_nearest_unless_that_is_excluded(app):
    run = lock_from(app, "requirements.txt", "onnxruntime==1.22.1\n")
    assert versions(app, "cpu")["onnxruntime"] == "1.22.1"
    assert versions(app, "gpu")["onnxruntime-gpu"] == "1.22.0"
    assert run["stepped_back"] == ["There is no onnxruntime-gpu 1.22.1, so the nearest release, 1.22.0, is locked."]

    run = lock_from(app, "requirements.txt", "onnxruntime<1.23,!=1.22.0\n")
    assert run.error == "resolution_failed"
    assert "requirements.txt, line 1" in run["error"]["message"]


def test_the_locks_go_to_the_folder_in_the_projects_table(app):
    project = '[project]\ndependencies = ["numpy"]\n[tool.imprint-setup]\nlocks = "deploy/locks"\n'
    assert lock_from(app, "pyproject.toml", project).code == 0
    assert not app.locks.exists()
    assert app.run("lock", "--check", cwd=app.folder / "deploy").code == 0


def test_the_fallbacks_accepted_defects_are_one_line_that_says_whose_they_are(app):
    wheels.wheel(app.files, "onnxruntime-ep-webgpu", "0.4.0")
    run = lock_from(app, "requirements.txt", "numpy\n")
    [defects] = said(run, "defect_wrong_results")
    assert defects.startswith("imprint-setup's own fallback locks have known defects: cuda12 (AveragePool), webgpu (")
    for defect in said(app.run("audit", "--offline"), "defect_wrong_results"):
        assert "imprint-setup accepts it" in defect


def pylock_of(*paths):
    text = 'lock-version = "1.0"\ncreated-by = "a test"\n'
    for path in paths:
        name, version = path.name.split("-")[:2]
        text += f'[[packages]]\nname = "{name}"\nversion = "{version}"\n'
        text += f'wheels = [{{ path = "{path.name}", hashes = {{ sha256 = "{wheels.sha256(path)}" }} }}]\n'
    return text


def test_a_pylock_keeps_its_versions_and_must_have_the_indexs_wheels(app):
    runtime = wheels.runtime(app.files, "onnxruntime", "1.24.4")
    run = lock_from(app, "pylock.toml", pylock_of(runtime, wheels.wheel(app.files, "protobuf", "6.0")))
    assert run.code == 0, run.out
    assert versions(app, "gpu")["protobuf"] == "6.0"
    assert versions(app, "gpu")["onnxruntime-gpu"] == "1.24.4"

    private = wheels.wheel(app.bin, "protobuf", "6.0", {"private.py": ""})
    run = lock_from(app, "pylock.toml", pylock_of(runtime, private))
    assert run.error == "resolution_failed"
    assert "wheels that were locked for `protobuf==6.0` (pylock.toml, line 8)" in run["error"]["message"]


@pytest.mark.parametrize(
    "elsewhere",
    [
        '[project.optional-dependencies]\ncuda = ["onnxruntime_gpu==1.22.0", "x @ file:///x"]',
        '[dependency-groups]\ndev = [{ include-group = "Run_Time" }]\nrun-time = ["onnxruntime==1.22.0"]',
    ],
)
def test_the_runtimes_pin_counts_outside_the_dependencies(tmp_path, elsewhere):
    recipe = cpu_recipe(tmp_path, "pyproject.toml", f'[project]\ndependencies = ["numpy"]\n{elsewhere}\n')
    required = [str(entry.requirement) for entry in recipe.wanted.on(recipe.targets[0]) if not entry.is_ours]
    assert sorted(required) == ["numpy", "onnxruntime==1.22.0"]


def test_the_gpu_builds_pin_in_an_extra_counts_beside_the_cpu_build_in_the_dependencies(tmp_path):
    extra = '[project.optional-dependencies]\ngpu = ["onnxruntime-gpu==1.22.0"]\n'
    recipe = cpu_recipe(tmp_path, "pyproject.toml", f'[project]\ndependencies = ["onnxruntime"]\n{extra}')
    assert "onnxruntime==1.22.0" in [str(entry.requirement) for entry in recipe.wanted.on(recipe.targets[0])]


def test_a_pin_in_the_dev_group_limits_a_package_and_does_not_bring_it_in(app):
    wheels.wheel(app.files, "protobuf", "6.0")
    groups = '[dependency-groups]\ndev = [{ include-group = "old" }, "pytest"]\nold = ["protobuf==6.0"]\n'
    assert lock_from(app, "pyproject.toml", f'[project]\ndependencies = ["numpy"]\n{groups}').code == 0
    assert versions(app, "gpu")["protobuf"] == "6.0"
    assert "pytest" not in versions(app, "gpu")


def test_a_pin_with_no_wheel_for_the_projects_python_is_an_error(app):
    wheels.runtime(app.files, "onnxruntime", "1.20.0", tag=_only("3.12"))
    (app.folder / ".python-version").write_text("3.14.1\n")
    run = lock_from(app, "requirements.txt", "onnxruntime==1.20.0\n")
    assert run.error == "resolution_failed"
    assert "Python 3.14" in run["error"]["message"]
    assert "`onnxruntime==1.20.0` (requirements.txt, line 1)" in run["error"]["message"]
    assert not app.locks.exists()


@pytest.mark.parametrize(
    ("address", "kept"),
    [
        ("https://corp.example/npm/@team/simple", "https://corp.example/npm/@team/simple"),
        ("https://me:SECRET@corp.example/a@b/simple?key=SECRET", "https://corp.example/a@b/simple"),
        ("https://me:SEC/RET@corp.example/simple", "https://corp.example/simple"),
    ],
)
def test_a_lock_repeats_an_index_without_its_login_and_with_its_path(tmp_path, address, kept):
    recipe = cpu_recipe(tmp_path, "requirements.txt", f"-i {address}\nnumpy\n")
    assert recipe.wanted.index_lines == [f"--index-url {kept}"]


def test_a_stamp_of_release_0_3_holds(tmp_path):
    pins = (Pin("onnxruntime", "1.32.0", frozenset()),)
    inputs = hashlib.sha256(b"numpy []  None\nonnxruntime [] >=1.29 None").hexdigest()
    stamp = hashlib.sha256(f"{inputs} {digest(pins, {})} onnxruntime>=1.23".encode()).hexdigest()[:32]
    lock = Lock(tmp_path / "cpu.lock.txt", "cpu", pins, notes=(("inputs", stamp),))
    project = '[project]\ndependencies = ["numpy"]\n[project.optional-dependencies]\n'
    assert cpu_recipe(tmp_path, "pyproject.toml", project + 'cpu = ["onnxruntime>=1.23"]').matches(lock)
    assert not cpu_recipe(tmp_path, "pyproject.toml", project + 'cpu = ["onnxruntime<1.23"]').matches(lock)


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("copy.lock", "version = 1\n[[package]]\n", "lock --from pyproject.toml"),
        ("exported.txt", 'lock-version = "1.0"\n[[packages]]\n', "Name it pylock.toml"),
        ("setup.py", "from setuptools import setup\n", "uv pip compile"),
        ("requirements.txt", "numpy\ngit+https://me:SECRET@example.test/x\n", "line 2: an address cannot be locked"),
        ("requirements.txt", "-r gone.txt\n", "line 1: there is no"),
        ("pyproject.toml", "[project\n", "is not valid TOML"),
        ("pyproject.toml", '[project]\ndynamic = ["dependencies"]\n', "has no `dependencies`"),
        ("pyproject.toml", '[project]\ndependencies = [\n  "numpy=2",\n]\n', "line 3: `numpy=2` cannot be locked"),
        ("pyproject.toml", '[project]\ndependencies = ["a"]\nrequires-python = "3.12"\n', "line 3) is not a range"),
        ("pyproject.toml", '[dependency-groups]\ndev = [{ include-group = "dev" }]\n', "groups cannot be read"),
        ("pyproject.toml", '[tool.setuptools.dynamic]\ndependencies = { file = "\\u0000" }\n', "There is no"),
        ("pylock.toml", 'lock-version = "1.0"\n', "is not a valid pylock.toml"),
    ],
)
def test_a_file_that_cannot_be_locked_gets_its_cause_or_a_command(tmp_path, name, text, words):
    with pytest.raises(SetupError, match=re.escape(words)) as refusal:
        cpu_recipe(tmp_path, name, text)
    assert "SECRET" not in str(refusal.value)
