"""The survey reads all that the choice needs, and records what it read."""

import builtins
import io
import os
from contextlib import contextmanager
from pathlib import Path

import pytest

from setup_tool.install.choose.runtimes import choose
from setup_tool.install.prove.attempts import predict
from setup_tool.options import Options
from setup_tool.state.survey import survey

from ..kit.desk import Desk, driver


def beside_pytorch(desk):
    desk.add("nvidia-cudnn-cu12", "9.10").add("nvidia-cublas-cu12", "12.1").add("numpy", "2.0")
    desk.add("cuda-toolkit", "12", requires=["nvidia-cublas-cu12==12.1; extra == 'cublas'"])
    desk.add("torch", "2.10", requires=["cuda-toolkit[cublas]", "nvidia-cudnn-cu12==9.10"])
    (desk.site / "torch/lib").mkdir(parents=True)
    (desk.site / "torch/lib/curand64_10.dll").write_text("curand")


def in_a_project(desk):
    (desk.root.parent / "uv.lock").write_text('name = "onnxruntime"\n')
    (desk.root / "conda-meta").mkdir()
    desk.add("onnxruntime", "1.30").add("fastembed", "1", requires=["onnxruntime"])


ENVIRONMENTS = {
    "empty": lambda desk: None,
    "ours": lambda desk: desk.install("gpu").record("ok"),
    "their GPU build": lambda desk: desk.add("onnxruntime-gpu", "1.26.0").add("nvidia-cublas-cu12", "12.1"),
    "beside PyTorch": beside_pytorch,
    "in a project": in_a_project,
}


@pytest.fixture(params=ENVIRONMENTS)
def desk(tmp_path, request):
    desk = Desk(tmp_path)
    ENVIRONMENTS[request.param](desk)
    return desk


@contextmanager
def paths_looked_at():
    seen = []

    def spying(function):
        def spy(path=".", *arguments, **named):
            if not isinstance(path, int):
                seen.append(os.fspath(path))
            return function(path, *arguments, **named)

        return spy

    with pytest.MonkeyPatch.context() as patch:
        for module, names in {os: "stat lstat listdir scandir access", io: "open", builtins: "open"}.items():
            for name in names.split():
                patch.setattr(module, name, spying(getattr(module, name)))
        yield seen


@pytest.mark.parametrize("placement", ["in-place", "overlay"])
def test_the_choice_looks_at_no_file(desk, placement):
    for desk.answer in (driver(), driver("12.8")):
        snapshot = desk.snapshot(placement=placement)
        with paths_looked_at() as seen:
            predict(snapshot, choose(snapshot))
        assert seen == []


def test_whatever_the_survey_looks_at_is_recorded_or_shows_in_a_folder_that_is(desk, tmp_path):
    options = Options(locks=desk.own_locks())
    with paths_looked_at() as seen:
        recorded = set(map(Path, survey(options, desk.environment, desk.driver).reads))
    unnoticed = []
    for path in map(Path, dict.fromkeys(seen)):
        if tmp_path not in path.parents or path in recorded or path.is_dir():
            continue
        if path.parent.suffix == ".dist-info":  # an installer replaces the whole folder
            continue
        nearest_folder = next(folder for folder in path.parents if folder.exists())
        comes_with_a_build = nearest_folder == desk.site / "onnxruntime"
        if path.exists() or not (nearest_folder in recorded or comes_with_a_build):
            unnoticed.append(path)
    assert unnoticed == []
    assert desk.site in recorded
    assert tmp_path / "own/gpu.lock.txt" in recorded
