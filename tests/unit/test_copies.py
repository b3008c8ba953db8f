"""Who can read a rewritten copy, and how long it lasts."""

import hashlib
import stat
import tempfile
from pathlib import Path

import pytest

from setup_tool.documents.stored import TunedModel, TunedModels
from setup_tool.state.tuned import add_copy, copies_in, gather, read_tuned, tidy_copies
from setup_tool.user_python.imprint_runtime.tuned import store
from setup_tool.user_python.imprint_runtime.tuned.identity import Digests

from ..kit.world import posix_only

SHA256 = hashlib.sha256(b"copy").hexdigest()


def entry(model, **fields):
    known = {"size": 1, "sha256": "a", "gpu": None, "packages": {}, "time": "", "provider": "CUDA", "options": {}}
    rest = {name: field.default for name, field in TunedModel.model_fields.items() if not field.is_required()}
    return TunedModel(
        **{**rest, **known, "model": str(model), "rewrites": ["products"], "copy_sha256": SHA256, **fields}
    )


def with_a_copy(folder):
    folder.mkdir()
    (folder / "made").write_bytes(b"copy")
    return Path(add_copy(folder, str(folder / "made"), SHA256))


@posix_only
@pytest.mark.parametrize(
    ("closed", "is_public"),
    [(None, True), ("models/m.onnx", False), ("models/weights", False), ("models", False), ("another model", False)],
)
def test_everyone_can_read_a_copy_only_if_everyone_can_read_all_of_its_model(closed, is_public):
    with tempfile.TemporaryDirectory(dir="/tmp") as name:  # pytest's own folders are private
        folder = Path(name)
        copy = with_a_copy(folder / "data")
        assert stat.S_IMODE(copy.parent.stat().st_mode) == 0o700
        (folder / "models").mkdir()
        for path in (folder, folder / "models", folder / "models/m.onnx", folder / "models/weights"):
            path.touch()
            path.chmod(0o750 if closed and path == folder / closed else 0o755)
        (folder / "link.onnx").symlink_to(folder / "models/m.onnx")
        empty = {"size": 0, "sha256": hashlib.sha256().hexdigest()}
        if closed == "another model":
            (folder / "models/m.onnx").write_text("other")
        tidy_copies(folder / "data", [entry(folder / "link.onnx", **empty, data_files={"models/weights": empty})])
        modes = [stat.S_IMODE(path.stat().st_mode) for path in (copy, copy.parent)]
        assert modes == ([0o644, 0o755] if is_public else [0o600, 0o700])


def test_a_copy_that_no_entry_names_is_deleted(tmp_path):
    copy = with_a_copy(tmp_path / "data")
    (copy.parents[1] / "draft").mkdir()
    tidy_copies(tmp_path / "data", [entry("m")])
    assert copies_in(tmp_path / "data") == [copy.parent]
    tidy_copies(tmp_path / "data", [entry("m", rewrites=[], copy_sha256=None)])
    assert not copy.parents[1].exists()


def test_copies_follow_their_entries_to_a_new_data_folder(tmp_path):
    with_a_copy(tmp_path / "old")
    read_tuned(tmp_path / "old").write(TunedModels(models=[entry("m")]))
    gather(tmp_path, tmp_path / "old")
    [moved] = store.entries_in(str(tmp_path))
    assert store.has_its_copy(moved, str(tmp_path), Digests(str(tmp_path)))


@pytest.mark.parametrize(
    "fields", [{"copy_sha256": None}, {"copy_sha256": "../x"}, {"rewrites": [1]}, {"cuda_graphs": 1}]
)
def test_an_entry_names_its_copy_by_a_digest_alone(fields):
    assert store.is_valid(entry("m").entry)
    assert not store.is_valid(entry("m").entry | fields)
