"""The manual keeps up with the code."""

import ast
import json
import re
import runpy
from typing import get_args

import jsonschema
import pytest

from setup_tool.cli.app import cli
from setup_tool.host import advisories
from setup_tool.user_python.imprint_runtime.tuned.store import NEVER_RUN

from .kit.manual import PAGES, schema
from .kit.world import ROOT


def page(name):
    return (ROOT / "docs" / name).read_text(encoding="utf-8")


def codes_in_the_source():
    for path in (ROOT / "setup_tool").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Call) and node.args and isinstance(node.args[0], ast.Constant):
                called = ast.unparse(node.func)
                if called in ("SetupError", "Reason", "Finding", "Cause", "super().__init__"):
                    yield node.args[0].value
    yield NEVER_RUN
    yield from (f"defect_{kind}" for kind in get_args(advisories.Kind))


def test_every_code_has_a_row_and_every_row_a_code():
    rows = re.findall(r"^\| (`[^|]+`) \|", page("troubleshooting.md"), re.MULTILINE)
    assert set(re.findall(r"`(\w+)`", " ".join(rows))) == set(codes_in_the_source())


def test_every_command_and_option_is_documented():
    commands = [cli, *cli.commands.values()]
    names = [f"imprint-setup {name}" for name in cli.commands]
    names += [name for command in commands for each in command.params for name in each.opts if name.startswith("-")]
    assert [name for name in names if not re.search(f"`{name}[` ]", page("commands.md"))] == []


def test_the_published_schemas_are_the_models():
    """`python scripts/schemas.py` writes them again."""
    published = {path.stem: json.loads(path.read_text(encoding="utf-8")) for path in ROOT.glob("docs/schemas/*.json")}
    assert published == runpy.run_path(ROOT / "scripts/schemas.py")["schemas"]()
    assert [name for name in published if f"schemas/{name}.json" not in page("formats.md")] == []


def test_real_replies_and_files_fit_their_schemas(world):
    documents = {"run": world.run("--profile", "auto").json, "failure": world.run("--locks", "nowhere").json}
    documents |= {command: world.run(command).json for command in ("status", "doctor")}
    documents |= {path.stem: json.loads(path.read_text()) for path in world.venv.glob(".imprint/*.json")}
    assert len(documents) == 9
    for name, document in documents.items():
        jsonschema.validate(document, schema(name))
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(documents["run"] | {"device": "tpu"}, schema("run"))


def test_the_architecture_page_accounts_for_every_top_level_module():
    names = [path.name for path in (ROOT / "setup_tool").iterdir() if not path.name.startswith("__")]
    assert [name for name in names if f"`{name}" not in page("architecture.md")] == []


def test_every_file_that_the_architecture_page_or_a_docstring_names_exists():
    files = [path.as_posix() for name in ("setup_tool", "scripts", "tests") for path in (ROOT / name).rglob("*.py")]
    texts = [page("architecture.md"), *(path.read_text("utf-8") for path in (ROOT / "setup_tool").rglob("*.py"))]
    named = set(re.findall(r"`([\w/]+\.py)`", "\n".join(texts))) - {"sitecustomize.py", "setup.py", "app.py"}
    assert [name for name in sorted(named) if not any(file.endswith(f"/{name}") for file in files)] == []


def test_the_chart_is_drawn_from_the_table():
    """`python scripts/chart.py` draws it again."""
    script = runpy.run_path(ROOT / "scripts/chart.py")
    assert len(script["speed_ups"](page("benchmarks.md"))) == 10
    assert script["chart"](page("benchmarks.md")) == page("benchmarks.svg")


def anchors_in(path):
    headings = re.findall(r"^#+ (.+)", path.read_text(encoding="utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_a_link_to_a_section_names_one_that_exists(path):
    for file, anchor in re.findall(r"\]\(([\w./-]*)#([\w-]+)\)", path.read_text(encoding="utf-8")):
        assert anchor in anchors_in(path.parent / file if file else path)


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    links = {
        path: [path.parent / link for link in re.findall(r"\]\(([\w./-]+)", path.read_text(encoding="utf-8"))]
        for path in PAGES
    }
    assert [link for each in links.values() for link in each if not link.exists()] == []
    assert set(PAGES[1:]) <= set(links[PAGES[0]])
