"""Builds the C++ example against an installed Kiln, and runs files through it."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch

from torch_kiln._files.kiln_file import describe
from torch_kiln._running.weights import bytes_of

EXAMPLE = Path(__file__).parents[1] / "examples/deploy"


def output_of(*command: object) -> str:
    """Raises with what the command printed. It finds the libraries that this process would."""
    path = [str(Path(sys.executable).parent), os.environ["PATH"]]
    variables = {"KILN_WHEEL_PATH": os.pathsep.join(sys.path), "PATH": os.pathsep.join(path)}
    done = subprocess.run(
        list(map(str, command)), env=os.environ | variables, capture_output=True, text=True, check=False
    )
    if done.returncode != 0:
        raise RuntimeError(f"{command[0]} ended with {done.returncode}: {done.stdout}{done.stderr}")
    return done.stdout


def build_example(prefix: str | Path, folder: Path, target: str = "all") -> Path:
    output_of("cmake", "-S", EXAMPLE, "-B", folder, "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={prefix}")
    output_of("cmake", "--build", folder, "--target", target)
    return folder


def run_model(
    build: Path, model: Path, inputs: Sequence[torch.Tensor], calls: int = 1
) -> tuple[list[torch.Tensor], dict[str, float]]:
    """The outputs of the last call, and the times that the program printed."""
    ports = [port for port in describe(model)["outputs"] if port["kind"] != "constant"]
    with tempfile.TemporaryDirectory() as folder:
        for position, tensor in enumerate(each.contiguous() for each in inputs):
            lines = "".join(" ".join(map(str, numbers)) + "\n" for numbers in (tensor.shape, tensor.stride()))
            Path(folder, f"input{position}").write_bytes(lines.encode() + bytes_of(tensor).numpy().tobytes())
        printed = output_of(build / "run_model", model, folder, calls)
        outputs = [_read(Path(folder, f"output{i}"), getattr(torch, port["dtype"])) for i, port in enumerate(ports)]
    return outputs, {name: float(value) for name, value in map(str.split, printed.splitlines())}


def _read(path: Path, dtype: torch.dtype) -> torch.Tensor:
    shape, strides, content = path.read_bytes().split(b"\n", 2)
    flat = torch.frombuffer(bytearray(content), dtype=dtype) if content else torch.empty(0, dtype=dtype)
    return flat.as_strided([*map(int, shape.split())], [*map(int, strides.split())])
