"""Layers whose shapes PyTorch's own tracing gets wrong, or ties to the example."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import torch_kiln

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Classifier(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer, self.head = layer, nn.LazyLinear(2)

    def forward(self, x):
        outputs, state = self.layer(x)
        return outputs, state, self.head((state[0] if isinstance(state, tuple) else state)[-1])


def classifier(layer):
    model = Classifier(layer).eval()
    model(torch.randn(2, 2, 3))
    return model


def check_range(target, model, *shapes):
    """The first shape is the usual one."""
    low, high = ([limit(sizes) for sizes in zip(*shapes, strict=True)] for limit in (min, max))
    ranges = torch_kiln.Input(min_shape=low, opt_shape=shapes[0], max_shape=high)
    runs = [(torch.randn(shape),) for shape in shapes]
    compiled = torch_kiln.compile(model, inputs=[ranges], require_full_compilation=True, **target.settings)
    target.compare(compiled, model, runs)


LAYERS = {
    "lstm": lambda: nn.LSTM(3, 4, 2, batch_first=True, bidirectional=True),
    "projected": lambda: nn.LSTM(3, 6, bias=False, proj_size=2),
    "gru": lambda: nn.GRU(3, 4, 2, bidirectional=True),
    "rnn": lambda: nn.RNN(3, 4, batch_first=True, nonlinearity="relu"),
}


@pytest.mark.parametrize("name", LAYERS)
def test_recurrent_layers_of_any_length(target, name):
    check_range(target, classifier(LAYERS[name]()), (4, 5, 3), (1, 1, 3), (7, 2, 3))


@pytest.mark.parametrize("length", [3, 70])
def test_an_exported_lstm_has_states_of_rank_three(target, length):
    runs = [(torch.randn(length, batch, 3),) for batch in (2, 5)]
    target.check(classifier(nn.LSTM(3, 4)), *runs, dynamic_shapes=({1: Dim.DYNAMIC},))


def test_an_lstm_cell_gives_both_states_in_one_kernel(target):
    class Cells(nn.Module):
        def __init__(self, count):
            super().__init__()
            self.cells = nn.ModuleList(nn.LSTMCell(8, 8) for _ in range(count))

        def forward(self, x):
            state = x, x
            for cell in self.cells:
                state = cell(x, state)
            return state[0] + state[1]

    def steps(count):
        return len(target.check(Cells(count), (torch.randn(3, 8),))._engines[0].step_names())

    assert steps(4) - steps(3) <= 2


def test_pooling_at_odd_and_even_sizes(target):
    layers = (nn.MaxPool2d(3, 2, 1), nn.AvgPool2d(2, ceil_mode=True), nn.AvgPool2d(2, 3, 1, ceil_mode=True))
    model = nn.Sequential(*layers, nn.Flatten(2), nn.MaxPool1d(2))
    check_range(target, model, (1, 2, 30, 41), *((1, 2, size, 60 - size) for size in range(20, 34)))


def test_a_dynamic_window_with_same_padding(target):
    def convolved(x, weight):
        return nn.functional.conv1d(x, weight, padding="same", dilation=2)

    runs = [(torch.randn(2, 2, length), torch.randn(3, 2, window)) for length, window in ((9, 4), (14, 3))]
    target.check(convolved, *runs, dynamic_shapes=({2: Dim.DYNAMIC}, {2: Dim.DYNAMIC}))
