"""From words and variables to `Options`, and `--help`."""

import os
import re
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

from setup_tool.cli import flags
from setup_tool.cli.app import cli, run_command
from setup_tool.cli.console import Console
from setup_tool.errors import SetupError
from setup_tool.options import parsed


@pytest.fixture(autouse=True)
def nothing_of_the_developers(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name in os.environ:
        if name.startswith("IMPRINT_"):
            monkeypatch.delenv(name)


def options_of(*arguments, **variables):
    command = click.command()(flags.takes(*flags.FLOW, *flags.ONE_RUN)(lambda console, options: options))
    return (
        CliRunner()
        .invoke(command, arguments, env=variables, standalone_mode=False, catch_exceptions=False)
        .return_value
    )


def test_words_are_taken_in_any_case_and_order():
    given = {"placement": " In_Place", "without": "cuFFT, cudnn,", "fallback": ["all"], "beside": "none", "venv": "x"}
    assert parsed(given | {"profile": None}) == {
        "placement": "in-place",
        "without": ("cudnn", "cufft"),
        "fallback": ("cuda12", "webgpu"),
        "beside": (),
        "venv": Path("x"),
    }


def test_a_switch_that_is_not_given_leaves_the_saved_value():
    assert options_of().autoload is None
    assert options_of().smoke
    assert options_of("--autoload").autoload is True
    assert options_of("--no-autoload").autoload is False
    assert not options_of("--no-smoke").smoke


def test_an_option_overrules_its_rivals_variable():
    options = options_of("--autoload", "--python", "python", IMPRINT_NO_AUTOLOAD="1", IMPRINT_VENV="elsewhere")
    assert (options.autoload, options.venv, options.from_variables) == (True, None, ())
    options = options_of(IMPRINT_NO_AUTOLOAD="1", IMPRINT_VENV="elsewhere")
    assert (options.autoload, sorted(options.from_variables)) == (False, ["autoload", "venv"])


@pytest.mark.parametrize(
    "line",
    [
        "--profile tpu",
        "--without cublas",
        "--without all",
        "--fallback rocm",
        "--beside cuda12",
        "--no-smoke --require-gpu",
        "--autoload --no-autoload",
        "statsu",
        "install",
        "check m.onnx --shape oops",
        "watch --interval 0",
        "watch --interval nan",
    ],
)
def test_wrong_usage_is_refused_and_never_taken_for_uninstall(monkeypatch, line):
    monkeypatch.setattr("sys.argv", ["imprint-setup", *line.split()])
    with pytest.raises(SetupError) as error:
        run_command(None)
    assert error.value.code == "usage"
    assert "uninstall" not in str(error.value)


def test_help_lists_the_commands_and_the_common_options_first_and_every_option_once():
    text = CliRunner().invoke(cli, ["--help"]).output
    titles = re.findall(r"^(\w[\w ]*):$", text, re.MULTILINE)
    assert titles[:2] == ["Commands", "Common options"]
    assert "Options" not in titles  # which would hold those that no group has
    shown = re.findall(r"^  (?:-\w, )?(--[\w-]+)", text, re.MULTILINE)
    assert sorted(shown) == sorted(["--help", *(max(option.opts, key=len) for option in cli.params)])


@pytest.mark.parametrize(
    ("name", "first"), [("tune", "--long-running"), ("run", "--require-gpu"), ("watch", "--interval")]
)
def test_help_of_a_command_describes_its_own_few_options_and_only_names_the_others(name, first, monkeypatch):
    monkeypatch.setattr(Console, "leaves_stdout_alone", False)  # which `run` sets
    text = CliRunner().invoke(cli, [name, "--help"]).output
    own, others = text.partition("\nOptions:\n")[2].partition("Examples")[0].split("\nAlso")
    described = re.findall(r"^  (--[\w-]+)", own, re.MULTILINE)
    assert described[0] == first
    assert len(described) < 10
    taken = [max(each.opts, key=len) for each in cli.commands[name].params if each.opts[0].startswith("-")]
    assert sorted(described + others.partition("\n")[2].split()) == sorted(["--help", *taken])
