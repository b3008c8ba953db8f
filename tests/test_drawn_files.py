"""Addresses and stored files can hold anything. None may end in a crash, a hang or a leak."""

import json
import os
import shutil
from contextlib import suppress
from dataclasses import replace

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from setup_tool import SetupError
from setup_tool._plumbing.redaction import hide_addresses, safe_address
from setup_tool.commands.status import _status
from setup_tool.documents import storage
from setup_tool.documents.stored import ActiveRuntime, GpuState
from setup_tool.environment import journal
from setup_tool.environment.locate import Environment
from setup_tool.install.apply.records import record
from setup_tool.install.set_up import dry_run
from setup_tool.lockfile import Pin, read_lock
from setup_tool.locking.requirements import Requirements
from setup_tool.messages import silent
from setup_tool.options import Options
from setup_tool.smoke.causes import Cause
from setup_tool.state.survey import layout_of
from setup_tool.user_python.imprint_runtime.decision import decide
from setup_tool.user_python.imprint_runtime.tuned import store
from setup_tool.wheels.cache import Cache
from setup_tool.wheels.configuration import configured_sources
from setup_tool.wheels.fetch import Fetcher

from .kit.desk import Desk
from .kit.world import posix_only

seeded = settings(suppress_health_check=list(HealthCheck), max_examples=60)
WHEEL = "acme-1-py3-none-any.whl"
ODD = ["", "ok", "broken", "cpu", "webgpu", "\ud800", "\0", "\x1b[31m", "../..", "/", "http://[", WHEEL, f"//x/{WHEEL}"]
KEYS = (
    "key result packages gpu runtime time count times boot model url hashes sha256 size yanked displaced placed folders"
)


def any_json(keys=KEYS):
    leaves = st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(ODD)
    return st.recursive(
        leaves,
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(keys.split()), inner),
        max_leaves=8,
    )


def find(folder, hashes=frozenset(["a" * 64])):
    with Fetcher(configured_sources(Options()), Cache(folder / "cache"), ["py3-none-any"], "here", silent) as fetcher:
        return fetcher.wheels(fetcher.find([Pin("acme", "1", hashes)]))


@st.composite
def addresses(draw):
    def pick(*choices):
        return draw(st.sampled_from(choices))

    secret = (
        f"{pick('', '12')}{pick('', ' ', '/', '#', '?', '@', ':', '%', '[')}SECRET{pick('', ' ', '/', '@', '#')}SECRET"
    )
    scheme, host = pick("http://", "https://", "", "htp://", "http:/", "file://"), "127.0.0.1:9"
    token = pick("SECRET", "a@SECRET")
    return scheme + pick(
        f"bob:{secret}@{host}/simple", f"SECRET@{host}", f"{host}/{token}/simple", f"{host}/?key={token}"
    )


@settings(seeded, max_examples=150)
@given(addresses(), st.sampled_from(["PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL", "PIP_FIND_LINKS", "PIP_PROXY"]))
def test_no_address_leaks_from_a_setting_a_lock_or_a_requirement(tmp_path, address, variable):
    said = [safe_address(address)]
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("PIP_")]:
            patch.delenv(name)
        variables = {"PIP_CONFIG_FILE": os.devnull, "PIP_RETRIES": "0", "PIP_INDEX_URL": "http://127.0.0.1:9"}
        for name, value in (variables | {variable: address}).items():
            patch.setenv(name, value)
        patch.setattr("socket.getaddrinfo", refuse_to_look_up)  # a mangled address must not send us anywhere
        with pytest.raises(SetupError) as error:
            find(tmp_path)
        said.append(str(error.value))
    for line in (
        f"--proxy {address}",
        f"--proxy={address}",
        f"-r {address}",
        f"a @ {address}",
        address,
        f"a==1 --x {address}",
    ):
        (tmp_path / "cpu.lock.txt").write_text(line)
        with pytest.raises(SetupError) as error:
            read_lock(tmp_path, "cpu")
        said.append(str(error.value))
        with pytest.raises(SetupError) as error:
            Requirements("onnxruntime", tmp_path / "cpu.lock.txt")
        said.append(str(error.value))
    assert "SECRET" not in " ".join(said)


def refuse_to_look_up(*_, **__):
    raise OSError(111, "Connection refused")


def test_another_programs_output_loses_its_addresses():
    assert hide_addresses("at https://bob:SECRET@host.example/SECRET/simple.") == "at https://host.example"


STORED = {
    "gpu_state.json": ["ort_gpu", "ort_gpu_reason", "ort_gpu_env", "verdicts", "timeouts", "fails_with", "schema"],
    "profile.json": ["profile", "placement", "fallback", "without", "autoload"],
    "environment.json": ["locks", "data_dir", "ran_on_cpu"],
    "runtime.json": list(ActiveRuntime.model_fields),
    "files.json": ["packages"],
    "models.json": ["models"],
    "tuned.json": ["models", "checked"],
    "swap-000001/journal.json": ["schema", "swaps"],
}


@pytest.mark.parametrize("name", STORED)
@settings(seeded, max_examples=30)
@given(data=st.data())
def test_any_stored_file_is_read_or_refused_and_foreign_keys_survive(tmp_path, monkeypatch, name, data):
    shutil.rmtree(tmp_path / ".venv", ignore_errors=True)
    desk = Desk(tmp_path).add("onnxruntime-gpu", "1.32.0")
    (desk.site / "onnxruntime/capi").mkdir()
    (desk.site / "onnxruntime/capi/build_and_package_info.py").write_text("cuda_version = '13.0'")
    home = desk.root / ".imprint"
    (home / name).parent.mkdir(parents=True)
    content = data.draw(st.dictionaries(st.sampled_from(STORED[name]), any_json()))
    (home / name).write_text(
        json.dumps(content | {"theirs": [1, "é"]}), encoding=data.draw(st.sampled_from(["utf-8", "utf-16"]))
    )
    monkeypatch.chdir(tmp_path)
    decide(layout_of(Environment(desk.root, home, desk.python, exists=True), home))
    store.checked_in(str(home))
    with suppress(SetupError):
        journal.recover(home)
        _status(desk.snapshot(locks=None, data_dir=home), None).to_dict()
        outcome = dry_run(desk.snapshot(profile="auto", data_dir=home))
        timed_out = replace(outcome.chosen, tested_gpu=True, failure=Cause("smoke_timeout", "", "", lasting=False))
        record(replace(outcome, attempts=[timed_out]))
        kept = [path for path in home.glob(f"{name}*") if json.loads(path.read_bytes()).get("theirs") == [1, "é"]]
        assert kept or "journal" in name


def test_a_large_state_file_is_rewritten_so_that_it_can_be_read_again(tmp_path):
    path, theirs = tmp_path / "gpu_state.json", [[1, "é"]] * 70_000
    path.write_text(json.dumps({"theirs": theirs}, separators=(",", ":"), ensure_ascii=False), encoding="utf-8")
    storage.read(path, GpuState).write(GpuState(ort_gpu="ok"))
    assert storage.read(path, GpuState).content["theirs"] == theirs


@posix_only
def test_a_fifo_in_place_of_a_stored_file_is_an_error(tmp_path):
    os.mkfifo(tmp_path / "gpu_state.json")
    with pytest.raises(SetupError, match="not a regular file"):
        storage.read(tmp_path / "gpu_state.json", GpuState)
