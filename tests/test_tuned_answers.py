"""`tune` moves a model only where its answers were compared and right, and says what is so."""

import json
import os

import pytest

from .kit.models import EMBEDDING, POOL, POSITIONS, RELU, VOICE, give_setting, save
from .kit.world import RTX, checked_out, finish, linux_only, posix_only, wait_for, with_mounts
from .test_tune import APP, CPU, CUDA, SPEAKER, START, as_if_tuned, by_name, tune, write

ON_CUDA = f"session = load(providers=[{CUDA!r}]); [embed(session, 9) for _ in range(9)]"
WHERE = START + "print(where(load()))"


@pytest.fixture(autouse=True)
def slow_cpu(world):
    world.env["STAND_IN_SLOW"] = CPU
    world.add_graph_tools()
    save(world, EMBEDDING)


def only_model(run):
    [model] = run["models"]
    return model


def test_the_longest_call_is_compared_however_late_and_rare_it_is(world):
    source = "session = load(); [embed(session, 300 if call == 2500 else 5) for call in range(3000)]"
    model = only_model(tune(world, source, STAND_IN_ANSWER="y * np.nan if y.size > 200 else y"))
    assert [model["tuned"], model["reason"]["code"]] == [False, "outputs_differ"]
    assert "NaN" in model["reason"]["message"]


def test_so_is_the_call_with_the_largest_values_and_a_setting_that_crashes_on_it_is_dropped(world):
    save(world, RELU)
    as_if_tuned(world)
    source = "s = load(); [s.run(None, {'x': np.arange(9, dtype='f') * (99 if n == 2500 else 1)}) for n in range(3000)]"
    run = tune(world, source, STAND_IN_ANSWER="__import__('os').abort() if y.max() > 50 else y")
    assert "loses its earlier setting: it crashes" in run.warnings
    assert world.run("status").settings == []


def test_warming_up_on_zeros_proves_nothing_and_hides_nothing(world):
    save(world, RELU)
    warm_up = "session = load(); [session.run(None, {'x': np.zeros(9, 'f')}) for _ in range(500)]\n"
    real = "[session.run(None, {'x': np.arange(9, dtype='f')}) for _ in range(3)]"
    assert only_model(tune(world, warm_up))["reason"]["code"] == "not_compared"
    model = only_model(tune(world, warm_up + real))
    assert [model["provider"], model["compared_calls"]] == [CUDA, 3]


def test_an_output_that_this_program_does_not_ask_for_is_compared_too(world):
    save(world, "g (float[n] x) => (float[n] y, float[n] z) { y = Relu(x) z = Neg(x) }")
    source = "session = load(); [session.run(['y'], {'x': np.arange(9, dtype='f')}) for _ in range(9)]"
    model = only_model(tune(world, source, STAND_IN_ANSWER="y * 2 if y.min() < 0 else y"))
    assert "of z is" in model["reason"]["message"]


def test_a_model_that_draws_random_numbers_is_compared_unless_its_seed_is_fixed(world):
    save(world, VOICE)
    source = SPEAKER.replace("LENGTHS", "[5] * 4")
    model = only_model(tune(world, source, STAND_IN_ANSWER="y if options.get('use_tf32') == '0' else y * 1.01"))
    assert [model["options"]["use_tf32"], model["compared"]] == ["0", True]
    assert world.program(WHERE).out == f"{CUDA}\n"
    assert world.program(WHERE.replace("print(", "ort.set_seed(1); print(")).out == f"{CPU}\n"
    assert "fixed seed" in only_model(tune(world, "ort.set_seed(1)" + source))["reason"]["message"]


def test_a_program_whose_own_gpu_gives_nan_gets_the_cpu_although_that_is_slower(world):
    world.env["STAND_IN_ANSWER"] = "y * np.nan"
    run = tune(world, ON_CUDA, "--verify")
    assert [only_model(run)["provider"], run["verification"]["kept"]] == [CPU, True]
    assert world.program(START + ON_CUDA + "; print(embed(session).sum())").out == "3.0\n"


def test_a_correction_covers_every_way_of_running_the_model_and_outlasts_other_programs(world):
    world.env["STAND_IN_ANSWER"] = "y * np.nan if y.size == 9 else y"
    mostly_on_the_cpu = f"{ON_CUDA}\nembed(load())"
    assert only_model(tune(world, mostly_on_the_cpu))["tuned"] is True
    assert "Another program" in only_model(tune(world, ON_CUDA.replace("9)", "4)")))["reason"]["message"]
    assert world.program(START + ON_CUDA + "; print(embed(session, 9).sum())").out == "36.0\n"


def test_a_model_whose_indices_cannot_be_checked_is_corrected_on_its_own_gpu_and_moved_to_none(world):
    save(world, """g (int64[1, n] input_ids, float[1, n] attention_mask) => (float[1, n] y) {
        always = Constant <value = bool {1}> ()
        y = If (always) <then_branch = t () => (float[1, n] p) { j = Abs(input_ids) p = Gather(table, j) },
                         else_branch = e () => (float[1, n] q) { q = Neg(attention_mask) }> }""")  # fmt: skip
    assert "its Gather cannot be checked" in only_model(tune(world, APP))["reason"]["message"]
    wrong_and_slow_with_tf32 = "y if 'use_tf32' in options else delay(0.1) or y * 1.01"
    model = only_model(tune(world, ON_CUDA, STAND_IN_ANSWER=wrong_and_slow_with_tf32))
    assert [model["provider"], model["options"]] == [CUDA, {"use_tf32": "0"}]
    assert world.program(WHERE).out == f"{CPU}\n"


@posix_only
def test_a_guarded_model_may_be_links_into_another_folder(world):
    save(world, POSITIONS, "blobs/m.onnx", save_as_external_data=True, location="weights")
    (world.folder / "models/snapshot").mkdir()
    for name in ("m.onnx", "weights"):
        blob = (world.folder / "models/blobs" / name).rename(world.folder / f"models/blobs/hash-of-{name}")
        (world.folder / "models/snapshot" / name).symlink_to(blob)
    source = APP.replace("load(", "load('models/snapshot/m.onnx', ")
    tune(world, source)
    assert world.program(START + source).out == f"71980.0 {CUDA}\n"


def test_a_setting_that_is_shown_wrong_is_dropped_whatever_else_fails(world):
    world.run()
    give_setting(world, "models/m.onnx", CUDA, options={"prefer_nhwc": "1"})
    fails_the_second_time = APP + "open('ran', 'x')"
    run = tune(world, fails_the_second_time, "--verify", STAND_IN_ANSWER="y * 2 if 'prefer_nhwc' in options else y")
    assert run["reason"]["code"] == "verify_failed"
    assert "loses its earlier setting: with it, the" in run.warnings
    assert world.program(WHERE).out == f"{CPU}\n"


def test_no_model_goes_to_a_provider_with_a_known_defect_in_its_operators(world):
    world.refresh("1.28.0")
    save(world, POOL)
    source = "session = load(); [session.run(None, {'x': np.arange(9, dtype='f')[None, None]}) for _ in range(9)]"
    model = only_model(tune(world, source))
    assert [model["tuned"], model["reason"]["code"]] == [False, "known_defect"]


def test_without_its_tools_tune_says_what_it_could_not_try(world):
    next(world.files.glob("onnx-*")).unlink()
    run = tune(world, APP)
    assert [run.code, only_model(run)["tuned"]] == [0, False]
    assert "No GPU was tried, since the package onnx could not be fetched" in only_model(run)["reason"]["message"]
    model = only_model(tune(world, ON_CUDA, STAND_IN_ANSWER="y * 1.2"))
    assert [model["tuned"], "its rounding could not be measured" in model["reason"]["message"]] == [False, True]


def test_the_tools_enter_no_environment_and_a_bundle_carries_them(world):
    assert "onnx-1.24.0-py3-none-any.whl" in world.run("bundle", "usb", "--no-tool")["wheels"]
    offline = "--offline", "--wheelhouse", "usb", "--locks", "usb", "--cache-dir", "empty"
    assert only_model(tune(world, APP, *offline))["provider"] == CUDA
    assert not list(world.venv.rglob("onnx.py"))


def test_a_computed_index_is_guarded_and_each_set_of_options_has_its_own_entry(world):
    save(world, POSITIONS)
    unoptimised = "options = ort.SessionOptions(); options.graph_optimization_level = ort.GraphOptimizationLevel(0)\n"
    source = unoptimised + "[embed(each) for each in (load(), load('models/m.onnx', options)) * 9]"
    assert [model["provider"] for model in tune(world, source)["models"]] == [CUDA, CUDA]
    run = world.program(START + unoptimised + "session = load('models/m.onnx', options)\n"
                        "print(where(session), flush=True); embed(session, 300)")  # fmt: skip
    assert run.out == f"{CUDA}\n"
    assert "out of data bounds" in run.err.splitlines()[-1]


@posix_only
def test_each_kind_of_gpu_that_shares_a_data_folder_has_its_own_entry(world):
    as_if_tuned(world)
    world.set_driver(gpus=[RTX.replace("4080", "5090")])
    tune(world, APP, STAND_IN_FAULT="tf32")
    shows_options = START + "print(native(load()).options)"
    assert world.program(shows_options).out == "{'use_tf32': '0'}\n"
    world.set_driver()
    assert world.program(shows_options + "; print(where(load()))").out == f"{{}}\n{CUDA}\n"
    assert [model["applies"] for model in world.run("status")["models"]] == [True, False]
    assert world.run()["warnings"] == []


def test_of_many_models_the_costliest_is_tuned_although_it_comes_last(world):
    for number in range(40):
        save(world, EMBEDDING, f"{number}.onnx", weight=number + 2)
    source = "[load(f'models/{number}.onnx') for number in range(40)]" + APP
    assert by_name(tune(world, source))["m.onnx"]["provider"] == CUDA


def test_a_program_that_makes_a_session_for_each_call_is_told_so(world):
    slow_to_load = "start = ort._NativeSession.initialize_session\n"
    slow_to_load += "ort._NativeSession.initialize_session = lambda *arguments: (ort._delay(3), start(*arguments))\n"
    assert "Make the session once" in tune(world, slow_to_load + "[embed(load(), 1) for _ in range(5)]").warnings


@posix_only
def test_a_folder_whose_name_is_not_utf_8_works(world):
    os.mkdir(os.fsencode(world.folder) + b"/\xff")
    os.rename(world.folder / "models", os.fsencode(world.folder) + b"/\xff/models")
    source = "os.chdir(b'\\xff')" + APP
    assert only_model(tune(world, source))["provider"] == CUDA
    falls_back = "native(session).fault = 'full'; os.chdir('/'); print(embed(session).sum(), where(session))"
    assert world.program(START + source + falls_back).out == f"35990.0 {CUDA}\n3.0 {CPU}\n"


@pytest.mark.parametrize("placement", ["overlay", "in-place"])
@pytest.mark.sampled(2)
def test_a_run_that_takes_the_gpu_away_meanwhile_is_named_as_the_cause(world, placement):
    world.run("--placement", placement)
    waits = APP + "open('ready', 'w')\nwhile not os.path.exists('go'): time.sleep(0.02)"
    process = world.start("tune", "--json", "--", write(world, waits))
    wait_for((world.folder / "ready").exists)
    world.run("--profile", "cpu")
    (world.folder / "go").touch()
    assert finish(process).error == "runtime_changed"


@linux_only
def test_answers_that_fill_the_disk_are_named_as_the_cause(world):
    world.run()
    save(world, "g (float[n] x) => (float[?] y) { times = Constant <value_ints = [500000]> () y = Tile(x, times) }")
    on_a_small_disk = with_mounts(["-t", "tmpfs", "-o", "size=4m", "x", world.folder / "cache"])
    assert tune(world, "load().run(None, {'x': np.arange(9, dtype='f')})", command=on_a_small_disk).error == "disk_full"


def test_an_entry_of_0_3_0_opens_whole_has_lapsed_and_is_replaced_by_tuning_again(world, shared):
    save(world, EMBEDDING, "other.onnx", weight=2)
    source = START + APP.replace(", where(session)", "") + "[embed(other) for other in [load('models/other.onnx')] * 9]"
    assert world.text("tune", "--", "python", "-c", source, PYTHONPATH=checked_out("0.3.0", shared)).code == 0
    file = world.venv / ".imprint/tuned.json"
    earlier = json.loads(file.read_text())["models"]
    assert [entry["provider"] for entry in earlier] == [CUDA, CUDA]

    assert "tuned by release 0.3.0, whose checks were looser. Tune its program again" in world.run("update").warnings
    assert [model["applies"] for model in world.run("status")["models"]] == [False, False]
    assert world.program(WHERE).out == f"{CPU}\n"
    tune(world, APP)
    kept, new = json.loads(file.read_text())["models"]
    assert (kept, new["model"]) == (earlier[1], earlier[0]["model"])
    assert world.program(WHERE).out == f"{CUDA}\n"
    world.run("uninstall")
    assert not (world.site / "imprint_runtime").exists()
