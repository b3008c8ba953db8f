"""Which environment a search ends at. The tools' answers are made up."""

import pytest

from setup_tool.project import tools
from setup_tool.project.search import search_from_here

PROJECT = '[project]\nname = "app"\n'


@pytest.fixture
def search(tmp_path, monkeypatch):
    """Searches from `start` among these files. Each tool that is named is installed, and prints that folder."""
    for name in ("UV_PROJECT", "UV_WORKING_DIR", "UV_PROJECT_ENVIRONMENT", "PDM_PYTHON"):
        monkeypatch.delenv(name, raising=False)

    def run(files, start=".", **answers):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        (tmp_path / start).mkdir(exist_ok=True)
        monkeypatch.chdir(tmp_path / start)
        monkeypatch.setattr(tools.shutil, "which", answers.get)
        monkeypatch.setattr(tools, "ask", lambda command, *_, **__: str(tmp_path / answers[command[0]]))
        return search_from_here(upwards=True)

    return run


def test_a_tool_is_known_by_its_backend_only_if_it_is_installed_and_there_is_no_venv(search, tmp_path):
    files = {"pyproject.toml": '[build-system]\nbuild-backend = "poetry.core.masonry.api"'}
    assert search(files).tool is None
    found = search(files, poetry="its own")
    assert (found.tool, found.place, found.doubt) == (tools.POETRY, tmp_path / "its own", None)
    found = search({".venv/pyvenv.cfg": ""}, poetry="its own")
    assert (found.tool, found.place, found.doubt) == (None, tmp_path / ".venv", None)


def test_a_project_that_uv_is_told_not_to_manage_has_no_tool(search):
    files = {"pyproject.toml": f"{PROJECT}[tool.uv]\nmanaged = false", "uv.lock": "", ".python-version": "3.12"}
    assert search(files, uv="its own").tool is None


def test_a_folders_own_venv_comes_before_the_project_above_with_a_warning(search, tmp_path):
    found = search({"pyproject.toml": PROJECT, ".venv/pyvenv.cfg": "", "sub/.venv/pyvenv.cfg": ""}, "sub")
    assert found.place == tmp_path / "sub/.venv"
    assert str(tmp_path / ".venv") in found.warnings[0]


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"env/pyvenv.cfg": ""}, "but there is"),
        ({"poetry.lock": "", "Pipfile": ""}, "`poetry install` or `pipenv install`"),
        ({"poetry.lock": "", "Pipfile": "", "a/pyvenv.cfg": "", "b/pyvenv.cfg": ""}, "several environments"),
        ({"poetry.lock": "", ".venv/pyvenv.cfg": ""}, "Run `poetry install` first"),
        ({"pixi.lock": ""}, "`pixi` is not on PATH"),
    ],
)
def test_where_another_environment_may_be_meant_there_is_doubt(search, files, words):
    doubt = search({"pyproject.toml": PROJECT, **files}, poetry="a", pipenv="b").doubt
    assert doubt.code == "environment_unclear"
    assert words in str(doubt)
