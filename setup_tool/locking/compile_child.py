"""A program: pip-compile, which also writes a conflict's causes to a file. pip itself gives them only as prose.

Its arguments are that file, and then pip-compile's.
"""

import gc
import json
import sys
from pathlib import Path


def main() -> None:
    gc.set_threshold(50_000)  # importing makes many objects, and no garbage
    from piptools.scripts.compile import cli

    try:
        cli(sys.argv[2:])
    except Exception as error:
        rows = []
        for requirement, parent in getattr(error.__cause__, "causes", ()):
            if parent is None:
                rows.append([requirement.project_name, None, None])
            else:
                rows.append([requirement.project_name, parent.project_name, str(parent.version)])
        if rows:
            Path(sys.argv[1]).write_text(json.dumps(rows), encoding="utf-8")
        raise


if __name__ == "__main__":
    main()
