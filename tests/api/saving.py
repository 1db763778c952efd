"""Helpers for the tests of files."""

import contextlib
import io
import json
import os
import struct
import subprocess
import sys

import torch_kiln


def saved(compiled, **keywords):
    buffer = io.BytesIO()
    torch_kiln.save(compiled, buffer, **keywords)
    return buffer.getvalue()


def reloaded(compiled, target, **keywords):
    return torch_kiln.load(saved(compiled), **target.settings | keywords)


@contextlib.contextmanager
def no_compiles(folder):
    """Gives settings under which each kernel that is compiled leaves a file, and checks that none is."""
    yield {"engine_cache_dir": folder / "cache"}
    assert not [path for path in (folder / "cache").rglob("*") if path.is_file()]


def in_new_process(script, *arguments, **variables):
    """The process has Kiln, and none of the tests' modules."""
    paths = [os.path.dirname(path) for path in torch_kiln.__path__]  # noqa: PTH120
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths), **variables}
    done = subprocess.run(
        [sys.executable, "-P", "-c", script, *map(str, arguments)],
        env=environment,
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def xxh64(data):
    """Written from the algorithm's definition, to check the checksums of files and to forge them."""
    mask, start = 2**64 - 1, len(data) // 32 * 32
    p1, p2, p3, p4, p5 = (
        0x9E3779B185EBCA87,
        0xC2B2AE3D27D4EB4F,
        0x165667B19E3779F9,
        0x85EBCA77C2B2AE63,
        0x27D4EB2F165667C5,
    )

    def turn(value, bits):
        return (value << bits | (value & mask) >> 64 - bits) & mask

    def absorb(lane, word):
        return turn(lane + word * p2, 31) * p1 & mask

    value = p5
    if start:
        lanes = [p1 + p2, p2, 0, -p1]
        for words in struct.iter_unpack("<4Q", data[:start]):
            lanes = list(map(absorb, lanes, words))
        value = sum(map(turn, lanes, (1, 7, 12, 18)))
        for lane in lanes:
            value = (value ^ absorb(0, lane)) * p1 + p4
    value += len(data)
    for width, mix in (
        (8, lambda value, word: turn(value ^ absorb(0, word), 27) * p1 + p4),
        (4, lambda value, word: turn(value ^ word * p1, 23) * p2 + p3),
        (1, lambda value, word: turn(value ^ word * p5, 11) * p1),
    ):
        while len(data) - start >= width:
            value, start = mix(value, int.from_bytes(data[start : start + width], "little")) & mask, start + width
    for bits, factor in ((33, p2), (29, p3), (32, 1)):
        value = (value & mask ^ (value & mask) >> bits) * factor & mask
    return value


class Forgery:
    """A small file, taken apart so that a test can change it and give it checksums that match."""

    def __init__(self, content):
        start = 8 + int.from_bytes(content[:8], "little")
        self.entries = json.loads(content[8:start])
        self.metadata = self.entries.pop("__metadata__")
        self.data = {name: content[start:][slice(*each["data_offsets"])] for name, each in self.entries.items()}
        self.model = json.loads(self.metadata["model"])
        self.network = json.loads(self.data["kiln/network/0"])

    def content(self):
        self.data["kiln/network/0"] = json.dumps(self.network).encode()
        offset = 0
        for name, data in self.data.items():
            self.entries[name]["data_offsets"] = [offset, offset := offset + len(data)]
            if name.startswith("kiln/network"):
                self.entries[name]["shape"] = [len(data)]
        checksums = {name: [xxh64(data)] if data else [] for name, data in self.data.items()}
        texts = {name: text for name, text in self.metadata.items() if name not in ("format", "version", "checksum")}
        texts |= {"model": json.dumps(self.model), "checksums": json.dumps(checksums)}
        rest = f"{json.dumps(texts)[1:]},{json.dumps(self.entries)[1:]}".encode()
        header = b'{"__metadata__":{"format":"kiln","version":"1","checksum":"%016x",%s' % (xxh64(rest), rest)
        return len(header).to_bytes(8, "little") + header + b"".join(self.data.values())
