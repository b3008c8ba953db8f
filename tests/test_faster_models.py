"""Rewritten copies and CUDA graphs, from `tune` to the programs that get them, on the stand-in GPU."""

import json
import stat
import sys
from pathlib import Path

import numpy.fft._pocketfft_umath
import onnx
import pytest

from .kit.models import FILTERED_EMBEDDING, give_setting, parsed, save
from .kit.world import ROOT, linux_only, posix_only, with_mounts
from .test_tune import CPU, CUDA, tune, write

REWRITES = ["products", "pools"]
CHANGING = """
session = load(MODEL)
print(sum(embed(session, length).sum() for length in range(1, 21)), where(session))
"""
FROM_A_FILE = CHANGING.replace("MODEL", '"models/m.onnx"')
REPLAYS = """
def replays():
    return sum(each.replays for each in __import__("gc").get_objects() if type(each).__name__ == "CudaGraphs")
"""
RECURRING = """
session = load()
total = sum(embed(session, 3 + number % 2).sum() for number in range(40))
print(total, where(session), replays())
"""
GEMM = """g (float[batch, 2] x) => (float[batch, 2] y) {
    weights = Constant <value = float[2, 2] {1, 2, 3, 4}> ()
    bias = Constant <value = float[2] {5, 6}> ()
    y = Gemm(x, weights, bias) }"""

RESHAPE = "g (float[4] x, int64[2] shape) => (float[?, ?] y) { z = Neg(x) y = Reshape(z, shape) }"


@pytest.fixture(autouse=True)
def model(world):
    world.env["STAND_IN_SLOW"] = CPU
    world.add_graph_tools()
    return save(world, FILTERED_EMBEDDING)


def output(world, source, **env):
    run = world.text(write(world, REPLAYS + source), command=[world.python], **env)
    assert run.code == 0, run.err
    return run.out.splitlines()[-1].split()


def copies(world):
    return list((world.venv / ".imprint").glob("rewritten-v1/*/*"))


def test_a_model_whose_shapes_change_gets_a_copy_that_goes_with_its_entry(world):
    run = world.text(
        "tune", "--verify", "--long-running", "--", "python", write(world, FROM_A_FILE), STAND_IN_FAULT="plans"
    )
    assert run.code == 0, run.err
    text = " ".join(run.out.split())
    assert "m.onnx: convolutions as matrix products, pools as reductions, TF32 off." in text
    assert "Verified" in text
    assert "rewritten-v1 until `tune --forget`" in text
    assert "`--without cudnn,cufft`" in text
    [copy] = copies(world)
    assert b"Conv" not in copy.read_bytes()
    total, _ = output(world, FROM_A_FILE, IMPRINT_TUNED=0)
    assert output(world, FROM_A_FILE) == [total, CUDA]
    assert [(each["rewrites"], each["applies"]) for each in world.run("status")["models"]] == [(REWRITES, True)]

    save(world, FILTERED_EMBEDDING, weight=2)
    assert tune(world, FROM_A_FILE, STAND_IN_FAULT="plans")["models"][0]["rewrites"] == REWRITES
    assert len(copies(world)) == 1
    assert copies(world) != [copy]
    world.run("tune", "--forget")
    assert not (world.venv / ".imprint/rewritten-v1").exists()


@pytest.mark.parametrize(
    "source",
    [
        CHANGING.replace("MODEL", 'open("models/m.onnx", "rb").read()'),
        CHANGING.replace("MODEL", '__import__("shutil").copy("models/m.onnx", "decrypted")') + 'os.remove("decrypted")',
    ],
    ids=["in memory", "in a file that it deletes"],
)
def test_a_model_that_is_not_on_disk_is_not_put_there(world, source):
    [model] = tune(world, source, STAND_IN_FAULT="search")["models"]
    assert (model["tuned"], model["rewrites"], copies(world)) == (True, [], [])


def test_a_copy_that_is_not_the_measured_one_is_never_loaded(world, model):
    world.run()
    give_setting(world, save(world, FILTERED_EMBEDDING, "other.onnx", weight=2), CUDA, REWRITES)
    [others] = copies(world)
    give_setting(world, model, CUDA, REWRITES)
    [copy] = set(copies(world)) - {others}
    total, provider = output(world, FROM_A_FILE)
    assert provider == CUDA
    content = copy.read_bytes()
    one_weight_changed = content.replace(b"\x00\x00\x40\x40", b"\x00\x00\x41\x40")
    assert one_weight_changed != content
    for damaged in (one_weight_changed, others.read_bytes(), content[:100], None):
        copy.unlink() if damaged is None else copy.write_bytes(damaged)
        assert output(world, FROM_A_FILE) == [total, CPU]
    assert "rewritten copy is missing" in world.run("status")["models"][1]["lapsed"]
    assert tune(world, FROM_A_FILE, STAND_IN_FAULT="plans")["models"][0]["tuned"]
    assert output(world, FROM_A_FILE) == [total, CUDA]


@posix_only
def test_a_private_models_copy_is_private_and_goes_at_uninstall(world, model):
    (world.folder / model).chmod(0o600)
    tune(world, FROM_A_FILE, STAND_IN_FAULT="plans")
    [copy] = copies(world)
    assert (stat.S_IMODE(copy.stat().st_mode), stat.S_IMODE(copy.parent.stat().st_mode)) == (0o600, 0o700)
    assert not world.run("uninstall")["warnings"]
    assert not (world.venv / ".imprint").exists()


@linux_only
def test_a_disk_that_fills_during_a_rewrite_is_named_as_the_cause(world):
    large = parsed(FILTERED_EMBEDDING)
    large.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(numpy.arange(2**18, dtype="f"), "table"))
    onnx.save(large, world.folder / "large.onnx")
    source = """
import onnxruntime
from setup_tool.user_python.graphs.rewriting import rewritten_copy
from setup_tool.user_python.protocol import failure_of
try:
    rewritten_copy(onnxruntime, "large.onnx", "models/copy", ["products"], {})
except Exception as error:
    print(failure_of(error)["is_disk_full"])
"""
    on_a_small_disk = with_mounts(["-t", "tmpfs", "-o", "size=512k", "x", "models"], command=[sys.executable])
    assert world.text("-c", source, command=on_a_small_disk, PYTHONPATH=ROOT).out == "True\n"


def test_an_input_that_a_copy_has_no_memory_for_gets_the_programs_own_session(world, model):
    world.run()
    give_setting(world, model, CUDA, REWRITES)
    source = """
session = load(providers=["CUDAExecutionProvider"])
held = session.get_inputs()
print(*(embed(session, length).sum() for length in (5, 400, 400, 5, 400, 400)), "_imprint_handler" in vars(session))
print(*(embed(session, length).sum() for length in (400, 5)), "_imprint_handler" in vars(session))
"""
    run = world.text(write(world, source), command=[world.python], STAND_IN_FREE=100, IMPRINT_TRACE=1)
    assert run.err.count("now runs as the program asked") == 1
    untuned = world.text("app.py", command=[world.python], IMPRINT_TUNED=0).out
    assert run.out == untuned.replace("False", "True", 1)


def test_a_copy_leaves_an_input_that_is_not_finite_to_the_cpu(world):
    world.run()
    pool = "g (float[1, 1, n] x) => (float[1, 1, ?] y) { y = MaxPool <kernel_shape = [2], pads = [1, 1]> (x) }"
    give_setting(world, save(world, pool), CUDA, ["pools"])
    source = (
        'print(load().run(None, {"x": np.array([[[-np.inf, np.nan, 1, np.nan]]], "f")})[0].tolist(), where(load()))'
    )
    *values, provider = output(world, source)
    assert (values, provider) == (output(world, source, IMPRINT_TUNED=0)[:-1], CUDA)


def test_a_copy_leaves_an_empty_input_to_the_cpu_which_checks_its_channels(world):
    world.run()
    convolution = """g (float[n, c, h, w] x) => (float[n, 1, ?, ?] y) {
        k = Constant <value = float[1, 2, 1, 1] {1, 2}> ()
        y = Conv(x, k) }"""
    give_setting(world, save(world, convolution), CUDA, ["products"])
    source = """
session = load()
for channels in (2, 3):
    try:
        print(session.run(None, {"x": np.ones((0, channels, 4, 4), "f")})[0].shape, end=" ")
    except Exception as error:
        print(type(error).__name__, end=" ")
print(where(session))
"""
    *answers, provider = output(world, source)
    assert (answers, provider) == (output(world, source, IMPRINT_TUNED=0)[:-1], CUDA)


def test_check_works_in_the_cache_folder_that_it_is_given(world, model):
    world.run()
    assert world.run("check", model, "--cache-dir", "elsewhere")["agrees"]
    assert (world.folder / "elsewhere").is_dir()


@pytest.mark.parametrize(("fault", "is_captured"), [("", True), ("graph", False)])
def test_calls_whose_shapes_recur_get_graphs_if_those_answer_right(world, fault, is_captured):
    [model] = tune(world, REPLAYS + RECURRING, "--long-running", STAND_IN_LAUNCHES=0.002, STAND_IN_FAULT=fault)[
        "models"
    ]
    assert (model["provider"], model["cuda_graphs"]) == (CUDA, is_captured)
    assert model["settings"][-1]["agrees"] is is_captured
    total, provider, launches = output(world, RECURRING)
    assert (total, provider) == (output(world, RECURRING, IMPRINT_TUNED=0)[0], CUDA)
    assert int(launches) == (34 if is_captured else 0)


GRAPHS = """
import json
from concurrent.futures import ThreadPoolExecutor
# The CPU gives the right answers. Untuned, a real GPU would plan each new shape, and fail `load_others` now and then.
ARENA, OWN = ("gpu:0", ["CUDAExecutionProvider"]) if os.environ["IMPRINT_TUNED"] == "1" else ("cpu:0", None)
def answers(session, calls, **named):
    return [session.run(None, feeds, **named)[0].tolist() for feeds in calls]
def cancelled(session, calls):
    options = ort.RunOptions()
    options.terminate = True
    try:
        answers(session, calls, run_options=options)
    except Exception:
        return None
def rows(*counts):
    return [{"x": np.full((count, 2), number, "f")} for number, count in enumerate(counts)]
def texts(*lengths, first=0):
    ids = [np.arange(length)[None] + first + number % 9 for number, length in enumerate(lengths)]
    return [{"input_ids": each, "attention_mask": np.ones(each.shape, "f")} for each in ids]
def shrinking():
    options = ort.RunOptions()
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", ARENA)
    return options
def in_threads(work, *more):
    with ThreadPoolExecutor(4) as pool:
        return [each.result() for each in [*(pool.submit(work, n) for n in range(3)), *map(pool.submit, more)]]
def load_others():
    for _ in range(30):
        answers(load("models/untuned.onnx", providers=OWN, enable_fallback=0), texts(3), run_options=shrinking())
        time.sleep(0.003)
plans, ones, copy = (load(f"models/{name}.onnx", providers=OWN) for name in ("plans", "ones", "m"))
report = {}
def note(name, work):
    before = replays()
    report[name] = work(), replays() - before
note("another shape frees a plan", lambda: answers(plans, texts(4, 4, 4, 4, 5, 4, 4, 4, 4)))
note("a larger call frees the ones", lambda: answers(ones, rows(2, 2, 2, 2, 1, 2, 3, 2, 2, 2, 2)))
note("a cancelled call is no larger one", lambda: cancelled(ones, rows(9)) or answers(ones, rows(2, 2, 2, 2, 8, 2)))
note("shrinking", lambda: [answers(copy, texts(4, 4, 4, 4), run_options=each) for each in (None, shrinking(), None)])
note("lists", lambda: answers(copy, [{"input_ids": [[n, 1]], "attention_mask": [[1, 2]]} for n in range(5)]))
note("views", lambda: answers(ones, [{"x": np.arange(n, n + 8, dtype="f").reshape(2, 4).T[::2]} for n in range(5)]))
reshaping = load("models/shaped.onnx", providers=OWN)
shaped = [{"x": np.arange(4, dtype="f"), "shape": np.array([n, -1])} for n in (1, 1, 1, 1, 2, 4)]
note("a value decides a shape", lambda: answers(reshaping, shaped[:4]))
note("another value", lambda: answers(reshaping, shaped[4:]))
note("bounded", lambda: answers(copy, texts(*range(10, 90)) * 4))
fresh = load(providers=OWN)
note("threads", lambda: in_threads(lambda n: answers(fresh, texts(*range(1, 60), *[3] * 99, first=n) * 3), load_others))
__import__("ctypes").CDLL(os.path.abspath("libunheard_of.so"))
last = load(providers=OWN)
note("threads beside another library", lambda: in_threads(lambda _: answers(last, texts(3) * 5)))
print(json.dumps(report))
"""


@linux_only
def test_no_graph_outlives_what_it_points_at_or_disturbs_a_thread(world):
    world.run()
    assert_graphs_are_safe(world)


def assert_graphs_are_safe(world):
    save(world, FILTERED_EMBEDDING, "untuned.onnx", weight=3)
    give_setting(world, save(world, FILTERED_EMBEDDING), CUDA, REWRITES, cuda_graphs=True)
    give_setting(world, save(world, FILTERED_EMBEDDING, "plans.onnx", weight=2), CUDA, cuda_graphs=True)
    give_setting(world, save(world, GEMM, "ones.onnx"), CUDA, cuda_graphs=True)
    give_setting(world, save(world, RESHAPE, "shaped.onnx"), CUDA, cuda_graphs=True)
    harmless = Path(numpy.fft._pocketfft_umath.__file__).read_bytes()
    (world.folder / "libunheard_of.so").write_bytes(harmless + b"cudaDeviceSynchronize")
    untuned, tuned = (json.loads("".join(output(world, GRAPHS, IMPRINT_TUNED=value))) for value in (0, 1))
    assert [answers for answers, _ in tuned.values()] == [answers for answers, _ in untuned.values()]
    *counted, in_threads, beside_another = (launches for _, launches in tuned.values())
    assert counted == [2, 3, 1, 2, 2, 3, 0, 0, 62]
    assert (in_threads > 0, beside_another) == (True, 0)
    (world.venv / ".imprint/tuned.json").unlink()
