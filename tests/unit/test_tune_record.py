"""How the tallies of a program's processes are added up."""

from setup_tool.tune import record
from setup_tool.user_python.imprint_runtime.record.tallies import Tally
from setup_tool.user_python.imprint_runtime.tuned.identity import Digests

MODEL = {"model": "m", "identity": {"size": 1}, "conditions": {}, "path": None, "home": "", "is_seeded": False}


def recording_of(folder, *processes):
    """Each has its provider, the seconds that its session took, and those of each call."""
    for provider, loading, calls in processes:
        way = {"use": provider, "provider": provider, "options": {}, "session_options": {}, "fork_signs": [provider]}
        tally = Tally(str(folder), MODEL | way)
        tally.add_session(loading)
        for number, seconds in enumerate(calls):
            tally.add_call(seconds, shapes=0, is_first=number == 0)
        tally.write()
    [recording] = record.read_recordings(folder, Digests(str(folder)))
    return recording


def test_the_costliest_way_is_timed_and_the_calls_of_every_way_count(tmp_path):
    recording = recording_of(tmp_path, ("cpu", 0, [2] * 2), ("cpu", 0, [2]), ("gpu", 0, [0.25] * 20))
    assert (recording.provider, recording.processes, recording.calls_in_this_way) == ("cpu", 2, 3)
    assert (recording.calls, recording.seconds_for_any_call) == (23, 11 / 23)
    assert (recording.providers, recording.fork_signs) == ({"cpu", "gpu"}, ["cpu", "gpu"])


def test_a_way_that_was_never_run_does_not_count_however_slow_it_was_to_load(tmp_path):
    recording = recording_of(tmp_path, ("cpu", 0, [1] * 3), ("gpu", 60, []))
    assert (recording.provider, recording.providers) == ("cpu", {"cpu"})
    assert recording.calls == recording.calls_in_this_way == 3
