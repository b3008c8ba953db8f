"""Which sources pip's and uv's settings give, in what order, and which password each gets."""

import os
from pathlib import Path

import pytest

from setup_tool import SetupError
from setup_tool.options import Options
from setup_tool.wheels.configuration import configured_sources, pip_settings
from setup_tool.wheels.network import Credentials
from setup_tool.wheels.sources import Role, Source

A, B, C, D = (f"https://{name}.example/simple" for name in "abcd")
PROJECT = '[project]\nname = "app"\nversion = "1"\n'


@pytest.fixture(autouse=True)
def arrange(tmp_path, monkeypatch):
    """No settings but the variables and files that it is given. `user` is the user's uv.toml."""
    for name in list(os.environ):
        if name.startswith(("PIP_", "UV_")):
            monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)

    def arrange(user=None, project=None, **variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        if user:
            (tmp_path / "uv").mkdir(exist_ok=True)
            (tmp_path / "uv/uv.toml").write_text(user)
        if project:
            (tmp_path / "pyproject.toml").write_text(PROJECT + project)

    arrange(PIP_CONFIG_FILE=os.devnull, NETRC=os.devnull, UV_NO_SYSTEM_CONFIG=1)
    arrange(XDG_CONFIG_HOME=tmp_path, APPDATA=tmp_path)
    return arrange


def order(*file_options, for_locking=True, **options):
    sources = configured_sources(Options(**options), file_options=file_options, for_locking=for_locking)
    return [(source.url, source.role.name) for source in sources.places]


def uv_index(url, *lines):
    return "\n".join(["[[tool.uv.index]]", f'url = "{url}"', *lines, ""])


def test_uvs_indexes_come_before_the_default_and_pips_extra_ones_are_merged_with_it(arrange):
    arrange(project=uv_index(A) + uv_index(D, "explicit = true"), PIP_INDEX_URL=B, PIP_EXTRA_INDEX_URL=C)
    assert order() == [(A, "RANKED"), (B, "MERGED"), (C, "MERGED"), (D, "SPARE")]


def test_a_files_index_replaces_pips_to_lock_and_follows_it_to_install(arrange):
    arrange(PIP_INDEX_URL=A, PIP_EXTRA_INDEX_URL=B)
    assert order(("index-url", C)) == [(C, "MERGED")]
    assert order(("index-url", C), for_locking=False) == [(A, "MERGED"), (B, "MERGED"), (C, "MERGED")]


def test_a_files_extra_index_precedes_the_default_only_if_that_is_uvs(arrange):
    arrange(PIP_INDEX_URL=A)
    assert order(("extra-index-url", B)) == [(A, "MERGED"), (B, "MERGED")]
    arrange(UV_DEFAULT_INDEX=C)
    assert order(("extra-index-url", B)) == [(B, "RANKED"), (C, "MERGED"), (A, "SPARE")]


@pytest.mark.parametrize(
    "settings",
    [{"UV_DEFAULT_INDEX": A}, {"UV_INDEX_URL": A}, {"project": uv_index(A, "default = true")}],
    ids=lambda settings: next(iter(settings)),
)
def test_to_install_pips_index_comes_after_the_default_that_uv_is_given(arrange, settings):
    arrange(**settings)
    assert order(for_locking=False) == [(A, "MERGED")]
    arrange(PIP_INDEX_URL=B)
    assert order(for_locking=False) == [(A, "MERGED"), (B, "SPARE")]


def test_the_flag_replaces_only_the_default_index(arrange):
    arrange(project=uv_index(A) + uv_index(B, "default = true"), PIP_EXTRA_INDEX_URL=C)
    assert order(index_url=D) == [(A, "RANKED"), (D, "MERGED"), (C, "MERGED"), (B, "SPARE")]


@pytest.mark.parametrize(
    ("loser", "settings", "file_options"),
    [
        ("uv's default index", {"user": f'index-url = "{B}"', "PIP_INDEX_URL": A}, []),
        ("pip's index", {"UV_DEFAULT_INDEX": A, "PIP_INDEX_URL": B}, []),
        ("pip's extra index", {"UV_DEFAULT_INDEX": A, "PIP_EXTRA_INDEX_URL": B}, []),
        ("the requirements' --index-url", {"project": uv_index(A, "default = true")}, [("index-url", B)]),
    ],
)
def test_a_default_that_loses_is_spare_and_gets_a_warning(arrange, loser, settings, file_options):
    arrange(**settings)
    assert order(*file_options) == [(A, "MERGED"), (B, "SPARE")]
    [warning] = configured_sources(Options(), file_options=file_options, for_locking=True).passed_over
    assert f"not at {loser}" in warning.message


def test_one_index_under_two_names_gets_no_warning(arrange):
    arrange(UV_DEFAULT_INDEX=A, PIP_INDEX_URL=A.replace("//", "//me:x@") + "/")
    assert configured_sources(Options(), for_locking=True).passed_over == ()


def test_this_machines_folders_serve_an_install_and_no_lock(arrange, tmp_path):
    arrange(PIP_INDEX_URL=A, PIP_FIND_LINKS="one", UV_FIND_LINKS="two", PIP_EXTRA_INDEX_URL=tmp_path)
    one, two = ((tmp_path / name).as_uri() for name in ("one", "two"))
    assert order() == [(A, "MERGED")]
    assert order(for_locking=False, offline=True) == [(one, "LINKS"), (tmp_path.as_uri(), "MERGED"), (two, "LINKS")]


def test_no_index_in_a_file_leaves_none_and_in_pips_settings_leaves_the_files(arrange):
    arrange(PIP_INDEX_URL=A)
    assert order(("no-index", ""), ("extra-index-url", B)) == []
    arrange(PIP_NO_INDEX="yes")
    assert order(("extra-index-url", B)) == [(B, "MERGED")]


@pytest.mark.parametrize(
    ("words", "settings"),
    [
        ("`index` has a value", {"project": '[tool.uv]\nindex = "https://me:SECRET@corp.example"'}),
        ("not valid TOML", {"user": 'index-url = "https://me:SECRET@corp.example'}),
        ("neither a valid", {"UV_INDEX": "me:SECRET@corp.example/simple"}),
        ("no such file", {"UV_CONFIG_FILE": "nowhere.toml"}),
    ],
)
def test_what_is_wrong_with_uvs_settings_is_named_without_its_password(arrange, words, settings):
    arrange(**settings, PIP_INDEX_URL=A)
    problem = configured_sources(Options()).problems[0]
    assert words in problem.message
    assert "SECRET" not in str(problem)


def test_pips_variables_beat_its_install_section_which_beats_its_global_one(arrange, tmp_path):
    weak = "[global]\nproxy = weak\ncert = weak\n[install]\ndefault_timeout = 7\nretries = 7\n"
    (tmp_path / ("pip.ini" if os.name == "nt" else "pip.conf")).write_text(weak)
    (tmp_path / "strong").write_text("[global]\nproxy =\ncert = strong\ntimeout = 8\n")
    arrange(PIP_CONFIG_FILE=tmp_path / "strong", PIP_RETRIES=9)
    pip = pip_settings(str(tmp_path))
    assert [pip.get(name) for name in ("proxy", "cert", "timeout", "retries")] == [None, "strong", "7", "9"]
    (tmp_path / "strong").write_text("https://me:SECRET@corp.example")
    with pytest.raises(SetupError, match="not a valid pip configuration") as error:
        pip_settings(str(tmp_path))
    assert "SECRET" not in str(error.value)


def test_a_password_goes_only_to_its_own_host_and_to_the_nearest_index_there():
    credentials = Credentials(
        [
            Source("https://me:top@a.example/", True, Role.MERGED),
            Source("https://me:n%40ar@a.example/team/simple", True, Role.MERGED),
            Source("https://a.example/public", True, Role.RANKED, authenticate="never"),
            Source("https://TOKEN@b.example/simple", True, Role.MERGED),
        ]
    )
    assert credentials.find("https://a.example/team/simple/x/") == ("me", "n@ar")
    assert credentials.find("https://a.example/files/x.whl") == ("me", "top")
    assert credentials.find("https://b.example/files/x.whl") == ("TOKEN", "")
    for elsewhere in ("https://a.example/public/x/", "https://a.example:444/", "https://c.example/team/simple/x/"):
        assert credentials.find(elsewhere) is None


@pytest.mark.skipif(os.name == "nt", reason="it is read with another call")
def test_a_pip_conf_that_only_root_may_read_is_skipped(arrange, tmp_path, monkeypatch):
    (tmp_path / "pip.conf").write_text(f"[global]\nindex-url = {A}")
    arrange(PIP_CONFIG_FILE=tmp_path / "pip.conf", PIP_TIMEOUT=3)

    def denied(path, mode):  # a mode would not stop root
        raise PermissionError

    monkeypatch.setattr(Path, "open", denied)
    assert pip_settings(str(tmp_path)) == {"config-file": str(tmp_path / "pip.conf"), "timeout": "3"}
