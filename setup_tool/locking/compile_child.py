"""A program: pip-compile, which also writes a conflict's causes beside its input. pip gives them only as prose."""

import gc
import json
import sys
from pathlib import Path

if __name__ == "__main__":
    gc.set_threshold(50_000)  # importing makes many objects, and no garbage
    from piptools.scripts.compile import cli

    try:
        cli()
    except Exception as error:
        rows = []
        for requirement, parent in getattr(error.__cause__, "causes", ()):
            rows.append([requirement.project_name, parent and parent.project_name, parent and str(parent.version)])
        if rows:
            Path(sys.argv[1]).with_name("causes.json").write_text(json.dumps(rows), encoding="utf-8")
        raise
