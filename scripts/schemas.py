"""Writes docs/schemas from the models. Run it with the Python of `.tool`."""

import json

from toolenv import ROOT

from setup_tool.documents.schemas import schemas

folder = ROOT / "docs" / "schemas"
folder.mkdir(exist_ok=True)
for name, schema in schemas().items():
    (folder / f"{name}.json").write_text(json.dumps(schema, indent=1) + "\n", encoding="utf-8", newline="\n")
