"""Threads on the CPU: the default where a process may not use every core, and what `tune` finds."""

import json
import os
import sys

import jsonschema
import pytest

from .kit.manual import schema
from .kit.models import EMBEDDING, RELU, give_setting, save
from .kit.world import TOOL, linux_only, with_mounts
from .test_tune import CPU, CUDA, START, by_name, tune

CORES = sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else []
pytestmark = [linux_only, pytest.mark.skipif(len(CORES) < 2, reason="needs two cores")]
ONE_CORE = ["taskset", "-c", *map(str, CORES[:1])]
POOL = """
import json
def entry(options, key):
    try:
        return options.get_session_config_entry(key)
    except RuntimeError:
        return ""
def told(options):
    keys = "session.force_spinning_stop", "session.intra_op.allow_spinning"
    return "/".join([str(options.intra_op_num_threads), *(entry(options, key) for key in keys)])
def pool(session):
    "Its real threads, whether they stop spinning after a call, and whether they may spin."
    return told(native(session).session_options)
def options(*entries, **attributes):
    made = ort.SessionOptions()
    [made.add_session_config_entry(*each) for each in entries]
    [setattr(made, *each) for each in attributes.items()]
    return made
"""
CALLS = """
def work(_=None):
    session = load(providers=["CPUExecutionProvider"], sess_options=options(intra_op_num_threads=OWN))
    for length in range(1, 9):
        embed(session, length)
    os.write(1, f"{pool(session)}\\n".encode())
OWN = int(os.environ.get("OWN", 0))
"""
# Like gunicorn, it takes its time between two workers.
WORKERS = """
import multiprocessing
number = int(os.environ.get("WORKERS", 2))
done = multiprocessing.Barrier(number)
workers = [multiprocessing.Process(target=lambda: (work(), done.wait())) for _ in range(number)]
[(worker.start(), time.sleep(0.03)) for worker in workers]
[worker.join() for worker in workers]
"""
ONE_IS_BEST = "(0.01, 0.01) if threads == 1 else (0.05, 0.1)"


@pytest.fixture(autouse=True)
def model(world):
    save(world, EMBEDDING)


def output(world, source, before=(), **env):
    (world.folder / "other.py").write_text(START + POOL + source, "utf-8")
    run = world.text("other.py", command=[*before, world.python], **env)
    assert run.code == 0, run.err
    return run


def on_16_cores(world, quota=None):
    """The start of a command that sees such a machine, and a cgroup of either version with this quota."""
    top = world.folder / f"cgroups {quota}"
    (top / "cpu").mkdir(parents=True)
    (world.folder / "online").write_text("0-15\n")
    if quota:
        files = {"cpu.max": f"{quota} 100", "cpu/cpu.cfs_quota_us": quota, "cpu/cpu.cfs_period_us": 100}
        for name, text in files.items():
            (top / name).write_text(f"{text}\n")
    online = ["--bind", world.folder / "online", "/sys/devices/system/cpu/online"]
    return [
        *with_mounts(online, ["--bind", top, "/sys/fs/cgroup"], command=[]),
        "taskset",
        "-c",
        "{},{}".format(*CORES),
    ]


def test_a_session_gets_a_thread_for_each_core_that_it_may_use_and_tells_nothing_of_it(world):
    world.run("--profile", "cpu")
    source = """
threads, given = len(os.listdir("/proc/self/task")), options(("session.use_env_allocators", "0"), logid="mine")
session = load("models/m.onnx", given)
started = len(os.listdir("/proc/self/task")) - threads
kept = native(session).session_options
assert (kept.logid, entry(kept, "session.use_env_allocators")) == ("mine", "0")
session.set_providers(["CPUExecutionProvider"])
assert vars(session)["_sess_options_initial"] is given
print(started, pool(load()), pool(session), told(session.get_session_options()), told(given), embed(session).sum())
"""
    run = output(world, source, on_16_cores(world, quota=170), IMPRINT_TRACE=1)
    assert run.out.split() == ["1", "2/1/", "2/1/", "0//", "0//", "3.0"]
    assert "It gets threads=2, since this process may not use every core." in run.err
    assert output(world, source, on_16_cores(world, quota=50)).out.split()[:2] == ["0", "1/1/"]
    assert output(world, source, ONE_CORE).out.split()[:2] == ["0", "1/1/"]
    assert output(world, source, ONE_CORE, IMPRINT_TUNED=0).out.split()[1] == "0//"


def test_what_a_program_says_of_its_threads_holds(world):
    world.run("--profile", "cpu")
    source = """
for given in (options(intra_op_num_threads=3), options(("session.intra_op.allow_spinning", "1"))):
    print(pool(load("models/m.onnx", given)))
os.environ["ORT_INTRA_OP_NUM_THREADS"] = "2"
print(pool(load()))
del os.environ["ORT_INTRA_OP_NUM_THREADS"]
os.sched_setaffinity(0, range(os.cpu_count()))
print(pool(load()))
"""
    run = output(world, source, ONE_CORE)
    assert run.out.split()[:3] == ["3//", "1//1", "2//"]
    assert run.out.split()[3] != "1/1/"
    assert output(world, "print(pool(load()))", ONE_CORE, OMP_PROC_BIND="true").out == "0//\n"
    shared = (
        "ort.set_global_thread_pool_sizes(2, 1); print(pool(load('models/m.onnx', options(use_per_session_threads=0))))"
    )
    assert output(world, shared, ONE_CORE).out == "0//\n"


def test_options_that_cannot_be_copied_lend_their_count_and_a_load_can_still_fail_or_be_cancelled(world):
    world.run("--profile", "cpu")
    source = """
given, table = options(), ort.OrtValue.ortvalue_from_numpy(np.full(512, 7, "f"))
given.add_initializer("table", table)
session = load("models/m.onnx", given)
print(pool(session), told(session.get_session_options()), embed(session).sum())
try:
    load("missing.onnx", given)
except Exception as error:
    print(type(error).__name__, told(given))

class Unhashable(ort.SessionOptions):
    __hash__ = None
given = Unhashable()
given.add_session_config_entry("a", "b")
print(pool(load("models/m.onnx", given)))

given, make = options(), ort.InferenceSession._create_inference_session
ort.InferenceSession._create_inference_session = lambda *a: (given.set_load_cancellation_flag(True), make(*a))
try:
    load("models/m.onnx", given, enable_fallback=0)
except Exception as error:
    print("CANCELED" in str(error))
"""
    assert output(world, source, ONE_CORE).out.split() == ["1//", "0//", "21.0", "NoSuchFile", "0//", "1//", "True"]


def test_run_async_answers_and_fails_with_one_thread_as_it_does_with_a_pool(world):
    world.run("--profile", "cpu")
    source = """
import queue
session, answers = load(), queue.Queue()
for ids in ([[1, 2]], [[1, 999]]):
    feeds = {"input_ids": np.array(ids), "attention_mask": np.ones((1, 2), "f")}
    session.run_async(None, feeds, lambda *given: answers.put(given), "mine")
    print(answers.get())
for session, feeds in ((session, {}), (load("models/m.onnx", options(intra_op_num_threads=1)), feeds)):
    try:
        session.run_async(None, feeds, print, None)
    except Exception as error:
        print(type(error).__name__)
"""
    untuned = output(world, source, IMPRINT_TUNED=0, ORT_INTRA_OP_NUM_THREADS=2).out
    assert output(world, source, ONE_CORE).out == untuned
    assert len(untuned.splitlines()) == 4


def test_a_tuned_session_and_the_one_that_takes_over_from_it_get_the_default_too(world):
    world.run()
    give_setting(world, "models/m.onnx", CUDA)
    source = "session = load(); print(where(session), pool(session)); session._sess; print(pool(session))"
    assert output(world, source, ONE_CORE).out.split() == [CUDA, "1/1/", "1/1/"]


def test_without_a_gpu_workers_get_threads_that_hold_only_for_their_number_cores_and_own_count(world):
    world.no_driver()
    world.env["STAND_IN_THREADS"] = "(0.01, 0.01) if threads == 1 else (0.05 if sessions == 2 else 0.005, 0.1)"
    two_cores, source = on_16_cores(world), CALLS + WORKERS
    run = tune(world, POOL + source, command=[*two_cores, *TOOL])
    assert run.code == 0, run.err
    jsonschema.validate(run.json, schema("tune"))
    [model] = run["models"]
    assert (run["has_gpu"], model["tuned"], model["threads"], model["processes"]) == (False, True, 1, 2)
    assert model["holds_for"] == {"cores": 2, "workers": 2, "own_threads": 0}
    assert [round(each["ms"]) for each in model["thread_settings"]] == [50, 10]
    jsonschema.validate(json.loads((world.venv / ".imprint/tuned.json").read_text()), schema("tuned"))

    assert output(world, source, two_cores).out.split() == ["1//"] * 2
    assert output(world, source, two_cores, WORKERS=3).out.split() == ["2/1/"] * 3
    assert output(world, source, two_cores, OWN=3).out.split() == ["3//"] * 2
    assert output(world, source, ONE_CORE).out.split() == ["1/1/"] * 2
    alone = output(world, CALLS + "work()", two_cores, IMPRINT_TRACE=1)
    assert alone.out == "2/1/\n"
    assert "it is for 2 workers on 2 cores, and not 1 worker on 2 cores" in alone.err
    assert "m.onnx: CPU threads=1, for 2 workers on 2 cores (tuned)" in " ".join(world.text("status").out.split())
    assert "lapsed" not in world.run().warnings
    assert len(world.run("tune", "--forget")["forgotten"]) == 1


def test_a_programs_own_count_gives_way_once_it_is_tuned_and_the_second_run_bears_that_out(world):
    world.env |= {"STAND_IN_THREADS": ONE_IS_BEST, "ORT_INTRA_OP_NUM_THREADS": "3"}
    (world.folder / "app.py").write_text(START + POOL + CALLS + "work()")
    run = world.text("tune", "--profile", "cpu", "--long-running", "--verify", "--", "python", "app.py")
    assert run.code == 0, run.err
    text = " ".join(run.out.split())
    assert "m.onnx 8 CPU CPU, tuned 50 ms 10 ms" in text
    assert "Changes m.onnx: 1 thread." in text
    assert "Verified" in text
    assert "GPU" not in text
    counted = "n = len(os.listdir('/proc/self/task')); session = load(); print(len(os.listdir('/proc/self/task')) - n)"
    assert output(world, counted).out == "0\n"
    inherited = f"print(pool(load('models/m.onnx', load('{save(world, RELU, 'relu.onnx')}').get_session_options())))"
    assert output(world, inherited).out == "1//\n"
    assert output(world, counted, ORT_INTRA_OP_NUM_THREADS=4).out == "3\n"

    again = tune(world, POOL + CALLS + "work()", STAND_IN_THREADS="0.01, 0.01")
    assert "loses its earlier setting" in again.warnings
    assert world.run("status").settings == []


def test_beside_a_gpu_models_that_take_turns_stop_spinning_together_and_only_on_the_cpu(world):
    world.add_graph_tools()
    save(world, RELU, "relu.onnx")
    world.env |= {"STAND_IN_SLOW": CUDA, "STAND_IN_THREADS": "0.05 if between and sessions > 1 else 0.02, 0.1"}
    source = """
first, second = (load(path, options(intra_op_num_threads=2)) for path in ("models/m.onnx", "models/relu.onnx"))
for length in range(2, 8):
    embed(first, length)
    second.run(None, {"x": np.arange(length, dtype="f")})
"""
    world.run()
    give_setting(world, "models/relu.onnx", CPU)  # as for a program that names CUDA
    models = by_name(tune(world, POOL + source))
    assert [(model["tuned"], model["provider"]) for model in models.values()] == [(True, CPU)] * 2
    assert all(model["spinning"] or model["threads"] == 1 for model in models.values())
    assert CUDA in [each["provider"] for each in models["m.onnx"]["settings"]]

    assert output(world, source + "print(pool(second))").out != "2//\n"

    asks_for_cuda = f"""
session = load("models/m.onnx", options(intra_op_num_threads=2), ["{CUDA}", "{CPU}"])
print(where(session), pool(session), __import__("imprint_runtime").providers("models/m.onnx")[0])
"""
    assert output(world, asks_for_cuda).out.split() == [CUDA, "2//", CUDA]


def test_workers_that_load_a_model_again_after_a_fork_are_tuned_and_a_limit_inside_the_command_is_named(world):
    world.env["STAND_IN_THREADS"] = ONE_IS_BEST
    assert tune(world, POOL + "load()" + CALLS + WORKERS, "--profile", "cpu", OWN=2)["models"][0]["threads"] == 1
    (world.folder / "app.py").write_text(START + POOL + CALLS + "work()")
    [model] = world.run("tune", "--json", "--", *ONE_CORE, "python", "app.py")["models"]
    assert (model["tuned"], model["reason"]["fix"]) == (False, "Put the limit on `imprint-setup tune` itself.")


def test_a_parent_that_loads_a_model_on_the_cpu_keeps_it_there_for_the_sake_of_its_workers_cuda(world):
    world.add_graph_tools()
    source = f"""
load()
if not os.fork():
    session = load(providers=["{CUDA}"])
    [embed(session, length) for length in range(2, 9)]
    os._exit(0)
os.wait()
"""
    [model] = tune(world, source, "--long-running", STAND_IN_LAUNCHES=0.002)["models"]
    assert (model["tuned"], model["reason"]["code"]) == (False, "left_alone")


def test_a_model_that_keeps_an_earlier_setting_on_the_gpu_gets_no_threads(world):
    world.run()
    give_setting(world, "models/m.onnx", CUDA)
    [model] = tune(world, POOL + CALLS + "work()", STAND_IN_THREADS=ONE_IS_BEST)[
        "models"
    ]  # which cannot read its graph
    assert (model["provider"], model["thread_settings"]) == (CUDA, [])


def test_a_recording_has_the_spawned_workers_and_tells_their_idling_from_their_work(world):
    world.run("--profile", "cpu")
    source = """
import multiprocessing
def work(done):
    session, time.thread_time = load(), lambda: worked
    worked = 0
    for is_working in (False, False, True, False):
        ort._delay(0.02)
        worked += 0.02 * is_working
        embed(session)
    done.wait()
if __name__ == "__main__":
    multiprocessing.set_start_method("spawn")
    done = multiprocessing.Barrier(2)
    workers = [multiprocessing.Process(target=work, args=[done]) for _ in range(2)]
    [worker.start() for worker in workers]
    [worker.join() for worker in workers]
"""
    (world.folder / "recording").mkdir()
    output(world, source, IMPRINT_RECORDING=world.folder / "recording")
    tallies = [json.loads(path.read_text()) for path in world.folder.glob("recording/*.tally")]
    assert [tally["workers"] for tally in tallies] == [2, 2]
    assert [tallies[0]["seconds"][kind] for kind in ("pauses", "idle")] == pytest.approx([0.06, 0.04], abs=1e-3)


def test_a_worker_that_starts_in_a_reload_gets_the_setting_for_the_usual_number(world):
    world.run("--profile", "cpu")
    assert tune(world, POOL + CALLS + WORKERS, STAND_IN_THREADS=ONE_IS_BEST)["models"][0]["holds_for"]["workers"] == 2
    source = """
import multiprocessing
old = [multiprocessing.Process(target=time.sleep, args=[60], daemon=True) for _ in range(2)]
[each.start() for each in old]
for pause in (0, 2.2):
    time.sleep(pause)
    new = multiprocessing.Process(target=work)
    new.start(), new.join()
"""
    assert output(world, CALLS + source).out.split() == ["0//", "1//"]
