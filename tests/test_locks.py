"""`lock` and `audit`, with the real pip-tools and a loopback index."""

import os
import platform
import random
import shutil
import signal
import sys
from importlib import metadata

import pytest
from packaging.requirements import Requirement

from setup_tool import shipped
from setup_tool.errors import SetupError
from setup_tool.host.hardware import markers_of, tables
from setup_tool.lockfile import read_lock

from .kit import wheels
from .kit.server import Server
from .kit.world import PATIENCE, TOOL, finish, posix_only, snapshot, without_network

PLATFORMS = ["manylinux_2_28_x86_64", "manylinux_2_28_aarch64", "win_amd64", "macosx_14_0_arm64"]


@pytest.fixture
def project(world):
    folder = world.folder / "requirements"
    folder.mkdir()
    (folder / "app.txt").touch()
    (folder / "cpu.txt").write_text("onnxruntime\n-r app.txt\n")
    (folder / "gpu.txt").write_text("onnxruntime-gpu\nnvidia-cudnn-cu13\nnvidia-cuda-runtime\n-r app.txt\n")
    for path in world.locks.iterdir():
        path.unlink()
    return folder


def pins(world, build):
    return {pin.name: pin for pin in read_lock(world.locks, build).pins}


def native(world, name, version, platforms):
    return [wheels.wheel(world.files, name, version, tag=f"py3-none-{platform}") for platform in platforms]


def test_locks_are_reproducible_installable_and_move_only_on_upgrade(world, project):
    (world.folder / "constraints").write_text("protobuf==0\n")
    wheels.wheel(world.bin, "protobuf", "99.0")
    leaks = {"PIP_FIND_LINKS": world.bin.as_uri(), "PIP_CONSTRAINT": "constraints"}
    first = world.run("lock", **leaks)
    assert (first.code, first["changed"], pins(world, "cpu")["protobuf"].version) == (0, True, "7.0")
    texts = [path.read_text() for path in sorted(world.locks.iterdir())]
    assert not any(word in "".join(texts) for word in ("127.0.0.1", "index", "find-links", world.folder.name))
    assert world.run().outcome == ("gpu", "cuda", "gpu_ok")

    wheels.wheel(world.files, "protobuf", "8.0")
    assert world.run("lock")["changed"] is False
    assert "~ protobuf 7.0 -> 8.0" in world.text("lock", "--upgrade").out


def test_all_of_an_applications_locks_come_from_its_own_list_and_can_be_checked(world):
    wheels.runtime(world.files, requires=["nvidia-cuda-runtime; extra == 'cuda'"])
    wheels.runtime(world.files, version="1.26.0", cuda=12, requires=["nvidia-cuda-runtime-cu12; extra == 'cuda'"])
    wheels.nvidia(world.files, 12), wheels.nvidia(world.files, 12, minor=-14)
    wheels.wheel(world.files, "onnxruntime-ep-webgpu", "0.4.0")
    wheels.wheel(world.files, "rembg", "1", requires=["onnxruntime-gpu; extra == 'gpu'"])
    project = world.folder / "pyproject.toml"
    project.write_text('[project]\nname = "app"\ndependencies = ["rembg[gpu]"]\n')
    run = world.text("lock", "--from", project.name, "--python-version", "3.11,3.12,3.13,3.14")
    assert (run.code, "own fallback locks have known defects" in " ".join(run.out.split()), "3.11-3.14" in run.out) == (
        0,
        True,
        False,
    ), run.err
    for name in ("cpu", "gpu", "cuda12", "cuda12-legacy", "webgpu"):
        assert len({"rembg", "onnxruntime", "onnxruntime-gpu"} & set(pins(world, name))) == 2
    assert pins(world, "cuda12-legacy")["nvidia-cudnn-cu12"].version == "9.10.0"
    assert [name for name, pin in pins(world, "cuda12").items() if pin.marker] == ["onnxruntime-gpu"]

    world.server.close()
    assert world.run("lock", "--check").code == 0
    lock = world.locks / "webgpu.lock.txt"
    lock.write_text(lock.read_text().replace("protobuf==7.0", "protobuf==6.0"))
    assert world.run("lock", "--check").findings == ["lock_outdated"]
    project.write_text(project.read_text().replace("[gpu]", ">=1"))
    assert world.run("lock", "--check").findings == ["lock_outdated"] * 5


def test_an_index_in_the_requirements_replaces_pips_and_targets_can_be_narrowed(world, project):
    private = Server(shutil.copytree(world.files, world.folder / "private"))
    refusing = Server(world.files)
    private.login, private.suffix_ranges, refusing.refuses = "me:SECRET", False, 403
    wheels.wheel(world.files, "acme", "9.0")
    here = "win_amd64" if os.name == "nt" else f"linux_{platform.machine()}"
    large = {"acme.bin": random.Random(0).randbytes(1 << 20)}  # so that its metadata is read by ranges
    wheels.wheel(private.folder, "acme", "1.0", large, tag=f"py3-none-{here}")
    index = private.url.replace("//", "//me:SECRET@")
    (project / "app.txt").write_text(f"--index-url {index}\n--extra-index-url {refusing.url}\nacme\n")
    try:
        run = world.run("lock", "--platform", here)
    finally:
        private.close(), refusing.close()
    assert (run.code, run.findings, pins(world, "cpu")["acme"].version) == (0, [], "1.0"), run.err
    assert [span for name, span in private.downloads if name.startswith("acme") and not span] == []
    text = (world.locks / "cpu.lock.txt").read_text()
    assert (f"--index-url {private.url}" in text, "SECRET" in text + run.out + run.err) == (True, False)


def test_a_package_without_a_wheel_is_named_with_the_way_to_build_one(world, project):
    (world.files / "insightface-0.7.3.tar.gz").touch()
    (project / "app.txt").write_text("insightface==0.7.3\n")
    error = world.run("lock")["error"]
    assert ("only as source" in error["message"], "pip wheel" in error["fix"]) == (True, True)
    assert list(world.locks.iterdir()) == []


def test_it_steps_back_from_a_release_that_lacks_a_platform(world, project):
    whole = native(world, "fast", "1", PLATFORMS)
    native(world, "fast", "2", PLATFORMS[:2])
    tag, lacking = (PLATFORMS[1], "linux_aarch64") if os.name == "nt" else (PLATFORMS[2], "win_amd64")  # never ours
    native(world, "fast", "3", [each for each in PLATFORMS if each != tag])
    (project / "app.txt").write_text("fast\n")
    run = world.run("lock")
    assert run["stepped_back"] == [f"Stepped back from fast 3: it has no wheel for {lacking}."]
    assert pins(world, "gpu")["fast"].hashes == set(map(wheels.sha256, whole))

    before = {path: path.read_bytes() for path in world.locks.iterdir()}
    (project / "gpu.txt").write_text("onnxruntime-gpu\nfast>=2\n")
    wheels.wheel(world.files, "protobuf", "8.0")
    assert world.run("lock", "--upgrade").error == "resolution_failed"
    assert {path: path.read_bytes() for path in world.locks.iterdir()} == before


@posix_only
def test_ctrl_c_during_the_closing_audit_leaves_the_locks_as_they_were(world, project):
    (world.locks / "webgpu.lock.txt").write_text("onnxruntime==1.32.0\n")  # not made again, so only the audit reads it
    wheels.wheel(world.files, "slow", "1")
    world.server.html, world.server.hashes, world.server.faults["slow"] = True, False, ["stall"]
    append(world, "webgpu", f"slow==1 --hash=sha256:{'a' * 64}")
    world.lock("cpu", world.cpu)
    before = snapshot(world.locks)
    process = world.start("lock", PIP_TIMEOUT=PATIENCE)
    assert world.server.stalled.wait(PATIENCE)
    process.send_signal(signal.SIGINT)
    assert finish(process).code == 130
    assert snapshot(world.locks) == before


@posix_only
def test_ctrl_c_after_the_locks_are_written_lets_the_command_finish(world, project):
    program = """
import signal
from setup_tool.cli import main, reports
report = reports.locked
def interrupted(*arguments):
    signal.raise_signal(signal.SIGINT)
    report(*arguments)
reports.locked = interrupted
main.main()
"""
    run = world.run("lock", command=[sys.executable, "-c", program])
    assert run.code == 0, run.err
    assert run["changed"] is True


def test_plain_folders_are_locked_from_without_any_network(world, project):
    command = without_network(TOOL)
    run = world.run("lock", "--offline", "--wheelhouse", world.files, command=command)
    assert run.code == 0, run.err
    assert pins(world, "cpu")["protobuf"].version == "7.0"


def test_other_platforms_dependencies_are_locked_and_the_cpu_build_stays_out(world, project):
    world.server.html, world.server.hashes, world.server.ranges = True, False, False  # the plainest index
    needs = ["onnxruntime", "mac-only; sys_platform == 'darwin'", "protobuf<7; python_version >= '3.14'"]
    wheels.wheel(world.files, "embed", "1", requires=needs)
    wheels.wheel(world.files, "protobuf", "6.0")
    native(world, "mac-only", "1", PLATFORMS[3:])
    (project / "app.txt").write_text("embed\n")
    assert world.run("lock").code == 0
    assert pins(world, "cpu")["mac-only"].marker == 'sys_platform == "darwin"'
    assert pins(world, "gpu")["protobuf"].version == "6.0"
    assert "mac-only" not in pins(world, "gpu")
    assert "onnxruntime==" not in (world.locks / "gpu.lock.txt").read_text()


def append(world, lock, line):
    with (world.locks / f"{lock}.lock.txt").open("a") as file:
        file.write(f"{line}\n")


def test_a_pin_that_applies_nowhere_needs_no_hash(world):
    markers = [
        "python_full_version < '0'",
        "sys_platform == 'never'",
        "sys_platform == 'linux' and sys_platform == 'win32'",
        "python_version < '3.8' or extra == 'docs'",
    ]
    for number, marker in enumerate(markers):
        append(world, "cpu", f"onnxruntime-gpu==1.{number} ; {marker}")
        append(world, "gpu", f"nvidia-cublas-cu12==12.{number} ; {marker}")
    assert world.run("audit").findings == []
    assert world.run("--dry-run").code == 0


def test_a_pin_for_an_unknown_platform_needs_its_hash_only_there(world):
    linux = markers_of("linux_x86_64", "3.12")
    append(world, "cpu", f"hashed==1 ; sys_platform == 'aix' --hash=sha256:{'a' * 64}")
    append(world, "cpu", "bare==1 ; sys_platform == 'sunos5'")
    lock = read_lock(world.locks, "cpu")
    assert "hashed" not in [pin.name for pin in lock.select(linux).pins]
    assert "hashed" in [pin.name for pin in lock.select(linux | {"sys_platform": "aix"}).pins]
    with pytest.raises(SetupError, match=r"cpu\.lock\.txt, line \d+: `bare==1` has no sha256 hash"):
        lock.select(linux | {"sys_platform": "sunos5"})

    append(world, "cpu", "known==1 ; platform_machine == 'ARM64'")
    with pytest.raises(SetupError, match="`known==1` has no sha256 hash"):
        read_lock(world.locks, "cpu")


def test_audit_passes_a_good_lock_and_says_what_has_no_build(world):
    run = world.run("audit")
    assert (run.code, run.findings) == (0, [])
    assert run["cudnn_exposure"] == {"cpu": "none", "gpu": "nvidia-cudnn-cu13 9.29.0"}
    text = world.text("audit").out
    assert all(words in text for words in ("3.11-3.14", "no build at all for linux_ppc64le", "not_reviewed"))


def test_audit_names_each_fault(world):
    one_python = wheels.wheel(world.files, "fast", "1", tag="cp311-none-win_amd64")
    partial = [*native(world, "fast", "1", PLATFORMS[:2]), one_python]
    world.lock("gpu", world.gpu, *wheels.nvidia(world.files, 12), *partial)
    world.server.yanked.add(world.cpu)
    with (world.locks / "cpu.lock.txt").open("a") as lock:
        lock.write("nvidia-cublas==13.11\n")
    run = world.run("audit")
    assert (run.code, sorted(run.findings)) == (
        1,
        ["cuda_major_mismatch", "defect_memory", "pin_unhashed", "pin_yanked", "wheel_missing"],
    )
    assert "fast 1 has no wheel with a locked hash for Python 3.12, 3.13, 3.14 on win_amd64" in run.out


def test_audit_finds_defects_offline(world):
    world.refresh("1.27.0")
    world.server.close()
    assert (world.run("audit", "--offline").code, world.run("audit", "--offline").findings) == (
        1,
        ["defect_wrong_results"],
    )
    assert world.run("audit").findings == ["defect_wrong_results", "index_unreachable"]
    lock = world.locks / "gpu.lock.txt"
    lock.write_text(f"# accept: average-pool\n{lock.read_text()}")
    assert world.run("audit", "--offline", IMPRINT_WHEELHOUSE=world.bin).code == 0


def test_the_shipped_locks_match_their_requirements_and_their_kernels_are_known(world):
    assert world.run("lock", "--check", cwd=shipped.LOCKS.parent, IMPRINT_LOCKS=None).findings == []
    for name in ("gpu", "cuda12", "cuda12-legacy"):
        assert read_lock(shipped.LOCKS, name).runtime.version in tables().kernels


def test_a_bundle_has_the_tools_dependencies_for_the_other_machine(world):
    ours = [Requirement(text) for text in metadata.requires("imprint-setup")]
    for requirement in ours:
        wheels.wheel(world.files, requirement.name, "9999")
    click = wheels.wheel(world.files, "click", "9999", requires=["colorama; os_name == 'nt'"])
    arguments = ["bundle", "usb", "--profile", "cpu", "--platform", "win_amd64"]
    error = world.run(*arguments)["error"]
    assert (error["code"], "colorama" in error["message"], "--no-tool" in error["fix"]) == ("wheel_missing", True, True)

    colorama, rich = (
        wheels.wheel(world.files, "colorama", "1"),
        wheels.wheel(world.files, "rich", metadata.version("rich")),
    )
    bundled = world.run(*arguments)["wheels"]
    assert {click.name, colorama.name, rich.name} <= set(bundled)
    assert not any(name.startswith(("pytest", "rich-9999")) for name in bundled)
