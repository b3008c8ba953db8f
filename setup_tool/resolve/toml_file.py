"""A TOML file's tables, and the lines that they came from, which `tomllib` does not keep."""

import re
import tomllib
from pathlib import Path
from typing import Any

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from .entries import Line, Scope, every_machine, invalid

_QUOTE = "[\"']"


class TomlFile:
    def __init__(self, path: Path, text: str) -> None:
        self.path = path
        self._lines = text.split("\n")
        try:
            self.data = tomllib.loads(text)
        except (ValueError, RecursionError) as error:
            raise invalid(f"{path} is not valid TOML: {error}.", "Correct it.") from None

    def table(self, name: str) -> dict[str, Any]:
        """The table with a name such as `tool.uv`, or an empty one."""
        table = self.data
        for key in name.split("."):
            table = table.get(key, {})
            if not isinstance(table, dict):
                raise invalid(f"{self.line_of_key(key).place}: `{key}` must be a table.", "Correct it.")
        return table

    def find(self, pattern: str, after: int = 0) -> int | None:
        """The number of the first line after line `after` that has the pattern and is no comment."""
        for number, text in enumerate(self._lines[after:], start=after + 1):
            if re.search(pattern, text) and not text.lstrip().startswith("#"):
                return number
        return None

    def line_of_key(self, key: str, table: str = "") -> Line:
        """The line that sets a key, looked for from its table's header on."""
        header = self.find(rf"^\s*\[\s*{re.escape(table)}\s*\]")
        number = self.find(rf"^\s*{_QUOTE}?{re.escape(key)}{_QUOTE}?\s*=", header or 0)
        if number is None:
            return Line(self.path, None, key)
        return Line(self.path, number, self._lines[number - 1].strip())

    def line_of_item(self, item: str, array: Line) -> Line:
        """The line that has a string of the array that starts on the line `array`."""
        start = re.split(r"""["'\\]""", item)[0]  # what follows a quote may be escaped in the file
        pattern = _QUOTE + re.escape(start)
        if start == item:
            pattern += _QUOTE
        number = self.find(pattern, after=(array.number or 1) - 1)
        return Line(self.path, number, item)


def as_list(value: Any) -> list[Any]:
    """For a key that takes one value or several."""
    if isinstance(value, list):
        return value
    return [value]


def requires_python(specifier: object, line: Line) -> Scope:
    """The machines whose Python series has a release that is allowed. So `>=3.12.4` allows 3.12."""
    try:
        allowed = SpecifierSet(str(specifier))
    except InvalidSpecifier:
        raise invalid(f"{line} is not a range of versions.", 'Write it as in ">=3.11".') from None
    machines = set()
    for platform, python in every_machine():
        if any(f"{python}.{patch}" in allowed for patch in range(50)):
            machines.add((platform, python))
    return Scope(line, frozenset(machines))
