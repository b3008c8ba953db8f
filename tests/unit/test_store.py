"""`Setting`, and the one store of what `tune` and `check --save` found."""

import json

import pytest

from setup_tool.documents.stored import SettingFields
from setup_tool.state.tuned import awaits_migration, gather, read_tuned
from setup_tool.user_python.imprint_runtime.tuned import store
from setup_tool.user_python.imprint_runtime.tuned.setting import Setting

CHECKED = {"model": "/m", "size": 1, "modified": 2, "key": None, "provider": "A", "options": {"b": "c"}, "time": ""}


def test_json_has_every_field_of_a_setting():
    assert list(SettingFields.model_fields) == list(Setting._fields)


def test_an_entry_of_an_earlier_release_gets_the_defaults():
    assert Setting.of({"provider": "A", "model": "/m"}) == Setting("A")
    assert SettingFields(provider="A", options={}).setting == Setting("A")


def test_a_programs_own_options_hold_only_on_its_provider_and_only_where_the_setting_has_none():
    setting = Setting("A", {"b": "ours"})
    assert setting.over(Setting("A", {"b": "its", "c": "its"})).options == {"b": "ours", "c": "its"}
    assert setting.over(Setting("B", {"c": "its"})) == setting


def write(path, **content):
    path.write_text(json.dumps({"schema": 1, **content}))


def test_models_json_is_read_where_it_lies_and_then_copied_whole(tmp_path):
    entry = {**CHECKED, "note": "the user's"}
    write(tmp_path / "models.json", models=[entry, {"model": "/cut short"}])
    write(tmp_path / "tuned.json", theirs=1)
    before = (tmp_path / "models.json").read_bytes()
    assert store.checked_in(str(tmp_path)) == [entry]
    assert awaits_migration(read_tuned(tmp_path))
    assert gather(tmp_path, None) == []
    stored = json.loads((tmp_path / "tuned.json").read_text())
    assert stored == {"schema": 1, "theirs": 1, "models": [], "checked": [entry]}
    assert (tmp_path / "models.json").read_bytes() == before
    assert not awaits_migration(read_tuned(tmp_path))
    assert store.entries_in(str(tmp_path)) == []  # so no session gets it unasked


def test_a_new_data_folder_gets_each_kind_of_entry_that_it_lacks(tmp_path):
    tuned, earlier = {**CHECKED, "packages": {}, "gpu": None, "checksum": "of 0.3.0"}, tmp_path / "earlier"
    earlier.mkdir()
    write(earlier / "tuned.json", models=[tuned], checked=[CHECKED | {"model": "/other"}])
    write(tmp_path / "tuned.json", checked=[CHECKED])
    gather(tmp_path, earlier)
    assert (store.entries_in(str(tmp_path)), store.checked_in(str(tmp_path))) == ([tuned], [CHECKED])


@pytest.mark.parametrize(("time", "provider"), [("2026-01-01", "B"), ("2026-03-03", "A")])
def test_of_a_models_entries_in_both_files_the_later_holds(tmp_path, time, provider):
    write(tmp_path / "models.json", models=[CHECKED | {"time": time}])
    write(tmp_path / "tuned.json", checked=[CHECKED | {"provider": "B", "time": "2026-02-02"}])
    file = read_tuned(tmp_path)
    assert ([entry.provider for entry in file.document.checked], file.flaw) == ([provider], None)
