"""What `lock` reads: requirements, a project's files, and a tool's export."""

import hashlib
import random
import re

import pytest
from packaging.markers import Marker

from setup_tool import shipped
from setup_tool.errors import SetupError
from setup_tool.lockfile import Pin, digest
from setup_tool.locking import projects
from setup_tool.locking.projects import ranges_for_the_runtime
from setup_tool.locking.requirements import recipes_in
from setup_tool.locking.targets import describe, marker_for, targets_of
from setup_tool.project.pyproject import Pyproject

HASH = f"--hash=sha256:{'a' * 64}"


def cpu_recipe(folder, name, text):
    (folder / name).write_text(text, encoding="utf-8")
    return recipes_in(shipped.REQUIREMENTS, folder / name, [])[0]


def required(recipe, platform="linux_x86_64"):
    """What the application asks on a platform, with `-c` before a constraint."""
    target = next(target for target in recipe.targets if target.platform == platform)
    entries = [entry for entry in recipe.wanted.on(target) if not entry.is_ours]
    return sorted({"-c " * entry.is_constraint + str(entry.requirement) for entry in entries})


def test_a_made_marker_holds_for_exactly_its_targets():
    draw, targets = random.Random(0), targets_of("onnxruntime", required=False)
    drawn = [draw.sample(targets, draw.randint(1, len(targets))) for _ in range(60)]
    regular = [["3.11"], ["3.13", "3.14"], ["3.12"], ["win_amd64"], ["linux_x86_64", "linux_aarch64", "3.12"]]
    for needed in [*drawn, *(targets_of("onnxruntime", words, required=False) for words in regular)]:
        marker = marker_for(needed, targets)
        holds = Marker(marker or "os_name != ''").evaluate
        assert {target for target in targets if holds(target.markers)} == set(needed)


def test_targets_are_narrowed_and_described():
    assert describe(targets_of("onnxruntime-gpu")) == "linux_aarch64, linux_x86_64, win_amd64"
    assert targets_of("onnxruntime-gpu", ["macos_arm64"]) == []
    targets = targets_of("onnxruntime", ["win_arm64"]) + targets_of("onnxruntime", ["3.14", "win_amd64"])
    assert describe(targets) == "win_arm64 and Python 3.14 on win_amd64"


def test_a_marker_on_the_runtime_limits_the_whole_lock(tmp_path):
    (tmp_path / "cpu.txt").write_text("onnxruntime")
    (tmp_path / "app.txt").write_text("onnxruntime")
    (tmp_path / "gpu.txt").write_text('onnxruntime-gpu; platform_machine != "aarch64"\n-r app.txt')
    assert describe(recipes_in(tmp_path, None, [])[1].targets) == "linux_x86_64, win_amd64"


def test_requires_python_allows_a_series_by_any_of_its_releases(tmp_path):
    recipe = cpu_recipe(tmp_path, "pyproject.toml", '[project]\ndependencies = ["a"]\nrequires-python = ">=3.13.4"')
    assert {target.python for target in recipe.targets} == {"3.13", "3.14"}


def test_setuptools_dynamic_file_is_read_with_its_includes(tmp_path):
    (tmp_path / "base.txt").write_text("a>=1\n-c limits.txt")
    (tmp_path / "limits.txt").write_text("b<2")
    project = '[project]\ndynamic = ["dependencies"]\n[tool.setuptools.dynamic]\ndependencies.file = "base.txt"'
    assert required(cpu_recipe(tmp_path, "pyproject.toml", project)) == ["-c b<2", "a>=1"]


def test_a_pylock_gives_its_default_groups_on_its_environments(tmp_path):
    text = """lock-version = "1.0"\ncreated-by = "a test"\ndefault-groups = ["dev"]\nextras = ["x"]\n"""
    text += """environments = ["sys_platform != 'darwin'"]\n"""
    for name, marker in (("a", "'dev' in dependency_groups"), ("b", "'x' in extras"), ("c", "os_name == 'nt'")):
        text += f'[[packages]]\nname = "{name}"\nversion = "1"\nmarker = "{marker}"\n'
        text += f'wheels = [{{ path = "{name}-1-py3-none-any.whl", hashes = {{ sha256 = "{"A" * 64}" }} }}]\n'
    recipe = cpu_recipe(tmp_path, "pylock.toml", text + '[[packages]]\nname = "app"\ndirectory.path = "."\n')
    assert describe(recipe.targets) == "linux_aarch64, linux_x86_64, win_amd64"
    assert required(recipe) == ["a==1"]
    assert required(recipe, "win_amd64") == ["a==1", "c==1"]
    assert (recipe.wanted.entries[-1].line.number, recipe.wanted.entries[-1].hashes) == (17, {"a" * 64})


@pytest.mark.parametrize(("pin", "allowed"), [('"~1.30"', "<1.31,>=1.30"), ('{ version = "1.30.0" }', "==1.30.0")])
def test_a_range_in_poetrys_notation_counts_unless_its_group_is_optional(tmp_path, pin, allowed):
    text = f"[tool.poetry.dependencies]\nonnxruntime = {pin}\n"
    text += '[tool.poetry.group.old]\noptional = true\ndependencies.onnxruntime = "1.20"\n'
    [entry] = ranges_for_the_runtime(Pyproject.parse(tmp_path, text))
    assert (str(entry.requirement.specifier), entry.line.number) == (allowed, 2)


@pytest.fixture
def uv(tmp_path, monkeypatch):
    """Gives the recipes of a project, from what `uv export` prints for it, and with an option such as `--extra=a`."""

    def recipes(table, needed, names=(), **with_option):
        (tmp_path / "pyproject.toml").write_text(f'[project]\nname = "app"\n{table}\n')
        (tmp_path / "uv.lock").write_text("".join(f'[[package]]\nname = "{name}"\n' for name in names))
        monkeypatch.setattr(projects, "ask", lambda command, *_, **__: with_option.get(command[-1][8:], needed))
        path = tmp_path / "pyproject.toml"
        found = recipes_in(shipped.REQUIREMENTS, path, [], projects.export_of(path, offline=True))
        return {recipe.name: recipe for recipe in found}

    return recipes


def test_the_runtime_that_a_tool_has_locked_gives_way_for_another_cuda(uv):
    table, locked = 'dependencies = ["onnxruntime>=1.26"]', f"onnxruntime==1.32.0 {HASH}"
    recipes = uv(table, locked)
    assert "onnxruntime-gpu==1.32.0" in required(recipes["gpu"])
    assert required(recipes["cuda12"]) == ["onnxruntime-gpu>=1.26"]
    assert "onnxruntime-gpu==1.32.0" in required(uv(table, f"{locked}\nnvidia-cudnn-cu13==9 {HASH}")["gpu"])

    recipes = uv(table, f"{locked}\nnvidia-cudnn-cu12==9 {HASH}")
    assert "onnxruntime-gpu==1.32.0" not in required(recipes["gpu"])
    assert "onnxruntime==1.32.0" in required(recipes["cpu"])


def test_a_range_for_a_runtime_that_the_tool_has_not_locked_counts(uv):
    recipes = uv('[tool.uv]\nconstraint-dependencies = ["onnxruntime<1.31"]', f"lint==1 {HASH}")
    assert "onnxruntime<1.31" in required(recipes["cpu"])


def test_an_extra_only_limits_and_a_name_without_a_version_is_kept_from_every_index(uv):
    recipe = uv("optional-dependencies.a = []", "-e ./lib", names=["Corp_Lib", "b"], a=f"b==1 {HASH}")["cpu"]
    assert required(recipe) == ["-c b==1", "-c corp-lib"]
    assert all(entry.is_kept for entry in recipe.wanted.entries if not entry.is_ours)
    assert recipe.wanted.export.folders == ["./lib"]


def test_extras_with_different_runtimes_stop_lock(uv):
    with pytest.raises(SetupError, match="uv export --extra"):
        uv("optional-dependencies = { a = [], b = [] }", "", a="onnxruntime==1.30.0", b="onnxruntime==1.32.0")


def test_a_local_build_for_one_platform_does_not_replace_the_plain_one_on_another(uv):
    recipe = uv("", "lib==2+cpu ; sys_platform == 'linux'\nlib==2 ; sys_platform != 'linux'")["cpu"]
    assert required(recipe) == ["-c lib==2+cpu", "lib==2+cpu"]
    assert required(recipe, "win_amd64") == ["-c lib!=2+cpu,==2", "lib!=2+cpu,==2"]


def test_a_stamp_of_release_0_3_holds(tmp_path):
    pins = (Pin("onnxruntime", "1.32.0", frozenset()),)
    inputs = hashlib.sha256(b"numpy []  None\nonnxruntime [] >=1.29 None").hexdigest()
    stamp = hashlib.sha256(f"{inputs} {digest(pins, {})} onnxruntime>=1.23".encode()).hexdigest()[:32]
    project = '[project]\ndependencies = ["numpy"]\n[project.optional-dependencies]\n'
    assert cpu_recipe(tmp_path, "pyproject.toml", project + 'cpu = ["onnxruntime>=1.23"]').stamp(pins) == stamp
    assert cpu_recipe(tmp_path, "pyproject.toml", project + 'cpu = ["onnxruntime<1.23"]').stamp(pins) != stamp


@pytest.mark.parametrize(
    "elsewhere",
    [
        '[project.optional-dependencies]\ncuda = ["onnxruntime_gpu==1.22.0", "x @ file:///x"]',
        '[dependency-groups]\ndev = [{ include-group = "Run_Time" }]\nrun-time = ["onnxruntime==1.22.0"]',
    ],
)
def test_the_runtimes_pin_counts_outside_the_dependencies(tmp_path, elsewhere):
    recipe = cpu_recipe(tmp_path, "pyproject.toml", f'[project]\ndependencies = ["numpy"]\n{elsewhere}\n')
    assert required(recipe) == ["numpy", "onnxruntime==1.22.0"]


def test_the_gpu_builds_pin_in_an_extra_counts_beside_the_cpu_build_in_the_dependencies(tmp_path):
    extra = '[project.optional-dependencies]\ngpu = ["onnxruntime-gpu==1.22.0"]\n'
    recipe = cpu_recipe(tmp_path, "pyproject.toml", f'[project]\ndependencies = ["onnxruntime"]\n{extra}')
    assert "onnxruntime==1.22.0" in [str(entry.requirement) for entry in recipe.wanted.on(recipe.targets[0])]


@pytest.mark.parametrize(
    ("address", "kept"),
    [
        ("https://corp.example/npm/@team/simple", "https://corp.example/npm/@team/simple"),
        ("https://me:SECRET@corp.example/a@b/simple?key=SECRET", "https://corp.example/a@b/simple"),
        ("https://me:SEC/RET@corp.example/simple", "https://corp.example/simple"),
    ],
)
def test_a_lock_repeats_an_index_without_its_login_and_with_its_path(tmp_path, address, kept):
    recipe = cpu_recipe(tmp_path, "requirements.txt", f"-i {address}\nnumpy\n")
    assert recipe.wanted.index_lines == [f"--index-url {kept}"]


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("copy.lock", "version = 1\n[[package]]\n", "lock --from pyproject.toml"),
        ("exported.txt", 'lock-version = "1.0"\n[[packages]]\n', "Name it pylock.toml"),
        ("setup.py", "from setuptools import setup\n", "uv pip compile"),
        ("requirements.txt", "numpy\ngit+https://me:SECRET@example.test/x\n", "line 2: an address cannot be locked"),
        ("requirements.txt", "-r gone.txt\n", "line 1: there is no"),
        ("requirements.txt", "-r requirements.txt\n", "includes itself"),
        ("requirements.txt", "-e elsewhere\n", "line 1: `-e elsewhere` cannot be locked"),
        ("requirements.txt", "numpy\n# accept: everything\n", "no known defect"),
        ("requirements.txt", "# nothing\n", "names no package"),
        ("pyproject.toml", "[project\n", "is not valid TOML"),
        ("pyproject.toml", '[project]\ndynamic = ["dependencies"]\n', "has no `dependencies`"),
        ("pyproject.toml", '[project]\ndependencies = [\n  "numpy=2",\n]\n', "line 3: `numpy=2` cannot be locked"),
        ("pyproject.toml", '[project]\ndependencies = ["a"]\nrequires-python = "3.12"\n', "line 3) is not a range"),
        ("pyproject.toml", '[dependency-groups]\ndev = [{ include-group = "dev" }]\n', "groups cannot be read"),
        ("pyproject.toml", '[tool.setuptools.dynamic]\ndependencies = { file = "\\u0000" }\n', "There is no"),
        ("pylock.toml", 'lock-version = "1.0"\n', "is not a valid pylock.toml"),
    ],
)
def test_a_file_that_cannot_be_locked_gets_its_cause_or_a_command(tmp_path, name, text, words):
    with pytest.raises(SetupError, match=re.escape(words)) as refusal:
        cpu_recipe(tmp_path, name, text)
    assert "SECRET" not in str(refusal.value)
