"""The examples in the manual run, and what it lists is what the code has."""

import os
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch

from torch_kiln._lowering.passes import pass_names
from torch_kiln.command import main

ROOT = Path(__file__).parents[2]
NEEDS_A_NETWORK = [
    pytest.mark.pretrained,
    pytest.mark.skipif("KILN_MODELS" in os.environ, reason="it downloads a model"),
]
pytestmark = pytest.mark.filterwarnings("ignore:Kiln is compiling for the CPU", "ignore:.*torch.jit.*")


@pytest.fixture(autouse=True)
def _elsewhere(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def blocks(page, language):
    found = re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert found
    return found


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        *(f"docs/{name}.md" for name in ("python-api", "debugging", "migration", "converters", "precision", "files")),
        pytest.param("docs/models.md", marks=NEEDS_A_NETWORK),
    ],
)
def test_the_python_examples_run(page):
    torch._dynamo.reset()
    exec("\n".join(blocks(page, "python")), {"__name__": "example"})


def test_the_commands_run():
    model, images = torch.nn.Conv2d(3, 2, 16, stride=16).half().eval(), torch.randn(8, 3, 224, 224).half()
    torch.export.save(torch.export.export(model, (images,)), "model.pt2")
    torch.jit.save(torch.jit.trace(model, images), "model.ts")
    np.save("images.npy", images.numpy())
    for line in blocks("docs/command.md", "sh")[0].splitlines():
        _, *arguments = shlex.split(line, comments=True)
        # Inductor's compiles would take a minute.
        assert main(arguments + ["--peers", "eager", "--seconds", "0"] * (arguments[0] == "bench")) == 0, line


def test_the_table_of_passes_is_current():
    rows = re.findall(r"^\| `(\w+)` \| (yes|no) \|", (ROOT / "docs/debugging.md").read_text(), re.MULTILINE)
    assert [(name, optional == "no") for name, optional in rows] == list(pass_names().items())


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\((?!\w+:)([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
            anchors = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
            assert not anchor or anchor in anchors, (page.name, path, anchor)
