"""Which releases a lock gets, from a folder of wheels. A small resolver stands in for pip-compile."""

import io
import itertools
import random
import zipfile

import pytest
from packaging.metadata import parse_email
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from setup_tool import shipped
from setup_tool.errors import SetupError
from setup_tool.lockfile import Pin
from setup_tool.locking.entries import Line, entry_on
from setup_tool.locking.pip_compile import Conflict
from setup_tool.locking.projects import Export
from setup_tool.locking.requirements import recipes_in
from setup_tool.locking.solve import solve
from setup_tool.locking.targets import Target
from setup_tool.project.pyproject import Pyproject
from setup_tool.project.tools import UV
from setup_tool.wheels.index import Index
from setup_tool.wheels.sources import Role, Source, Sources

from ..kit import wheels

LINUX, WINDOWS = "linux_x86_64", "win_amd64"
FOR_LINUX, FOR_WINDOWS = "py3-none-manylinux_2_28_x86_64", "py3-none-win_amd64"
ON_WINDOWS = " ; sys_platform == 'win32'"


def resolve(entries, preferred, stubs, scratch):
    """Backtracks as pip does, and like pip-compile gives up a preferred version only if the conflict is on it."""
    roots, limits, causes = [], {}, []
    for entry in dict.fromkeys(itertools.chain(*entries.values())):
        limits[entry.name] = entry.requirement.specifier & limits.get(entry.name, "")
        if not entry.is_constraint:
            roots.append((entry.requirement, None))

    def choose(asked, done, chosen):
        if done == len(asked):
            return chosen
        name, extras = asked[done][0].name, {"", *asked[done][0].extras}
        on_it = [(requirement, parent) for requirement, parent in asked if requirement.name == name]
        allowed = limits.get(name, SpecifierSet()) & (f"=={preferred[name]}" if name in preferred else "")
        for requirement, _ in on_it:
            allowed &= requirement.specifier
        versions = list(allowed.filter(stubs.filenames(name)))
        if not versions:
            causes.extend((name, parent, parent and str(chosen[parent])) for _, parent in on_it)
        for version in versions:
            if chosen.get(name, version) == version:
                more = [(each, name) for each in requirements_of(stubs.wheel(name, version), extras)]
                found = choose(asked + more, done + 1, chosen | {name: version})
                if found:
                    return found
        return None

    chosen = choose(roots, 0, {})
    if chosen is None:
        raise Conflict(causes)
    return chosen


def requirements_of(wheel, extras):
    with zipfile.ZipFile(io.BytesIO(wheel)) as archive:
        fields, _ = parse_email(archive.read(archive.namelist()[0]))
    for requirement in map(Requirement, fields.get("requires_dist", [])):
        if not requirement.marker or any(requirement.marker.evaluate({"extra": extra}) for extra in extras):
            yield requirement


class Shop:
    def __init__(self, folder):
        self.folder, self.files = folder, folder / "wheels"
        self.add("onnxruntime 1.32.0")

    def add(self, release, *requires, tag="py3-none-any"):
        return wheels.wheel(self.files, *release.split(), requires=requires, tag=tag)

    def add_runtimes(self):
        """As in reality, 1.22.1 has no GPU build."""
        for version in ("1.22.0", "1.22.1", "1.24.4"):
            self.add(f"onnxruntime {version}")
        for version in ("1.22.0", "1.24.4", "1.32.0"):
            self.add(f"onnxruntime-gpu {version}")
        for release in ("cublas 13.0", "cudnn-cu13 9.29", "cublas-cu12 12.9", "cudnn-cu12 9.29"):
            self.add(f"nvidia-{release}")

    def index(self):
        return Index(Sources((Source(self.files.as_uri(), False, Role.LINKS),)))

    def solve(self, text, lock="cpu", preferred=(), name="requirements.txt", export=None):
        (self.folder / name).write_text(text)
        recipes = recipes_in(shipped.REQUIREMENTS, self.folder / name, [LINUX, WINDOWS, "3.12"], export)
        [recipe] = [recipe for recipe in recipes if recipe.name == lock]
        with self.index() as index:
            return solve(recipe.wanted, recipe.targets, preferred, index, self.folder)

    def refusal(self, text, lock="cpu"):
        with pytest.raises(SetupError) as error:
            self.solve(text, lock)
        assert error.value.code == "resolution_failed"
        return str(error.value).replace(str(self.folder / "requirements.txt"), "FILE")

    def solve_export(self, *pins, lock="cpu"):
        """Each pin is a wheel that uv has locked, and its marker."""
        export = Export(UV, Pyproject(self.folder / "pyproject.toml"))
        for path, marker in pins:
            text = "{}=={}".format(*path.name.split("-")) + f"{marker} --hash=sha256:{wheels.sha256(path)}"
            export.entries.append(entry_on(Line(self.folder / "uv.lock", None, text), is_kept=True))
        return self.solve("", lock, export=export)


@pytest.fixture
def shop(tmp_path, monkeypatch):
    monkeypatch.setattr("setup_tool.locking.solve.resolve", resolve)
    return Shop(tmp_path)


def versions(solution, platform=LINUX):
    pins = [pin for pin, _ in solution.pins if pin.applies(Target(platform, "3.12", "").markers)]
    assert len(pins) == len({pin.name for pin in pins})
    return {pin.name: pin.version for pin in pins}


def on_both(solution, name):
    return [versions(solution, platform).get(name) for platform in (LINUX, WINDOWS)]


def test_it_steps_back_to_a_release_that_every_target_has(shop):
    shop.add("fast 1"), shop.add("fast 2", tag=FOR_WINDOWS), shop.add("fast 3", tag=FOR_LINUX)
    solution = shop.solve("fast")
    assert on_both(solution, "fast") == ["1", "1"]
    assert solution.stepped_back == ["Stepped back from fast 3: it has no wheel for Python 3.12 on win_amd64."]
    assert on_both(shop.solve("fast>=2"), "fast") == ["3", "2"]


def test_targets_are_split_where_stepping_back_would_conflict(shop):
    shop.add("fast 1", "missing"), shop.add("fast 2", tag=FOR_WINDOWS), shop.add("fast 3", tag=FOR_LINUX)
    assert on_both(shop.solve("fast"), "fast") == ["3", "2"]


def test_a_target_is_left_out_only_if_no_older_release_serves_it(shop):
    shop.add("fast 1", tag=FOR_LINUX), shop.add("top 2", "fast"), shop.add("top 1")
    assert on_both(shop.solve("top"), "top") == ["2", "1"]
    solution = shop.solve("top>=2")
    [(error, [target])] = solution.left_out.items()
    assert target.platform == WINDOWS
    assert "brings in top 2, which requires fast" in error.message
    assert on_both(solution, "onnxruntime") == ["1.32.0", None]


def test_a_cap_under_a_marker_holds_back_only_its_own_targets(shop):
    shop.add("lib 1"), shop.add("lib 2"), shop.add("top 1", "lib")
    assert on_both(shop.solve(f"top\nlib<2{ON_WINDOWS}"), "lib") == ["2", "1"]
    assert on_both(shop.solve(f"lib\nlib<2{ON_WINDOWS}"), "lib") == ["2", "1"]


def test_earlier_pins_stay_but_for_those_in_a_conflict(shop):
    shop.add("top 1", "lib<2"), shop.add("top 2", "lib"), shop.add("lib 1"), shop.add("lib 2")
    shop.add("other 1"), shop.add("other 2")
    earlier = [Pin(name, "1", frozenset()) for name in ("top", "lib", "other")]
    chosen = versions(shop.solve("top\nlib>=2\nother", preferred=earlier))
    assert [chosen[pin.name] for pin in earlier] == ["2", "2", "1"]


def test_a_pin_in_the_dev_group_limits_a_package_and_does_not_bring_it_in(shop):
    shop.add("lib 1"), shop.add("lib 2"), shop.add("top 1", "lib"), shop.add("pytest 1")
    groups = '[dependency-groups]\ndev = [{ include-group = "old" }, "pytest"]\nold = ["lib==1"]\n'
    solution = shop.solve(f'[project]\ndependencies = ["top"]\n{groups}', name="pyproject.toml")
    assert [(str(pin), via) for pin, via in solution.pins] == [
        ("lib 1", {"top"}),
        ("onnxruntime 1.32.0", {"cpu.txt"}),
        ("top 1", {"pyproject.toml"}),
    ]


def test_a_release_without_a_gpu_build_gets_the_nearest_unless_that_is_excluded(shop):
    shop.add_runtimes()
    assert versions(shop.solve("onnxruntime==1.22.1"))["onnxruntime"] == "1.22.1"
    solution = shop.solve("onnxruntime==1.22.1", "gpu")
    assert versions(solution) == {
        "nvidia-cublas-cu12": "12.9",
        "nvidia-cudnn-cu12": "9.29",
        "onnxruntime-gpu": "1.22.0",
    }
    assert solution.stepped_back == ["There is no onnxruntime-gpu 1.22.1, so the nearest release, 1.22.0, is locked."]
    assert "(FILE, line 1)" in shop.refusal("onnxruntime<1.23,!=1.22.0", "gpu")


def test_the_nearest_release_is_the_last_earlier_one_or_else_the_first_later_one(shop):
    shop.add_runtimes()
    for release in ("onnxruntime 1.24.1", "onnxruntime 1.24.6", "onnxruntime-gpu 1.24.5", "onnxruntime-gpu 1.24.7"):
        shop.add(release)
    assert versions(shop.solve("onnxruntime==1.24.6", "gpu"))["onnxruntime-gpu"] == "1.24.5"
    assert versions(shop.solve("onnxruntime==1.24.1", "gpu"))["onnxruntime-gpu"] == "1.24.4"


def test_a_lock_has_one_cuda(shop):
    shop.add_runtimes()
    shop.add("torch 1"), shop.add("torch 2", "nvidia-cudnn-cu12")
    runtime_steps_back = versions(shop.solve("torch", "gpu"))
    assert (runtime_steps_back["onnxruntime-gpu"], runtime_steps_back["torch"]) == ("1.24.4", "2")
    torch_steps_back = versions(shop.solve("torch\nonnxruntime>=1.30", "gpu"))
    assert (torch_steps_back["onnxruntime-gpu"], torch_steps_back["torch"]) == ("1.32.0", "1")
    assert "One lock cannot hold CUDA 12 and CUDA 13" in shop.refusal("torch==2\nonnxruntime>=1.30", "gpu")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("lib\nlibb", "No index has libb: `libb` (FILE, line 2). Check its name"),
        (
            "lib>5",
            "No index has lib>5: `lib>5` (FILE, line 1). Check its version, and the index. The newest there is 2",
        ),
        (
            "lib>0\nlib>=2\nold",
            "conflict: `lib>=2` (FILE, line 2); `old` (FILE, line 3) brings in old 1, which requires",
        ),
        ("mac", "mac has no wheel for Python 3.12 on linux_x86_64, win_amd64: `mac` (FILE, line 1)"),
        ("insightface", "only as source code, and a lock holds only wheels: `insightface` (FILE, line 1). Build one"),
        ("linked", "brings in linked 1, which requires lib from an address"),
        ("vendor", "onnxruntime-directml would overwrite ONNX Runtime"),
    ],
)
def test_what_cannot_be_locked_is_named_by_its_line(shop, text, words):
    shop.add("lib 1"), shop.add("lib 2"), shop.add("old 1", "lib<2"), shop.add("linked 1", "lib @ file:///lib")
    shop.add("mac 1", tag="py3-none-macosx_14_0_arm64")
    shop.add("vendor 1", "onnxruntime-directml"), shop.add("onnxruntime-directml 1")
    (shop.files / "insightface-0.7.3.tar.gz").touch()
    assert words in shop.refusal(text)


def test_a_package_with_hashes_comes_only_from_a_source_that_has_one_of_them(shop):
    public = shop.add("lib 1")
    assert versions(shop.solve(f"lib==1 --hash=sha256:{wheels.sha256(public)}"))["lib"] == "1"
    assert "No index has the wheels that were locked" in shop.refusal(f"lib==1 --hash=sha256:{'a' * 64}")


def test_what_a_tool_has_overridden_or_left_out_stays_so(shop):
    top, lib = shop.add("top 1", "lib>=2", "member"), shop.add("lib 1")
    shop.add("lib 2"), shop.add("member 1")
    assert versions(shop.solve_export((top, ""), (lib, ""))) == {"lib": "1", "onnxruntime": "1.32.0", "top": "1"}


def test_a_library_that_a_tool_has_for_linux_keeps_its_needs_on_windows(shop):
    shop.add_runtimes()
    cudnn, other = shop.add("nvidia-cudnn-cu13 9.29", "other"), shop.add("other 1")
    on_linux = " ; sys_platform == 'linux'"
    solution = shop.solve_export((cudnn, on_linux), (other, on_linux), lock="gpu")
    assert on_both(solution, "other") == ["1", "1"]


def test_without_an_application_no_target_is_left_out(shop):
    shop.add("fast 1", tag=FOR_LINUX)
    for name in ("cpu", "gpu"):
        (shop.folder / f"{name}.txt").write_text("onnxruntime\nfast\n")
    recipe = recipes_in(shop.folder, None, [LINUX, WINDOWS])[0]
    with shop.index() as index, pytest.raises(SetupError, match="fast has no wheel for win_amd64"):
        solve(recipe.wanted, recipe.targets, [], index, shop.folder)


@pytest.mark.parametrize("seed", range(15))
def test_each_target_that_is_served_has_wheels_that_meet_every_requirement(shop, seed):
    draw = random.Random(seed)

    def requirement(name):
        return name + draw.choice(["", "", ">=2", "<3"]) + draw.choice(["", "", ON_WINDOWS])

    releases = {}
    for name, version in itertools.product("abc", "123"):
        requires = [requirement(other) for other in "abc" if other > name and draw.random() < 0.5]
        tag = draw.choice(["py3-none-any", "py3-none-any", FOR_LINUX, FOR_WINDOWS])
        releases[name, version] = requires, tag
        shop.add(f"{name} {version}", *requires, tag=tag)
    shop.add("a 0")  # so that there is always a solution
    solution = shop.solve("a")
    assert not solution.left_out
    for target, other_tag in zip(solution.targets, (FOR_WINDOWS, FOR_LINUX), strict=True):
        chosen = versions(solution, target.platform)
        assert "a" in chosen
        for requires, tag in filter(None, map(releases.get, chosen.items())):
            assert tag != other_tag
            for each in map(Requirement, requires):
                if not each.marker or each.marker.evaluate(target.markers):
                    assert Version(chosen[each.name]) in each.specifier
