"""`imprint-tuned.json` and `--require-tuned`, on the stand-in GPU. `test_deploy.py` has a whole fleet."""

import json
import shutil
import subprocess

import jsonschema
import pytest

from setup_tool.user_python.imprint_runtime import cores

from .kit.manual import schema
from .kit.models import EMBEDDING, FILTERED_EMBEDDING, RELU, give_setting, save
from .kit.world import RTX, linux_only, read_only
from .test_tune import APP, CPU, CUDA, tune, write

RTX_4080, RTX_5090 = "NVIDIA GeForce RTX 4080 with cuda13", "NVIDIA GeForce RTX 5090 with cuda13"
WHERE = "session = load(); embed(session); print(where(session))"
REWRITES = ["products", "pools"]


@pytest.fixture(autouse=True)
def file(world):
    world.env["STAND_IN_SLOW"] = CPU
    world.add_graph_tools()
    save(world, EMBEDDING)
    (world.folder / "pyproject.toml").write_text("[tool.imprint-setup]\n")
    return world.folder / "imprint-tuned.json"


def share(world, model="models/m.onnx", **fields):
    """As if a teammate with this GPU had tuned it."""
    world.run()
    give_setting(world, model, CUDA, **fields)
    assert world.run("tune", "--share").code == 0
    lose_own_entries(world)


def lose_own_entries(world):
    (world.venv / ".imprint/tuned.json").unlink()
    shutil.rmtree(world.venv / ".imprint/rewritten-v1", ignore_errors=True)


def required(world, source=WHERE, **env):
    run = world.text("run", "--require-tuned", "--", "python", write(world, source), **env)
    run.err = " ".join(run.err.split())
    return run


def git(world, *words):
    identity = ["-c", "user.name=A", "-c", "user.email=a@example.org", "-c", "commit.gpgsign=false"]
    return subprocess.run(["git", *identity, *words], cwd=world.folder, capture_output=True, check=True)


def test_two_gpus_and_a_cpu_share_one_file_and_their_branches_merge(world, file):
    assert tune(world, APP, "--share")["shared_file"] == str(file)
    first = file.read_text()
    assert str(world.folder.parent) not in first
    git(world, "init", "-b", "main")
    git(world, "add", file.name)
    git(world, "commit", "-m", "One GPU")

    git(world, "switch", "-c", "gpu")
    world.set_driver(gpus=[RTX.replace("4080", "5090")])
    assert "m.onnx is not tuned here: it was tuned on another GPU (NVIDIA GeForce RTX 4080)" in required(world).err
    tune(world, APP, STAND_IN_SLOW=CUDA)  # with no --share
    git(world, "commit", "-am", "Another GPU")
    git(world, "switch", "main")
    tune(world, APP, "--profile", "cpu")
    git(world, "commit", "-am", "A CPU")
    git(world, "merge", "--no-edit", "gpu")

    merged = json.loads(file.read_text())
    jsonschema.validate(merged, schema("imprint-tuned"))
    assert merged["gpu"][RTX_4080] == json.loads(first)["gpu"][RTX_4080]
    [[on_cpu]] = merged["cpu"].values()
    assert [on_cpu["model"], on_cpu["as_is"], merged["gpu"][RTX_5090][0]["as_is"]] == [
        "models/m.onnx",
        *["no_faster"] * 2,
    ]

    lose_own_entries(world)
    source = 'print(where(load(providers=["CPUExecutionProvider"])))'
    assert required(world, source).out == f"{CPU}\n"
    assert required(world, source, IMPRINT_PROFILE="auto").out == f"{CPU}\n"
    world.set_driver()
    assert required(world, source).out == f"{CUDA}\n"


def test_require_tuned_says_what_has_changed_and_what_to_run(world, file):
    nothing = required(world)
    assert (nothing.code, nothing.out, "No model is tuned here" in nothing.err) == (3, "", True)
    share(world)
    assert required(world).out == f"{CUDA}\n"

    save(world, EMBEDDING, weight=2)
    new_weights = required(world)
    assert (new_weights.code, new_weights.out) == (3, "")
    assert "m.onnx is not tuned here: its file now holds another model. Run `imprint-setup tune" in new_weights.err
    tune(world, APP)
    assert (len(json.loads(file.read_text())["gpu"][RTX_4080]), required(world).code) == (1, 0)
    world.refresh()
    assert "tuned with onnxruntime-gpu 1.32.0, and programs get 1.33.0" in required(world).err
    status = world.run("status", "--require-tuned")
    assert (status.code, status["not_tuned"]["code"], world.run("status").code) == (3, "not_tuned", 0)


def test_doctor_names_a_damaged_copy_of_the_file_and_a_run_mends_it(world):
    share(world)
    world.run()
    (world.venv / ".imprint/shared-v1/tuned.json").write_text("{")
    assert world.run("doctor").findings == ["tuning_lapsed"]
    world.run()
    assert world.run("doctor").findings == []


def test_a_machine_must_have_each_model_of_the_file_that_the_project_still_has(world, file):
    share(world)
    content = json.loads(file.read_text())
    other = {**content["gpu"][RTX_4080][0], "model": save(world, RELU, "relu.onnx"), "sha256": "0" * 64}
    other |= {"as_is": "no_faster", "checksum": ""}
    file.write_text(json.dumps({"gpu": {**content["gpu"], RTX_5090: [other]}}))
    status = world.run("status", "--require-tuned")
    assert (status.code, status["up_to_date"]) == (3, False)
    assert f"relu.onnx is not tuned here: it was tuned on {RTX_5090}" in required(world).err
    (world.folder / other["model"]).unlink()
    assert required(world).code == 0

    content["gpu"][RTX_4080][0]["model"] = other["model"] = "model.onnx (outside the project)"
    for version, code in (("1.32.0", 3), ("1.31.0", 0)):  # the second may have been replaced long ago
        other["packages"] = {"onnxruntime-gpu": version}
        file.write_text(json.dumps({"gpu": {**content["gpu"], RTX_5090: [other]}}))
        assert required(world).code == code


def test_a_model_that_could_not_be_measured_gets_no_entry_and_one_that_was_only_loaded_may_only_be_loaded(world, file):
    save(world, RELU, "relu.onnx")
    run = tune(world, f'load("models/relu.onnx"){APP}', "--share", STAND_IN_FAULT="full")
    assert "m.onnx could not be measured, so the project's file gets no new entry" in run.warnings
    assert "`nvidia-smi` shows who has it" in run["models"][0]["reason"]["fix"]
    assert [line["as_is"] for line in json.loads(file.read_text())["gpu"][RTX_4080]] == ["never_run"]
    source = 'sys.tracebacklimit = 0; session = load("models/relu.onnx"); print("loaded"); session.run(None, {})'
    run = required(world, source)
    assert (run.code, run.out, "gets no tuned setting" in run.err) == (1, "loaded\n", True)


@linux_only
def test_a_replay_that_was_killed_leaves_no_entry(world):
    world.run()
    run = tune(world, APP, STAND_IN_FAULT="kill")
    assert "Free some memory" in run["models"][0]["reason"]["fix"]
    assert world.run("status", "--require-tuned").code == 3


def test_require_tuned_passes_for_a_model_that_fails_on_cuda_and_one_that_cannot_be_compared(world):
    world.run()
    save(world, RELU, "relu.onnx")
    source = f"""load("models/relu.onnx", providers=[{CPU!r}]).run(None, {{"x": np.zeros(9, "f")}}){APP}"""
    run = tune(world, source, STAND_IN_FAULT="777")
    assert [model["reason"]["code"] for model in run["models"]] == ["replay_failed", "not_compared"]
    assert required(world, source).out == f"35990.0 {CPU}\n"


def test_sharing_changes_no_line_for_other_cores_or_a_newer_runtime(world, file):
    share(world)
    content = json.loads(file.read_text())
    [line] = content["gpu"][RTX_4080]
    newer = {**line, "packages": {"onnxruntime-gpu": "1.33.0"}}
    threads = {key: line[key] for key in ("model", "size", "sha256", "packages", "options")}
    threads |= {"provider": CPU, "threads": 3, "holds_for": {"cores": 999, "workers": 2, "own_threads": 0}}
    file.write_text(json.dumps({"gpu": {RTX_4080: [newer, threads]}}))
    assert "it was tuned for 2 workers on 999 cores, and programs may use" in required(world).err
    tune(world, APP, STAND_IN_SLOW=CUDA)
    after = file.read_text()
    assert [each for each in json.loads(after)["gpu"][RTX_4080] if "as_is" not in each] == [newer, threads]
    assert (world.run("tune", "--share").code, file.read_text()) == (0, after)


def test_under_require_tuned_a_session_raises_rather_than_do_without_its_setting(world):
    world.run()
    give_setting(world, save(world, FILTERED_EMBEDDING), CUDA, REWRITES)
    alone = {"cores": cores.usable(), "workers": 1, "own_threads": 0}
    give_setting(world, "models/m.onnx", CPU, threads=1, holds_for=alone)  # which makes up for no GPU
    give_setting(world, save(world, RELU, "relu.onnx"), CUDA, as_is="no_faster")  # in a session that names CUDA
    source = """
def attempt(step):
    try:
        step()
        print("fine")
    except Exception as error:
        print(str(error).replace("\\n", " "))
options, session = ort.SessionOptions(), load()
options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
attempt(lambda: load("models/relu.onnx"))
attempt(lambda: load("models/m.onnx", options))
attempt(lambda: session.run(None, {}))
os.environ["STAND_IN_FAULT"] = "full"
attempt(lambda: embed(session))
os.environ["STAND_IN_FAULT"] = ""
attempt(lambda: embed(session))
attempt(lambda: session.io_binding().bind_output("y"))
os.environ["STAND_IN_FAULT"] = "2"
attempt(load)
"""
    expected = ["has not been tuned", "other options", "Required inputs", "Failed to allocate", "fine", "I/O binding"]
    for line, words in zip(required(world, source).out.splitlines(), [*expected, "CUDA failure 2"], strict=True):
        assert words in line
        assert ("--require-tuned was given" in line) == (words not in ("fine", "Required inputs"))


def test_status_and_one_line_of_the_log_say_what_each_model_really_got(world):
    share(world)
    save(world, RELU, "relu.onnx")
    script = write(
        world,
        'load("models/relu.onnx"); session = load(); os.environ.update(LATER); embed(session)'.replace(
            "LATER", "eval(sys.argv[1])"
        ),
    )

    def outcomes(later="{}", **env):
        log = world.text(script, later, command=[world.python], IMPRINT_TRACE=1, **env).err
        return log, [(each["provider"], each["why_not"]) for each in world.run("status")["sessions"]]

    log, got = outcomes()
    assert got == [(CPU, "it has not been tuned"), (CUDA, None)]
    assert "relu.onnx runs on CPUExecutionProvider" in log
    assert "It gets no tuned setting: it has not been tuned." in log
    assert outcomes(STAND_IN_FAULT="2")[1][1] == (CPU, "CUDA failure 2: trouble")
    provider, why_not = outcomes("{'STAND_IN_FAULT': 'full'}")[1][1]
    assert (provider, why_not[:51]) == (CPU, "its setting has given way: Failed to allocate memor")
    assert "CPU, since its setting has given way" in " ".join(world.text("status").out.split())


def test_the_machines_own_entry_comes_first_and_forgetting_takes_only_its_own_lines(world, file):
    share(world)
    content = json.loads(file.read_text())
    file.write_text(json.dumps({"gpu": {**content["gpu"], RTX_5090: content["gpu"][RTX_4080]}}))
    give_setting(world, "models/m.onnx", CPU, as_is="too_few_calls")
    assert required(world).out == f"{CUDA}\n"
    give_setting(world, "models/m.onnx", CPU, as_is="no_faster")
    assert required(world).out == f"{CPU}\n"
    assert [model["shared"] for model in world.run("status")["models"]] == [False, False]

    assert world.run("tune", "--forget", "m.onnx")["models"] == []
    assert list(json.loads(file.read_text())["gpu"]) == [RTX_5090]
    assert world.text(write(world, WHERE), command=[world.python]).out == f"{CPU}\n"
    file.unlink()
    world.run()
    assert not (world.venv / ".imprint/shared-v1").exists()


def test_a_shared_setting_that_crashes_leaves_the_file_although_nothing_could_be_measured(world, file):
    share(world)
    run = tune(world, APP, STAND_IN_FAULT="abort")
    [line] = json.loads(file.read_text())["gpu"][RTX_4080]
    assert "loses its earlier setting" in run.warnings
    assert (line["provider"], line["as_is"]) == (CPU, "replay_failed")
    assert world.text(write(world, WHERE), command=[world.python]).out == f"{CPU}\n"


def test_a_file_with_conflict_marks_stops_a_run_before_it_changes_anything(world, file):
    share(world)
    file.write_text(f"<<<<<<< HEAD\n{file.read_text()}=======\n>>>>>>> theirs\n")
    before = world.snapshot(), file.read_text()
    world.refresh()
    for command in (["update"], ["tune", "--", "python", write(world, APP)]):
        run = world.text("--json", *command)
        assert (run.error, "merge conflict" in run.err) == ("project_invalid", True)
    assert (world.snapshot(), file.read_text()) == before
    assert world.text(write(world, WHERE), command=[world.python]).out == f"{CUDA}\n"
    assert (world.run("tune", "--no-auto").code, world.run("uninstall").code) == (0, 0)


@linux_only
def test_a_read_only_environment_takes_a_file_that_came_after_it_was_built(world):
    share(world)
    shutil.rmtree(world.venv / ".imprint/shared-v1")
    run = required(world, command=read_only(world.venv), IMPRINT_DATA_DIR=world.folder / "state")
    assert run.out == f"{CUDA}\n", run.err


def test_a_copy_is_made_where_its_model_is_found_and_counts_only_with_the_measured_bytes(world, file, tmp_path):
    in_a_package, elsewhere = world.site / "ocr.onnx", tmp_path / "downloaded.onnx"
    world.run()
    for weight, path in enumerate([in_a_package, elsewhere], 2):
        shutil.move(world.folder / save(world, FILTERED_EMBEDDING, "new.onnx", weight), path)
        give_setting(world, path, CUDA, REWRITES)
    world.run("tune", "--share")
    lose_own_entries(world)
    shutil.rmtree(world.venv / ".imprint/shared-v1")
    content = json.loads(file.read_text())
    lines = content["gpu"][RTX_4080]
    assert [line["model"] for line in lines] == ["downloaded.onnx (outside the project)", "ocr.onnx"]

    def where():
        assert world.run().code == 0
        source = f"print(where(load({str(in_a_package)!r})), where(load({str(elsewhere)!r})))"
        return world.text(write(world, source), command=[world.python]).out.split()

    assert where() == [CUDA, CPU]
    assert where() == [CUDA, CUDA]  # now that a program has shown where it is
    lines[1]["copy_sha256"] = "0" * 64
    file.write_text(json.dumps(content))
    assert "gives another model here" in world.run().warnings
    again = world.run()
    assert ("gives another model here" in again.warnings, "Rewriting ocr" in again.err) == (True, False)
    assert where() == [CPU, CUDA]
    world.run("uninstall")
    assert not (world.venv / ".imprint").exists()


def test_share_needs_a_project_and_a_bare_tune_a_command(world):
    assert world.run("tune")["error"]["code"] == "usage"
    assert world.run("tune", "--share").error == "not_tuned"
    (world.folder / "pyproject.toml").unlink()
    run = tune(world, "print('started')", "--share")
    assert (run.code, "started" in run.err, "[tool.imprint-setup]" in run.err) == (2, False, True)
