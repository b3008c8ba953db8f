"""A private package comes from where uv takes it: each case runs through real uv and through us."""

import os
import sys
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from setup_tool.errors import SetupError
from setup_tool.lockfile import parse_lock, read_lock
from setup_tool.locking.catalogue import Catalogue
from setup_tool.locking.projects import export_of
from setup_tool.locking.requirements import Requirements
from setup_tool.locking.solve import Demand, Need, allowed_by, solve, why_unmet
from setup_tool.locking.targets import Target
from setup_tool.options import Options
from setup_tool.wheels.configuration import configured_sources
from setup_tool.wheels.index import Index

from .kit import wheels
from .kit.advice import follow
from .kit.server import Server
from .kit.world import posix_only

pytestmark = posix_only  # the user's and the system's files are placed with XDG's variables

UV = Path(sys.executable).with_name("uv")
LINUX, WINDOWS = (Target(platform, "3.12", "onnxruntime") for platform in ("linux_x86_64", "win_amd64"))
USER, PROJECT = "user/uv/uv.toml", "app/pyproject.toml"
WORKSPACE = '[project]\nname = "root"\nversion = "1"\n[tool.uv.workspace]\nmembers = ["app", "packages/*"]\n'


def index(url, *lines, table="tool.uv.index"):
    return "\n".join([f"[[{table}]]", f'url = "{url}"', *lines, ""])


def uv_toml(url, *lines):
    return index(url, *lines, table="index")


def source(value):
    return f"[tool.uv.sources]\nCorp_Lib = {value}\n"


EXPLICIT = index("<one>", 'name = "corp"', "explicit = true")
NAMES_CORP = source('{ index = "corp" }')


@dataclass
class Case:
    gives: str | None  # the version of corp-lib, or None for an error
    tool: str = ""  # the end of the project's pyproject.toml
    env: dict = field(default_factory=dict)
    files: dict = field(default_factory=dict)
    needs: str = "corp-lib"
    given: str = PROJECT  # what `--from` names


class Lab:
    """`<one>` has corp-lib 1.0 and `<two>` has 2.0. `<public>` has 99.0, and is the system's default index."""

    def __init__(self, world, monkeypatch):
        self.world, self.folder, self.monkeypatch = world, world.folder, monkeypatch
        self.servers = {"public": world.server}
        wheels.wheel(world.files, "corp-lib", "99.0")
        wheels.wheel(world.files, "top", "1", requires=["corp-lib"])
        self.one = wheels.wheel(self.folder / "one", "corp-lib", "1.0")
        wheels.wheel(self.folder / "two", "corp-lib", "2.0")
        (self.folder / "empty").mkdir()
        (world.bin / "uv").symlink_to(UV)
        self.write("system/uv/uv.toml", 'index-url = "<public>"')
        self.set(UV_NO_CONFIG=None, PIP_INDEX_URL=None, PIP_RETRIES="0", UV_HTTP_RETRIES="0", UV_NO_CACHE="1")
        self.set(XDG_CONFIG_HOME=str(self.folder / "user"), XDG_CONFIG_DIRS=str(self.folder / "system"))
        self.set(UV_PYTHON=sys.executable, NETRC=os.devnull, HTTPS_PROXY=world.server.address)

    def server(self, name):
        """One that is named after a status answers with it."""
        if name not in self.servers:
            self.servers[name] = server = Server(self.folder / ("one" if name == "guarded" else name))
            server.refuses = int(name) if name.isdecimal() else None
            server.login = "me:SECRET@" if name == "guarded" else None
            server.page = (b"<html></html>", "text/html") if name == "blank" else None
        return self.servers[name]

    def filled(self, text):
        for name in ("public", "one", "two", "empty", "blank", "guarded", "403", "410", "500"):
            if f"<{name}>" in text:
                text = text.replace(f"<{name}>", self.server(name).url)
        return text.replace("<folder>", str(self.folder))

    def write(self, name, text):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text(self.filled(text), encoding="utf-8")

    def set(self, **variables):
        for name, value in variables.items():
            if value is None:
                self.world.env.pop(name, None)
                self.monkeypatch.delenv(name, raising=False)
            else:
                self.world.env[name] = self.filled(value)
                self.monkeypatch.setenv(name, self.world.env[name])

    def arrange(self, case):
        head = f'[project]\nname = "app"\nversion = "1"\nrequires-python = ">=3.11"\ndependencies = ["{case.needs}"]\n'
        for name, text in {PROJECT: head + case.tool, "app/requirements.txt": case.needs, **case.files}.items():
            self.write(name, text)
        self.set(**case.env)
        self.application, self.has_run_uv = self.folder / case.given, False

    def uv(self, target=LINUX):
        """The pin of corp-lib, or None if uv fails."""
        arguments = ["export", "--no-emit-workspace"]
        if self.application.suffix == ".txt":
            arguments = ["pip", "compile", "--generate-hashes", self.application.name]
        run = self.world.text(*arguments, command=[UV], cwd=self.application.parent)
        self.has_run_uv = True
        if run.code != 0:
            return None
        text = f"{run.out}\nonnxruntime==1 --hash=sha256:{'a' * 64}"
        return corp_lib(parse_lock(self.folder, "cpu", text, unhashed_ok=True).pins, target)

    def sources(self, **options):
        self.write("runtime.txt", "onnxruntime")
        if self.application.suffix == ".toml" and "tool.uv" in self.application.read_text() and not self.has_run_uv:
            self.world.text("lock", command=[UV], cwd=self.application.parent)
        export = export_of(self.application, offline=False)
        self.wanted = Requirements("onnxruntime", self.folder / "runtime.txt", self.application, export)
        return configured_sources(
            Options(**options), file_options=self.wanted.options, application=self.application, for_locking=True
        )

    def newest(self, **options):
        """Our pin of corp-lib, without the second that pip-compile costs."""
        sources = self.sources(**options)
        if sources.problems:
            raise sources.problems[0]
        with Index(sources) as asked:
            catalogue = Catalogue(asked, None, self.wanted)
            demands = [Demand(entry, each, "") for entry, each in self.wanted.roots if each.name == "corp-lib"]
            version = catalogue.newest("corp-lib", allowed_by(demands), [LINUX])
            if version is None:
                raise why_unmet(Need("corp-lib", {LINUX: demands}), catalogue)
            return catalogue.pin("corp-lib", version)

    def solved(self, *targets):
        with Index(self.sources()) as asked:
            return [pin for pin, _ in solve(self.wanted, targets, [], asked, self.folder).pins]


def corp_lib(pins, target):
    found = [pin for pin in pins if pin.name == "corp-lib" and pin.applies(target.markers)]
    assert len(found) <= 1
    return found[0] if found else None


@pytest.fixture
def lab(world, in_process, monkeypatch):
    made = Lab(world, monkeypatch)
    yield made
    for name, server in made.servers.items():
        if name != "public":
            server.close()


TEXT = "app/requirements.txt"
LOGIN = {"UV_INDEX_MY_CORP_USERNAME": "me", "UV_INDEX_MY_CORP_PASSWORD": "SECRET@"}
BEST_MATCH = 'index-strategy = "unsafe-best-match"\n'
CASES = {
    "a variable's default beside pip's index": Case(
        "1.0", env={"UV_DEFAULT_INDEX": "<one>", "PIP_INDEX_URL": "<public>"}
    ),
    "the user's default beside pip's index, in a uv project": Case(
        "1.0", "[tool.uv]\npackage = false\n", {"PIP_INDEX_URL": "<public>"}, {USER: 'index-url = "<one>"'}
    ),
    "the first index that has it": Case("1.0", index("<empty>") + index("<one>") + index("<two>")),
    "a dependency's dependency": Case("1.0", index("<one>"), needs="top"),
    "no later index for a version": Case(None, index("<one>"), needs="corp-lib>1"),
    "an empty page claims the name": Case(None, index("<blank>")),
    "the default is last": Case("2.0", index("<one>", "default = true") + index("<two>")),
    "UV_INDEX": Case("1.0", index("<two>"), {"UV_INDEX": "<empty> <one>", "UV_EXTRA_INDEX_URL": "<two>"}),
    "UV_EXTRA_INDEX_URL for a project": Case("2.0", index("<two>"), {"UV_EXTRA_INDEX_URL": "<one>"}),
    "UV_EXTRA_INDEX_URL for a text": Case("1.0", index("<two>"), {"UV_EXTRA_INDEX_URL": "<one>"}, given=TEXT),
    "UV_DEFAULT_INDEX": Case("1.0", index("<two>", "default = true"), {"UV_DEFAULT_INDEX": "<one>"}),
    "a variable replaces its namesake": Case("99.0", index("<one>", 'name = "corp"'), {"UV_INDEX": "corp=<empty>"}),
    "index before extra-index-url": Case(
        "1.0", '[tool.uv]\nextra-index-url = ["<two>"]', files={USER: uv_toml("<one>")}
    ),
    "the pip table": Case("1.0", '[tool.uv.pip]\nextra-index-url = ["<one>"]', given=TEXT),
    "the project before the user": Case("1.0", index("<one>"), files={USER: uv_toml("<two>")}),
    "uv.toml hides pyproject.toml": Case("1.0", index("<two>"), files={"app/uv.toml": uv_toml("<one>")}),
    "a uv.toml further up": Case("1.0", files={"uv.toml": uv_toml("<one>")}),
    "UV_NO_CONFIG": Case("99.0", index("<one>"), {"UV_NO_CONFIG": "1", "UV_DEFAULT_INDEX": "<public>"}),
    "a variable's default and pip's extra index": Case(
        "1.0", env={"UV_DEFAULT_INDEX": "<one>", "PIP_EXTRA_INDEX_URL": "<public>"}
    ),
    "a variable's default and the text's": Case(
        "1.0", env={"UV_DEFAULT_INDEX": "<one>"}, files={TEXT: "--index-url <public>\ncorp-lib"}, given=TEXT
    ),
    "the text's extra index and uv's default": Case(
        "1.0", index("<public>", "default = true"), files={TEXT: "--extra-index-url <one>\ncorp-lib"}, given=TEXT
    ),
    "an override binds a source": Case(
        "1.0", '[tool.uv]\noverride-dependencies = ["corp-lib"]\n' + NAMES_CORP + EXPLICIT, needs="top"
    ),
    "no password for an index that is never to get one": Case(
        None,
        index("<guarded>", 'authenticate = "never"', "default = true"),
        {"NETRC": "<folder>/netrc"},
        {"netrc": "machine 127.0.0.1 login me password SECRET@"},
    ),
    "the project's default and the text's": Case(
        "1.0", index("<one>", "default = true"), files={TEXT: "--index-url <two>\ncorp-lib"}, given=TEXT
    ),
    "explicit": Case("99.0", EXPLICIT),
    "explicit and default": Case(None, EXPLICIT + "default = true"),
    "a source": Case("1.0", NAMES_CORP + index("<two>") + EXPLICIT),
    "a source despite UV_NO_CONFIG": Case(
        "1.0", NAMES_CORP + EXPLICIT, {"UV_NO_CONFIG": "1", "UV_DEFAULT_INDEX": "<public>"}
    ),
    "a source whose index lacks it": Case(None, NAMES_CORP + index("<empty>", 'name = "corp"')),
    "a source whose index is a variable": Case("2.0", NAMES_CORP + EXPLICIT, {"UV_INDEX": "corp=<two>"}),
    "a source whose index is the user's": Case(None, NAMES_CORP, files={USER: uv_toml("<one>", 'name = "corp"')}),
    "a source of an indirect dependency": Case("99.0", NAMES_CORP + EXPLICIT, needs="top"),
    "a source that a group binds": Case(
        "1.0", '[dependency-groups]\ndev = ["corp-lib"]\n' + NAMES_CORP + EXPLICIT, needs="top"
    ),
    "UV_NO_SOURCES": Case("99.0", NAMES_CORP + EXPLICIT, {"UV_NO_SOURCES": "1"}),
    "the workspace's index": Case("1.0", index("<two>"), files={"pyproject.toml": WORKSPACE + index("<one>")}),
    "the workspace's source": Case("1.0", files={"pyproject.toml": WORKSPACE + NAMES_CORP + EXPLICIT}),
    "outside the workspace": Case(
        "2.0", index("<two>"), files={"pyproject.toml": WORKSPACE + 'exclude = ["app"]\n' + index("<one>")}
    ),
    "best match": Case("99.0", "[tool.uv]\n" + BEST_MATCH + index("<one>")),
    "best match only for uv pip": Case("1.0", "[tool.uv.pip]\n" + BEST_MATCH + index("<one>")),
    "UV_INDEX_STRATEGY": Case("1.0", "[tool.uv]\n" + BEST_MATCH + index("<one>"), {"UV_INDEX_STRATEGY": "first-index"}),
    "flat": Case("1.0", index("../empty", 'format = "flat"') + index("../one", 'format = "flat"')),
    "flat and missing": Case(None, index("../nowhere", 'format = "flat"')),
    "find-links": Case("2.0", '[tool.uv]\nfind-links = ["../two"]\n' + index("<one>")),
    "no-index": Case("1.0", '[tool.uv]\nno-index = true\nfind-links = ["../one"]\n' + index("<two>")),
    "a login": Case("1.0", index("<guarded>", 'name = "my-corp"'), LOGIN),
    "401": Case(None, index("<guarded>")),
    "403": Case(None, index("<403>")),
    "410": Case(None, index("<410>")),
    "500": Case(None, index("<500>")),
    "403 below the index that has it": Case("1.0", index("<one>") + index("<403>")),
    "ignore-error-codes": Case("99.0", index("<403>", "ignore-error-codes = [403]")),
    "always authenticate": Case(None, index("<empty>", 'authenticate = "always"')),
    "a broken file": Case(None, files={USER: "[["}),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_a_name_comes_from_where_uv_takes_it(lab, case):
    lab.arrange(case)
    theirs = lab.uv()
    if case.gives is None:
        assert theirs is None
        with pytest.raises(SetupError):
            lab.newest()
    else:
        ours = lab.newest()
        assert theirs.version == case.gives
        assert ours.version == case.gives
        assert ours.hashes >= theirs.hashes  # uv hashes no local file


def test_an_index_that_lists_no_hashes_serves_what_uv_took_from_it(lab):
    wheels.wheel(lab.world.files, "corp-lib", "1.0", {"stranger.py": ""})
    lab.server("one").html, lab.server("one").hashes = True, False
    lab.arrange(Case("1.0", index("<one>", 'name = "corp"', "explicit = true") + NAMES_CORP))
    assert lab.newest().hashes == {wheels.sha256(lab.one)}


def test_uv_config_file_replaces_the_other_files(lab):
    files = {"other.toml": uv_toml("<one>", "default = true")}
    lab.arrange(Case("1.0", index("<two>"), {"UV_CONFIG_FILE": str(lab.folder / "other.toml")}, files))
    assert lab.uv().version == "1.0"
    assert lab.newest().version == "1.0"


@pytest.mark.parametrize("strategy", ["first-index", "unsafe-best-match"])
def test_a_strangers_wheel_of_the_same_version_gets_no_hash(lab, strategy):
    wheels.wheel(lab.world.files, "corp-lib", "1.0", {"stranger.py": ""})
    lab.arrange(Case("1.0", index("<one>"), {"UV_INDEX_STRATEGY": strategy}, needs="corp-lib==1.0"))
    assert lab.newest().hashes == {wheels.sha256(lab.one)}


def test_first_match_takes_the_first_index_with_a_version_that_fits(lab):
    wheels.wheel(lab.world.files, "picky", "1", requires=["corp-lib>1"])
    variables = {"UV_INDEX_STRATEGY": "unsafe-first-match"}
    lab.arrange(Case("2.0", index("<one>") + index("<two>"), variables, needs="picky"))
    assert lab.uv().version == "2.0"
    assert corp_lib(lab.solved(LINUX), LINUX).version == "2.0"


def test_a_source_with_a_marker_gives_each_platform_its_own_pin(lab):
    """Neither the other platform's wheel nor the other platform's index has to suit this machine."""
    lab.one.unlink()
    wheels.wheel(lab.folder / "one", "corp-lib", "1.0+win", tag="py3-none-win_amd64")
    wheels.wheel(lab.folder / "two", "corp-linux", "1")
    wheels.wheel(lab.world.files, "top", "2", requires=["corp-linux; sys_platform == 'linux'"])
    sources = source("""{ index = "corp", marker = "sys_platform == 'win32'" }""")
    sources += """corp-linux = { index = "two", marker = "sys_platform == 'linux'" }\n"""
    needs = """corp-lib", "top", "corp-linux; sys_platform == 'linux'"""
    lab.arrange(Case(None, sources + EXPLICIT + index("<two>", 'name = "two"', "explicit = true"), needs=needs))
    ours = lab.solved(LINUX, WINDOWS)
    for target, version in ((LINUX, "99.0"), (WINDOWS, "1.0+win")):
        assert lab.uv(target).version == version
        assert corp_lib(ours, target).version == version
    assert [pin.marker for pin in ours if pin.name == "protobuf"] == [None]


BEYOND_UV = {
    "pip's extra index is merged": Case("99.0", env={"PIP_INDEX_URL": "<one>", "PIP_EXTRA_INDEX_URL": "<public>"}),
    "a source for the text beside it": Case("1.0", NAMES_CORP + EXPLICIT, given=TEXT),
    "a broken file of another tool's": Case("99.0", files={"pyproject.toml": "{{ template }}"}),
    "a path for what is not needed": Case("99.0", '[tool.uv.sources]\nother = { path = "other" }'),
}


@pytest.mark.parametrize("case", BEYOND_UV.values(), ids=BEYOND_UV)
def test_what_uv_does_not_decide(lab, case):
    lab.arrange(case)
    assert lab.newest().version == case.gives


def test_a_text_is_not_locked_past_an_index_that_a_variable_names(lab):
    lab.arrange(Case("1.0", EXPLICIT, {"UV_INDEX": "corp"}, given=TEXT))
    assert "uv pip compile" in lab.world.run("lock", "--from", TEXT)["error"]["fix"]


def test_a_text_under_another_strategy_is_for_uv_to_resolve(lab):
    lab.arrange(Case("99.0", "[tool.uv]\n" + BEST_MATCH + index("<one>"), given=TEXT))
    refused = lab.world.run("lock", "--from", "requirements.txt", cwd=lab.application.parent)
    follow(lab.world, refused["error"]["fix"], cwd=lab.application.parent)
    assert corp_lib(read_lock(lab.world.locks, "cpu").pins, LINUX).version == "99.0"


REFUSED = {
    "there is no uv.lock": Case(None, source('{ git = "https://me:SECRET@127.0.0.1:9/lib" }')),
    "No index has corp-lib": Case(None, source('{ path = "../lib" }'), given=TEXT),
    "HTTP 403": Case(None, index("<403>"), given=TEXT),
}


@pytest.mark.parametrize(("words", "case"), REFUSED.items(), ids=REFUSED)
def test_what_cannot_be_followed_is_named_without_its_password(lab, words, case):
    lab.arrange(case)
    with pytest.raises(SetupError) as error:
        lab.newest()
    assert words in error.value.message
    assert "SECRET" not in str(error.value)


def test_a_private_package_is_locked_audited_and_installed(lab):
    world = lab.world
    wheels.wheel(lab.folder / "one", "protobuf", "8.0")  # not named, so not taken
    world.lock("cpu", world.cpu, world.files / "corp_lib-99.0-py3-none-any.whl")
    tool = source('{ index = "my-corp" }') + index("<guarded>", 'name = "my-corp"', "explicit = true")
    lab.arrange(Case("1.0", tool, LOGIN | {"PIP_INDEX_URL": "<public>"}))
    lab.uv()
    run = world.run("lock", "--from", PROJECT, "--platform", "macos_arm64,linux_x86_64,linux_aarch64")
    assert "error" not in run.json, run.err
    assert "index_ignored" not in run.findings
    locked = {pin.name: pin for pin in read_lock(world.locks, "cpu").pins}
    assert locked["corp-lib"].hashes == {wheels.sha256(lab.one)}
    assert locked["protobuf"].version == "7.0"
    assert [path for path in world.server.requests if "corp" in path] == []
    assert [path for path in lab.server("guarded").requests if "corp" not in path] == []
    for text in (run.out, run.err, *(path.read_text() for path in world.locks.iterdir())):
        assert "SECRET" not in text

    lab.write(USER, "[[")
    assert world.run("lock").error == "requirements_invalid"
    lab.write(USER, uv_toml("<500>", 'name = "second"'))
    lab.write("system/uv/uv.toml", "[[")
    assert world.run("audit").code == 0
    assert world.run("--profile", "cpu").code == 0
    assert world.installed["corp-lib"] == "1.0"
