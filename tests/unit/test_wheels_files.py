"""From a folder of wheels to an installed package: what is accepted, where it goes, and what the cache keeps."""

import csv
import os
import random
import zlib
from dataclasses import replace
from types import SimpleNamespace

import pytest

from setup_tool import SetupError
from setup_tool._plumbing.files import has_hash, link_or_copy
from setup_tool.lockfile import Pin
from setup_tool.messages import silent
from setup_tool.wheels import unpack
from setup_tool.wheels.cache import Cache, UnpackedCache, alone, claimed
from setup_tool.wheels.fetch import Fetcher
from setup_tool.wheels.sources import Role, Source, Sources
from setup_tool.wheels.unpack import place

from ..kit import wheels

TAGS = ["py3-none-any"]
FILES = {
    "acme/a.py": "a",
    "acme-1.data/purelib/b.py": "b",
    "acme-1.data/scripts/tool": "#!python\nrest\n",
    "acme-1.data/data/share/c": "c",
}


def pin_of(wheel):
    return Pin("acme", "1", frozenset([wheels.sha256(wheel)]))


def unpacked(scratch, pin, *folders):
    """The pin's wheel, from the first of the folders that has it."""
    found = []
    sources = Sources(tuple(Source(folder.as_uri(), False, Role.LINKS) for folder in folders), offline=True)
    with Fetcher(sources, Cache(scratch.parent / "cache"), TAGS, "here", silent) as fetcher:
        fetcher.unpack(fetcher.find([pin]), lambda pin: scratch, lambda pin, wheel, name: found.append(wheel))
    return found[0]


@pytest.fixture
def wheel(tmp_path):
    path = wheels.wheel(tmp_path / "house", "acme", "1", FILES, script="run = acme.a:main")
    return unpacked(tmp_path / "scratch", pin_of(path), path.parent)


@pytest.fixture
def python(tmp_path):
    site, root = str(tmp_path / "env/lib/site"), tmp_path / "env"
    scheme = {"purelib": site, "platlib": site, "scripts": str(root / "bin"), "data": str(root)}
    return SimpleNamespace(scheme=scheme, headers=str(root / "include"), executable="/the/python", platform="linux")


def test_a_wheel_with_another_hash_is_never_unpacked(tmp_path):
    right = wheels.wheel(tmp_path / "right", "acme", "1", {"a.py": "right"})
    wrong = wheels.wheel(tmp_path / "wrong", "acme", "1", {"a.py": "wrong"})
    with pytest.raises(SetupError) as error:
        unpacked(tmp_path / "one", pin_of(right), wrong.parent)
    assert (error.value.code, (tmp_path / "one").exists()) == ("hash_mismatch", False)
    assert (
        unpacked(tmp_path / "two", pin_of(right), wrong.parent, right.parent).folder / "a.py"
    ).read_text() == "right"
    assert wrong.exists()  # only one in the cache is deleted


@pytest.mark.parametrize("inflater", [unpack.fast_zlib, zlib], ids=["fastest", "zlib"])
def test_large_files_come_out_whole_and_with_their_hashes(tmp_path, monkeypatch, inflater):
    monkeypatch.setattr(unpack, "fast_zlib", inflater)
    noise = random.Random(0).randbytes(1 << 19)
    files = {"zeros.bin": bytes(9 << 20), "mixed.bin": noise + bytes(2 << 20) + noise, "small.py": b"x"}
    path = wheels.wheel(tmp_path / "house", "acme", "1", files)
    wheel = unpacked(tmp_path / "scratch", pin_of(path), path.parent)
    for name, content in files.items():
        assert (wheel.folder / name).read_bytes() == content
        assert has_hash(wheel.folder / name, wheel.files[name][0])
        assert wheel.files[name][1] == len(content)


@pytest.mark.parametrize("place_of_damage", [100, 100_000])
def test_a_large_file_that_its_publisher_damaged_is_refused(tmp_path, place_of_damage):
    path = wheels.wheel(
        tmp_path / "house", "acme", "1", {"a.bin": random.Random(0).randbytes(1 << 18) + bytes(2 << 20)}
    )
    with path.open("r+b") as file:
        file.seek(place_of_damage)
        file.write(b"damage")
    with pytest.raises(SetupError) as error:
        unpacked(tmp_path / "scratch", pin_of(path), path.parent)
    assert error.value.code == "wheel_invalid"


def test_the_record_lists_every_file_where_it_will_be(wheel, python, tmp_path):
    files = place(wheel, python, tmp_path / "staged")
    site = python.scheme["purelib"]
    with open(tmp_path / "staged/acme-1.dist-info/RECORD", newline="") as record:
        hashes = {os.path.normpath(os.path.join(site, name)): hash_ for name, hash_, _ in csv.reader(record)}
    assert hashes.keys() == files.keys()
    assert [path for path in files if not (hashes[path] and has_hash(files[path], hashes[path]))] == [
        os.path.join(site, "acme-1.dist-info", "RECORD")
    ]
    outside_the_metadata = [tmp_path / "env" / name for name in ("lib/site/acme/a.py", "lib/site/b.py", "share/c")]
    scripts = [tmp_path / "env/bin" / name for name in ("run", "tool")]
    assert {path for path in files if ".dist-info" not in path} == set(map(str, outside_the_metadata + scripts))
    for script in scripts:
        with open(files[str(script)]) as file:
            assert (file.readline(), os.access(file.name, os.X_OK)) == ("#!/the/python\n", True)


@pytest.mark.parametrize(("users", "links"), [("overlays", 2), ("site", 1)])
def test_an_overlay_gets_only_what_can_be_imported_and_no_link_into_site_packages(
    wheel, python, tmp_path, users, links
):
    shared = replace(wheel, users=users)
    place(shared, python, tmp_path / "overlay", link_or_copy)
    assert sorted(os.listdir(tmp_path / "overlay")) == ["acme", "acme-1.dist-info", "b.py"]
    assert (tmp_path / "overlay/b.py").stat().st_nlink == links
    place(shared, python, tmp_path / "site")
    assert (tmp_path / "site/b.py").stat().st_nlink == 1


@pytest.fixture
def kept(wheel, tmp_path):
    cache = UnpackedCache(tmp_path / "cache")
    (tmp_path / "cache/unpacked-v1").mkdir(parents=True)
    return cache, cache.keep(wheel, "acme-1-py3-none-any.whl")


def test_an_entry_serves_only_its_own_pin_and_tags(kept):
    cache, wheel = kept
    pin = Pin("acme", "1", frozenset([wheel.sha256]))
    assert cache.get(cache.find(pin, TAGS), by_hash=True) == wheel
    assert cache.find(pin, ["cp27-none-any"]) is None
    assert cache.find(Pin("other", "1", pin.hashes), TAGS) is None


def change_in_secret(path):
    before = path.stat()
    path.write_text("x")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    ("damage", "by_hash"),
    [
        (lambda path: path.unlink(), False),
        (lambda path: path.write_text("longer"), False),
        (change_in_secret, True),
    ],
)
def test_a_damaged_entry_is_evicted(kept, damage, by_hash):
    cache, wheel = kept
    damage(wheel.folder / "acme/a.py")
    assert cache.get(wheel.sha256, by_hash=by_hash) is None
    assert list(wheel.folder.parents[1].iterdir()) == []


@pytest.mark.skipif(os.name == "nt", reason="modes")
@pytest.mark.parametrize("is_edited", [False, True])
def test_an_overlay_that_changes_a_mode_keeps_that_file_to_itself(kept, tmp_path, is_edited):
    cache, wheel = kept
    shared, own = wheel.folder / "acme/a.py", tmp_path / "own.py"
    os.link(shared, own)
    own.chmod(0o666)
    if is_edited:
        change_in_secret(own)
        assert cache.get(wheel.sha256, by_hash=False) is None
    else:
        assert cache.get(wheel.sha256, by_hash=False) == wheel
        assert (shared.samefile(own), shared.stat().st_mode & 0o777) == (False, 0o644)


def test_an_entry_stays_while_an_overlay_links_to_it(kept, tmp_path):
    cache, wheel = kept
    os.link(wheel.folder / "acme/a.py", tmp_path / "link")
    assert (cache.clear(dry_run=False, going=[]), wheel.folder.exists()) == (0, True)
    size = cache.clear(dry_run=True, going=[str(tmp_path / "link")])
    assert (size > 0, wheel.folder.exists()) == (True, True)
    (tmp_path / "link").unlink()
    assert (cache.clear(dry_run=False, going=[]), wheel.folder.parent.exists()) == (size, False)


def test_the_cache_is_in_use_while_a_run_claims_it(tmp_path):
    with claimed(tmp_path), alone(tmp_path, dry_run=False) as is_alone:
        assert not is_alone
    with alone(tmp_path, dry_run=False) as is_alone:
        assert is_alone
