"""What a program gets of a saved setting, and what becomes of it when the setting fails or lapses."""

import json
import shutil

import pytest

from setup_tool.target.imprint_runtime.identity import identity_of

from .kit.models import EMBEDDING, save
from .kit.world import RTX, posix_only
from .test_tune import BANNER, CPU, CUDA, START, tune

WHERE = "print(load().get_providers()[0][:-17])"
TIME_LIMITS = """
import signal
def limit(*_):
    raise TimeoutError
signal.signal(signal.SIGALRM, limit)
session, lost = load(), 0
for _ in range(40):
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.003)
        while signal.getitimer(signal.ITIMER_REAL)[0]:
            embed(session)
        time.sleep(0.01)
        lost += 1
    except TimeoutError:
        pass
print(lost, "lost on", session.get_providers()[0])
"""


@pytest.fixture(autouse=True)
def set_up(world):
    assert "imprint-setup tune" in world.text().out.splitlines()[-1]


def give_setting(world, provider=CUDA, **options):
    model = save(world, EMBEDDING, **options)
    entry = {"model": model, **identity_of(str(world.folder / model)), "provider": provider, "options": {}}
    entry |= {"gpu": RTX.split(", ")[1], "packages": {"onnxruntime-gpu": "1.32.0"}, "time": ""}
    (world.venv / ".imprint/tuned.json").write_text(json.dumps({"schema": 1, "models": [entry]}))


def program(world, source, **env):
    run = world.program(START + source, **env)
    assert run.code == 0, run.err
    return run


def test_a_model_is_known_by_its_content_and_its_external_data(world):
    external = {"save_as_external_data": True, "location": "weights"}
    give_setting(world, name="one/m.onnx", **external)
    shutil.copytree(world.folder / "models/one", world.folder / "models/copy")
    save(world, EMBEDDING, "other/m.onnx", weight=2, **external)
    source = "print(*(load(f'models/{name}/m.onnx').get_providers()[0] for name in ('copy', 'other')))"
    assert program(world, source).out == f"{CUDA} {CPU}\n"


def test_every_way_of_asking_gets_the_setting(world):
    give_setting(world, CPU)
    source = f"""
import imprint_runtime
changed = load()
changed.set_providers([{CUDA!r}])
in_memory = load(open("models/m.onnx", "rb").read(), providers=[ort.TENSORRT])
print(changed.get_providers(), changed._cuda, in_memory._cuda, imprint_runtime.providers("models/m.onnx"))
"""
    assert program(world, source, IMPRINT_STRICT=1).out == f"{[CPU, CUDA]} False False {[CPU]}\n"


@pytest.mark.parametrize(("fault", "cause"), [("2", "CUDA failure 2: trouble."), ("full", "Failed to allocate")])
def test_a_setting_that_fails_costs_one_line(world, fault, cause):
    give_setting(world)
    source = "for each in (load(), load()): print(embed(each).sum(), each.get_providers())"
    run = program(world, source, STAND_IN_FAULT=fault)
    assert run.out == f"3.0 {[CPU]}\n" * 2
    [line] = run.err.removeprefix(BANNER).splitlines()
    assert cause in line


def test_bad_input_raises_as_it_did_and_the_setting_stays(world):
    give_setting(world)
    source = """
session = load()
try:
    embed(session, 600)
except Exception as error:
    print(type(error).__name__, embed(session).sum(), session.get_providers()[0])
"""
    assert program(world, source).out == f"InvalidArgument 3.0 {CUDA}\n"


@posix_only
def test_a_forked_worker_and_io_binding_get_what_the_program_asked_for(world):
    give_setting(world)
    source = """
session = load()
if os.fork() == 0:
    print(embed(session).sum(), session.get_providers(), load().get_providers(), flush=True)
    os._exit(0)
print(os.wait()[1], session.get_providers()[0])
session = load()
session.io_binding()
print(session.get_providers())
"""
    assert program(world, source).out == f"3.0 {[CPU]} {[CPU]}\n0 {CUDA}\n{[CPU]}\n"


@posix_only
def test_a_forked_worker_may_drop_its_parents_session_or_just_end(world):
    give_setting(world)
    source = """
session = load()
for drops in (True, False):
    if os.fork() == 0:
        if drops:
            del session
        sys.exit()
    print(os.wait()[1], flush=True)
"""
    assert program(world, source).out == "0\n0\n"


def test_threads_can_bind_at_the_same_time_and_in_either_way(world):
    give_setting(world)
    source = """
from concurrent.futures import ThreadPoolExecutor
session = load()
with ThreadPoolExecutor(8) as pool:
    bindings = list(pool.map(lambda bind: bind(session), [ort.IOBinding, type(session).io_binding] * 4))
for binding in bindings:
    session.run_with_iobinding(binding)
print(session.get_providers())
"""
    assert program(world, source).out == f"{[CPU]}\n"


def test_the_runtimes_own_fall_back_to_the_cpu_still_works(world):
    give_setting(world)
    source = f"session = load(providers=[{CUDA!r}]); print(embed(session).sum(), session.get_providers())"
    assert program(world, source, STAND_IN_FAULT="lost").out == f"3.0 {[CPU]}\n"


def test_a_session_never_turns_into_the_model_that_has_replaced_its_file(world):
    give_setting(world)
    save(world, EMBEDDING, "other.onnx", weight=2)
    source = """
session = load()
os.replace("models/other.onnx", "models/m.onnx")
session.run_with_iobinding(session.io_binding())
print(embed(session).sum(), session.get_providers()[0])
"""
    assert program(world, source).out == f"3.0 {CUDA}\n"


def test_a_session_with_weights_of_its_own_keeps_its_providers(world):
    give_setting(world)
    source = """
options, table = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(np.ones(512, "f"))
options.add_initializer("table", table)
print(load("models/m.onnx", options).get_providers())
"""
    assert program(world, source).out == f"{[CPU]}\n"


@posix_only
def test_a_programs_time_limit_reaches_it_when_tuned_and_when_recorded(world):
    give_setting(world)
    assert program(world, TIME_LIMITS).out == f"0 lost on {CUDA}\n"
    run = tune(world, TIME_LIMITS)
    assert f"0 lost on {CPU}" in run.err
    assert "disk" not in run.warnings


def test_what_could_be_pickled_still_can_and_the_listings_agree(world):
    give_setting(world, CPU)
    source = f"""
import pickle
session = load(providers=[{CUDA!r}])
ours = {{name: value for name, value in vars(session).items() if "imprint" in name}}
pickle.loads(pickle.dumps([ort.set_default_logger_severity, ours]))
print(list(session.get_provider_options()) == session.get_providers())
"""
    assert program(world, source).out == "True\n"


def test_a_program_that_was_shown_cuda_keeps_it_for_its_bindings(world):
    give_setting(world)
    source = """
session = load()
if session.get_providers()[0] == "CUDAExecutionProvider":
    session.run_with_iobinding(session.io_binding())
print(session.get_providers()[0])
"""
    assert vars(program(world, source)) == {"code": 0, "out": f"{CUDA}\n", "err": BANNER}


def test_a_program_finds_the_options_of_a_gpu_that_it_named(world):
    give_setting(world, CPU)
    source = f"""
for options in ({{}}, {{"device_id": 1, "use_tf32": False}}):
    print(load(providers=[({CUDA!r}, options)]).get_provider_options()[{CUDA!r}])
"""
    assert program(world, source).out == "{'device_id': '0'}\n{'device_id': '1', 'use_tf32': '0'}\n"


@pytest.mark.parametrize("arenas", ["gpu:0", "cpu:0;gpu:0"])
@pytest.mark.parametrize("has_fallen_back", [False, True])
def test_a_call_may_free_the_memory_of_a_gpu_that_its_session_no_longer_uses(world, arenas, has_fallen_back):
    give_setting(world, CUDA if has_fallen_back else CPU)
    source = f"""
session = load(providers=[{CPU if has_fallen_back else CUDA!r}])
if {has_fallen_back}:
    session.io_binding()
options = ort.RunOptions()
options.add_run_config_entry("memory.enable_memory_arena_shrinkage", {arenas!r})
feeds = {{"input_ids": np.arange(3)[None], "attention_mask": np.ones((1, 3), "f")}}
print(session.run(None, feeds, run_options=options)[0].sum(), session.get_providers()[0])
"""
    run = program(world, source)
    assert run.out == f"3.0 {CPU}\n"
    assert "shrink" not in run.err


@pytest.mark.parametrize("damage", [5, {"model": "m", "size": "x"}])
def test_a_bad_entry_is_named_hides_no_other_and_is_kept_aside(world, damage):
    give_setting(world)
    file = world.venv / ".imprint/tuned.json"
    content = json.loads(file.read_text())
    content["models"].append(damage)
    file.write_text(json.dumps(content))
    status = world.run("status")
    assert len(status["models"]) == 1
    assert "not valid (number 2)" in status.warnings

    world.run("tune", "--forget")
    assert program(world, WHERE).out == "CPU\n"
    assert json.loads(file.with_name("tuned.json.unreadable-1").read_text()) == content


def give_setting_with_its_size_as(kind, world):
    give_setting(world)
    file = world.venv / ".imprint/tuned.json"
    content = json.loads(file.read_text())
    content["models"][0]["size"] = kind(content["models"][0]["size"])
    file.write_text(json.dumps(content))


def test_a_size_in_quotes_is_not_reported_as_a_setting_that_programs_get(world):
    give_setting_with_its_size_as(str, world)
    status = world.run("status")
    assert [status["models"], program(world, WHERE).out] == [[], "CPU\n"]
    assert "not valid (number 1)" in status.warnings


def test_a_size_with_a_decimal_point_is_reported_since_programs_get_its_setting(world):
    give_setting_with_its_size_as(float, world)
    assert [len(world.run("status")["models"]), program(world, WHERE).out] == [1, "CUDA\n"]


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
    assert [model["applies"], model["lapsed"]] == [False, "it was tuned with onnxruntime-gpu 1.32.0"]
    assert program(world, WHERE).out == "CPU\n"

    world.run("uninstall")
    assert not (world.venv / ".imprint").exists()
