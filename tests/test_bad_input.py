"""Bad input gives one clear message, exit 1, and an untouched environment."""

import json
import os
import platform
import shutil
import sys

import pytest

from .kit import wheels
from .kit.world import ON_GPU, PROVEN, posix_only, read_only

HASH = "--hash=sha256:" + "a" * 64


BAD_LOCKS = [
    (None, "lock_missing", "gpu.lock.txt"),
    ("# nothing\n", "lock_invalid", "is empty"),
    ("\nonnxruntime-gpu==1.32.0\n", "lock_invalid", "gpu.lock.txt, line 2"),
    (f"onnxruntime-gpu==1.32.0 {HASH}\n", "hash_mismatch", "gpu.lock.txt, line 1"),
    (f"onnxruntime-gpu==9.9 {HASH}\nother==1 {HASH}\n", "wheel_missing", "onnxruntime-gpu 9.9, other 1"),
    ("#" * (17 << 20), "file_too_large", "16 MB"),
]


def test_a_bad_lock(world):
    world.run("--profile", "cpu")
    before, path = world.snapshot(), world.locks / "gpu.lock.txt"
    for text, code, words in BAD_LOCKS:
        path.unlink() if text is None else path.write_text(text)
        run = world.run("--profile", "auto")
        assert run.error == code
        assert words in run["error"]["message"]
        assert run["error"]["fix"]
        assert (world.snapshot(), world.litter(), world.state_file.exists()) == (before, [], False)
        assert world.run("update")["profile"] == "cpu"


def test_a_failed_first_run_leaves_no_environment(world):
    world.server.close()
    assert world.run("--venv", "deep/er/env").error == "index_unreachable"
    assert not (world.folder / "deep").exists()


def test_a_cpu_build_that_does_not_run_is_undone(world):
    world.run("--profile", "cpu")
    before = world.snapshot()
    world.lock("cpu", wheels.runtime(world.files, "onnxruntime", "1.33.0", fault="import"))
    assert world.run().error == "runtime_broken"
    assert world.snapshot() == before


def test_a_fallback_that_cannot_be_fetched_undoes_the_run_and_keeps_the_verdict(world):
    before = world.snapshot()
    world.cpu.unlink()
    assert world.run(STAND_IN_FAULT="209").error == "wheel_missing"
    assert (world.snapshot(), world.state["ort_gpu"]) == (before, "broken")


@pytest.mark.parametrize(
    ("files", "record"),
    [
        ({"../../../../escaped.py": "x"}, ""),
        ({"/tmp/escaped.py": "x"}, ""),
        ({"evil-1.data/scripts/../../escaped.py": "x"}, ""),
        ({"evil.py": "x"}, "../../../../escaped.py,,\n"),
    ],
)
def test_a_wheel_that_points_outside_is_refused(world, files, record):
    world.lock("cpu", world.cpu, wheels.wheel(world.files, "evil", "1", files, record_extra=record))
    before = world.snapshot()
    run = world.run("--profile", "cpu")
    assert run.error == "wheel_invalid"
    assert "outside the environment" in run["error"]["message"]
    assert (world.snapshot(), list(world.folder.rglob("escaped.py"))) == (before, [])


def test_an_installed_record_that_points_outside_is_refused(world):
    world.run("--profile", "cpu")
    precious = world.folder / "precious"
    precious.write_text("mine")
    with next(world.site.glob("onnxruntime-*/RECORD")).open("a", encoding="utf-8") as record:
        record.write(f"{precious},,\n")
    assert world.run("--profile", "gpu").error == "record_invalid"
    assert precious.read_text() == "mine"


def test_a_wheel_that_is_no_zip_is_refused(world):
    junk = world.files / "junk-1-py3-none-any.whl"
    junk.write_text("not a zip")
    world.lock("cpu", world.cpu, junk)
    assert world.run("--profile", "cpu").error == "wheel_invalid"


def test_a_folder_that_is_no_environment_is_left_alone(world):
    assert world.run("--venv", world.files).error == "not_an_environment"
    assert not (world.files / ".imprint").exists()
    assert world.run("--python", world.cpu).error == "python_unusable"
    assert world.run("--python", "no-such-python").error == "python_unusable"
    assert world.run("--wheelhouse", "nowhere").error == "wheelhouse_missing"


@posix_only
def test_an_externally_managed_python_is_refused(world):
    pretend = f"sys.base_prefix = sys.prefix; p = sysconfig.get_paths(); p['stdlib'] = {str(world.bin)!a}"
    (world.site / "pretend.pth").write_text(f"import sys, sysconfig; {pretend}; sysconfig.get_paths = p.copy\n")
    (world.bin / "EXTERNALLY-MANAGED").touch()
    assert world.run("--python", world.python).error == "externally_managed"
    assert list(world.venv.glob(".imprint*")) == []


@pytest.mark.parametrize("option", ["--venv", "--data-dir", "--cache-dir"])
def test_an_unwritable_folder(world, option):
    before = world.snapshot()
    run = world.run(option, world.bin / "inside", command=read_only(world.bin))
    assert run.error == "not_writable"
    assert str(world.bin) in run["error"]["message"]
    assert world.snapshot() == before


@pytest.mark.parametrize("name", ["gpu_state.json", "profile.json"])
def test_an_unreadable_file_is_set_aside_and_a_newer_or_huge_one_is_refused(world, name):
    path = world.state_file.with_name(name)
    path.parent.mkdir()
    for text, code in (('{"schema": 2}', "schema_too_new"), (" " * (2 << 20), "file_too_large")):
        path.write_text(text)
        assert world.run().error == code
        assert path.read_text() == text
    path.write_text('{"cut off')
    assert "unreadable (invalid JSON at line 1, column 2)" in world.run("status").warnings
    assert path.exists()
    assert "unreadable (invalid JSON at line 1, column 2)" in world.run("--profile", "cpu").warnings
    assert path.with_name(f"{name}.unreadable-1").read_text() == '{"cut off'


def test_a_profile_file_as_powershell_saves_it(world):
    path = world.state_file.with_name("profile.json")
    path.parent.mkdir()
    path.write_text('{\r\n "Profile": "CPU", "theme": "dunkelgrün"\r\n}', encoding="utf-16")
    assert world.run("--dry-run")["profile"] == "cpu"
    world.run("--profile", "auto")
    assert json.loads(path.read_text())["theme"] == "dunkelgrün"
    assert world.run("--dry-run")["profile"] == "auto"
    path.write_text('{"profile": "tpu"}')
    assert world.run().error == "profile_invalid"


def test_programs_read_the_records_in_a_legacy_code_page_as_a_run_does(world):
    world.run("--placement", "overlay")
    for path in (world.state_file, world.state_file.with_name("runtime.json")):
        path.write_text(path.read_text().replace("{", '{"note": "café",', 1), encoding="cp1252")
    assert world.gets(PROVEN) == ON_GPU


def test_a_run_names_the_active_conda_environment_and_doctor_looks_at_it(world):
    conda = world.venv = world.venv.rename(world.folder / "conda")
    world.env |= {"CONDA_PREFIX": str(conda), "CONDA_DEFAULT_ENV": "app"}
    if os.name == "nt":
        pytest.skip("conda's layout there is not a virtual environment's")
    run = world.run()
    assert (run.error, world.python in run["error"]["fix"]) == ("environment_unclear", True)
    assert not (world.folder / ".venv").exists()
    assert world.run("status")["environment"] == str(conda)
    assert world.run("doctor").findings == ["runtime_missing"]


def test_venv_with_python_creates_the_environment_from_it(world):
    assert world.run("--venv", "new", "--python", world.python, "--profile", "cpu")["environment"].endswith("new")


def test_a_wheel_that_needs_a_newer_glibc_says_so(world):
    if sys.platform != "linux":
        pytest.skip("needs Linux")
    world.lock(
        "cpu", world.cpu, wheels.wheel(world.files, "new", "1", tag=f"py3-none-manylinux_2_99_{platform.machine()}")
    )
    assert "glibc 2.99" in world.run("--profile", "cpu")["error"]["fix"]


def test_remembered_locks_that_are_gone_are_an_error(world):
    world.run()
    shutil.rmtree(world.locks)
    assert world.run("update", IMPRINT_LOCKS=None).error == "lock_missing"


@pytest.mark.parametrize("arguments", [["statsu"], ["--placement", "overlay", "--no-autoload"]])
def test_wrong_usage_exits_2_with_json_too(world, arguments):
    run = world.run(*arguments)
    assert (run.code, run["error"]["code"]) == (2, "usage")
