"""Which runtime, providers and tuned setting a program gets, decided on folders that are made here."""

import json

import pytest

from setup_tool.user_python.imprint_runtime import devices
from setup_tool.user_python.imprint_runtime.decision import IN_USE, Layout, decide
from setup_tool.user_python.imprint_runtime.names import CPU, CUDA
from setup_tool.user_python.imprint_runtime.sessions import Request
from setup_tool.user_python.imprint_runtime.tuned import identity, session_options, store

GPU_BUILD = "onnxruntime_gpu-1.32.0.dist-info"
OPENVINO = "onnxruntime_openvino-1.30.0.dist-info"
MODEL = identity.Source(b"a model")
ENTRY = identity.identity_of(MODEL, identity.Digests(""))
ENTRY |= {"model": "m", "provider": CUDA, "options": {"use_tf32": "0"}, "time": "", "gpu": "A", "conditions": {}}
ENTRY |= {"packages": {"onnxruntime-gpu": "1.32.0"}, "moves": True, "corrects": False, "is_random": False}
ENTRY |= {"fork_signs": [], "guards": {}}


def put_build(folder, info, cuda=""):
    (folder / "onnxruntime/capi").mkdir(parents=True, exist_ok=True)
    (folder / "onnxruntime/__init__.py").write_text("code")
    (folder / "onnxruntime/capi/build_and_package_info.py").write_text(f"cuda_version = '{cuda}'")
    (folder / info).mkdir()
    (folder / info / "RECORD").write_text("onnxruntime/__init__.py,,")


def verdict(gpu="A", result="ok", **more):
    key = {"runtime": "digest", "python": "3.12", "gpu": gpu}
    return {"key": key, "result": result, "packages": {"onnxruntime-gpu": "1.32.0"}, **more}


@pytest.fixture(autouse=True)
def machine(monkeypatch):
    for variable in ("IMPRINT_PROFILE", "IMPRINT_TUNED", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr(devices, "installed_gpus", lambda: {"A"})


@pytest.fixture
def site(tmp_path):
    return tmp_path / "site-packages"


@pytest.fixture
def overlay(tmp_path):
    return tmp_path / "overlay"


@pytest.fixture
def layout(tmp_path, site, overlay):
    """A proven overlay over the CPU build."""
    put_build(site, "onnxruntime-1.32.0.dist-info")
    put_build(overlay, GPU_BUILD, cuda="13.0")
    (overlay / IN_USE).touch()
    return Layout(
        home=str(tmp_path),
        data_folder=str(tmp_path),
        record={"overlay": "overlay", "digest": "digest", "covers": [], "files": {"onnxruntime/__init__.py": 4}},
        state={"verdicts": [verdict()]},
        python="3.12",
        sites=[str(site)],
        found=str(site),
    )


def gets(layout):
    decision = decide(layout)
    return decision.root, decision.provider


def test_a_proven_overlay_comes_before_the_cpu_build_or_none(layout, overlay):
    assert gets(layout) == (str(overlay), CUDA)
    layout.found = None
    assert gets(layout) == (str(overlay), CUDA)


@pytest.mark.parametrize("wish", ["is_users_choice", "is_overlay_off"])
def test_the_user_can_have_the_copy_that_python_found(layout, site, wish):
    setattr(layout, wish, True)
    assert gets(layout) == (str(site), CPU)


def test_an_overlay_covers_only_the_special_build_that_was_there_before_it(layout, site, overlay):
    (site / "onnxruntime-1.32.0.dist-info").rename(site / OPENVINO)
    assert gets(layout) == (str(site), CPU)
    layout.record["covers"] = [OPENVINO]
    assert gets(layout) == (str(overlay), CUDA)


@pytest.mark.parametrize("change", [{"files": {"onnxruntime/__init__.py": 5}}, {"python": "3.9"}, {"overlay": "gone"}])
def test_a_damaged_overlay_or_another_pythons_is_not_used(layout, site, change):
    layout.record.update(change)
    assert gets(layout) == (str(site), CPU)
    assert decide(layout).is_overlay_damaged


def test_the_spare_stands_in_only_while_the_build_in_place_is_damaged(layout, site, overlay):
    (site / "onnxruntime-1.32.0.dist-info").rename(site / GPU_BUILD)
    layout.record.update(overlay=None, spare="overlay", listed_as=GPU_BUILD)
    assert decide(layout).root == str(site)
    (site / "onnxruntime/__init__.py").write_text("the CPU build's")
    assert gets(layout) == (str(overlay), CUDA)


@pytest.mark.parametrize(("before", "older"), [("1.33.0", "1.30.0"), ("1.30.0", None), ("1.9.0", None)])
def test_only_a_downgrade_under_the_overlay_is_reported(layout, site, before, older):
    (site / "onnxruntime-1.32.0.dist-info").rename(site / "onnxruntime-1.30.0.dist-info")
    layout.record["cpu_build"] = before
    assert decide(layout).older_build == older


@pytest.mark.parametrize(
    ("latest", "withheld"),
    [
        (verdict(result="broken", cause="wrong_results"), "verdict_broken"),
        (verdict(result="broken", cause="smoke_crashed"), "verdict_broken"),
        (verdict(result="broken", checks={"conv": "wrong"}), "verdict_broken"),
        (verdict(result="broken", cause="driver_too_old"), None),
        (verdict(packages={"onnxruntime-gpu": "1.31.0"}), None),
    ],
)
def test_cuda_needs_a_verdict_on_this_build_and_is_withheld_only_for_harm(layout, latest, withheld):
    layout.state["verdicts"].append(latest)
    decision = decide(layout)
    assert (decision.provider, decision.withheld and decision.withheld.code) == (CPU, withheld)


def test_cuda_is_withheld_without_a_library_that_it_was_proven_with(layout):
    layout.record["libraries"] = ["cudnn"]
    decision = decide(layout)
    assert (decision.provider, decision.withheld.code) == (CPU, "files_damaged")


def test_the_cpu_profile_withholds_only_a_cuda_that_is_not_proven(layout, monkeypatch):
    monkeypatch.setenv("IMPRINT_PROFILE", "cpu")
    assert decide(layout).provider == CUDA
    layout.state = {}
    assert decide(layout).withheld.code == "profile_cpu"


@pytest.mark.parametrize(("gpu", "provider"), [("A", CUDA), ("B", CPU), ("untested", CPU)])
def test_harm_on_one_model_of_gpu_does_not_hold_against_another(layout, monkeypatch, gpu, provider):
    layout.state["verdicts"].append(verdict("B", "broken", cause="wrong_results"))
    layout.state.update(ort_gpu="broken", ort_gpu_env=verdict("B")["key"])
    monkeypatch.setattr(devices, "installed_gpus", lambda: {gpu})
    assert decide(layout).provider == provider


def test_the_gpu_is_not_asked_for_where_none_was_harmed(layout, monkeypatch):
    monkeypatch.setattr(devices, "installed_gpus", None)
    layout.state["verdicts"].append(verdict("B"))
    assert decide(layout).verdict == verdict("B")


def entry_for(layout, entry=ENTRY, source=MODEL, conditions=None):
    return store.entry_for([entry], source, conditions or {}, decide(layout), identity.Digests(""))


def test_a_setting_reaches_only_the_same_bytes_with_the_same_options_or_its_own(layout):
    assert entry_for(layout) == (ENTRY, None)
    assert entry_for(layout, conditions={f"{CUDA} use_tf32": "0"}) == (ENTRY, None)
    assert entry_for(layout, conditions={f"{CUDA} use_tf32": "1"}) == (None, "it was tuned with other options")
    assert entry_for(layout, source=identity.Source(b"A model")) == (None, None)


@pytest.mark.parametrize(
    ("change", "words"),
    [({"gpu": "B"}, "another GPU"), ({"packages": {"onnxruntime-gpu": "1"}}, "gpu 1"), ({"provider": "C"}, "on offer")],
)
def test_a_setting_lapses(layout, change, words):
    entry, why_not = entry_for(layout, ENTRY | change)
    assert entry is None
    assert words in why_not


def test_a_setting_goes_by_this_machines_gpu_although_another_machine_ran_last(layout):
    layout.state["verdicts"].append(verdict("B"))
    assert entry_for(layout) == (ENTRY, None)
    assert entry_for(layout, ENTRY | {"gpu": "B"})[0] is None


@pytest.mark.parametrize(
    "change",
    [
        {"options": {"device_id": 0}},
        {"size": "5"},
        {"guards": {"ranges": {"input_ids": [0]}}},
        {"data_files": {"../weights": {"size": 1, "sha256": ""}}},
    ],
)
def test_an_entry_of_another_form_is_not_read_and_hides_no_other(tmp_path, change):
    (tmp_path / "tuned.json").write_text(json.dumps({"models": [ENTRY | change, 5, ENTRY]}))
    assert store.entries_in(str(tmp_path)) == [ENTRY]


@pytest.mark.parametrize("providers", [CUDA, {CUDA: {}}, [[CUDA, {}]], [(CUDA,)]])
def test_malformed_providers_are_understood_and_passed_on_as_they_are(layout, providers):
    request = Request("m", providers, None, None, {})
    assert request.asked == [CUDA]
    assert request.arguments()[0] is providers
    with pytest.raises(session_options.LeftAloneError, match="must be a list"):
        session_options.copy_of(request, None, None, decide(layout))
