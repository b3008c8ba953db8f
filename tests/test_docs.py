"""The manual keeps up with the code."""

import ast
import re
from typing import get_args

import pytest

import setup_tool
from setup_tool import advisories
from setup_tool.cli.commands import cli
from setup_tool.diagnose.check import Checked
from setup_tool.diagnose.doctor import Diagnosis
from setup_tool.maintain.audit import Audit
from setup_tool.maintain.bundle import Bundle
from setup_tool.maintain.refresh import Refreshed
from setup_tool.provision.clean import Cleaned
from setup_tool.provision.watch import WatchEvent
from setup_tool.state import Verdict

from .kit.world import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def page(name):
    return (ROOT / "docs" / name).read_text(encoding="utf-8")


def codes_in_the_source():
    for path in (ROOT / "setup_tool").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Call) and node.args and isinstance(node.args[0], ast.Constant):
                called = ast.unparse(node.func)
                if called in ("SetupError", "Reason", "Finding", "Cause", "super().__init__"):
                    yield node.args[0].value
    yield from (f"defect_{kind}" for kind in get_args(advisories.Kind))


def test_every_code_has_a_row_and_every_row_a_code():
    rows = re.findall(r"^\| (`[^|]+`) \|", page("troubleshooting.md"), re.MULTILINE)
    assert set(re.findall(r"`(\w+)`", " ".join(rows))) == set(codes_in_the_source())


def test_every_command_and_option_is_documented():
    commands = [cli, *cli.commands.values()]
    names = [f"imprint-setup {name}" for name in cli.commands]
    names += [name for command in commands for each in command.params for name in each.opts if name.startswith("-")]
    assert [name for name in names if not re.search(f"`{name}[` ]", page("commands.md"))] == []


@pytest.mark.parametrize(
    "kind",
    [setup_tool.Result, setup_tool.Status, Diagnosis, Checked, Audit, Refreshed, Bundle, Cleaned, WatchEvent, Verdict],
)
def test_every_json_field_is_documented(kind):
    assert [name for name in kind.__struct_fields__ if f"`{name}`" not in page("formats.md")] == []


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    links = {
        path: [path.parent / link for link in re.findall(r"\]\(([\w./-]+)", path.read_text(encoding="utf-8"))]
        for path in PAGES
    }
    assert [link for each in links.values() for link in each if not link.exists()] == []
    assert set(PAGES[1:]) <= set(links[PAGES[0]])
