import pytest

from setup_tool.user_python.imprint_runtime import cores

from ..kit.world import linux_only

pytestmark = linux_only
V1 = "5:cpuset:/a\n4:cpu,cpuacct:{}\n0::/"


def v1(folder, quota):
    return {f"cpu/{folder}/cpu.cfs_quota_us": quota, f"cpu/{folder}/cpu.cfs_period_us": 100000}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Of 16 cores."""

    def make(group="0::/", files=None, mask=16, siblings="0001"):
        for name, text in {**(files or {}), "cgroup": group, "siblings": siblings}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        for name, path in (("CGROUPS", ""), ("CGROUP", "cgroup"), ("SIBLINGS", "siblings")):
            monkeypatch.setattr(cores, name, str(tmp_path / path))
        monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(mask)))
        monkeypatch.setattr("os.sysconf", lambda _: 16)
        for variable in ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"):
            monkeypatch.delenv(variable, raising=False)

    return make


@pytest.mark.parametrize(
    ("group", "files", "expected"),
    [
        ("0::/", {}, 16),
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/", {"cpu.max": "6400000 100000"}, 16),
        ("0::/", {"cpu.max": "100000 50000"}, 2),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "120000 100000"}, 1),
        ("0::/", {"cpu.max": "10000 100000"}, 1),
        ("0::/pod/app", {"pod/cpu.max": "200000 100000", "pod/app/cpu.max": "400000 100000"}, 2),
        ("0::/pod/app", {"pod/cpu.max": "max 100000", "pod/app/cpu.max": "400000 100000"}, 4),
        ("0::/pod/a:b", {"pod/a:b/cpu.max": "400000 100000", "other/cpu.max": "100000 100000"}, 4),
        ("0::/../outside", {"cpu.max": "200000 100000"}, 16),
        (V1.format("/"), v1(".", -1), 16),
        (V1.format("/a/b"), v1("a", 300000) | v1("a/b", -1), 3),
        (V1.format("/docker/1f"), v1(".", 400000), 4),  # the container's group is mounted at the top
        (V1.format("/docker/1f/job"), v1(".", 400000) | v1("job", 200000), 2),
        (V1.format("/"), v1("a", 100000), 16),
        *[("0::/", {"cpu.max": damaged}, 16) for damaged in ("", "200000", "2 0", "a b", "1 2 3", "²  1")],
        ("nonsense", {"cpu.max": "max 100000"}, 16),
    ],
)
def test_the_lowest_quota_above_a_process_limits_it(machine, group, files, expected):
    machine(group, files)
    assert (cores.usable(), cores.are_limited()) == (expected, expected < 16)


def test_a_quota_just_under_the_machines_cores_is_a_limit(machine):
    machine(files={"cpu.max": "1570000 100000"})
    assert (cores.usable(), cores.are_limited()) == (16, True)


@pytest.mark.parametrize(("mask", "expected"), [(2, 2), (8, 4)])
def test_the_affinity_limits_it_too(machine, mask, expected):
    machine(files={"cpu.max": "400000 100000"}, mask=mask)
    assert cores.usable() == expected


@pytest.mark.parametrize(("mask", "expected"), [(1, True), (4, False)])
def test_one_core_may_be_openmps_choice(machine, monkeypatch, mask, expected):
    machine(mask=mask)
    assert not cores.is_bound_by_openmp()
    monkeypatch.setenv("OMP_PROC_BIND", "true")
    assert cores.is_bound_by_openmp() == expected


@pytest.mark.parametrize(("siblings", "expected"), [("0001", 12), ("00000000,00000101", 8), ("?", 12)])
def test_there_are_never_more_threads_than_physical_cores(machine, siblings, expected):
    machine(siblings=siblings)
    assert [cores.threads_for(number) for number in (0, 2, 12)] == [1, 2, expected]
