"""A swap is undone whole, wherever it and its recovery are cut short, and nothing else is touched."""

import itertools
import json
import os
import shutil
from contextlib import suppress
from pathlib import Path

import pytest

from setup_tool.environment import journal

from ..kit.saboteur import sabotage
from ..kit.world import EXHAUSTIVE, snapshot


class Crash(BaseException):
    pass


def crash():
    raise Crash


def two_swaps(root):
    """Replaces a file twice, removes a folder, and adds another."""
    for name in ("site/pkg/a.py", "site/pkg/__pycache__/a.cpython-311.pyc", "site/old/b.py"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("old")
    transaction = journal.Transaction(root / ".imprint")

    def run():
        for text in ("new", "newer"):
            staging = transaction.new_folder()
            names = {
                str(root / name): str(staging / str(n))
                for n, name in enumerate(["site/pkg/a.py", f"site/{text}/x/c.py"])
            }
            for staged in names.values():
                Path(staged).write_text(text)
            transaction.swap([str(root / "site/old/b.py"), str(root / "site/new/x/c.py")], names, [str(root / "site")])

    return run


def test_recovery_survives_a_crash_at_every_step_of_the_swap_and_of_itself(tmp_path):
    cases = 0
    for first in itertools.count(1):
        for second in itertools.count(1) if EXHAUSTIVE else itertools.count(1 + first % 4, 4):
            root = tmp_path / f"{first}-{second}"
            run = two_swaps(root)
            before = snapshot(root)
            with sabotage(first, crash) as changes, suppress(Crash):
                run()
            with sabotage(second, crash) as undone, suppress(Crash):
                journal.recover(root / ".imprint")
            journal.recover(root / ".imprint")
            assert snapshot(root) == before, (first, second)
            assert journal.leftovers(root / ".imprint") == []
            cases += 1
            shutil.rmtree(root)
            if len(undone) < second:
                break
        if len(changes) < first:
            break
    assert cases > (500 if EXHAUSTIVE else 125)


def test_an_undo_that_is_interrupted_finishes_first(tmp_path):
    def interrupt():
        raise KeyboardInterrupt

    for point in range(1, 12):
        root = tmp_path / str(point)
        root.mkdir()
        for name in "abc":
            (root / name).write_text("old")
        transaction, before = journal.Transaction(root / ".imprint"), snapshot(root)
        staged = transaction.new_folder() / "a"
        staged.write_text("new!")
        transaction.swap([str(root / "b"), str(root / "c")], {str(root / "a"): str(staged)}, [])
        with sabotage(point, interrupt), suppress(KeyboardInterrupt), transaction:
            pass
        assert (snapshot(root), journal.leftovers(root / ".imprint")) == (before, []), point


@pytest.mark.parametrize("path", ["../precious", "ABSOLUTE"])
def test_a_journal_cannot_reach_outside(tmp_path, path):
    precious, swap = tmp_path / "precious", tmp_path / "env/.imprint/swap-000001"
    precious.write_text("mine")
    swap.mkdir(parents=True)
    placed = [[".imprint/swap-000001/staged", path.replace("ABSOLUTE", str(precious))]]
    (swap / "journal.json").write_text(
        json.dumps({"schema": 1, "swaps": [{"displaced": [], "placed": placed, "folders": []}]})
    )
    with pytest.raises(Exception, match="damaged"):
        journal.recover(swap.parent)
    assert precious.read_text() == "mine"


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def package(name, version, *files):
    info = f"site/{name}-{version}.dist-info"
    listed = "".join(f"{file},,\n" for file in files)
    return {f"{info}/RECORD": listed, f"{info}/METADATA": version} | {f"site/{file}": version for file in files}


def killed_after_replacing(root, old, new):
    write(root, old)
    transaction = journal.Transaction(root / ".imprint")
    staged = transaction.new_folder()
    write(staged, new)
    incoming = {str(root / name): str(staged / name) for name in new}
    transaction.swap([str(root / name) for name in old], incoming, [])
    [path] = root.glob(".imprint/*/journal.json")
    os.utime(path, (1000, 1000))  # whatever comes next is later, on any clock


def files_in(root):
    return {path.relative_to(root).as_posix(): path.read_text() for path in root.glob("site/**/*") if path.is_file()}


def test_a_placed_file_that_someone_has_written_over_stays(tmp_path):
    killed_after_replacing(tmp_path, {}, {"site/a.py": "ours", "site/b.py": "ours"})
    (tmp_path / "site/a.py").write_text("mine")
    os.utime(tmp_path / "site/a.py", (5, 5))
    journal.recover(tmp_path / ".imprint")
    assert files_in(tmp_path) == {"site/a.py": "mine"}


@pytest.mark.parametrize(
    ("name", "is_put_back"), [("onnxruntime", False), ("onnxruntime_gpu", False), ("onnxruntime_genai", True)]
)
def test_a_package_is_put_back_unless_another_installer_has_installed_it_since(tmp_path, name, is_put_back):
    old, theirs = package("onnxruntime", "1", "ort/old.py"), package(name, "3", "theirs.py")
    killed_after_replacing(tmp_path, old, {})
    write(tmp_path, theirs)
    journal.recover(tmp_path / ".imprint")
    assert files_in(tmp_path) == (theirs | old if is_put_back else theirs)


def test_only_a_folder_that_shows_itself_to_be_a_transactions_is_one(tmp_path):
    ours = {"swap-000001/made-by-imprint-setup": "", "swap-000002/journal.json": "damaged"}
    write(tmp_path, ours | {"swap-000003/notes": "", "swap-trades/journal.json": "[]", "swap-000004": ""})
    for name in ("swap-000005", "swap-empty", "photos"):
        (tmp_path / name).mkdir()
    assert [folder.name for folder in journal.leftovers(tmp_path)] == ["swap-000001", "swap-000002", "swap-000005"]
