"""Where each setting comes from, and what keeps programs from the runtime that was chosen."""

import json
from dataclasses import replace

import pytest

from setup_tool import SetupError
from setup_tool.environment.program import Program
from setup_tool.install.summary import situation
from setup_tool.options import Options
from setup_tool.state.current_runtime import find_copy_in_front, find_interference
from setup_tool.state.settings import resolve

from ..kit.desk import Desk


@pytest.fixture
def desk(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / ".venv/.imprint").mkdir(parents=True)
    return Desk(tmp_path)


def store(desk, name, **content):
    (desk.root / ".imprint" / name).write_text(json.dumps(content))


def table(desk, lines):
    (desk.root.parent / "pyproject.toml").write_text(f'[project]\nname = "a"\n[tool.imprint-setup]\n{lines}')


def test_each_setting_comes_from_the_first_place_that_has_it(desk, tmp_path):
    every = {"profile": "gpu", "placement": "overlay", "fallback": "webgpu", "without": "cufft", "autoload": "off"}
    (tmp_path / "bundle.json").write_text(json.dumps(every))
    table(desk, 'profile = "gpu"\nplacement = "overlay"\nfallback = "webgpu"\nwithout = []')
    store(desk, "profile.json", profile="gpu", placement="overlay", Fallback="CUDA12")
    options = Options(profile="cpu", placement="in-place", from_variables=("placement",), locks=tmp_path)
    settings = resolve(options, desk.environment)
    assert [(each.value, each.source) for each in settings.origins[:5]] == [
        ("cpu", "option"),
        ("in-place", "variable"),
        ("cuda12", "saved"),
        ("none", "project"),
        ("off", "bundle"),
    ]
    assert (settings.profile, settings.fallback, settings.without, settings.autoload) == ("cpu", ("cuda12",), (), False)


def test_a_bad_saved_value_stops_a_run_that_does_not_give_the_option(desk):
    store(desk, "profile.json", placement="sideways")
    with pytest.raises(SetupError) as error:
        resolve(Options(), desk.environment)
    assert error.value.code == "profile_invalid"
    assert resolve(Options(placement="overlay"), desk.environment).placement == "overlay"


@pytest.mark.parametrize(("chosen", "folder", "moves"), [(["data_dir"], "mine", False), ([], "teams", True)])
def test_only_a_data_folder_that_the_user_chose_comes_before_the_projects(desk, tmp_path, chosen, folder, moves):
    table(desk, 'data-dir = "teams"')
    store(desk, "environment.json", locks="shipped", data_dir=str(tmp_path / "mine"), chosen=chosen)
    settings = resolve(Options(), desk.environment)
    assert settings.data_dir == tmp_path / folder
    assert settings.moves_from == (tmp_path / "mine" if moves else None)


def test_the_table_is_remembered_while_its_file_is_missing_and_not_once_it_is_taken_out(desk, tmp_path):
    file = tmp_path / "pyproject.toml"
    store(desk, "environment.json", defaults={"file": str(file), "values": {"profile": "cpu"}})
    assert resolve(Options(), desk.environment).profile == "cpu"
    file.write_text('[project]\nname = "a"\n')
    assert resolve(Options(), desk.environment).profile == "auto"


def importing(folder, hook_ran=True):
    return Program(str(folder / "onnxruntime/__init__.py"), hook_ran, [], [])


def test_what_an_interpreter_imports_decides_whether_something_interferes(desk, tmp_path, monkeypatch):
    desk.run(placement="overlay")
    snapshot = desk.snapshot()
    overlay = snapshot.contents.active_overlay.folder
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "theirs"))
    assert find_interference(snapshot, importing(overlay), expects_gpu=True) is None
    assert find_interference(snapshot, None, expects_gpu=False) is None
    for program, code, words in [
        (None, "python_unusable", "does not start"),
        (importing(desk.site, hook_ran=False), "no_autoload", "does not run"),
        (importing(desk.site), "runtime_shadowed", "bypasses the hook"),
        (importing(tmp_path / "theirs"), "runtime_shadowed", "on PYTHONPATH"),
        (importing(tmp_path), "runtime_shadowed", "working folder"),
        (importing(tmp_path / "elsewhere"), "runtime_shadowed", str(tmp_path / "elsewhere")),
        (Program(None, True, [], []), "runtime_shadowed", "find no ONNX Runtime"),
    ]:
        reason = find_interference(snapshot, program, expects_gpu=True).reason
        assert (reason.code, words in reason.message) == (code, True), reason
    monkeypatch.setenv("IMPRINT_OVERLAY", "0")
    assert "IMPRINT_OVERLAY is 0" in find_interference(snapshot, importing(desk.site), expects_gpu=True).reason.message


def test_a_reply_describes_the_copy_in_front_and_keeps_its_attempts(desk, tmp_path):
    outcome = desk.install("gpu").record("ok").outcome()
    assert find_copy_in_front(outcome.snapshot, importing(desk.site)) is None
    interference = replace(find_copy_in_front(outcome.snapshot, importing(tmp_path)), version="1.20")
    fields = situation(outcome, interference, "onnxruntime-gpu", "1.32.0", "onnxruntime 1.30")
    assert (fields["runtime"], fields["onnxruntime"], fields["pip_shows"]) == ("cpu", "1.20", None)
    assert (fields["reason"].code, fields["attempts"][-1].reason.code) == ("runtime_shadowed", "gpu_ok")
