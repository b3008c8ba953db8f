"""Where wheels come from, and what happens when the network misbehaves."""

import random
import shutil

import pytest

from setup_tool import SetupError
from setup_tool.lockfile import Pin
from setup_tool.messages import silent
from setup_tool.wheels.cache import Cache
from setup_tool.wheels.fetch import Fetcher
from setup_tool.wheels.sources import Role, Source, Sources

from .kit import wheels
from .kit.network import Authority
from .kit.server import Server
from .kit.world import finish

CPU = ("--profile", "cpu")


@pytest.fixture
def big(world):
    """Large enough to arrive in pieces, and to take the fast way of unpacking."""
    data = random.Random(0).randbytes(3 << 20) + bytes(5 << 20)
    path = wheels.wheel(world.files, "big", "1", {"big.bin": data})
    world.lock("cpu", world.cpu, path)
    yield path
    if (world.site / "big.bin").exists():
        assert (world.site / "big.bin").read_bytes() == data


@pytest.fixture
def server(tmp_path):
    """An index over HTTPS, with a wheel `big` that is large enough to arrive in pieces."""
    authority = Authority(tmp_path / "ca")
    made = Server(tmp_path / "files", authority.server_context())
    made.pip = {"cert": authority.path, "no-proxy-env": "1"}
    made.wheel = wheels.wheel(made.folder, "big", "1", {"big.bin": random.Random(0).randbytes(1 << 20)})
    made.size = made.wheel.stat().st_size
    yield made
    made.close()


def fetch(server, retries=1, timeout=600):
    """The bytes that it took to get `big` into the cache, or the error's code."""
    sources = Sources((Source(server.url, True, Role.MERGED),), pip=server.pip, retries=retries, timeout=timeout)
    pin = Pin("big", "1", frozenset([wheels.sha256(server.wheel)]))
    with Fetcher(sources, Cache(server.folder.parent / "cache"), ["py3-none-any"], "here", silent) as fetcher:
        try:
            [path] = fetcher.wheels(fetcher.find([pin]))
        except SetupError as error:
            return error.code
    assert path.read_bytes() == server.wheel.read_bytes()
    return fetcher.downloaded


def ranges(server):
    return [span for name, span in server.downloads if name.startswith("big")]


def test_a_run_resumes_the_download_that_the_last_one_left(world, big):
    world.server.faults["big"] = ["cut", 404]
    assert world.run(*CPU).error == "download_failed"
    assert world.run(*CPU)["downloaded_bytes"] < big.stat().st_size
    assert ranges(world.server)[-1] == f"bytes={big.stat().st_size // 2}-"
    assert (world.site / "big.bin").exists()  # the fixture compares its content
    assert world.run("--repair")["changed"] is False


@pytest.mark.parametrize("faults", [["cut", "cut", "cut"], [503, "cut"]])
def test_a_download_is_retried_from_where_it_stopped(server, faults):
    server.faults["big"] = list(faults)
    assert fetch(server) == server.size
    assert ranges(server)[-1].startswith("bytes=")


def test_a_download_that_stalls_is_resumed(server):
    server.stalls_until_resumed = True  # on a slow machine, a try can time out before it has its first byte
    assert fetch(server, timeout=0.5, retries=100) == server.size
    assert ranges(server)[-1].startswith("bytes=")


@pytest.mark.parametrize("refusal", [None, 501], ids=["ignored", "refused"])
def test_a_download_starts_again_where_ranges_are_not_served(server, refusal):
    server.ranges = False
    server.faults["big"] = ["cut", 404, refusal]
    assert [fetch(server), fetch(server)] == ["download_failed", server.size]


@pytest.mark.parametrize("left", ["junk", "too much", "the whole"])
def test_a_partial_download_is_used_only_if_it_is_right(server, tmp_path, left):
    server.faults["big"] = ["cut", 404]
    fetch(server)
    [partial] = tmp_path.rglob("*.part")
    partial.write_bytes({"junk": b"junk", "too much": bytes(2 << 20), "the whole": server.wheel.read_bytes()}[left])
    downloaded = fetch(server)
    assert downloaded == 0 if left == "the whole" else downloaded >= server.size


def test_a_server_that_never_gets_further_is_given_up_on(server):
    server.ranges = False
    server.faults["big"] = ["cut"] * 50
    assert fetch(server) == "download_failed"
    assert len(ranges(server)) < 10


def test_a_damaged_cached_wheel_is_fetched_again(server, tmp_path):
    assert [fetch(server), fetch(server)] == [server.size, 0]
    [cached] = (tmp_path / "cache").rglob("*.whl")
    cached.write_bytes(bytes(server.size))
    assert fetch(server) == server.size


def test_a_failed_or_tampered_download_is_no_verdict(world):
    before = world.snapshot()
    world.server.faults["nvidia_cudnn"] = ["tamper", 500, 500]
    assert [world.run().error for _ in range(2)] == ["hash_mismatch", "download_failed"]
    assert (world.snapshot(), world.state_file.exists()) == (before, False)
    assert list((world.folder / "cache").rglob("nvidia_cudnn*")) == []


def test_environments_share_the_cache_and_fetch_each_wheel_once(world, big):
    runs = [finish(each) for each in [world.start(*CPU, "--venv", f"env{n}") for n in range(3)]]
    assert [run.code for run in runs] == [0] * 3
    assert len(world.server.downloads) == 4


def test_offline_uses_the_wheelhouse_and_enforces_hashes(world):
    house = shutil.copytree(world.files, world.folder / "house")
    assert world.run("--offline").error == "wheel_missing"
    (house / world.gpu.name).write_bytes(b"tampered")
    assert world.run("--offline", "--wheelhouse", house).error == "hash_mismatch"
    assert world.run("--offline", "--wheelhouse", world.files).code == 0
    assert world.server.requests == []


def test_the_wheel_for_the_targets_platform_is_chosen(world):
    both = [
        wheels.wheel(world.files, "native", "1", {"native.txt": tag}, tag=tag)
        for tag in ("cp27-none-any", "py3-none-any")
    ]
    world.lock("cpu", world.cpu, *both)
    world.run(*CPU)
    assert (world.site / "native.txt").read_text() == "py3-none-any"
    world.lock("cpu", world.cpu, wheels.wheel(world.files, "native", "2", tag="cp27-none-any"))
    assert "other platforms" in world.run(*CPU)["error"]["fix"]


@pytest.mark.parametrize("place", ["environment", "lock"])
def test_an_extra_index_is_used_when_the_first_is_down(world, place):
    dead = Server(world.files)
    dead.close()
    world.env["PIP_INDEX_URL"] = dead.url
    if place == "lock":
        path = world.locks / "cpu.lock.txt"
        path.write_text(f"--extra-index-url {world.server.url}\n{path.read_text()}")
    else:
        name = "pip.ini" if (world.venv / "Scripts").exists() else "pip.conf"
        (world.folder / "pip.cfg").touch()
        (world.venv / name).write_text(f"[install]\nextra_index_url =\n    {world.server.url}\n")
        world.env |= {"PIP_CONFIG_FILE": str(world.folder / "pip.cfg"), "PIP_FIND_LINKS": world.bin.as_uri()}
    assert world.run(*CPU).code == 0
    assert "onnxruntime" in world.server.fetched


def test_find_links_and_no_index(world):
    assert world.run(*CPU, PIP_FIND_LINKS=world.files.as_uri(), PIP_NO_INDEX="true").code == 0
    assert world.server.requests == []


def test_credentials_are_used_and_never_shown(world):
    world.server.login = "me:s3cr@t"
    wrong = world.run("-v", "--index-url", world.server.url.replace("//", "//me:s3crwrong@"))
    assert wrong.error == "index_unreachable"
    assert "401" in wrong["error"]["message"]
    right = world.run("-v", "--index-url", world.server.url.replace("//", "//me:s3cr%40t@"))
    assert right.code == 0
    malformed = world.run("--venv", "other", *CPU, "--index-url", "http://me:s3cr/t@127.0.0.1/simple")
    stored = "".join(path.read_text() for path in world.venv.rglob("*.json"))
    assert "s3cr" not in wrong.out + wrong.err + right.out + right.err + malformed.out + malformed.err + stored
