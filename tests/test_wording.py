"""What a newcomer reads: the steps of a run, and its last lines."""

import re

import pytest

from .kit import wheels
from .kit.world import CONV, DEFINE_CONVOLVE, posix_only

LABEL = 13  # columns


def rows(run):
    return {line[:LABEL].strip(): line[LABEL:] for line in run.out.splitlines()}


def last_labels(run):
    return list(rows(run))[-2:]


def first_words(run):
    return [line.split()[0] for line in run.err.splitlines() if not line.startswith(" ")]  # as a slow download adds


def test_the_size_comes_before_the_download_and_installing_after_the_test(world):
    run = world.text()
    assert first_words(run) == ["Getting", "Downloading", "Testing", "Installing"]
    download = sum(path.stat().st_size for path in [*world.common, world.gpu, *world.nvidia])
    assert f"{download / 1000:.0f} kB to download, about" in run.err.splitlines()[0]
    assert last_labels(run) == ["Ready", "Next"]
    assert "onnxruntime-gpu 1.32.0, which works on the GPU" in rows(run)["Ready"]
    assert "`imprint-setup tune -- python app.py`" in rows(run)["Next"]


@pytest.mark.parametrize(
    ("arguments", "fault", "label", "gets", "step"),
    [
        (["--require-gpu"], "conv", "CPU only", "onnxruntime 1.32.0, and run on the CPU", "--repair --retry-gpu"),
        ([], "2", "Not proven", "onnxruntime-gpu 1.32.0, which is not proven", "`nvidia-smi`"),
        (["--no-smoke"], "", "Not tested", "onnxruntime-gpu 1.32.0, which has yet to be tested", "with the GPU"),
    ],
)
def test_without_a_proof_it_is_not_ready_and_ends_with_the_next_step(world, arguments, fault, label, gets, step):
    run = world.text(*arguments, STAND_IN_FAULT=fault)
    assert last_labels(run) == [label, "Next"]
    assert gets in rows(run)[label]
    assert step in rows(run)["Next"]
    assert "Ready" not in rows(world.text("status"))


def test_a_remembered_failure_names_its_next_step_once_and_a_repair_that_did_not_help_is_not_advised_again(world):
    world.env["STAND_IN_FAULT"] = "conv"
    advice = re.search("`imprint-setup (.*?)`", world.run()["next_step"])[1]
    again = world.run()
    assert again["next_step"] == again["reason"]["fix"]
    assert again["next_step"].count("--retry-gpu") == 1
    assert "--repair" not in world.run(*advice.split())["next_step"]
    assert "--repair" not in world.run()["next_step"]


def test_the_advice_to_tune_stays_until_a_model_is_tuned_and_returns_when_that_lapses(world):
    (world.folder / "conv.onnx").write_bytes(CONV)
    world.run()
    assert world.run("check", "conv.onnx", "--save")["saved"]
    assert "tune" in world.run()["next_step"]
    world.add_graph_tools()
    feeds = "dict.fromkeys('xw', numpy.arange(9, dtype='f').reshape(1, 1, 3, 3))"
    program = f"{DEFINE_CONVOLVE}s = onnxruntime.InferenceSession(model); [s.run(None, {feeds}) for _ in range(5)]"
    tuned = world.text("tune", "--long-running", "--", "python", "-c", program, STAND_IN_SLOW="CPUExecutionProvider")
    assert "Saved for 1 model" in tuned.out, tuned.out + tuned.err
    assert world.run()["next_step"] == "Run your program as you always do."
    world.refresh()
    assert "tune" in world.run()["next_step"]


def test_without_the_hook_the_next_step_is_not_to_tune(world):
    assert "preload()" in world.run("--venv", "new", "--no-autoload")["next_step"]


def test_a_copy_in_front_is_not_ready(world):
    (world.folder / "onnxruntime.py").touch()
    assert last_labels(world.text()) == ["Not in use", "Next"]


@posix_only
def test_an_overlay_names_both_builds_and_a_dry_run_lists_the_hook_as_no_package(world):
    world.ship()
    world.add(*world.common, wheels.runtime(world.files, "onnxruntime", "1.30.0"))
    dry = world.text("--dry-run")
    assert rows(dry)["Placement"].endswith("`pip list` shows onnxruntime 1.30.0")
    assert rows(dry)["Dry run"].startswith("Programs would get onnxruntime-gpu 1.32.0, if it passes")
    assert rows(dry)["Next"] == "Run the same command without --dry-run."
    assert "+ the start-up hook" in dry.out
    world.run()
    assert "imprint-runtime" not in dry.out + world.text("uninstall", "--dry-run").out


@posix_only
def test_the_next_step_for_a_new_environment_works_as_it_is_printed(world):
    world.ship()
    step = world.run("--venv", "new")["next_step"]
    install, tune = re.findall("`(.*?)`", step)
    wheels.wheel(world.files, "app", "1")
    assert world.text("-c", install.replace("NAME", "app"), command=["sh"]).code == 0
    assert next(world.folder.glob("new/lib/*/site-packages/app_module.py"))
    assert tune == f'imprint-setup --venv "{world.folder / "new"}" tune -- python app.py'
