"""What a program that is started plainly, with the user's variables, would import.

It runs as `python -c` does, with the working folder on its path. So it imports nothing: that could be the user's file.
"""

import sys


def file_of(name: str) -> object:
    if name in sys.modules:  # start-up code has imported it
        return getattr(sys.modules[name], "__file__", None)
    for finder in sys.meta_path:
        spec = finder.find_spec(name, None) if hasattr(finder, "find_spec") else None
        if spec is not None:
            sys.path[:] = [entry for entry in sys.path if entry]  # the hook goes on to import `json` and others
            # Asking the hook's spec for its origin would load the GPU's libraries.
            return getattr(spec.loader, "path", None) or spec.origin
    return None


def answer() -> "dict[str, object]":
    start_up_files = [getattr(module, "__file__", None) for module in list(sys.modules.values())]
    path = [entry for entry in sys.path if isinstance(entry, str)]
    file = file_of("onnxruntime")
    hook = sys.modules.get("imprint_autoload")
    return {
        "file": file,
        "hook_ran": hook is not None and not getattr(hook, "failures", None),
        "path": path,
        "start_up_files": [file for file in start_up_files if isinstance(file, str)],
    }


if __name__ == "__main__":
    with open(1, "wb", closefd=False) as stdout:
        stdout.write(f"\n{sys.argv[2]}{answer()!a}\n".encode())
