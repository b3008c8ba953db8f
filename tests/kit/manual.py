"""The manual's pages, their blocks of code, and its schemas."""

import json
import re

from .world import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(path, *languages):
    found = re.findall(r"^```(\w+)\n(.*?)^```", path.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)
    return [text for language, text in found if language in languages]


def schema(name):
    return json.loads((ROOT / f"docs/schemas/{name}.json").read_text(encoding="utf-8"))
