"""Prints the GPU kernels in wheels of onnxruntime-gpu, for data/hardware.toml.

It reads the headers of CUDA's fat binaries itself, because cuobjdump reads only the libraries of its own platform.
"""

import argparse
import json
import re
import struct
import zipfile
from pathlib import Path

FAT_BINARY = re.compile(rb"\x50\xed\x55\xba\x01\x00\x10\x00")  # its magic number, version and header size
ENTRY = struct.Struct("<H2xIQ12xI8xQ")  # kind, header size, code size, architecture, flags
PTX = 1
SUFFIXES = {1 << 20: "a", 1 << 21: "f"}


def kernels(library: bytes) -> list[str]:
    found = set()
    for match in FAT_BINARY.finditer(library):
        position = match.end() + 8
        end = position + struct.unpack_from("<Q", library, match.end())[0]
        while position < end:
            kind, header_size, code_size, architecture, flags = ENTRY.unpack_from(library, position)
            suffix = "".join(letter for bit, letter in SUFFIXES.items() if flags & bit)
            found.add((kind == PTX, architecture, suffix))
            position += header_size + code_size
    return [f"{'ptx ' if is_ptx else ''}{number / 10}{suffix}" for is_ptx, number, suffix in sorted(found)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheels", nargs="+", type=Path)
    for path in parser.parse_args().wheels:
        with zipfile.ZipFile(path) as archive:
            [member] = [name for name in archive.namelist() if "onnxruntime_providers_cuda." in name]
            print(path.name, json.dumps(kernels(archive.read(member))))
