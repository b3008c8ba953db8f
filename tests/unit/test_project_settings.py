"""How `[tool.imprint-setup]` is read."""

import tomllib

import jsonschema
import pytest

from setup_tool.errors import SetupError
from setup_tool.project.search import project_in
from setup_tool.project.table import KEYS, read_table

from ..kit.manual import schema
from ..kit.projects import write_project

TABLE = "[tool.imprint-setup]\n"
SCHEMA = schema("pyproject")


def table_of(folder, lines):
    write_project(folder, TABLE + lines)
    return read_table(project_in(folder))


GOOD = [
    'profile = "gpu"',
    'placement = "in-place"',
    'fallback = ["cuda12", "webgpu"]',
    'fallback = "all"',
    "without = []",
    'without = "cudnn, cufft"',
    'locks = "shipped"',
    "data-dir = 'gpu\\state'",
]


BAD = [
    'profile = "fast"',
    "profile = true",
    'placement = ["overlay"]',
    'fallback = ["cuda11"]',
    "fallback = 12",
    "without = [1]",
    "without = {cudnn = true}",
    'locks = ""',
    "data-dir = 1",
]


@pytest.mark.parametrize("line", GOOD)
def test_what_the_schema_allows_is_read(tmp_path, line):
    jsonschema.validate(tomllib.loads(line), SCHEMA)
    assert list(table_of(tmp_path, line).values) == [line.split()[0].replace("-", "_")]


@pytest.mark.parametrize("line", BAD)
def test_a_bad_value_names_the_file_and_the_key_and_the_schema_refuses_it_too(tmp_path, line):
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(tomllib.loads(line), SCHEMA)
    with pytest.raises(SetupError) as error:
        table_of(tmp_path, line)
    assert error.value.message.startswith(f"{tmp_path / 'pyproject.toml'}: `{line.split()[0]}`")


def test_the_schema_has_every_key():
    assert tuple(SCHEMA["properties"]) == KEYS


def test_an_unknown_key_or_a_misspelt_table_is_a_warning_with_the_right_name(tmp_path):
    of_table, of_key = table_of(tmp_path, 'data_dir = "x"\n[tool.Imprint_setup]').warnings
    assert "[tool.Imprint_setup] is ignored" in of_table
    assert "`data_dir` is ignored" in of_key
    assert "data-dir" in of_key


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_reads_as_a_clean_one(tmp_path, encoding):
    (tmp_path / "pyproject.toml").write_text(f'{TABLE}profile = "cpu"\n', encoding=encoding, newline="\r\n")
    assert read_table(project_in(tmp_path)).values == {"profile": "cpu"}


def test_broken_toml_is_an_error_only_if_it_has_our_table(tmp_path):
    write_project(tmp_path, "[tool.other\n")
    assert read_table(project_in(tmp_path)).values == {}
    with pytest.raises(SetupError, match="line 7"):
        table_of(tmp_path, "profile = cpu\n")


def test_a_workspace_pattern_that_is_no_path_matches_nothing(tmp_path):
    write_project(tmp_path, '[tool.uv.workspace]\nmembers = ["a\\u0000/*"]\n')
    assert project_in(tmp_path).members == ()
