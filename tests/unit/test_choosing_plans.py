"""What a plan installs, deletes and leaves alone."""

import hashlib
from dataclasses import replace

import pytest

from setup_tool.install.choose.plan_in_place import follow_lock, keep_runtime
from setup_tool.install.choose.plan_overlay import overlay_of_lock
from setup_tool.install.choose.runtimes import choose
from setup_tool.install.summary import changes_of, warnings_on_packages
from setup_tool.lockfile import Pin

from ..kit.desk import Desk, driver, names

OURS = "imprint-setup"


@pytest.fixture
def desk(tmp_path):
    return Desk(tmp_path)


def torch_for(cuda, desk, cudnn="9.10.2"):
    suffix = "-cu12" if cuda == 12 else ""
    versions = {"cublas": f"{cuda}.1", "cuda-runtime": f"{cuda}.0", "cuda-nvrtc": f"{cuda}.0", "nvjitlink": f"{cuda}.0"}
    versions |= {"cufft": f"{cuda - 1}.0", "curand": "10.3"}
    pins = {f"nvidia-{name}{suffix}": version for name, version in versions.items()} | {f"nvidia-cudnn-cu{cuda}": cudnn}
    for name, version in pins.items():
        desk.add(name, version)
    desk.add("torch", "2.10", requires=[f"{name}=={version}" for name, version in pins.items()]).add("numpy", "2.0")


CUDA_13_ONLY = [f"nvidia-{name}" for name in ("cublas", "cuda-nvrtc", "cuda-runtime", "cufft", "nvjitlink")]


@pytest.mark.parametrize(
    ("cuda", "cudnn", "answer", "backend", "libraries"),
    [
        (13, "9.19", driver(), "cuda13", []),
        (12, "9.10", driver(), "cuda13", CUDA_13_ONLY),
        (12, "8.9", driver(), "cuda13", sorted([*CUDA_13_ONLY, "nvidia-cudnn-cu13"])),
        (12, "9.10", driver("12.8"), "cuda12", []),
        (12, "9.10", driver("12.8", "6.1"), "cuda12", []),
    ],
)
def test_beside_pytorch_an_overlay_holds_only_what_is_lacking(desk, cuda, cudnn, answer, backend, libraries):
    torch_for(cuda, desk, cudnn)
    desk.answer = answer
    chosen = desk.outcome(fallback=("cuda12",)).chosen
    assert chosen.candidate.backend == backend
    assert names(chosen.plan.new_overlay) == [*libraries, "onnxruntime-gpu"]
    assert chosen.plan.install == []
    assert chosen.plan.remove == []
    assert chosen.base.plan.remove == []


@pytest.mark.parametrize(
    ("packages", "own", "held", "removed"),
    [
        ([("numpy", "1.26.4")], False, ["numpy"], []),
        ([("numpy", "1.26.4")], True, [], ["numpy"]),
        ([("numpy", "1.26.4", "imprint-setup")], False, [], ["numpy"]),
        ([("numpy", "1.26.4", "conda")], True, ["numpy"], []),
        ([("numpy", "1.26.4", "debian")], True, ["numpy"], []),
        ([("protobuf", "5"), ("app2", "1", "pip", ["protobuf<6; python_version > '3'"])], True, ["protobuf"], []),
        ([("protobuf", "5"), ("app2", "1", "pip", ["protobuf<6; python_version < '3'"])], True, [], ["protobuf"]),
        ([("onnxruntime", "1.22")], False, [], ["onnxruntime"]),
        ([("nvidia-cudnn-cu12", "9.1")], False, ["nvidia-cudnn-cu12"], []),
        ([("nvidia-cudnn-cu12", "9.1")], True, ["nvidia-cudnn-cu12"], []),
        ([("nvidia-cudnn-cu12", "9.1", "imprint-setup")], True, [], ["nvidia-cudnn-cu12"]),
        (
            [("nvidia-cublas", "13.1"), ("nvidia-cufft", "12.0"), ("torch", "2", "pip", ["nvidia-cublas==13.1"])],
            True,
            ["nvidia-cublas", "nvidia-cufft"],
            [],
        ),
    ],
)
def test_what_is_held_in_place(desk, packages, own, held, removed):
    for package in packages:
        desk.add(*package)
    plan = desk.main(placement="in-place", own=own).plan
    assert sorted(plan.held) == held
    assert names(plan.remove) == removed
    assert plan.conflict is None


@pytest.mark.parametrize(
    "packages",
    [
        [("nvidia-cudnn-cu12", "8.9")],
        [("onnxruntime", "1.30", "conda")],
        [("onnxruntime", "1.20"), ("app", "1", "pip", ["onnxruntime<1.21"])],
        [("nvidia-cublas", "14.0")],
    ],
)
def test_what_cannot_be_had_in_place(desk, packages):
    for package in packages:
        desk.add(*package)
    assert desk.main(placement="in-place").skipped.code == "conflict"


def test_in_place_only_our_libraries_that_nothing_needs_are_left_out(desk):
    desk.install("gpu")
    assert names(desk.main(without=("cudnn", "cufft")).plan.remove) == [
        "nvidia-cudnn-cu13",
        "nvidia-cufft",
        "nvidia-nvjitlink",
    ]
    desk.add("cupy", "14", requires=["nvidia-cufft"])
    (next(desk.site.glob("nvidia_cudnn*.dist-info")) / "INSTALLER").write_text("pip")
    assert names(desk.main(without=("cudnn", "cufft")).plan.remove) == ["nvidia-nvjitlink"]


def test_going_to_the_cpu_removes_the_build_and_keeps_the_libraries(desk):
    outcome = desk.install("gpu").outcome(profile="cpu", without=("cudnn",))
    assert (names(outcome.install), names(outcome.remove)) == (["onnxruntime"], ["onnxruntime-gpu"])


@pytest.mark.parametrize("by", [OURS, "pip"])
def test_a_library_for_another_cuda_with_the_same_files_goes_only_if_it_is_ours(desk, by):
    snapshot = desk.add("nvidia-cudnn-cu13", "9.20", by).snapshot()
    plan = follow_lock(snapshot.contents, snapshot.locks["cuda12"], (), exact=True)
    assert "nvidia-cudnn-cu12" in names(plan.install)
    assert names(plan.remove) == (["nvidia-cudnn-cu13"] if by == OURS else [])
    assert (plan.conflict is None) == (by == OURS)


@pytest.mark.parametrize(("own", "repaired"), [(False, ["nvidia-cublas"]), (True, ["nvidia-cublas", "protobuf"])])
def test_a_guest_does_not_repair_what_its_user_may_have_patched(desk, own, repaired):
    desk.install("gpu").damage("protobuf").damage("nvidia-cublas")
    (next(desk.site.glob("protobuf-*.dist-info")) / "INSTALLER").write_text("pip")
    plan = desk.main(own=own).plan
    assert names(plan.install) == names(plan.remove) == sorted(plan.repairs) == repaired
    assert not plan.differs


def test_two_builds_in_one_folder_both_go_and_the_users_is_named(desk):
    outcome = desk.install("gpu").add("onnxruntime", "1.30").outcome(placement="in-place")
    assert (names(outcome.install), names(outcome.remove)) == (["onnxruntime-gpu"], ["onnxruntime", "onnxruntime-gpu"])
    assert "Removed onnxruntime 1.30, which pip installed." in warnings_on_packages(outcome)


def test_around_their_build_only_our_own_packages_are_kept_up(desk):
    desk.add("onnxruntime-gpu", "1.26.0", OURS).add("numpy", "1.0", OURS).add("protobuf", "5")
    snapshot = desk.add("onnxruntime", "1.30").snapshot()
    plan = keep_runtime(
        snapshot.contents, snapshot.locks["cpu"], snapshot.contents.inventory.get("onnxruntime"), exact=False
    )
    assert (plan.version, names(plan.install), names(plan.remove)) == ("1.30", ["numpy"], ["numpy", "onnxruntime-gpu"])


def test_our_libraries_move_to_the_overlay_but_for_one_that_a_package_needs(desk):
    plan = desk.install("gpu").add("cupy", "14", requires=["nvidia-cufft"]).main(placement="overlay").plan
    assert names(plan.new_overlay) == [*names(plan.remove), "onnxruntime-gpu"]
    assert "nvidia-cublas" in names(plan.remove)
    assert "nvidia-cufft" not in names(plan.remove)


def test_an_overlay_is_used_again_while_it_is_whole_and_never_repaired_in_place(desk):
    desk.run(placement="overlay")
    idle = desk.outcome()
    assert idle.plan.overlay == idle.snapshot.contents.active_overlay
    assert not idle.work

    outcome = desk.damage("nvidia-cublas").outcome()
    assert (outcome.plan.overlay, outcome.plan.differs, outcome.plan.digest) == (None, False, idle.plan.digest)
    assert names(changes_of(outcome)) == ["nvidia-cublas"]


def test_a_damaged_library_that_an_overlay_would_borrow_is_a_conflict(desk):
    torch_for(13, desk)
    skipped = desk.damage("nvidia-cudnn-cu13").main().skipped
    assert skipped.code == "conflict"
    assert "nvidia-cudnn-cu13==9.10.2" in skipped.fix


@pytest.mark.parametrize(("own", "installed"), [(True, ["cupy"]), (False, [])])
def test_what_only_the_users_gpu_lock_has_goes_into_site_packages(desk, own, installed):
    snapshot = desk.snapshot(own=own, placement="overlay")
    lock = snapshot.locks["gpu"]
    locks = {**snapshot.locks, "gpu": replace(lock, pins=(*lock.pins, replace(lock.runtime, name="cupy")))}
    plan = choose(replace(snapshot, locks=locks))[0].plan
    assert names(plan.install) == installed
    assert "cupy" not in names(plan.new_overlay)


def test_digests_are_those_that_earlier_releases_stored(desk):
    """A verdict is found by its digest, so with another every machine would test again."""
    snapshot = desk.add("numpy", "2.0").add("nvidia-cublas", "13.1").add("onnxruntime-gpu", "1.26.0").snapshot()
    pins = [Pin(name, "13.0", frozenset(["a"])) for name in ("onnxruntime-gpu", "nvidia-cuda-runtime", "nvidia-cublas")]
    lock, contents = replace(snapshot.locks["gpu"], pins=tuple(pins)), snapshot.contents
    theirs = keep_runtime(contents, lock, contents.gpu_build, exact=False)
    ours = "nvidia-cuda-runtime 13 a\nonnxruntime-gpu 13 a"
    numpy, cublas = "numpy 2.0 installed", "nvidia-cublas 13.1 installed"
    plans = [
        (follow_lock(contents, lock, (), exact=False), [cublas, ours]),
        (overlay_of_lock(contents, lock, pins, theirs, exact=False), [numpy, cublas, ours]),
        (theirs, [numpy, cublas, "onnxruntime-gpu 1.26.0 installed", "python 3.12 installed"]),
    ]
    for plan, lines in plans:
        assert plan.digest == "sha256:" + hashlib.sha256("\n".join(lines).encode()).hexdigest()
