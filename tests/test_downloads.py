"""Where wheels come from, and what happens when the network misbehaves."""

import random
import shutil

import pytest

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
def tls(world):
    """The world's index speaks HTTPS. Gives the authority's certificate."""
    authority = Authority(world.folder / "ca")
    world.server.close()
    world.server = Server(world.files, authority.server_context())
    world.env["PIP_INDEX_URL"] = world.server.url
    return authority.path


def ranges(world):
    return [span for name, span in world.server.downloads if name.startswith("big")]


@pytest.mark.parametrize("faults", [["cut", "cut", "cut"], [503, "cut"], ["stall"]])
def test_a_download_is_retried_from_where_it_stopped(world, tls, big, faults):
    world.server.faults["big"] = list(faults)
    run = world.run(*CPU, PIP_TIMEOUT=2, PIP_CERT=tls)
    assert run.code == 0
    assert ranges(world)[-1].startswith("bytes=")
    assert run["downloaded_bytes"] == sum(path.stat().st_size for path in [*world.common, world.cpu, big])
    assert world.run("--repair")["changed"] is False


@pytest.mark.parametrize("honours_ranges", [True, False])
def test_a_download_resumes_across_runs(world, big, honours_ranges):
    world.server.ranges = honours_ranges
    world.server.faults["big"] = ["cut", 404]
    assert world.run(*CPU).error == "download_failed"
    run = world.run(*CPU)
    assert ranges(world)[-1] == f"bytes={big.stat().st_size // 2}-"
    assert (run["downloaded_bytes"] < big.stat().st_size) == honours_ranges


@pytest.mark.parametrize("junk", [b"junk", bytes(4 << 20)], ids=["short", "too long"])
def test_a_damaged_partial_download_starts_again(world, big, junk):
    world.server.faults["big"] = ["cut", 404]
    world.run(*CPU)
    max((world.folder / "cache").rglob("*.part"), key=lambda path: path.stat().st_size).write_bytes(junk)
    assert world.run(*CPU).code == 0


def test_what_was_inflated_from_a_wheel_with_the_wrong_hash_is_never_used(world, big):
    wheels.wheel(world.folder / "house", "big", "1", {"big.bin": random.Random(1).randbytes(3 << 20) + bytes(5 << 20)})
    assert world.run(*CPU, "--wheelhouse", "house").code == 0
    assert (ranges(world), (world.site / "big.bin").exists()) == ([None], True)  # the fixture compares its content


def test_a_server_that_never_gets_further_is_given_up_on(world, big):
    world.server.ranges = False
    world.server.faults["big"] = ["cut"] * 50
    assert world.run(*CPU).error == "download_failed"
    assert len(ranges(world)) < 10


def test_a_failed_or_tampered_download_is_no_verdict(world):
    before = world.snapshot()
    world.server.faults["nvidia_cudnn"] = ["tamper", 500, 500]
    assert [world.run().error for _ in range(2)] == ["hash_mismatch", "download_failed"]
    assert (world.snapshot(), world.state_file.exists()) == (before, False)
    assert list((world.folder / "cache").rglob("nvidia_cudnn*")) == []


def test_a_damaged_cached_wheel_is_fetched_again(world):
    world.run(*CPU)
    cached = next((world.folder / "cache").rglob("onnxruntime-*.whl"))
    cached.write_bytes(bytes(cached.stat().st_size))
    assert world.run(*CPU, "--venv", "other")["downloaded_bytes"] == world.cpu.stat().st_size


def test_environments_share_the_cache_and_fetch_each_wheel_once(world, big):
    runs = [finish(each) for each in [world.start(*CPU, "--venv", f"env{n}") for n in range(4)]]
    assert [run.code for run in runs] == [0] * 4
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


@pytest.mark.parametrize("place", ["file", "environment", "lock"])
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
        path = world.folder / "pip.cfg" if place == "file" else world.venv / name
        path.write_text(f"[install]\nextra_index_url =\n    {world.server.url}\n")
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
