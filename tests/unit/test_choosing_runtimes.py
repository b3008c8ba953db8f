"""Which runtime a run tries, in which order, and which it ends with."""

import json
import re
import shutil
from dataclasses import replace
from datetime import timedelta

import pytest

from setup_tool import SetupError, shipped
from setup_tool.documents.stored import GpuState, Timeouts, Verdict
from setup_tool.host.driver import Adapter, Driver, Gpu, Graphics
from setup_tool.install.choose.runtimes import choose, placement_for
from setup_tool.install.prove.attempts import execute, predict
from setup_tool.install.prove.outcome import Attempt
from setup_tool.install.summary import attempts_of, beside_of, changes_of
from setup_tool.messages import Reason
from setup_tool.smoke.causes import Cause

from ..kit.desk import Desk, driver, main_of, names

ALL = ("cuda12", "webgpu")
RADEON = Graphics(adapters=(Adapter("Radeon", "0x1", False),))


@pytest.fixture
def desk(tmp_path):
    return Desk(tmp_path)


def summary(outcome):
    return attempts_of(outcome)[-1].backend, outcome.reason.code, outcome.plan.build


PENDING, CPU = ("cuda13", "smoke_pending", "onnxruntime-gpu"), "onnxruntime"


@pytest.mark.parametrize(
    ("answer", "prepare", "auto", "gpu"),
    [
        (Driver("absent"), None, ("cpu", "no_gpu", CPU), PENDING),
        (Driver("absent"), lambda d: d.install("gpu"), ("cpu", "no_gpu", "onnxruntime-gpu"), PENDING),
        (Driver("failing", trouble="timeout"), None, ("cpu", "driver_unavailable", CPU), PENDING),
        (driver("12.8", "6.1"), None, ("cpu", "gpu_too_old", CPU), None),
        (driver("12.8", "6.1", "8.9"), None, ("cpu", "driver_too_old", CPU), None),
        (driver(None, version="369.30"), None, ("cpu", "driver_too_old", CPU), None),
        (driver("13.0", "10.0"), None, ("cpu", "no_kernel", CPU), None),
        (driver("14.0"), None, PENDING, None),
        (driver(None, "6.1", None), None, PENDING, None),
        (driver(), lambda d: d.record("broken"), ("cpu", "verdict_broken", CPU), PENDING),
        (driver(), lambda d: d.record("ok"), PENDING, None),
        (driver(), lambda d: d.install("gpu").record("ok"), ("cuda13", "gpu_ok", "onnxruntime-gpu"), PENDING),
        (
            driver(),
            lambda d: d.add(CPU, "1.20").add("app", "1", requires=["onnxruntime<1.21"]),
            ("cpu", "conflict", CPU),
            None,
        ),
    ],
)
def test_the_decision(desk, answer, prepare, auto, gpu):
    desk.answer = answer
    if prepare:
        prepare(desk)
    assert summary(desk.outcome(profile="auto")) == auto
    assert summary(desk.outcome(profile="gpu")) == (gpu or auto)
    assert summary(desk.outcome(profile="cpu")) == ("cpu", "profile_cpu", CPU)


DRIVERS = {"470": "11.4", "525": "12.0", "550": "12.4", "570": "12.8", "580": "13.0", "595": "13.2", "620": "13.5"}
# For each GPU: the backend on a driver from 525 to 579, and on one from 580. Driver 470 has no CUDA backend.
GPUS = {
    "linux_x86_64": {
        "5.2": ("webgpu", "webgpu"),
        "6.1": ("cuda12-legacy", "cuda12-legacy"),
        "7.0": ("cuda12-legacy", "cuda12-legacy"),
        **dict.fromkeys(["7.5", "8.0", "8.6", "8.9", "9.0", "12.0"], ("cuda12", "cuda13")),
        **dict.fromkeys(["10.0", "10.3", "12.1"], ("cuda12", "cuda12")),
    },
    "win_amd64": {
        **dict.fromkeys(["5.0", "6.0", "7.0"], ("webgpu", "webgpu")),
        **dict.fromkeys(["5.2", "6.1"], ("cuda12-legacy", "cuda12-legacy")),
        **dict.fromkeys(["7.5", "8.6", "8.9", "12.0", "12.1"], ("cuda12", "cuda13")),
        "8.0": ("webgpu", "cuda13"),
        "9.0": ("cuda12", "cuda12"),
    },
    "linux_aarch64": {
        **dict.fromkeys(["5.3", "7.2", "8.0"], ("webgpu", "webgpu")),
        **dict.fromkeys(["8.7", "9.0", "10.0", "10.3", "11.0", "12.1"], ("webgpu", "cuda13")),
    },
    "macos_arm64": {"8.9": ("webgpu", "webgpu")},
    "win_arm64": {"12.1": ("webgpu", "webgpu")},
}


@pytest.mark.parametrize("platform", GPUS)
def test_every_driver_with_every_gpu(tmp_path, platform):
    desk = Desk(tmp_path, platform)
    desk.graphics = RADEON
    snapshot = desk.snapshot(fallback=ALL)
    for capability, (on_older, on_newer) in GPUS[platform].items():
        for version, cuda in DRIVERS.items():
            here = replace(snapshot, driver=driver(cuda, capability, version=version))
            first = next(each for each in choose(here) if not each.skipped)
            expected = "webgpu" if version == "470" else on_older if int(version) < 580 else on_newer
            assert first.backend == expected, (version, capability)


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (driver("12.8", version="570.1"), "--fallback cuda12"),
        (driver("13.0", "6.1"), "--fallback cuda12"),
        (driver("13.0", "10.0"), "--fallback cuda12"),
        (driver("11.4", version="470.1"), "--fallback webgpu"),
        (Driver("answering", "540.4", "12.6", (Gpu("Orin (nvgpu)", None, "8.9"),)), "JetPack"),
    ],
)
def test_a_run_that_ends_on_cpu_names_what_would_help(desk, answer, words):
    desk.answer = answer
    assert words in desk.outcome().reason.fix


@pytest.mark.parametrize(
    ("graphics", "code"),
    [
        (Graphics(has_loader=False), "vulkan_missing"),
        (Graphics(), "no_adapter"),
        (Graphics(adapters=(Adapter("llvmpipe", "0x1", True),)), "no_adapter"),
        (Graphics(adapters=(Adapter("llvmpipe", "0x1", True),), software_allowed=True), "smoke_pending"),
    ],
)
def test_webgpu_needs_a_loader_and_a_real_adapter(desk, graphics, code):
    desk.answer, desk.graphics = Driver("absent"), graphics
    outcome = desk.outcome(fallback=("webgpu",))
    reason = attempts_of(outcome)[1].reason
    assert reason.code == code
    assert reason.fix is None or reason.fix in outcome.reason.fix


def test_a_no_to_a_fallbacks_download_is_the_reason(desk):
    def decline(candidate, base):
        return Attempt(candidate, base, skipped=Reason("download_declined", "") if candidate.is_gpu_runtime else None)

    desk.answer = driver("12.8")
    snapshot = desk.snapshot(fallback=("cuda12",))
    assert execute(snapshot, choose(snapshot), decline).reason.code == "download_declined"


@pytest.mark.parametrize(
    ("failure", "tried", "ends"),
    [
        (Cause("no_kernel", "", ""), ["cuda13", "cuda12", "cuda12-legacy", "webgpu", "cpu"], CPU),
        (Cause("system_library_missing", "", "", blamed="libcuda.so.1"), ["cuda13", "webgpu", "cpu"], CPU),
        (Cause("gpu_memory_full", "", "", lasting=False), ["cuda13"], "onnxruntime-gpu"),
    ],
)
def test_a_candidate_is_skipped_when_the_failure_before_it_would_fail_it_too(desk, failure, tried, ends):
    desk.graphics, seen = RADEON, []

    def attempt(candidate, base):
        seen.append(candidate.backend)
        return Attempt(candidate, base, failure=None if candidate.backend == "cpu" else failure)

    snapshot = desk.snapshot(fallback=ALL)
    outcome = execute(snapshot, choose(snapshot), attempt)
    assert seen == tried
    assert outcome.plan.build == ends
    assert [each.backend for each in attempts_of(outcome)] == ["cuda13", "cuda12", "cuda12-legacy", "webgpu", "cpu"]


@pytest.mark.parametrize(
    ("blamed", "codes"), [(None, ["verdict_broken", "smoke_pending"]), ("libcuda.so.1", ["verdict_broken"] * 4)]
)
def test_no_cuda_fallback_is_downloaded_while_a_verdict_blames_the_drivers_library(desk, blamed, codes):
    snapshot = desk.record("broken").snapshot(fallback=("cuda12",))
    history = [verdict.model_copy(update={"blamed": blamed}) for verdict in snapshot.verdicts.history]
    snapshot = replace(snapshot, verdicts=replace(snapshot.verdicts, history=history))
    assert [each.reason.code for each in attempts_of(predict(snapshot, choose(snapshot)))] == codes


def test_an_installed_build_is_tested_although_the_lock_failed_for_the_drivers_library(desk):
    snapshot = desk.add("onnxruntime-gpu", "1.26.0").snapshot(replace=True)
    missing = Cause("system_library_missing", "", "", blamed="libcuda.so.1")

    def attempt(candidate, base):
        return Attempt(candidate, base, failure=missing if candidate.role == "main" else None)

    assert execute(snapshot, choose(snapshot), attempt).chosen.candidate.role == "installed"


def test_a_verdict_on_their_build_that_rules_the_lock_out_is_the_reason(desk):
    snapshot = desk.add("onnxruntime-gpu", "1.26.0").snapshot()
    verdict = Verdict(key=choose(snapshot)[0].key, result="broken", blamed="libcuda.so.1")
    snapshot = replace(snapshot, verdicts=replace(snapshot.verdicts, history=[verdict]))
    assert summary(predict(snapshot, choose(snapshot))) == ("cpu", "verdict_broken", "onnxruntime-gpu")


def test_the_applications_broken_makes_us_test_again(desk):
    desk.install("gpu").record("ok")
    path = desk.root / ".imprint/gpu_state.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"ort_gpu": "broken"}))
    assert desk.outcome().chosen.candidate.test == "gpu"


@pytest.mark.parametrize(("count", "hours"), [(2, 0), (3, 1), (4, 2), (5, 4), (7, 16), (8, 24), (500, 24)])
def test_the_pause_after_timeouts_doubles_up_to_a_day(desk, count, hours):
    snapshot = desk.snapshot()
    key, start = main_of(choose(snapshot)).key, snapshot.time
    snapshot.verdicts.file.write(GpuState(timeouts=Timeouts(key=key, count=count, time=start.isoformat())))
    snapshot = desk.snapshot()
    for minutes, is_paused in ((hours * 60 - 1, hours > 0), (hours * 60 + 1, False)):
        main = main_of(choose(replace(snapshot, time=start + timedelta(minutes=minutes))))
        assert (main.skipped and main.skipped.code) == ("smoke_inconclusive" if is_paused else None)


def in_project(name):
    return lambda desk: (desk.root.parent / name).touch()


@pytest.mark.parametrize(
    ("prepare", "options", "placement"),
    [
        (lambda d: None, {}, "in-place"),
        (lambda d: d.add("pip", "25").add("setuptools", "80"), {}, "in-place"),
        (lambda d: d.add("numpy", "1.26.4"), {}, "overlay"),
        (lambda d: d.add("numpy", "1.26.4"), {"autoload": False}, "in-place"),
        (lambda d: d.add("numpy", "1.26.4"), {"own": True}, "in-place"),
        (lambda d: d.install("gpu").add("requests", "2"), {}, "in-place"),
        (lambda d: d.install("gpu").add("fastembed", "1", requires=["onnxruntime"]), {}, "overlay"),
        (lambda d: d.install("gpu").add("onnxruntime", "1.30"), {}, "overlay"),
        *((in_project(name), {"own": True}, "overlay") for name in ("uv.lock", "poetry.lock", "pdm.lock")),
        (lambda d: (d.root / "conda-meta").mkdir(), {}, "overlay"),
        (lambda d: d.add("numpy", "2", by="Poetry 2.5"), {"own": True}, "overlay"),
        (in_project("uv.lock"), {"placement": "in-place"}, "in-place"),
    ],
)
def test_the_placement(desk, prepare, options, placement):
    prepare(desk)
    assert placement_for(desk.snapshot(**options)) == placement


@pytest.mark.parametrize(
    ("options", "is_first"), [({}, True), ({"replace": True}, False), ({"own": True}, False)], ids=str
)
def test_their_gpu_build_comes_first_with_the_shipped_locks(desk, options, is_first):
    desk.add("onnxruntime-gpu", "1.26.0")
    roles = [candidate.role for candidate in desk.choose(**options) if candidate.is_gpu_runtime]
    assert roles == (["installed", "main"] if is_first else ["main", "installed"])


def test_without_a_test_their_cuda_12_build_stays_on_an_old_driver(desk):
    desk.add("onnxruntime-gpu", "1.26.0").answer = driver("12.8")
    plan = desk.outcome(smoke=False, own=True).plan
    assert plan.version == "1.26.0"
    assert plan.remove == []


@pytest.mark.parametrize(("glibc", "words"), [("2.17", "glibc 2.28"), (None, "musl")])
def test_an_unsupported_libc_stops_the_run(desk, glibc, words):
    desk.python = replace(desk.python, glibc=glibc)
    with pytest.raises(SetupError, match=words):
        desk.choose()


def test_a_platform_without_a_gpu_build_gets_the_cpu_build(tmp_path):
    desk = Desk(tmp_path, "linux_aarch64")
    desk.python = replace(desk.python, glibc="2.31")
    assert summary(desk.outcome(profile="gpu")) == ("cpu", "platform_unsupported", CPU)


def test_the_lean_install_is_refused_for_an_old_gpu_lock_and_ignored_by_a_fallback(desk):
    desk.answer = driver("12.8")
    assert "cudnn" in desk.outcome(without=("cudnn",), fallback=("cuda12",)).plan.libraries
    locks = desk.own_locks()
    (locks / "cuda12.lock.txt").replace(locks / "gpu.lock.txt")
    with pytest.raises(SetupError, match="cannot run without"):
        desk.choose(without=("cudnn",), locks=locks)


@pytest.mark.parametrize(("python", "words"), [("3.10", "==1.23.2"), ("3.15", "--python python3.14")])
def test_a_python_without_wheels_stops_the_run_first(tmp_path, python, words):
    with pytest.raises(SetupError) as error:
        Desk(tmp_path, python=python).choose()
    assert error.value.code == "python_unsupported"
    assert words in error.value.fix


LASTING, BUSY = Cause("wrong_results", "", ""), Cause("gpu_busy", "", "", lasting=False)
PLACEMENTS = pytest.mark.parametrize("placement", ["in-place", "overlay"])


def attempts(outcome):
    return [(each.backend, each.outcome, each.reason.code) for each in attempts_of(outcome)]


def newer(desk, name, version):
    """Locks in which this package has another version, with other hashes."""
    locks = shutil.copytree(shipped.LOCKS, desk.root.parent / "newer")
    for lock in locks.iterdir():
        pin = f"{name}=={version} --hash=sha256:{'b' * 64}\n"
        lock.write_text(re.sub(rf"(?m)^{name}(\[.*\])?==(.*\\\n)+.*\n", pin, lock.read_text()))
    return locks


def test_a_failed_candidate_gives_way_to_the_next_and_is_not_tried_again(desk):
    first = desk.run({"cuda13": LASTING}, fallback=("cuda12",))
    assert attempts(first) == [("cuda13", "failed", "smoke_failed"), ("cuda12", "chosen", "gpu_ok")]
    second = desk.run()
    assert attempts(second) == [("cuda13", "skipped", "verdict_broken"), ("cuda12", "chosen", "gpu_ok")]
    assert not any(attempt.tested_gpu for attempt in second.attempts)
    assert desk.snapshot().verdicts.in_force.result == "ok"


@PLACEMENTS
def test_a_run_follows_the_driver_and_the_gpu_down_and_up(desk, placement):
    machines = {"cuda12": driver("12.8"), "cuda12-legacy": driver("13.0", "6.1"), "cuda13": driver()}
    for backend, desk.answer in machines.items():
        assert summary(desk.run(placement=placement, fallback=("cuda12",)))[:2] == (backend, "gpu_ok")


def test_a_floor_that_rules_cuda_12_out_is_named_with_the_way_past_it(desk):
    desk.add(CPU, "1.32.0").add("ocr", "1", requires=["onnxruntime>=1.32.0"]).answer = driver("12.8")
    assert "--fallback cuda12" in desk.outcome().reason.fix
    assert "Let ocr allow onnxruntime 1.26.0" in desk.outcome(fallback=("cuda12",)).reason.fix


@pytest.mark.parametrize(
    ("profile", "placement", "failure"),
    [("auto", "overlay", LASTING), ("gpu", "in-place", LASTING), ("auto", "in-place", BUSY)],
)
def test_a_runtime_that_works_is_not_given_up_for_a_lock_that_fails(desk, profile, placement, failure):
    before = desk.run(profile=profile, placement=placement)
    snapshot = desk.snapshot(locks=newer(desk, "onnxruntime-gpu", "1.33.0"))

    def attempt(candidate, base):
        if candidate.role == "main":
            return Attempt(candidate, base, failure=failure)
        return Attempt(candidate, base, verdict=candidate.verdict)

    outcome = execute(snapshot, choose(snapshot), attempt)
    assert (outcome.reason.code, outcome.plan.version) == ("kept_previous", "1.32.0")
    assert outcome.chosen.candidate.test == ("gpu" if profile == "gpu" else None)
    assert outcome.pointer.digest == before.pointer.digest
    assert (outcome.remove, outcome.plan.new_overlay) == ([], ())


@pytest.mark.parametrize(
    ("cuda", "failure", "options", "ends"),
    [
        ("12.8", BUSY, {}, ("cpu", "smoke_inconclusive", "onnxruntime-gpu")),
        ("12.8", LASTING, {}, ("cpu", "driver_too_old", CPU)),
        ("13.0", LASTING, {}, ("cpu", "smoke_failed", CPU)),
        ("13.0", None, {"profile": "cpu"}, ("cpu", "profile_cpu", CPU)),
    ],
)
def test_their_gpu_build_goes_only_if_it_is_broken_or_not_wanted(desk, cuda, failure, options, ends):
    desk.add("onnxruntime-gpu", "1.26.0").answer = driver(cuda)
    outcome = desk.run({"cuda12": failure, "cuda13": failure}, own=True, **options)
    assert summary(outcome) == ends
    assert names(outcome.remove) == (["onnxruntime-gpu"] if ends[2] == CPU else [])


def test_a_package_that_needs_the_gpu_build_keeps_it(desk):
    outcome = desk.install("gpu").add("fastembed-gpu", "1", requires=["onnxruntime-gpu"]).outcome(profile="cpu")
    assert summary(outcome) == ("cpu", "profile_cpu", "onnxruntime-gpu")
    assert outcome.remove == []
    assert "fastembed-gpu" in outcome.plan.notes[0].text


@PLACEMENTS
def test_a_login_node_keeps_the_gpu_build_and_its_pointer_while_it_is_whole(desk, placement):
    on_gpu = desk.run(placement=placement).pointer
    desk.answer = Driver("absent")
    shared = desk.outcome()
    assert summary(shared) == ("cpu", "no_gpu", "onnxruntime-gpu")
    assert (shared.pointer.backend, shared.pointer.digest) == (on_gpu.backend, on_gpu.digest)
    assert summary(desk.damage("nvidia-cublas").outcome()) == ("cpu", "no_gpu", CPU)


def test_a_cpu_test_that_could_not_decide_replaces_nothing(desk):
    snapshot, tried = desk.add(CPU, "1.30").snapshot(profile="cpu"), []
    with pytest.raises(SetupError, match="does not work on CPU"):
        execute(snapshot, choose(snapshot), lambda candidate, base: Attempt(candidate, failure=BUSY), tried)
    assert [attempt.plan.version for attempt in tried] == ["1.30"]


def test_a_pause_holds_neither_for_the_profile_gpu_nor_for_a_retry(desk):
    snapshot = desk.snapshot()
    timeouts = Timeouts(key=main_of(choose(snapshot)).key, count=3, time=snapshot.time.isoformat())
    snapshot.verdicts.file.write(GpuState(timeouts=timeouts))
    for options, test in (({}, None), ({"profile": "gpu"}, "gpu"), ({"retry_gpu": True}, "gpu")):
        assert main_of(choose(replace(desk.snapshot(**options), time=snapshot.time))).test == test


@pytest.mark.parametrize(("version", "kept"), [("1.30.0", "1.30.0"), ("1.26.0", "1.32.0")])
def test_without_a_test_their_bare_gpu_build_gets_the_libraries_if_a_lock_has_its_cuda(desk, version, kept):
    desk.add("onnxruntime-gpu", version).add("numpy", "2.0").answer = Driver("absent")
    plan = desk.outcome(profile="gpu", smoke=False).plan
    assert plan.version == kept
    assert "nvidia-cublas" in names(plan.to_unpack)


@PLACEMENTS
def test_a_plugin_that_is_the_runtime_stays_while_it_is_allowed_and_whole(desk, placement):
    desk.answer, desk.graphics = Driver("absent"), RADEON
    desk.run(fallback=("webgpu",), placement=placement)
    locks = newer(desk, "onnxruntime-ep-webgpu", "99")
    assert [each.role for each in desk.choose(locks=locks)] == ["main", "fallback", "installed", "cpu"]
    assert "installed" not in [each.role for each in desk.choose(fallback=())]
    assert "installed" not in [each.role for each in desk.damage("onnxruntime-ep-webgpu").choose(locks=locks)]


@pytest.mark.parametrize(
    ("answer", "failure", "codes"),
    [(Driver("absent"), None, ["no_gpu_runtime"]), (driver(), BUSY, ["smoke_inconclusive", "gpu_ok"])],
)
def test_a_plugin_beside_stays_on_offer_until_its_successor_works(desk, answer, failure, codes):
    desk.graphics = RADEON
    desk.run(beside=("webgpu",))
    offered, desk.answer = desk.snapshot().active.document.providers[1], answer
    outcome = desk.run({"webgpu": failure}, locks=newer(desk, "onnxruntime-ep-webgpu", "99"))
    assert [each.reason.code for each in beside_of(outcome)] == codes
    assert outcome.pointer.providers[1:] == [offered]
    assert "onnxruntime-ep-webgpu" not in names(changes_of(outcome))
