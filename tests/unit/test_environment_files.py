"""Which installed files are ours to delete, which are damaged, and which do not fit."""

import base64
import hashlib
import json
import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from setup_tool.commands.clean import Unused
from setup_tool.environment import integrity, overlays
from setup_tool.environment.interpreter import Interpreter
from setup_tool.environment.inventory import Inventory, Neighbours
from setup_tool.environment.locate import Environment
from setup_tool.errors import SetupError
from setup_tool.install.apply.activate import files_to_remove

from ..kit.world import posix_only

pytestmark = posix_only

BUILD = {"onnxruntime/__init__.py": "build", "onnxruntime/capi/libonnxruntime_providers_cuda.so": "kernels"}


def environment_at(root):
    (root / "site").mkdir(parents=True)
    (root / ".imprint").mkdir()
    scheme = dict.fromkeys(["purelib", "platlib"], str(root / "site"))
    python = Interpreter("python", "3.12", str(root), True, "", "linux_x86_64", "2.39", scheme, "", [], None, False, {})
    return Environment(root, root / ".imprint", python, exists=True)


@pytest.fixture
def env(tmp_path):
    return environment_at(tmp_path / "env")


def install(folder, name, files, by="imprint-setup", tag="py3-none-any", requires=()):
    info = f"{name.replace('-', '_')}-1.dist-info"
    metadata = "".join(f"Requires-Dist: {line}\n" for line in requires)
    files = files | {f"{info}/INSTALLER": f"{by}\n", f"{info}/WHEEL": f"Tag: {tag}\n", f"{info}/METADATA": metadata}
    record = f"{info}/RECORD,,\n"
    for path, text in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text)
        digest = base64.urlsafe_b64encode(hashlib.sha256(text.encode()).digest()).decode().rstrip("=")
        record += f"{path},sha256={digest},{len(text)}\n"
    (folder / info / "RECORD").write_text(record)


def new_overlay(env):
    staged = env.home / "staged"
    install(staged, "onnxruntime-gpu", BUILD)
    install(staged, "nvidia-cublas", {"nvidia/libcublas.so": "cublas"})
    return overlays.adopt(env, staged)


def files_in(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def test_an_overlay_loses_only_the_files_that_a_record_of_ours_lists(env, tmp_path):
    folder = new_overlay(env).folder
    install(folder, "theirs", {"theirs.py": ""}, by="pip")
    (folder / "nvidia/notes").touch()
    (folder / "onnxruntime_gpu-1.dist-info/RECORD").write_text("")
    (tmp_path / "precious").touch()
    with (folder / "nvidia_cublas-1.dist-info/RECORD").open("a") as record:
        record.write(f"../../../../precious,,\n{tmp_path / 'precious'},,\n")
    before = files_in(folder)
    [overlay] = overlays.removable(env)
    assert overlays.remove(overlay) is None
    gone = set(before).difference(files_in(folder))
    assert {name for name in gone if "cublas" not in name} == {"in-use"}
    assert [name for name in files_in(folder) if "cublas" in name] == []
    assert (tmp_path / "precious").exists()


def test_a_folder_that_only_has_an_overlays_name_is_not_ours(env):
    install(env.home / "overlays/20240101", "onnxruntime", BUILD | {"in-use": "mine"}, by="pip")
    assert overlays.removable(env) == []


def test_an_overlay_that_is_held_stays_whole(env):
    overlay = new_overlay(env)
    before = files_in(overlay.folder)
    with overlays.held(str(overlay.folder)):
        assert "running program" in overlays.remove(overlay)
    assert files_in(overlay.folder) == before
    assert overlays.remove(overlay) is None
    assert not overlay.folder.exists()


@pytest.mark.parametrize("is_signed", [True, False])
def test_in_a_shared_folder_each_environment_has_its_own_overlays_also_after_a_move(tmp_path, is_signed):
    def linked(name):
        env = environment_at(tmp_path / name)
        (env.home / "overlays").symlink_to(tmp_path / "disk")
        overlay = new_overlay(env)
        (env.home / "runtime.json").write_text(json.dumps({"overlay": overlay.name}))
        return env, overlay

    (tmp_path / "disk").mkdir()
    first, of_first = linked("env")
    if not is_signed:
        (of_first.folder / "in-use").write_text("")
    root = first.root.rename(tmp_path / "moved")
    moved = Environment(root, root / ".imprint", first.python, exists=True)
    second, of_second = linked("env")
    assert [overlay.name for overlay in overlays.removable(moved)] == [of_first.name]
    assert [overlay.name for overlay in overlays.removable(second)] == [of_second.name]


def test_a_spare_shares_no_file_that_the_cpu_build_would_overwrite(env):
    install(env.root / "site", "onnxruntime-gpu", BUILD | {"../bin/script": ""})
    (env.home / "new").mkdir()
    spare = overlays.assemble(Inventory(env).builds, env.home / "new", is_a_spare=True)
    assert [(spare / name).stat().st_nlink for name in BUILD] == [1, 2]
    assert not (env.home / "bin").exists()


@pytest.mark.parametrize(
    ("change", "is_in_doubt"),
    [({}, False), ({"backend": None}, True), ({"spare": ["x"]}, True)]
    + [({"overlay": value}, True) for value in (7, None, "overlays/00000000")],
)
def test_clean_takes_no_overlay_while_the_pointer_is_in_doubt(env, change, is_in_doubt):
    named, other = new_overlay(env), new_overlay(env)
    pointer = {"placement": "overlay", "backend": "cuda13", "overlay": named.name}
    (env.home / "runtime.json").write_text(json.dumps(pointer | change))
    unused = Unused(env)
    assert [overlay.name for overlay in unused.overlays] == ([] if is_in_doubt else [other.name])
    assert bool(unused.warnings) == is_in_doubt


def test_clean_takes_only_libraries_of_ours_that_nothing_needs(env):
    site = env.root / "site"
    install(site, "onnxruntime-gpu", BUILD | {"onnxruntime/capi/build_and_package_info.py": "cuda_version = '13.0'"})
    for name in ("cublas", "cublas-cu12", "cudnn-cu12", "curand-cu12"):
        install(site, f"nvidia-{name}", {f"{name}.so": ""})
    install(site, "nvidia-cufft-cu12", {"cufft.so": ""}, by="pip")
    install(
        site, "toolkit", {}, by="pip", requires=["nvidia-cudnn-cu12; extra == 'a'", "nvidia-curand-cu12; extra == 'b'"]
    )
    install(site, "torch", {}, by="pip", requires=["toolkit[a]"])
    assert [package.name for package in Unused(env).libraries] == ["nvidia-cublas-cu12", "nvidia-curand-cu12"]


def test_a_requirement_behind_an_extra_is_that_of_the_package_that_asks_for_the_extra(env):
    install(env.root / "site", "toolkit", {}, requires=["Nvidia_CuBLAS==2;\n extra == 'a'", "nvidia-cublas-cu12", "??"])
    install(env.root / "site", "torch", {}, requires=["toolkit[a]"])
    neighbours = Neighbours(Inventory(env), {})
    assert list(map(str, neighbours.demands("nvidia-cublas"))) == ["torch 1 requires Nvidia_CuBLAS==2"]
    assert neighbours.demands("nvidia-cublas", ignoring=["torch"]) == []


def leaving(env, name):
    inventory = Inventory(env)
    paths = files_to_remove([inventory.get(name)], inventory, env)
    return sorted(os.path.relpath(path, env.root / "site") for path in paths if "-info" not in path)


def test_a_file_stays_while_another_library_has_it(env):
    install(env.root / "site", "nvidia-cudnn-cu12", {"shared.so": ""}, by="pip")
    install(env.root / "site", "nvidia-cudnn-cu13", {"shared.so": "", "own.py": ""})
    (env.root / "site/__pycache__").mkdir()
    for name in ("own", "other"):
        (env.root / f"site/__pycache__/{name}.cpython-312.pyc").touch()
    assert leaving(env, "nvidia-cudnn-cu13") == ["__pycache__/own.cpython-312.pyc", "own.py"]


def test_an_egg_info_install_is_removed_by_its_list(env):
    info = env.root / "site/protobuf-3.0-py3.11.egg-info"
    info.mkdir()
    (info / "installed-files.txt").write_text("../old_protobuf.py\nPKG-INFO\n")
    assert leaving(env, "protobuf") == ["old_protobuf.py"]


def test_a_file_behind_a_link_that_leaves_the_environment_goes_only_if_we_installed_it(env, tmp_path):
    (tmp_path / "disk").mkdir()
    (env.root / "site/nvidia").symlink_to(tmp_path / "disk")
    install(env.root / "site", "ours", {"nvidia/a": ""})
    install(env.root / "site", "theirs", {"nvidia/b": ""}, by="pip")
    install(env.root / "site", "reaching", {"../../precious": ""})
    assert leaving(env, "ours") == ["nvidia/a"]
    for name, code in (("theirs", "conflict"), ("reaching", "record_invalid")):
        with pytest.raises(SetupError) as error:
            leaving(env, name)
        assert error.value.code == code


def damage(env, known=None):
    packages = Inventory(env).all
    found = integrity.verify(packages, packages, known or {}, env.root)
    return {package.name: fault for package, fault in found.damaged.items()}, found.checked


@pytest.mark.parametrize(
    ("harm", "fault"),
    [
        (Path.unlink, "is missing"),
        (lambda path: path.write_text("cut"), "has the wrong size"),
        (lambda path: (path.write_text("WRONG"), os.utime(path, (5, 5))), "has the wrong content"),
    ],
)
def test_damage_is_found_in_a_file_that_was_right_before(env, harm, fault):
    install(env.root / "site", "numpy", {"numpy.py": "right"})
    faults, checked = damage(env)
    assert faults == {}
    harm(env.root / "site/numpy.py")
    faults, checked = damage(env, checked)
    assert faults == {"numpy": f"numpy.py {fault}"}
    assert damage(env, checked)[0] == faults


def test_two_wheels_may_share_a_stray_file_but_two_builds_may_not(env):
    for name in ("one", "another", "onnxruntime", "onnxruntime-gpu"):
        install(env.root / "site", name, {f"shared-{name.startswith('onnx')}": name})
    assert list(damage(env)[0]) == ["onnxruntime"]


@pytest.mark.parametrize(
    ("tag", "unfit"),
    [
        ("cp312-cp312-manylinux_2_28_x86_64", []),
        ("cp311-abi3-linux_x86_64", []),
        ("cp311-cp311-linux_x86_64", ["numpy", "onnxruntime"]),
        ("cp312-cp312t-linux_x86_64", ["numpy", "onnxruntime"]),
        ("cp312-cp312-manylinux_2_28_aarch64", ["numpy", "onnxruntime", "pure"]),
    ],
)
def test_the_runtimes_tags_decide_whether_those_of_the_others_count(env, tag, unfit):
    install(env.root / "site", "onnxruntime", BUILD, tag=tag)
    install(env.root / "site", "numpy", {}, tag="cp310-cp310-linux_x86_64")
    install(env.root / "site", "pure", {})
    install(env.root / "site", "theirs", {}, by="pip", tag="cp310-cp310-win_amd64")
    assert [package.name for package in integrity.misfits(Inventory(env).all, env.python, env.home)] == unfit


def status(mode, user=1, group=1):
    return SimpleNamespace(st_mode=mode, st_uid=user, st_gid=group)


@pytest.mark.parametrize(
    ("folder", "file", "objection"),
    [
        (0o755, status(0o644), None),
        (0o755, status(0o644, user=0), None),
        (0o755, status(0o644, user=2), "belongs to another user"),
        (0o755, status(0o664), "can be changed"),
        (0o775, status(0o664), None),
        (0o775, status(0o664, group=2), "can be changed"),
        (0o755, status(0o640), "cannot be read"),
        (0o750, status(0o640), None),
        (0o750, status(0o640, group=2), "cannot be read"),
        (0o700, status(0o600), None),
        (0o700, status(0o200), "cannot be read"),
        (0o700, status(0o600, user=0), "cannot be read"),
    ],
)
def test_an_overlays_file_is_read_by_all_its_users_and_changed_only_by_who_could_replace_it(folder, file, objection):
    class Place:
        def stat(self):
            return status(folder)

        def __truediv__(self, name):
            return self

    found = integrity.Permissions(Place(), Place(), Place()).objection(file)
    assert found.startswith(objection) if objection else found is None
