"""Programs that tune themselves. A tuner waits for a quiet machine, so these have a `/proc/stat` of their own."""

import json
import os
import signal
import threading
import time
from contextlib import contextmanager, suppress

import psutil
import pytest

from .kit.models import EMBEDDING, give_setting, save
from .kit.world import finish, linux_only, wait_for, with_mounts
from .test_tune import APP, BANNER, CPU, CUDA, write
from .test_watch import Watch

pytestmark = linux_only

WAITS = 'open(f"ready-{os.getpid()}", "w").close()\nwhile not os.path.exists("go"): time.sleep(0.05)\n'


@pytest.fixture(autouse=True)
def machine(world):
    world.env["STAND_IN_SLOW"] = CPU
    world.add_graph_tools()
    save(world, EMBEDDING)
    (world.folder / "stat").write_text("cpu 0 0 0 0 0 0 0 0 0 0\nbtime 0\n")
    yield
    for process in tuners(world):
        with suppress(psutil.Error):
            process.kill()


@contextmanager
def busy(world):
    def tick():
        with (world.folder / "stat").open("r+b", buffering=0) as file:
            while not done.wait(0.02):
                os.pwrite(file.fileno(), f"cpu {time.monotonic() * 100:.0f} 0 0 0 0 0 0 0 0 0\nbtime 0\n".encode(), 0)

    done, thread = threading.Event(), threading.Thread(target=tick)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def start(world, *mounts, **env):
    python = with_mounts(["--bind", world.folder / "stat", "/proc/stat"], *mounts, command=[world.python])
    return world.start("app.py", command=python, **env)


def output(world, source=APP, *mounts, **env):
    write(world, source)
    run = finish(start(world, *mounts, **env))
    assert (run.code, run.err.replace(BANNER, "")) == (0, "")
    return run.out.split()[-1]


def tuners(world):
    found = []
    for process in psutil.process_iter(["cmdline"]):
        words = process.info["cmdline"] or []
        if world.python in words and any("tune.waiter" in word for word in words):
            found.append(process)
    return found


def recordings(world):
    return [path for path in world.folder.glob("cache/recordings-v1/*") if path.is_dir()]


def until_tuned(world):
    wait_for(lambda: not tuners(world))
    assert recordings(world) == []


def tries(world):
    file = world.venv / ".imprint/tries.json"
    return sum(model["count"] for model in json.loads(file.read_text())["models"]) if file.exists() else 0


def test_copies_of_a_program_start_one_tuner_which_waits_for_their_end_and_for_a_quiet_machine(world):
    assert "keeps a few of its inputs" in " ".join(world.text("tune", "--auto").out.split())
    fetched = list(world.server.fetched)
    write(world, f"{APP}{WAITS}try:\n    os.wait()\nexcept ChildProcessError:\n    print('no child')")
    with busy(world):
        copies = [start(world) for _ in range(6)]
        wait_for(lambda: len(list(world.folder.glob("ready-*"))) == 6)
        [tuner], [folder] = tuners(world), recordings(world)
        assert (tuner.nice(), folder.stat().st_mode & 0o777, len(list(folder.glob("*.tally")))) == (19, 0o700, 6)
        (world.folder / "go").touch()
        assert {(run.out, run.err) for run in map(finish, copies)} == {(f"35990.0 {CPU}\nno child\n", BANNER)}
        time.sleep(2)
        (world.bin / "load").write_text("90\n")
        others = (world.bin / "nvidia-smi").read_text().partition("\n")[2]
        world.set_smi(
            f'case "$1" in *utilization*) cat "${{0%/*}}/load"; echo >> "${{0%/*}}/asked"; exit;; esac\n{others}'
        )
    wait_for(lambda: (world.bin / "asked").exists() and len((world.bin / "asked").read_text()) > 1)
    assert (tries(world), tuners(world)) == (0, [tuner])
    (world.bin / "load").write_text("0\n")
    until_tuned(world)
    assert (output(world), tuners(world), list(world.server.fetched)) == (CUDA, [], fetched)
    assert "onnx" in fetched
    assert [(model["provider"], model["as_is"]) for model in world.run("status")["models"]] == [(CUDA, None)]


def test_a_rare_long_or_large_input_is_kept_although_the_time_for_recording_is_used_up(world):
    """The stand-in's calls take no time, so only the first few and the extremes are looked at."""
    (world.folder / "pyproject.toml").write_text('[tool.imprint-setup]\ntune = "auto"\n')
    world.run()
    source = """
session = load()
for number in range(3999):
    embed(session, 400 if number == 3900 else 5)
print(session.run(None, {"input_ids": np.arange(5)[None], "attention_mask": np.full((1, 5), 1e9, "f")}))
"""
    with busy(world):
        output(world, source, STAND_IN_SLOW="")
        [folder] = recordings(world)
        lines = [json.loads(line) for line in (folder / "ledger").read_text().split("\n") if line]
        [tally] = [json.loads(path.read_text()) for path in folder.glob("*.tally")]
    sizes = [line["sizes"] for line in lines if "sizes" in line]
    assert (max(each["all"] for each in sizes), max(each["attention_mask values"] for each in sizes)) == (800, 30)
    assert (tally["counts"]["later_calls"], sum(tally["calls_by_size"].values())) == (3999, 4000)
    assert tally["seconds"]["recording"] < 0.01  # of the stand-in's clock. To note every call takes 0.015
    assert not any(line["kind"] == "model" for line in lines)


def test_one_model_by_two_paths_is_judged_by_the_calls_of_both(world):
    world.run("tune", "--auto")
    source = """
short, long = load("./models/m.onnx"), load("models/m.onnx")
[embed(short, length) for length in range(1, 9)], [embed(long, length) for length in range(300, 330)]
print(where(long))
"""
    output(world, source, STAND_IN_ANSWER="y * (2 if y.size > 300 else 1)")
    until_tuned(world)
    assert (output(world, source), tries(world)) == (CPU, 1)


def test_the_background_takes_no_setting_back_and_spends_no_try_without_onnx(world):
    world.run("tune", "--auto")
    with busy(world):
        output(world, STAND_IN_SLOW=CUDA)
        give_setting(world, "models/m.onnx", CUDA)
    until_tuned(world)
    assert (output(world), tries(world)) == (CUDA, 1)

    world.run("tune", "--forget")
    world.run("clean")
    output(world)
    until_tuned(world)
    assert (tries(world), "wheel_missing" in (world.venv / ".imprint/tries.json").read_text()) == (0, True)


def test_a_killed_tuner_leaves_no_recording_past_the_next_start_and_two_kills_end_the_trying(world):
    world.run("tune", "--auto")
    for number in (1, 2):
        assert output(world, STAND_IN_FAULT="hang") == CPU
        wait_for(lambda number=number: tries(world) == number)
        tuners(world)[0].kill()
        wait_for(lambda: not tuners(world))
        assert len(recordings(world)) == 1
    assert (output(world), recordings(world), tuners(world)) == (CPU, [], [])
    status = world.run("status", "--require-tuned")
    assert (status.code, "2 of 2 tries" in status["sessions"][0]["why_not"]) == (3, True)


def test_what_was_measured_across_a_sleep_is_measured_again_and_is_no_failure(world):
    world.run("tune", "--auto")
    output(world)
    wait_for(lambda: tries(world))
    [tuner] = tuners(world)
    with busy(world):
        tuner.suspend()
        time.sleep(3.5)
        tuner.resume()
    wait_for(lambda: not tries(world))
    until_tuned(world)
    assert (output(world), tries(world)) == (CUDA, 1)


def test_a_model_that_is_best_as_it_is_is_recorded_once_and_a_killed_program_counts(world):
    world.run("tune", "--auto", "--profile", "cpu")
    write(world, f"{APP}os.kill(os.getpid(), 9)")
    assert finish(start(world)).code == -signal.SIGKILL
    until_tuned(world)
    assert (output(world), recordings(world)) == (CPU, [])
    assert [model["as_is"] for model in world.run("status", "--require-tuned")["models"]] == ["it is best as it is"]


def test_a_full_disk_does_not_disturb_the_program_and_no_auto_deletes_what_is_waiting(world):
    world.run("tune", "--auto")
    (world.folder / "cache/recordings-v1").mkdir(exist_ok=True)
    assert output(world, APP, ["-t", "tmpfs", "-o", "size=8k", "x", world.folder / "cache/recordings-v1"]) == CPU
    wait_for(lambda: not tuners(world))

    with busy(world):
        output(world)
        assert len(recordings(world)) == 1
        world.run("tune", "--no-auto")
        assert recordings(world) == []
        until_tuned(world)
    assert (output(world), recordings(world), world.run("status").settings) == (CPU, [], [])


def test_watch_has_a_server_tuned_for_its_next_start_while_it_runs(world):
    world.run("tune", "--auto")
    steady = 'while not os.path.exists("go"): embed(session, 9), time.sleep(0.05)\n'
    write(world, f"{APP}{steady}print(embed(session).sum())")
    server = start(world, STAND_IN_START=100)  # which no short run would pay for
    watch = Watch(world)
    try:
        watch.next("tuning")
        os.utime(recordings(world)[0] / "due", (0, 0))  # which spares the wait for a fuller sample
        until_tuned(world)
    finally:
        watch.process.terminate()
        watch.reader.join()
        finish(watch.process)
        (world.folder / "go").touch()
    assert (finish(server).out, recordings(world)) == (f"35990.0 {CPU}\n3.0\n", [])
    assert output(world) == CUDA
