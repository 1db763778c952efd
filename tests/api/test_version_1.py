"""What version 1 of the format wrote opens in every later Kiln. The file is never written again."""

import collections
import json
from pathlib import Path

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn

import torch_kiln
from harness import assert_same

FILE = Path(__file__).parent / "data/version1.kiln"
Result = collections.namedtuple("Result", ["dense", "sparse", "others"])


class Everything(nn.Module):
    """The model in the file, for 3 to 9 rows. It has two variants, and each primitive but the custom kernel."""

    def __init__(self):
        super().__init__()
        self.convolution, self.layer, self.bags = nn.Conv1d(2, 2, 3, padding=1), nn.Linear(4, 4), nn.EmbeddingBag(5, 4)
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x, indices, *, mode):
        if x.shape[0] > 5:
            return Result(-x, None, {})
        y = self.layer(self.convolution(x).tanh())
        self.total.add_(y.sum((0, 1)))
        y = F.scaled_dot_product_attention(y[None], y[None], x[None], is_causal=True)[0].cumsum(-1)
        y = torch.cond(x.sum() > 0, torch.sin, torch.cos, (torch.cat([F.pad(y, (1, 0)), x], -1).sort(-1).values,))
        _, y = torch.while_loop(lambda i, _: i < 2, lambda i, y: (i + 1, y * 0.5), (indices.new_zeros(()), y))
        sparse = self.bags(indices, indices.new_tensor([0, 2])), (indices > 1).nonzero()
        others = {"view": y[0], "rows": x.shape[0], "total": self.total, "fft": torch.fft.rfft(x, norm=mode).abs()}
        return Result(y, sparse, others)


def test_version_1_opens(target):
    tensors, model = safetensors.torch.load_file(FILE), Everything()
    model.load_state_dict({name: tensors[name] for name in model.state_dict()})
    loaded = torch_kiln.load(FILE, **target.settings)
    for rows, sign in ((3, 1), (5, -1), (9, 1)):
        arguments = torch.rand(rows, 2, 4) * sign, torch.tensor([4, 0, 2, 1])
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            assert_same(tuple(loaded(*target.place(arguments), mode="ortho")), tuple(model(*arguments, mode="ortho")))

    networks = [json.loads(each.numpy().tobytes()) for name, each in tensors.items() if name.startswith("kiln/network")]
    assert len({node["op"] for each in networks for node in each["network"]["nodes"]}) == 21
