"""The files in `deploy/`, under the real systemd and Ansible."""

import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import fastapi
import onnx
import pip
import pytest
import requests as requests_library

from .kit.models import FILTERED_EMBEDDING, parsed
from .kit.projects import put_on_path
from .kit.world import ROOT, RTX, TOOL, World, finish, linux_only, with_mounts

pytestmark = linux_only

ENTERING = ["sh", "-c", 'cd "$(pwd)" && exec "$@"', "sh", *TOOL]  # the working folder is from before the mounts


def lend_fastapi(site):
    """With whatever it needs. The environment's own packages come first, and no others are listed."""
    lent = site.with_name("lent")
    lent.mkdir()
    for path in Path(fastapi.__file__).parents[1].iterdir():
        if not (path.suffix == ".dist-info" or path.name.startswith("onnx")):
            (lent / path.name).symlink_to(path)
    (site / "lent.pth").write_text("../lent\n")


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd")
def test_systemd_accepts_the_unit(world):
    tool = world.folder / "home/.local/bin/imprint-setup"
    tool.parent.mkdir(parents=True)
    tool.symlink_to(Path(sys.executable).with_name("imprint-setup"))
    unit = ROOT / "deploy/imprint-setup-watch.service"
    run = world.text(
        "verify", "--user", unit, command=["systemd-analyze"], HOME=world.folder / "home", XDG_RUNTIME_DIR=world.bin
    )
    assert (run.code, unit.name in run.out + run.err) == (0, False), run.err


@pytest.mark.network
def test_the_playbook_reports_each_host_and_changes_nothing_the_second_time(world, bundle):
    hosts = {"new": world, "old": World(world.folder / "old")}
    hosts["old"].set_driver("12.8", "570.133.20")
    world.fallbacks()
    (world.locks / "cuda12-legacy.lock.txt").unlink()  # each file costs Ansible two processes in each play
    inventory = {
        name: {
            "imprint_home": str(host.folder / "opt"),
            "imprint_environment": {"PATH": host.env["PATH"], "PIP_FIND_LINKS": bundle.as_uri(), "PIP_NO_COMPILE": "0"},
        }
        for name, host in hosts.items()
    }
    python = world.bin / "python-that-lends-its-pip"  # ensurepip would take a fifth of this test's time
    lend = shlex.join(["ln", "-s", *map(str, Path(pip.__file__).parents[1].glob("pip-[0-9]*")), *pip.__path__])
    python.write_text(f'#!/bin/sh\n{shlex.quote(sys.executable)} "$@" --without-pip && {lend} tool/lib/*/site-packages')
    python.chmod(0o755)
    shared = {
        "ansible_connection": "local",
        "ansible_python_interpreter": sys.executable,
        "ansible_pipelining": True,
        "imprint_python": str(python),
        "imprint_wheel": str(next(bundle.glob("imprint_setup-*.whl"))),
        "imprint_locks": str(world.locks),
    }
    (world.folder / "hosts.json").write_text(json.dumps({"all": {"hosts": inventory, "vars": shared}}))
    put_on_path(world, "ansible-playbook")

    def play(*options):
        command = [world.bin / "ansible-playbook", "-i", "hosts.json"]
        run = world.text(ROOT / "deploy/playbook.yml", *options, command=command, HOME=world.folder, LC_ALL="C.UTF-8")
        assert run.code == 0, run.out + run.err
        said = dict(re.findall(r'ok: \[(\w+)\] => {\s+"msg": "(\w+ \(\w+\))', run.out))
        return said, {name for name, times in re.findall(r"(\w+) +: ok=\d+ +changed=(\d+)", run.out) if times != "0"}

    try:
        devices = {"new": "cuda (gpu_ok)", "old": "cpu (driver_too_old)"}
        assert play() == (devices, set(hosts))
        assert play("--limit", "new") == ({"new": devices["new"]}, set())
        again = ["--limit", "old", "-e", "imprint_fallback=cuda12 imprint_placement=overlay"]
        assert play("--check", *again) == ({"old": "untested (smoke_pending)"}, {"old"})
        assert play(*again) == ({"old": "cuda (gpu_ok)"}, {"old"})
    finally:
        hosts["old"].server.close()


def test_the_images_entry_point_starts_its_command_only_on_a_gpu_that_works(world):
    """The Dockerfile's own lines, with the world's folders for its, and all but the data folder read-only."""
    text = re.sub(r"\$\{WEBGPU:\+.*\}", "", (ROOT / "deploy/Dockerfile").read_text())
    build = re.search(r"imprint-setup --venv /opt/app (.+) --cache-dir", text)[1].split()
    variables = dict(re.findall(r"(IMPRINT_\w+)=(\S+)", text)) | {"IMPRINT_DATA_DIR": world.folder / "state"}
    entry_point, default = map(json.loads, re.findall(r"^(?:ENTRYPOINT|CMD) (.+)", text, re.MULTILINE))
    world.no_driver()
    assert world.text(*build).code == 0
    mounts = []
    for folder in (world.venv, world.folder / "cache"):
        mounts += [["--bind", folder, folder], ["-o", "remount,bind,ro", folder]]

    def start():
        return world.text(*entry_point[1:], *default, command=with_mounts(*mounts), **variables)

    assert start().code == 3
    world.set_driver()
    assert "CUDAExecutionProvider" in start().out


def test_the_service_is_tuned_once_and_an_image_that_was_built_with_no_gpu_serves_its_first_request_tuned(world):
    """The Dockerfile's own lines again. The image has another path, and neither a cache nor an index."""
    world.env |= {"STAND_IN_SLOW": "CPUExecutionProvider", "STAND_IN_FAULT": "plans"}
    world.add_graph_tools()
    clone, image = shutil.copytree(ROOT / "deploy/service", world.folder / "clone"), world.folder / "image"
    onnx.save(parsed(FILTERED_EMBEDDING), clone / "model.onnx")
    requests = [{"input_ids": [list(range(length))], "attention_mask": [[1] * length]} for length in range(2, 14)]
    (clone / "requests.jsonl").write_text("\n".join(map(json.dumps, requests)))
    lend_fastapi(world.site)
    tuned = world.run("tune", "--share", "--venv", "../.venv", cwd=clone)
    assert tuned.code == 0, tuned.err
    assert (tuned["judged_by"], tuned["models"][0]["rewrites"]) == ("later_calls", ["products", "pools"])

    text, app = (clone / "Dockerfile").read_text(), image / "app"
    build = ["--venv", app, *re.search(r"imprint-setup --venv /opt/app (.+) --cache-dir", text)[1].split()]
    variables = dict(re.findall(r"(IMPRINT_\w+)=(\S+)", text)) | {"IMPRINT_DATA_DIR": world.folder / "state"}
    variables |= {"VIRTUAL_ENV": app, "IMPRINT_CACHE_DIR": image / "no cache"}
    entry_point, server = map(json.loads, re.findall(r"^(?:ENTRYPOINT|CMD) (.+)", text, re.MULTILINE))
    service = shutil.copytree(clone, image / "service")
    world.no_driver()
    assert world.run(*build, cwd=service).warnings == ""
    lend_fastapi(next(app.glob("lib/*/site-packages")))
    world.set_driver()

    def start(*command):
        return world.start(*entry_point[1:], *command, command=in_the_image, cwd=service, IMPRINT_TRACE=1, **variables)

    in_the_image = with_mounts(["--bind", image, image], ["-o", "remount,bind,ro", image], command=ENTERING)
    process = start(*server, "--host", "127.0.0.1", "--port", "0")
    try:
        log = ""
        while not (address := re.search(r"http://\S+", log)):
            log += (line := process.stderr.readline())
            assert line, log
        with requests_library.Session() as client:
            client.trust_env = False
            assert client.post(f"{address[0]}/run", json=requests[0]).json() == [[-1, 0.5]]
    finally:
        process.terminate()
        finish(process)
    assert "rewrites=products,pools: `imprint-setup tune` chose that, by imprint-tuned.json" in log
    [got] = world.run("status", "--require-tuned", cwd=service, **variables)["sessions"]
    assert (got["tuned"], got["provider"], got["rewrites"]) == (True, "CUDAExecutionProvider", ["products", "pools"])

    world.set_driver(gpus=[RTX.replace("4080", "5090")])
    elsewhere = finish(start("python", "-c", "print('started')"))
    assert (elsewhere.code, elsewhere.out) == (3, "")
    assert "tuned on NVIDIA GeForce RTX 4080 with cuda13, and this is NVIDIA GeForce RTX 5090" in " ".join(
        elsewhere.err.split()
    )
