"""`[tool.imprint-setup]`: settings that a team keeps in its repository."""

import json
import shutil

from .kit import projects
from .kit.projects import tool, write_project
from .kit.world import GPU_OK, ON_GPU, posix_only

TABLE = "[tool.imprint-setup]\n"


def origins(run):
    return {origin["setting"]: origin["source"] for origin in run["origins"]}


@posix_only
def test_a_teammate_gets_the_settings_and_the_verdict_outlives_the_environment(world):
    projects.prepare(world)
    subfolder = write_project(world.folder, f'{TABLE}without = ["cufft"]\ndata-dir = ".gpu"\n')
    tool(world, "uv", "sync")
    first = world.text(cwd=subfolder)
    assert f"(from {world.folder / 'pyproject.toml'})" in first.out
    assert not list(world.overlay.glob("nvidia_cufft*"))
    assert "*" in (world.folder / ".gpu/.gitignore").read_text().split()

    shutil.rmtree(world.venv)
    tool(world, "uv", "sync")
    assert world.run("status", cwd=subfolder)["verdict"] == "ok"
    again = world.run(cwd=subfolder)
    assert again.outcome == GPU_OK
    assert again["without"] == ["cufft"]
    assert world.gets("__import__('imprint_runtime').providers()") == ON_GPU


def test_an_option_comes_first_then_a_variable_then_the_users_choice_then_the_project(world):
    write_project(world.folder, f'{TABLE}profile = "cpu"\n')
    assert origins(world.run())["profile"] == "project"
    write_project(world.folder, f'{TABLE}profile = "auto"\n')
    assert world.run().outcome == GPU_OK, "the project's value was saved as the user's"

    assert origins(world.run("--profile", "cpu", IMPRINT_PROFILE="gpu"))["profile"] == "option"
    saved = world.run("status")
    assert saved["profile"] == "cpu"
    assert origins(saved)["profile"] == "saved"
    by_variable = world.text("--dry-run", IMPRINT_PROFILE="gpu")
    assert "profile gpu (from IMPRINT_PROFILE)" in by_variable.out


def test_a_reply_is_not_repeated_after_the_table_has_changed(world):
    write_project(world.folder, TABLE)
    for _ in range(3):
        assert world.run().outcome == GPU_OK
    write_project(world.folder, f'{TABLE}profile = "cpu"\n')
    assert world.run()["device"] == "cpu"


def test_a_new_data_folder_in_the_table_keeps_what_the_user_had_chosen(world):
    world.run("--profile", "cpu")
    write_project(world.folder, f'{TABLE}data-dir = "state"\n')
    assert world.run()["profile"] == "cpu"
    assert json.loads((world.folder / "state/profile.json").read_text())["profile"] == "cpu"

    world.run("--profile", "auto")
    write_project(world.folder)  # as on an older branch
    assert world.run("status")["profile"] == "auto"
    assert world.run()["profile"] == "auto"
    assert world.run()["profile"] == "auto"


def test_an_environment_that_projects_share_follows_the_one_that_it_is_used_in(world):
    first = write_project(world.folder / "a", f'{TABLE}profile = "cpu"\n')
    second = write_project(world.folder / "b", f'{TABLE}profile = "gpu"\n')
    assert world.run("--venv", world.venv, cwd=first)["profile"] == "cpu"
    assert world.run("status", "--venv", world.venv)["profile"] == "cpu"
    assert world.run("--venv", world.venv, cwd=second)["profile"] == "gpu"


def test_the_projects_locks_are_found_from_its_file_and_a_wrong_folder_names_the_key(world):
    del world.env["IMPRINT_LOCKS"]
    subfolder = write_project(world.folder, f"{TABLE}locks = 'my locks'\n")
    assert world.run("--dry-run", cwd=subfolder)["locks"] == str(world.locks)
    write_project(world.folder, f"{TABLE}locks = 'nowhere'\n")
    run = world.run(cwd=subfolder)
    assert run.error == "project_invalid"
    assert "pyproject.toml: `locks`" in run["error"]["message"]
