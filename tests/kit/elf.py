"""Shared libraries with no code in them, which the real loader loads and searches for as it does NVIDIA's."""

import struct
import sys
from pathlib import Path

_NEEDED, _HASH, _STRTAB, _SYMTAB, _STRSZ, _SYMENT, _SONAME, _RUNPATH = 1, 4, 5, 6, 10, 11, 14, 29
_LOAD, _DYNAMIC, _STACK = 1, 2, 0x6474E551
_READ_WRITE = 6


def library(soname, needs=(), label=""):
    """For 64-bit Linux. What it `needs` is looked for on LD_LIBRARY_PATH first, and then beside it."""
    machine = Path(sys.executable).read_bytes()[18:20]
    symbols = 64 + 3 * 56
    hashes, strings = symbols + 24, symbols + 24 + 16
    table, entries = b"\0", []
    for tag, text in [(_SONAME, soname), (_RUNPATH, "$ORIGIN"), *((_NEEDED, name) for name in needs)]:
        entries.append((tag, len(table)))
        table += text.encode() + b"\0"
    table += bytes(-len(table) % 8)
    entries += [(_HASH, hashes), (_STRTAB, strings), (_SYMTAB, symbols), (_STRSZ, len(table)), (_SYMENT, 24), (0, 0)]
    dynamic = b"".join(struct.pack("<QQ", *entry) for entry in entries)
    start = strings + len(table)

    def segment(kind, offset, size, alignment):
        return struct.pack("<IIQQQQQQ", kind, _READ_WRITE, offset, offset, offset, size, size, alignment)

    header = b"\x7fELF\2\1\1" + bytes(9) + b"\3\0" + machine
    header += struct.pack("<IQQQIHHHHHH", 1, 0, 64, 0, 0, 64, 56, 3, 64, 0, 0)
    segments = segment(_LOAD, 0, start + len(dynamic), 1 << 16) + segment(_DYNAMIC, start, len(dynamic), 8)
    segments += segment(_STACK, 0, 0, 16)
    return header + segments + bytes(24) + struct.pack("<IIII", 1, 1, 0, 0) + table + dynamic + label.encode()
