import pytest

from setup_tool.host.cores import usable_cores

from ..kit.world import linux_only

PERIOD = {"cpu/cpu.cfs_period_us": "100000"}


@linux_only
@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 16),
        ({"cpu.max": "max 100000"}, 16),
        ({"cpu.max": "250000 100000"}, 2),
        ({"cpu.max": "50000 100000"}, 1),
        ({"cpu.max": "6400000 100000"}, 16),
        ({"cpu/cpu.cfs_quota_us": "-1", **PERIOD}, 16),
        ({"cpu/cpu.cfs_quota_us": "400000", **PERIOD}, 4),
    ],
)
def test_a_containers_quota_and_the_affinity_both_limit_the_cores(tmp_path, monkeypatch, files, expected):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(16)))
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text + "\n")
    assert usable_cores(tmp_path) == expected
