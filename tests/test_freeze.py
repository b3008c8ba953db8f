"""`status --freeze` lists what programs really run, for a scanner."""

from packaging.requirements import Requirement

from .kit import wheels
from .kit.desk import unzip_into
from .kit.world import posix_only


def frozen(world, **env):
    run = world.text("status", "--freeze", **env)
    assert run.code == 0, run.err
    requirements = map(Requirement, run.out.splitlines())
    return {each.name: str(each.specifier).removeprefix("==") for each in requirements}


@posix_only
def test_it_has_the_overlay_in_place_of_the_cpu_build_and_follows_a_change(world):
    world.ship()
    unzip_into(world.site, *world.common, wheels.runtime(world.files, "onnxruntime", "1.30.0"))
    as_pip_sees_it = world.installed
    assert frozen(world) == as_pip_sees_it

    world.run()
    expected = {name: version for name, version in as_pip_sees_it.items() if name != "onnxruntime"}
    for path in (world.gpu, *world.nvidia):
        name, version = path.name.split("-")[:2]
        expected[name.replace("_", "-")] = version
    for _ in range(2):  # the second repeats the reply
        assert frozen(world) == expected
    assert world.run("status")["packages"] == expected
    assert frozen(world, IMPRINT_OVERLAY=0) == as_pip_sees_it

    unzip_into(world.site, wheels.wheel(world.files, "Late_Comer", "2"))
    assert frozen(world) == expected | {"late-comer": "2"}
