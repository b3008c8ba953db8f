"""`tune -- COMMAND`: real programs and models, on the stand-in GPU."""

import json
import os
import signal
import stat
import venv

import jsonschema
import pytest
import uv

from setup_tool._plumbing.words import quoted

from .kit.manual import schema
from .kit.models import EMBEDDING, RELU, VOICE, give_setting, save
from .kit.world import ROOT, TOOL, Machine, finish, linux_only, posix_only, wait_for, with_mounts
from .test_providers import ACME, add_acme

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
BANNER = "a banner on stdout\n"  # which the stand-in prints in every program
START = """
import os, sys, time, numpy as np, onnxruntime as ort
def embed(session, length=3):
    return session.run(None, {"input_ids": np.arange(length)[None], "attention_mask": np.ones((1, length), "f")})[0]
def where(session):
    return __import__("imprint_runtime").provider_of(session)
def native(session):
    return vars(session)["_sess"]
def load(path="models/m.onnx", *more, **named):
    return ort.InferenceSession(path, *more, **named)
"""
APP = """
session = load(providers=["CPUExecutionProvider"])
print(sum(embed(session, length).sum() for length in range(1, 61)), where(session))
"""
SPEAKER = """
voice = load()
for length in LENGTHS:
    voice.run(None, {"x": np.arange(100 * length, dtype="f")[None, None], "x_lengths": np.array([length])})
"""
SERVER = """
import multiprocessing, signal
def work():
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    session = load()
    for _ in range(5):
        embed(session)
    open(f"ready-{os.getpid()}", "w").close()
    time.sleep(600)
if __name__ == "__main__":
    stops = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stops.append(1))
    workers = [multiprocessing.get_context("spawn").Process(target=work) for _ in range(2)]
    [worker.start() for worker in workers]
    while not stops:
        time.sleep(0.01)
    time.sleep(0.6)
    [worker.kill() for worker in workers]
    print(len(stops), "signal")
    sys.exit(1)
"""


@pytest.fixture(autouse=True)
def slow_cpu(world):
    world.env["STAND_IN_SLOW"] = CPU
    world.add_graph_tools()
    save(world, EMBEDDING)


def write(world, source):
    (world.folder / "app.py").write_text(START + source, "utf-8")
    return "app.py"


def tune(world, source, *flags, **env):
    return world.text("tune", "--json", *flags, "--", "python", write(world, source), **env)


def as_if_tuned(world, *models):
    """Far quicker than a `tune` that moves them to CUDA."""
    world.run()
    for model in models or ["models/m.onnx"]:
        give_setting(world, model, CUDA)


def by_name(run):
    return {os.path.basename(model["model"]): model for model in run["models"]}


def recordings(world):
    return list((world.folder / "cache/recordings-v1").iterdir())


def test_a_program_is_set_up_tuned_shown_and_forgotten(world):
    run = world.text("tune", write(world, APP), "--json", "--forget")  # which are the program's
    assert run.code == 0, run.err
    assert run.out.startswith(f"35990.0 {CPU}\n")
    row = run.out.splitlines()[3].split()
    assert row[:5] == ["m.onnx", "60", "CPU", "GPU", "(CUDA)"]
    assert float(row[5]) == pytest.approx(30, rel=0.1)
    assert "`--without cudnn,cufft`, which shortens" in run.out
    assert "as on CPU in " in run.out
    assert recordings(world) == []

    def output(**env):
        return world.text("app.py", command=[world.python], **env)

    assert vars(output()) == {"code": 0, "out": f"35990.0 {CUDA}\n", "err": BANNER}
    assert "`imprint-setup tune` chose that" in output(IMPRINT_TRACE=1).err
    assert CPU in output(IMPRINT_TUNED=0).out
    assert "m.onnx: CUDA (tuned)" in world.text("status").out
    jsonschema.validate(json.loads((world.venv / ".imprint/tuned.json").read_text()), schema("tuned"))

    assert world.run("tune", "--forget", "other.onnx").error == "not_tuned"
    assert len(world.run("tune", "--forget", "m.onnx")["forgotten"]) == 1
    assert CPU in output().out


@pytest.mark.network
def test_the_tool_needs_only_its_own_dependencies(world, bundle):
    """The environment of the tests also has numpy, onnx and onnxruntime."""
    home = Machine(world.folder / "tool", world.env)
    venv.create(home.venv, symlinks=os.name != "nt")
    home.pip("install", "--no-compile", "--no-index", "--find-links", bundle, "imprint-setup")
    assert "numpy" not in home.installed
    imports = home.text(ROOT / "tests/kit/preloaded.py", command=[home.python, "-P"])
    assert imports.code == 0, imports.err

    tool = [home.python, "-m", "setup_tool"]
    assert tune(world, APP, command=tool)["models"][0]["tuned"] is True
    checked = world.run("check", "models/m.onnx", command=tool)
    assert checked.code == 0, checked.err


def test_a_slow_start_keeps_a_short_run_on_the_cpu_and_takes_back_an_earlier_setting(world):
    world.env["STAND_IN_START"] = "100"
    as_if_tuned(world)
    run = tune(world, APP)
    jsonschema.validate(run.json, schema("tune"))
    [model] = run["models"]
    assert f"35990.0 {CPU}" in run.err
    assert model["reason"]["code"] == "too_few_calls"
    assert model["calls_to_pay"] == pytest.approx(200, abs=20)
    assert "loses its earlier setting" in run.warnings
    assert world.run("status").settings == []


@pytest.mark.parametrize(("slow", "best"), [(CUDA, CPU), (CPU, CUDA)])
@pytest.mark.sampled(2)
def test_a_program_that_already_has_the_saved_setting_does_not_take_it_from_another(world, slow, best):
    def on(provider):
        return f"session = load(providers=[{provider!r}]); [embed(session) for _ in range(9)]"

    world.env["STAND_IN_SLOW"] = slow
    world.run()
    give_setting(world, "models/m.onnx", best)
    run = tune(world, on(best))
    [model] = run["models"]
    assert run["warnings"] == []
    assert model["tuned"] is True
    assert model["after_ms"] == model["before_ms"]
    assert world.program(START + on(slow) + "; print(where(session))").out == f"{best}\n"


def test_forgetting_one_model_leaves_the_other(world):
    save(world, EMBEDDING, "item.onnx", weight=2)  # whose name ends like the other's
    as_if_tuned(world, "models/m.onnx", "models/item.onnx")
    (world.folder / "m.onnx").write_bytes(b"a third model, which has no setting")
    assert world.run("tune", "--forget", "./m.onnx").error == "not_tuned"
    assert list(by_name(world.run("tune", "--forget", "m.onnx"))) == ["item.onnx"]
    shows = "print(where(load()), where(load('models/item.onnx')))"
    assert world.program(START + shows).out == f"{CPU} {CUDA}\n"


@posix_only
def test_a_module_under_uv_run_is_recorded_and_inherits_descriptors(world):
    write(world, "assert open(sys.argv[1]).read() == 'piped'; embed(load())")
    in_a_shell = ["bash", "-c", '"$@" <(printf piped)', "bash", *TOOL]
    uv_run = [uv.find_uv_bin(), "run", "--no-project", "--offline"]
    run = world.text("tune", "--json", *uv_run, "python", "-m", "app", command=in_a_shell)
    assert run["models"][0]["calls"] == 1


def test_what_could_not_be_measured_changes_nothing(world):
    as_if_tuned(world)
    saved = (world.venv / ".imprint/tuned.json").read_text()
    [model] = tune(world, APP, STAND_IN_FAULT="full")["models"]
    assert model["reason"]["code"] == "replay_failed"
    assert model["tuned"] is True
    assert tune(world, APP, "--timeout", 5, STAND_IN_FAULT="hang")["models"][0]["reason"]["code"] == "out_of_time"
    assert tune(world, APP + "sys.exit(4)", STAND_IN_SLOW=CUDA).error == "command_failed"
    assert tune(world, "")["reason"]["code"] == "no_sessions"
    assert tune(world, "load().io_binding().bind_output('y')")["models"][0]["reason"]["code"] == "left_alone"
    assert world.text("tune", "--json", "--", "no-such-program").error == "command_missing"
    (world.folder / "my notes.ipynb").touch(0o755)
    assert f"`jupyter execute {quoted('./my notes.ipynb')}`" in world.text("tune", "--", "./my notes.ipynb").err
    assert (world.venv / ".imprint/tuned.json").read_text() == saved
    assert recordings(world) == []


def test_without_a_required_gpu_or_the_hook_the_command_is_not_run(world):
    world.no_driver()
    run = tune(world, "open('ran', 'w')", "--require-gpu")
    assert run.code == 3
    assert tune(world, "open('ran', 'w')", "--profile", "auto", "--no-autoload").error == "no_autoload"
    assert not (world.folder / "ran").exists()


def test_the_setting_that_is_right_and_fast_on_changing_shapes_prints_nothing_new(world):
    save(world, VOICE, "voice.onnx")
    source = """
voice = load("models/voice.onnx", providers=[("CUDAExecutionProvider", {"gpu_mem_limit": "9"})])
for length in range(5, 12):
    voice.run(None, {"x": np.arange(100 * length, dtype="f")[None, None], "x_lengths": np.array([length])})
print(native(voice).options, voice.get_provider_options()["CUDAExecutionProvider"])
"""
    [model] = tune(world, source, STAND_IN_FAULT="search")["models"]
    assert model["options"] == {"cudnn_conv_algo_search": "DEFAULT"}
    assert model["compared"] is True
    run = world.program(START + source)
    assert run.out == "{'gpu_mem_limit': '9', 'cudnn_conv_algo_search': 'DEFAULT'} {'gpu_mem_limit': '9'}\n"
    assert run.err == BANNER


def test_models_and_inputs_of_every_kind_are_replayed_with_the_programs_options(world):
    save(world, EMBEDDING, "gone/m.onnx", weight=2, save_as_external_data=True, location="weights")
    save(world, EMBEDDING, "parts/m.onnx", weight=3, save_as_external_data=True, location="apart")
    save(world, "g (string[n] s, seq(float[?]) q) => (string[n] t, float[?] y) {"
         " t = Identity(s) y = ConcatFromSequence <axis = 0> (q) }", "text.onnx")  # fmt: skip
    source = """
import pathlib, shutil, threading
work = lambda: [embed(load(pathlib.Path("models/gone/m.onnx"))) for _ in range(2)]
threads = [threading.Thread(target=work) for _ in range(3)]
[thread.start() for thread in threads], [thread.join() for thread in threads]
shutil.rmtree("models/gone")

options = ort.SessionOptions()
options.add_session_config_entry("session.model_external_initializers_file_folder_path", "models/parts")
options.intra_op_num_threads = 1
embed(load(open("models/parts/m.onnx", "rb").read(), options))
shutil.rmtree("models/parts")

text = load("models/text.onnx")
parts = [np.ones(2, "f"), np.arange(3, dtype="f")]
text.run(["y", "t"], input_feed={np.str_("s"): np.array(["é", "b"], object), "q": parts})
"""
    models = tune(world, source)["models"]
    assert [model["reason"]["code"] for model in models] == ["tuned"] * 3
    assert [model["compared"] for model in models] == [True] * 3
    assert models[0]["sessions"] == models[0]["calls"] == 6


def test_sessions_that_must_keep_their_providers_are_left_with_the_reason(world):
    words = {
        "bound": "I/O binding",
        "idle": "never run",
        "failing": "Each of its calls failed or hung",
        "writes": "optimised model",
        "ops": "custom operators",
        "buffers": "weights in memory",
        "string": "must be a list",
        "unknown": "must be a list",
        "value": "create_ortvalue_from_shape_and_type",
        "entry": "RunOptions",
        "pool": "global thread pool",
    }
    for weight, name in enumerate(words):
        save(world, EMBEDDING, name, weight)
    source = """
def options(method, *arguments):
    made = ort.SessionOptions()
    getattr(made, method)(*arguments)
    return made
bound = load("models/bound")
embed(bound), bound.io_binding().bind_output("y")
load("models/idle")
try:
    embed(load("models/failing"), 600)
except Exception:
    pass
embed(load("models/writes", options("__setattr__", "optimized_model_filepath", "optimised.onnx")))
embed(load("models/ops", options("register_custom_ops_library", "libops.so")))
embed(load("models/buffers", options("add_external_initializers_from_files_in_memory", ["w"], [b"1234"], [4])))
embed(load("models/string", providers="CUDAExecutionProvider"))
embed(load("models/unknown", providers=["NoSuchProvider"]))
load("models/value").create_ortvalue_from_shape_and_type([1], np.float32, "cpu")
run_options = ort.RunOptions()
run_options.add_run_config_entry("disable_synchronize_execution_providers", "1")
load("models/entry").run(None, {"input_ids": [[1, 2]], "attention_mask": [[1.0, 1.0]]}, run_options)
ort.set_global_thread_pool_sizes(1, 1)
embed(load("models/pool", options("__setattr__", "use_per_session_threads", False)))
"""
    models = by_name(tune(world, source))
    assert [name for name, reason in words.items() if reason not in models[name]["reason"]["message"]] == []
    assert world.run("status").settings == []


@posix_only
def test_a_program_that_forks_is_left_alone_and_takes_back_a_setting_that_would_cost_its_children_cuda(world):
    hangs_in_a_worker = """
session = load()
if os.fork() == 0:
    ort._NativeSession._take_time = lambda *_: os._exit(0)
    embed(session)
os.wait()
"""
    [model] = tune(world, hangs_in_a_worker)["models"]
    assert "used after a fork" in model["reason"]["message"]
    assert "without --preload" in model["reason"]["fix"]

    as_if_tuned(world)
    run = tune(world, APP + "os.wait() if os.fork() else os._exit(0)")
    assert "forks once it is loaded" in run["models"][0]["reason"]["message"]
    assert "now reaches only programs that name CUDA" in run.warnings
    assert world.program(START + "print(where(load()))").out == f"{CPU}\n"


@posix_only
@pytest.mark.parametrize(("send", "number"), [("killpg", signal.SIGINT), ("kill", signal.SIGTERM)])
def test_a_server_gets_one_signal_and_its_killed_workers_count(world, send, number):
    in_its_own_group = [TOOL[0], "-c", "import os, sys; os.setsid(); os.execv(sys.argv[1], sys.argv[1:])", *TOOL]
    process = world.start("tune", "--json", "--", write(world, SERVER), command=in_its_own_group)
    wait_for(lambda: len(list(world.folder.glob("ready-*"))) == 2)
    getattr(os, send)(process.pid, number)
    run = finish(process)
    [model] = run["models"]
    assert "1 signal" in run.err
    assert run["judged_by"] == "later_calls"
    assert [model["calls"], model["processes"], model["provider"]] == [10, 2, CUDA]


@posix_only
def test_a_recording_is_private_and_one_that_a_kill_left_is_cleaned(world):
    source = "embed(load()); open('ready', 'w')\nwhile not os.path.exists('go'): time.sleep(0.02)"
    process = world.start("tune", "--", write(world, source))
    wait_for((world.folder / "ready").exists)
    [folder] = [path for path in recordings(world) if path.is_dir()]
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    world.run("clean")
    assert any(folder.iterdir())
    process.kill()
    (world.folder / "go").touch()
    finish(process)
    folder.with_suffix(".lock").unlink()  # as a dry run does on Windows
    world.run("clean")
    assert recordings(world) == []


@linux_only
def test_a_small_disk_bounds_the_recording_and_a_full_one_does_not_fail_the_program(world):
    world.run()
    save(world, RELU)
    source = """
session = load()
for _ in range(6):
    session.run(None, {"x": np.ones(100_000, "f")})
"""
    on_a_small_disk = with_mounts(["-t", "tmpfs", "-o", "size=4m", "x", world.folder / "cache"])
    run = tune(world, source, command=on_a_small_disk)
    assert run["models"][0]["recorded_calls"] == 1
    assert "bound on disk space" in run.warnings

    source += """
os.system(f"cat /dev/zero > '{os.environ['IMPRINT_CACHE_DIR']}/filler' 2> /dev/null")
print("sum", load("models/other.onnx").run(None, {"x": np.ones(3, "f")})[0].sum())
"""
    save(world, RELU, "other.onnx", weight=2)
    run = tune(world, source, command=on_a_small_disk)
    assert "sum 3.0" in run.err
    assert run.error == "disk_full"


def test_verify_keeps_the_settings_only_if_the_second_run_bears_them_out(world):
    on_gpu = f"{APP}if where(session) != {CPU!r}: "
    run = tune(
        world, on_gpu + "native(session).fault = 'full'; embed(session); embed(session)", "--verify", "--long-running"
    )
    assert "did not keep its setting" in run["verification"]["why_not"]
    assert world.run("status").settings == []
    assert tune(world, APP, "--verify", "--long-running")["models"][0]["tuned"] is True


def test_verify_counts_every_way_of_running_a_model(world):
    """The calls on the CPU gain 1.5 s, and those that the program makes on CUDA lose far more."""
    source = f"""
slow = load(providers=[{CPU!r}])
[embed(slow) for _ in range(3)]
quick = load(providers=[{CUDA!r}])
[embed(quick) for _ in range(300)]
if where(slow) != {CPU!r}:
    native(quick).fault = "search"
    [embed(quick, length) for length in range(4, 24)]
"""
    run = tune(world, source, "--verify", "--long-running")
    verified = run["verification"]
    assert "Only the costliest was timed: 3 of its 303 calls, on CPU" in run.warnings
    assert verified["calls_before_seconds"] < 5
    assert verified["why_not"] == "its calls were slower with them"


@posix_only
def test_verify_says_that_the_first_run_may_have_used_up_a_pipe(world):
    after_a_pipe = ["bash", "-c", 'echo once | "$@"', "bash", *TOOL]
    run = tune(world, APP + "input()", "--verify", command=after_a_pipe)
    assert (run.code, run["reason"]["code"], run["verification"]["after_seconds"]) == (1, "verify_failed", None)
    assert "the first run used that up" in run["reason"]["fix"]


def test_a_plugin_is_tried_only_if_the_user_chose_it_and_stays_only_while_it_is_used(world):
    def tried(run):
        return ACME in [setting["provider"] for setting in run["models"][0]["settings"]]

    add_acme(world)
    shows_providers = APP + "print(ort.get_available_providers())"
    assert not tried(tune(world, "embed(load())", STAND_IN_SLOW=CUDA))
    run = tune(world, shows_providers, "--fallback", "acme", STAND_IN_SLOW=f"{CPU} {ACME}")
    assert ACME not in run.err
    assert tried(run)
    assert ACME not in world.program(START + shows_providers).out

    world.env["STAND_IN_SLOW"] = f"{CPU} {CUDA}"
    assert tune(world, APP)["models"][0]["provider"] == ACME
    assert world.run()["changed"] is False
    assert ACME in world.program(START + APP).out
    assert "onnxruntime-ep-acme" not in world.installed
