"""`lock --from`, on the files that applications have, with the real pip-tools and a loopback index."""

import sys

import pytest

from setup_tool.host.hardware import markers_of
from setup_tool.lockfile import read_lock

from .kit import wheels
from .kit.world import posix_only

pytestmark = posix_only  # the copy of the tool is made of links

HERE = f"{sys.version_info.major}.{sys.version_info.minor}"
WINDOWS_AND_LINUX = "linux_x86_64,win_amd64"


@pytest.fixture
def app(world):
    """A world with no locks yet, whose index also has older runtimes. As in reality, 1.22.1 has no GPU build.

    Its tool has no fallbacks, since each would cost a resolution.
    """
    world.ship()
    for name in ("cuda12", "cuda12-legacy", "webgpu"):
        (world.copy_of_the_tool / "requirements" / f"{name}.txt").unlink()
    for path in world.locks.iterdir():
        path.unlink()
    world.locks.rmdir()
    world.locks = world.folder / "locks"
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


def test_the_project_decides_the_pythons_and_the_folder(app):
    newer = "3.13" if HERE == "3.14" else "3.14"
    wheels.wheel(app.files, "scipy", "1.18", requires=[f"helper; python_version == '{newer}'"], tag=_only(newer))
    wheels.wheel(app.files, "helper", "1")
    project = f'[project]\nrequires-python = "=={newer}.*"\ndependencies = ["scipy>=1.18"]\n'

    run = lock_from(app, "pyproject.toml", f'{project}[tool.imprint-setup]\nlocks = "deploy/locks"\n')
    assert run.code == 0, run.out
    assert not app.locks.exists()
    assert app.run("lock", "--check", cwd=app.folder / "deploy").code == 0
    app.locks = app.folder / "deploy/locks"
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


def pylock_of(*paths):
    text = 'lock-version = "1.0"\ncreated-by = "a test"\n'
    for path in paths:
        name, version = path.name.split("-")[:2]
        text += f'[[packages]]\nname = "{name}"\nversion = "{version}"\n'
        text += f'wheels = [{{ path = "{path.name}", hashes = {{ sha256 = "{wheels.sha256(path)}" }} }}]\n'
    return text


def test_a_pylock_keeps_its_versions_or_the_nearest_gpu_build_and_must_have_the_indexs_wheels(app):
    runtime = wheels.runtime(app.files, "onnxruntime", "1.22.1")
    run = lock_from(app, "pylock.toml", pylock_of(runtime, wheels.wheel(app.files, "protobuf", "6.0")))
    assert run.code == 0, run.out
    assert versions(app, "gpu")["protobuf"] == "6.0"
    assert versions(app, "cpu")["onnxruntime"] == "1.22.1"
    assert versions(app, "gpu")["onnxruntime-gpu"] == "1.22.0"

    private = wheels.wheel(app.bin, "protobuf", "6.0", {"private.py": ""})
    run = lock_from(app, "pylock.toml", pylock_of(runtime, private))
    assert run.error == "resolution_failed"
    assert "wheels that were locked for `protobuf==6.0` (pylock.toml, line 8)" in run["error"]["message"]


def test_a_pin_with_no_wheel_for_the_projects_python_is_an_error(app):
    wheels.runtime(app.files, "onnxruntime", "1.20.0", tag=_only("3.12"))
    (app.folder / ".python-version").write_text("3.14.1\n")
    run = lock_from(app, "requirements.txt", "onnxruntime==1.20.0\n")
    assert run.error == "resolution_failed"
    assert "Python 3.14" in run["error"]["message"]
    assert "`onnxruntime==1.20.0` (requirements.txt, line 1)" in run["error"]["message"]
    assert not app.locks.exists()
