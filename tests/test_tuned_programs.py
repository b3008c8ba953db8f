"""What a program gets of a saved setting, and what becomes of it when the setting fails or lapses.

test_same_as_untuned.py has all that must be the same with and without one.
"""

import json
import os
import shutil
import time

import pytest

from setup_tool.user_python.imprint_runtime import cores

from .kit import models
from .kit.models import EMBEDDING, save
from .kit.world import RTX, linux_only, posix_only
from .test_providers import ACME, add_acme
from .test_tune import BANNER, CPU, CUDA, START, tune

WHERE = "print(where(load())[:-17])"
EXTERNAL = {"save_as_external_data": True, "location": "weights"}
TIME_LIMITS = """
import signal
def limit(*_):
    raise TimeoutError
signal.signal(signal.SIGALRM, limit)
session, lost, modules = load(), 0, set(sys.modules)
for _ in range(40):
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.003)
        while signal.getitimer(signal.ITIMER_REAL)[0]:
            embed(session)
        time.sleep(0.01)
        lost += 1
    except TimeoutError:
        pass
assert set(sys.modules) == modules, "an import during a call can swallow a TimeoutError"
print(lost, "lost on", where(session))
"""


@pytest.fixture(autouse=True)
def set_up(world):
    assert "imprint-setup tune" in world.text().out.splitlines()[-1]


def give_setting(world, provider=CUDA, name="m.onnx", fields=None, **options):
    models.give_setting(world, save(world, EMBEDDING, name, **options), provider, **fields or {})


def program(world, source, **env):
    run = world.program(START + source, **env)
    assert run.code == 0, run.err
    return run


def test_a_model_is_known_by_all_its_bytes_and_its_external_data(world):
    give_setting(world, name="one/m.onnx", **EXTERNAL)
    shutil.copytree(world.folder / "models/one", world.folder / "models/copy")
    save(world, EMBEDDING, "other/m.onnx", weight=2, **EXTERNAL)
    source = """
for name in ("copy", "other"):
    options = ort.SessionOptions()
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", f"models/{name}")
    print(where(load(f"models/{name}/m.onnx")), where(load(open(f"models/{name}/m.onnx", "rb").read(), options)))
"""
    assert program(world, source).out == f"{CUDA} {CUDA}\n{CPU} {CPU}\n"


def test_a_setting_that_may_not_move_a_model_reaches_only_sessions_that_name_its_provider(world):
    give_setting(world, fields={"moves": False})
    run = program(world, "print(where(load()))", IMPRINT_TRACE=1)
    assert (run.out, f"only for sessions that name {CUDA}" in run.err) == (f"{CPU}\n", True)


def test_a_file_is_hashed_once_and_only_if_an_entry_has_its_size(world):
    def hashed(name):
        source = f"""
import importlib, imprint_runtime
identity = importlib.import_module('.tuned.identity', imprint_runtime.importing.__package__)
chunks_of, identity.chunks_of = identity.chunks_of, lambda path: print("hashed") or chunks_of(path)
print(where(load("models/{name}")))
"""
        return program(world, source).out.split()

    give_setting(world)
    save(world, models.RELU, "other.onnx")
    time.sleep(0.1)  # a file that is newer than this is in doubt
    assert [hashed("other.onnx"), hashed("m.onnx"), hashed("m.onnx")] == [[CPU], ["hashed", CUDA], [CUDA]]
    file = world.folder / "models/m.onnx"
    before = file.stat()
    save(world, EMBEDDING, weight=2)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert hashed("m.onnx") == ["hashed", CPU]


def test_every_way_of_asking_gets_the_setting_and_is_told_of_its_own_providers(world):
    give_setting(world, CPU)
    source = f"""
import imprint_runtime
changed = load()
changed.set_providers([{CUDA!r}])
in_memory = load(open("models/m.onnx", "rb").read(), providers=[ort.TENSORRT])
print(changed.get_providers(), where(changed), where(in_memory), imprint_runtime.providers("models/m.onnx"))
"""
    assert program(world, source, IMPRINT_STRICT=1).out == f"{[CUDA, CPU]} {CPU} {CPU} {[CPU]}\n"


def test_only_the_options_that_can_change_an_answer_must_be_the_same(world):
    give_setting(world, fields={"options": {"use_tf32": "0"}})
    save(world, models.RELU, "other.onnx")
    source = """
def with_options(change, **named):
    options = ort.SessionOptions()
    change(options)
    return native(load("models/m.onnx", options, **named)).options.get("use_tf32")
print(
    with_options(lambda options: setattr(options, "intra_op_num_threads", 1)),
    with_options(lambda options: options.add_session_config_entry("session.intra_op.allow_spinning", "0")),
    with_options(id, providers=[(ort.CUDA, {"gpu_mem_limit": 9})]),
    native(load("models/m.onnx", load("models/other.onnx").get_session_options())).options.get("use_tf32"),
    with_options(lambda options: setattr(options, "graph_optimization_level", ort.GraphOptimizationLevel(1))),
    with_options(lambda options: options.add_session_config_entry("optimization.enable_gelu_approximation", "1")),
    with_options(lambda options: options.add_free_dimension_override_by_name("logits", 1)),
    with_options(id, disabled_optimizers=["GeluFusion"]),
    with_options(id, providers=[(ort.CUDA, {"prefer_nhwc": 1})]),
)
"""
    assert program(world, source).out.split() == ["0"] * 4 + ["None"] * 5


def test_a_setting_that_fails_gives_way_and_only_the_trace_tells(world):
    give_setting(world, name="m\x1b[2J.onnx" if os.name != "nt" else "m.onnx")
    source = (
        "for _ in range(2): each = load('models/' + os.listdir('models')[0]); print(embed(each).sum(), where(each))"
    )
    for fault, cause in (("2", "CUDA failure 2: trouble."), ("full", "Failed to allocate")):
        run = program(world, source, STAND_IN_FAULT=fault)
        assert vars(run) == {"code": 0, "out": f"3.0 {CPU}\n" * 2, "err": BANNER}
        trace = program(world, source, STAND_IN_FAULT=fault, IMPRINT_TRACE=1).err
        assert cause in trace
        assert "it has failed in this process" in trace
        assert "\x1b" not in trace


def test_an_index_that_the_cpu_refuses_is_refused_and_the_setting_stays(world):
    give_setting(world, CUDA, name=CUDA)
    give_setting(world, CPU, name=CPU, weight=2)
    source = f"""
for setting, own in {[(CUDA, CPU), (CUDA, CUDA), (CPU, CUDA)]}:
    session = load("models/" + setting, providers=[own])
    try:
        embed(session, 513)
    except Exception as error:
        print(type(error).__name__, embed(session, 512).max(), where(session))
"""
    assert program(world, source).out == f"InvalidArgument 511.0 {CUDA}\n" * 2 + f"InvalidArgument 1022.0 {CPU}\n"


def test_a_cancelled_call_and_an_unused_binding_load_nothing_and_leave_the_setting(world):
    give_setting(world)
    source = """
session, options = load(), ort.RunOptions()
binding, options.terminate = ort.IOBinding(session), True
ort._NativeSession.__init__ = None
try:
    session.run(None, {"input_ids": [[1]], "attention_mask": [[1.0]]}, options)
except Exception as error:
    print("terminate flag" in str(error), embed(session).sum(), where(session))
"""
    assert program(world, source).out == f"True 3.0 {CUDA}\n"


@pytest.mark.parametrize("given", ["a provider", "threads", pytest.param("the default threads", marks=linux_only)])
def test_another_thread_can_cancel_a_load_at_any_step_and_the_setting_stays(world, given):
    if given == "a provider":
        give_setting(world)
    elif given == "threads":
        alone = {"cores": cores.usable(), "workers": 1, "own_threads": 0}
        give_setting(world, CPU, fields={"threads": 1, "holds_for": alone})
    else:
        save(world, EMBEDDING)
    source = """
import threading
def cancelling_before(owner, step, *flags):
    options, original = ort.SessionOptions(), getattr(owner, step)
    def cancel(*arguments):
        if b"probe" not in getattr(arguments[0], "_model", b""):
            setattr(owner, step, original)
            thread = threading.Thread(target=lambda: list(map(options.set_load_cancellation_flag, flags)))
            thread.start(), thread.join()
        return original(*arguments)
    setattr(owner, step, cancel)
    return options
def got(options):
    try:
        session = load("models/m.onnx", options)
    except Exception as error:
        return type(error).__name__
    return f"{where(session)}/{native(session).session_options.intra_op_num_threads}"
print(got(None))
taken_back = ort.SessionOptions()
taken_back.set_load_cancellation_flag(False)
assert got(taken_back) == got(None)
for step in (ort.SessionOptions, "__init__"), (ort._NativeSession, "initialize_session"):
    print(got(cancelling_before(*step, True)), got(cancelling_before(*step, True, False)), got(None))
"""
    if given == "the default threads":
        (world.folder / "other.py").write_text(START + source, "utf-8")
        run = world.text("other.py", command=["taskset", "-c", str(min(os.sched_getaffinity(0))), world.python])
    else:
        run = program(world, source)
    usual, *lines = run.out.splitlines()
    assert usual.startswith(CUDA if given == "a provider" else CPU), run.err
    assert given != "threads" or usual.endswith("/1")
    assert lines == [f"ModelLoadCanceled {usual} {usual}"] * 2


def test_a_call_that_frees_the_memory_of_the_programs_gpu_works_on_the_cpu_and_can_be_cancelled(world):
    give_setting(world, CPU)
    source = f"""
session, options, key = load(providers=[{CUDA!r}]), ort.RunOptions(), "memory.enable_memory_arena_shrinkage"
options.add_run_config_entry(key, "cpu:0;gpu:0")
feeds = {{"input_ids": np.arange(3)[None], "attention_mask": np.ones((1, 3), "f")}}
print(session.run(None, feeds, run_options=options)[0].sum(), where(session), options.get_run_config_entry(key))
run = ort._NativeSession.run
ort._NativeSession.run = lambda *arguments: setattr(options, "terminate", True) or run(*arguments)
session.run(None, feeds, options)
"""
    run = world.program(START + source)
    assert run.out == f"3.0 {CPU} cpu:0;gpu:0\n"
    assert "terminate flag" in run.err


def test_falling_back_raises_a_clear_error_once_the_model_is_overwritten(world):
    give_setting(world)
    save(world, EMBEDDING, "other.onnx", weight=2)
    source = """
session = load()
open("models/m.onnx", "wb").write(open("models/other.onnx", "rb").read())
try:
    session.io_binding().bind_output("y")
except RuntimeError as error:
    print(error, embed(session).sum())
"""
    assert program(world, source).out.endswith(
        "overwritten. Make the session again, or run the program with IMPRINT_TUNED=0. 3.0\n"
    )


@posix_only
def test_a_forked_worker_may_drop_its_parents_session_close_every_file_or_just_end(world):
    give_setting(world)
    source = """
session = load()
described = load().get_inputs()
for child in ("del session, described", "pass", "os.closerange(3, 99); print(embed(session).sum(), where(load()))"):
    if os.fork() == 0:
        exec(child)
        sys.exit()
    print(os.wait()[1], flush=True)
"""
    assert program(world, source).out == f"0\n0\n3.0 {CPU}\n0\n"


def test_cuda_is_not_started_in_a_program_that_shows_a_new_sign_of_forking(world):
    give_setting(world, fields={"fork_signs": ["jax"]})
    source = "sys.modules['jax'] = os; print(where(load())); sys.modules['cupy'] = os; print(where(load()))"
    assert program(world, source).out == f"{CUDA}\n{CPU}\n"
    assert program(world, WHERE + "\ndef later(): os.fork()").out == "CPU\n"


def test_threads_can_bind_at_the_same_time_and_in_either_way(world):
    give_setting(world)
    source = """
from concurrent.futures import ThreadPoolExecutor
session = load()
def bind(make):
    binding = make(session)
    binding.bind_cpu_input("input_ids", np.arange(3)[None])
    binding.bind_cpu_input("attention_mask", np.ones((1, 3), "f"))
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    return binding.copy_outputs_to_cpu()[0].sum() + embed(session).sum()
with ThreadPoolExecutor(8) as pool:
    print(sum(pool.map(bind, [ort.IOBinding, type(session).io_binding] * 4)), where(session))
"""
    assert program(world, source).out == f"48.0 {CPU}\n"


def test_calls_on_a_plugin_take_turns_and_leave_it_once_the_program_uses_it_itself(world):
    add_acme(world)
    world.run("--beside", "acme")
    give_setting(world, ACME)
    source = f"""
from concurrent.futures import ThreadPoolExecutor
running, most = [], []
def take_time(*_):
    running.append(1), time.sleep(0.01), most.append(len(running)), running.pop()
ort._NativeSession._take_time = take_time
sessions = [load() for _ in range(4)]
with ThreadPoolExecutor(4) as pool:
    list(pool.map(embed, sessions * 2))
print(max(most), where(sessions[0]))
own = load(providers=[{ACME!r}])
print(embed(sessions[0]).sum(), native(sessions[0]).get_providers(), where(load()))
"""
    assert program(world, source).out == f"1 {ACME}\n3.0 {[CPU]} {CPU}\n"


def test_the_runtimes_own_fall_back_to_the_cpu_still_works(world):
    give_setting(world)
    source = f"session = load(providers=[{CUDA!r}]); print(embed(session).sum(), session.get_providers())"
    assert program(world, source, STAND_IN_FAULT="lost").out == f"3.0 {[CPU]}\n"


def test_nothing_of_the_programs_is_kept_alive_and_a_dropped_session_is_freed_at_once(world):
    give_setting(world)
    source = """
import gc, weakref
gc.disable()
options, weights = ort.SessionOptions(), np.ones(4, np.uint8)
options.add_external_initializers_from_files_in_memory(["w"], [weights], [4])
own, tuned = load("models/m.onnx", options), load()
references = weakref.ref(weights), weakref.ref(native(tuned))
print(where(own), where(tuned))
del weights, tuned
print([reference() for reference in references])
"""
    assert program(world, source).out == f"{CPU} {CUDA}\n[None, None]\n"


def test_the_programs_log_keeps_its_level_and_a_detailed_one_is_about_its_own_providers(world):
    give_setting(world, fields={"options": {"cudnn_conv_algo_search": "DEFAULT"}})
    source = """
def by_callback(level):
    ort.set_default_logger_callback(lambda *_: None, level)
for set_level in (ort.set_default_logger_severity, by_callback):
    for level in (2, 3, 1):
        set_level(level)
        session = load()
        embed(session)
        print(ort._severity[0], where(session))
"""
    run = program(world, source)
    assert run.out == f"2 {CUDA}\n3 {CUDA}\n1 {CPU}\n" * 2
    assert "Fallback mode" not in run.err


@posix_only
def test_a_programs_time_limit_reaches_it_when_tuned_and_when_recorded(world):
    give_setting(world)
    assert program(world, TIME_LIMITS).out == f"0 lost on {CUDA}\n"
    run = tune(world, TIME_LIMITS)
    assert f"0 lost on {CPU}" in run.err.splitlines(), run.err
    assert "disk" not in run.warnings


def test_what_could_be_pickled_still_can(world):
    give_setting(world)
    source = """
import pickle
ours = {name: value for name, value in vars(load()).items() if "imprint" in name}
print(list(pickle.loads(pickle.dumps([ort.set_default_logger_severity, ort.InferenceSession.run, ours]))[2].values()))
"""
    assert program(world, source).out == "[()]\n"


def test_a_program_gets_no_setting_that_status_refuses(world):
    give_setting(world)
    file = world.venv / ".imprint/tuned.json"
    content = json.loads(file.read_text())
    for change in ({"schema": 2}, {"padding": "x" * 2**20}, {"models": [content["models"][0] | {"size": "5"}]}):
        file.write_text(json.dumps(content | change))
        status = world.run("status")
        if "models" in change:
            assert status["models"] == []
            assert "not valid (number 1 of `models`)" in status.warnings
        else:
            assert status.error
        assert vars(program(world, WHERE)) == {"code": 0, "out": "CPU\n", "err": BANNER}


def test_status_and_doctor_say_what_programs_get(world):
    def why_not(**env):
        [model] = world.run("status", **env)["models"]
        assert program(world, WHERE, **env).out == ("CUDA\n" if model["applies"] else "CPU\n")
        return model["lapsed"]

    give_setting(world)
    assert why_not() is None
    assert why_not(IMPRINT_TUNED=0) == "IMPRINT_TUNED is off"
    world.pip("install", "--no-index", "--no-deps", "--target", "pinned", world.cpu)
    assert why_not(PYTHONPATH=world.folder / "pinned") == "programs import another copy of onnxruntime"
    assert why_not() is None
    save(world, EMBEDDING, weight=2)
    assert why_not() == "its file now holds another model"
    assert world.run("doctor").findings == ["tuning_lapsed"]


def test_under_the_profile_cpu_a_gpus_setting_waits_and_has_not_lapsed(world):
    give_setting(world)
    assert (world.run("--profile", "cpu")["warnings"], program(world, WHERE).out) == ([], "CPU\n")
    [model] = world.run("status")["models"]
    assert (model["applies"], model["lapsed"]) == (False, None)
    assert "not used under the profile cpu" in " ".join(world.text("status").out.split())
    assert "tuning_lapsed" not in world.run("doctor").findings
    world.run("--profile", "auto")
    assert program(world, WHERE).out == "CUDA\n"


def test_a_bad_entry_is_named_hides_no_other_and_is_kept_aside(world):
    give_setting(world)
    file = world.venv / ".imprint/tuned.json"
    content = json.loads(file.read_text())
    content["models"] += [5, {"model": "m", "size": "x"}]
    file.write_text(json.dumps(content))
    status = world.run("status")
    assert len(status["models"]) == 1
    assert "not valid (number 3 of `models`)" in status.warnings

    world.run("tune", "--forget")
    assert program(world, WHERE).out == "CPU\n"
    assert json.loads(file.with_name("tuned.json.unreadable-1").read_text()) == content


def test_a_setting_outlasts_a_driver_and_lapses_with_the_gpu_or_the_runtime(world):
    give_setting(world)
    assert vars(program(world, WHERE, CUDA_VISIBLE_DEVICES="")) == {"code": 0, "out": "CPU\n", "err": BANNER}
    world.set_driver(version="590.1")
    assert world.run()["warnings"] == []
    assert program(world, WHERE).out == "CUDA\n"

    world.set_driver(gpus=[RTX.replace("4080", "5090")])
    assert "has lapsed: it was tuned on another GPU" in world.run().warnings
    assert program(world, WHERE).out == "CPU\n"

    world.set_driver()
    world.refresh()
    world.run()
    [model] = world.run("status")["models"]
    assert [model["applies"], model["lapsed"]] == [
        False,
        "it was tuned with onnxruntime-gpu 1.32.0, and programs get 1.33.0",
    ]
    assert program(world, WHERE).out == "CPU\n"

    world.run("uninstall")
    assert not (world.venv / ".imprint").exists()
