"""When `watch` updates, on a made-up clock and with made-up updates."""

import itertools
from pathlib import Path
from types import SimpleNamespace

import pytest

from setup_tool.commands import watch
from setup_tool.documents.runs import Result
from setup_tool.errors import SetupError
from setup_tool.messages import Reason
from setup_tool.options import Options


class EnoughError(Exception):
    pass


class Scene:
    """It stands in for the clock and for the detector. `undo` says whether the environment keeps changing."""

    root, lock_files, recording = Path("env"), (), None

    def __init__(self, undo):
        self.now, self.updates, self.events, self._undo = 0.0, [], [], undo

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds

    def read(self, probe=False):
        return {"environment": {"is_ours": not self._undo}}

    def after_an_update(self, before):
        return {"environment": {"is_ours": True}}

    def pauses(self):
        """Between updates, less the wait for quiet."""
        return [later - earlier - watch._SETTLE for earlier, later in itertools.pairwise(self.updates)]


@pytest.fixture
def play(monkeypatch):
    def play(outcomes, undo=False, interval=1):
        scene = Scene(undo)

        def update(watcher):
            scene.updates.append(scene.now)
            if len(scene.updates) > len(outcomes):
                raise EnoughError
            return outcomes[len(scene.updates) - 1]

        monkeypatch.setattr(watch, "time", scene)
        monkeypatch.setattr(watch, "ChangeDetector", lambda options: scene)
        monkeypatch.setattr(watch, "processes", SimpleNamespace(writing=list, installing_into=lambda root: []))
        monkeypatch.setattr(watch, "locate_unchecked", lambda options: SimpleNamespace(exists=True))
        monkeypatch.setattr(watch.Watcher, "_update", update)
        monkeypatch.setattr(watch.Watcher, "_culprit", lambda watcher: "It is pip.")
        with pytest.raises(EnoughError):
            watch.Watcher(Options(), interval, scene.events.append).run()
        return scene

    return play


def result(code="gpu_ok"):
    return Result.model_construct(
        onnxruntime="1.32.0", device="cuda", reason=Reason(code, ""), changed=True, warnings=[]
    )


@pytest.mark.parametrize("outcome", [SetupError("lock_invalid", "", ""), result("smoke_inconclusive")])
def test_after_a_failure_it_tries_again_after_a_pause_that_doubles_up_to_an_hour(play, outcome):
    assert play([outcome] * 5, interval=300).pauses() == [600, 1200, 2400, 3600, 3600]


def test_it_backs_off_once_its_work_has_been_undone_three_times(play):
    scene = play([result()] * 5, undo=True)
    assert scene.pauses() == [1, 1, 1, 8, 16]
    assert [event.event for event in scene.events if "It is pip." in event.message] == ["backing_off"] * 2


def test_work_that_is_undone_less_than_three_times_an_hour_is_repaired_at_once(play):
    assert play([result()] * 6, undo=True, interval=1800).pauses() == [1800] * 6
