"""When a kept reply is repeated, and which files of its folder are deleted."""

import time
from types import SimpleNamespace

import pytest

from setup_tool.environment.program import Program
from setup_tool.install import memo
from setup_tool.install.memo import FOLDER, Asked, Memo

LATER = 2**62


@pytest.fixture
def keep(tmp_path, monkeypatch):
    """Keeps a reply that rests on the file `lock`, for a run that started at this time."""
    (tmp_path / "bin").mkdir()
    (tmp_path / "lock").write_text("pins")

    def keep(started):
        monkeypatch.setattr(memo, "time", SimpleNamespace(time_ns=lambda: started))
        asked = Asked(str(tmp_path / "bin/python"), Program(None, True, [], []), always=False)
        Memo(["status"], tmp_path).keep("reply", [str(tmp_path / "lock")], None, asked)
        monkeypatch.setattr(memo, "time", time)

    return keep


def test_a_reply_is_repeated_for_the_same_request_until_a_file_changes(keep, tmp_path):
    keep(LATER)
    assert Memo(["status"], tmp_path).recall() == {"document": "reply"}
    assert Memo(["update"], tmp_path).recall() is None
    (tmp_path / "lock").write_text("other pins")
    assert Memo(["status"], tmp_path).recall() is None


def test_a_file_that_changed_during_the_run_keeps_the_reply_from_being_kept(keep, tmp_path):
    keep((tmp_path / "lock").stat().st_mtime_ns)
    assert not (tmp_path / FOLDER).exists()


def test_only_our_own_files_are_forgotten(keep, tmp_path):
    keep(LATER)
    theirs = tmp_path / FOLDER / f"{'a' * 64}.json"
    theirs.write_text("{}")
    memo.forget(tmp_path)
    assert list(theirs.parent.iterdir()) == [theirs]
