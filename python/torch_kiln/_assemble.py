"""Builds a program's engines, and joins them with its PyTorch stages into the runner that a call goes through."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node

from torch_kiln import _core
from torch_kiln import _graphs as graphs
from torch_kiln._aliases import RESULT
from torch_kiln._errors import InputError
from torch_kiln._fallback import extract, runnable
from torch_kiln._graphs import SOURCE, value_of
from torch_kiln._lower import Lowering
from torch_kiln._serialize import Ref
from torch_kiln._settings import core_device
from torch_kiln._sizes import expression_of
from torch_kiln._stages import Division, Stage
from torch_kiln._trees import argument_tree, constant_leaf, result_tree, slot_leaf


class Assembly:
    """A compiled program. Each value of a call has a numbered slot, and the leaves of the arguments come first."""

    def __init__(self, lowering: Lowering, division: Division, views: Graph, state: dict[str, torch.Tensor]) -> None:
        self.networks: list[_core.Network] = []
        self.engines: list[_core.Engine] = []
        self.state = state  # Shared with the other variants.
        self.witnesses: list[torch.Tensor] = []  # Empty tensors with the device and the types of the engines' outputs.
        self._lowering = lowering
        self._division = division
        self._device = division.placement.device
        self._inputs = lowering.program.inputs()
        self._slots: dict[Hashable, int] = {}
        self._initial: list[Any] = []
        self._steps: list[tuple[Any, list[int]]] = []  # Each with the slots that it reads.
        self._weights = {node.name: source.value for source, node in self._inputs.items()}

        program = lowering.program
        leaves = iter([self._argument_leaf(self._inputs[source]) for source in program.leaves])
        parameters = [
            _core.Parameter(each.name, each.position, argument_tree(each.structure, each.name, leaves))
            for each in program.parameters
        ]
        stages, results, updates = division.stages()
        self._add_guards()
        for stage in stages:
            if isinstance(stage.body, Graph):
                self._add_python(runnable(stage.body, division.placement), stage.inputs, stage.outputs)
            else:
                self._add_engine(stage.body, stage)
        for value, target in updates.items():
            self._add_python(_write, [target, value], [])
        result = self._add_views(views, results)
        kept = [self._slot(key) for key in result if isinstance(key, tuple)]
        tree = result_tree(
            program.result_structure,
            (slot_leaf(self._slot(key)) if isinstance(key, tuple) else constant_leaf(key) for key in result),
        )
        self.runner = _core.Runner(self._initial, parameters, self._steps_with_releases(kept), tree)

    def _slot(self, key: Any) -> int:
        if key not in self._slots:
            self._slots[key] = len(self._initial)
            node = self._division.holders.get(key)
            self._initial.append(self._held(node) if node is not None and node.op == "placeholder" else None)
        return self._slots[key]

    def _held(self, node: Node) -> Any:
        """State is the model's own tensor, unless it has to move. A weight that PyTorch reads is a snapshot."""
        source = node.meta[SOURCE]
        if not isinstance(source.value, torch.Tensor):
            return source.value
        device = self._division.placement.of(source.value.device)
        if source.role == "weight":
            return source.value.detach().to(device, copy=True)
        if source.name not in self.state:
            moves = source.value.device != device
            self.state[source.name] = source.value.detach().to(device) if moves else source.value
        return self.state[source.name]

    def _argument_leaf(self, node: Node) -> Callable[[str], _core.Tree]:
        slot, value = self._slot(self._division.refs[node]), value_of(node)
        return slot_leaf(slot) if isinstance(value, (torch.Tensor, *graphs.SYMBOLIC)) else constant_leaf(value)

    def _add_python(self, function: Callable[..., Any], inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        reads = [self._slot(key) for key in inputs]
        self._steps.append((_core.PythonStep(function, reads, [self._slot(key) for key in outputs]), reads))

    def _add_move(self, key: Any, moved: Any, device: torch.device) -> None:
        self._add_python(functools.partial(_move, device), [key], [moved])

    def _on_device(self, ref: Ref) -> Any:
        """The key of the value as an engine sees it, which is a copy if the model keeps it on another device."""
        return ref if self._division.is_on_device(ref) else ("moved", ref)

    def _add_engine(self, network: _core.Network, stage: Stage) -> None:
        weights = self._weights | self._lowering.weights
        snapshot = [weights[name].detach().resolve_neg().to(self._device) for name in network.weights()]
        engine = network.build(snapshot, self._lowering.options)
        self.networks.append(network)
        self.engines.append(engine)

        for ref in network.inputs():
            if self._on_device(ref) != ref:
                self._add_move(ref, self._on_device(ref), self._device)
        values = {ref: value_of(self._division.holders[ref]) for ref in stage.outputs}
        tensors = [ref for ref in values if isinstance(values[ref], torch.Tensor | torch.SymFloat | float)]
        inputs = [self._slot(self._on_device(ref)) for ref in network.inputs()]
        sizes = [(self._slot(ref), dimension) for ref, dimension in network.size_inputs()]
        outputs = [(self._slot(self._on_device(ref)), self._allocator(values[ref])) for ref in tensors]
        size_outputs = [self._slot(ref) for ref in values if ref not in tensors]
        step = _core.EngineStep(engine, core_device(self._device), inputs, sizes, outputs, size_outputs)
        self._steps.append((step, inputs + [slot for slot, _ in sizes]))
        for ref in tensors:
            if self._on_device(ref) != ref:
                self._add_move(self._on_device(ref), ref, values[ref].device)
        for value, target in stage.updates.items():
            self._slots[value] = self._slot(target)

    def _allocator(self, value: Any) -> Callable[..., torch.Tensor]:
        self.witnesses.append(torch.empty(0, dtype=getattr(value, "dtype", torch.float64), device=self._device))
        return self.witnesses[-1].new_empty_strided

    def _add_guards(self) -> None:
        guards = self._division.other_guards
        if not guards:
            return
        tensors = [node for node in self._inputs.values() if node.meta[SOURCE].role == "argument"]
        tensors = [node for node in tensors if isinstance(value_of(node), torch.Tensor)]
        symbols = [expression_of(size) for node in tensors for size in value_of(node).shape]
        describe = self._lowering.program.sizes.describe

        @functools.lru_cache(maxsize=1024)
        def check(*sizes: int) -> tuple[()]:
            values = {
                symbol: sympy.Integer(size) for symbol, size in zip(symbols, sizes, strict=False) if symbol.is_Symbol
            }
            for guard in guards:
                if guard.xreplace(values) != sympy.true:
                    actual = ", ".join(f"{describe(each)} is {values.get(each)}" for each in guard.free_symbols)
                    raise InputError(f"the model was traced under the guard {describe(guard)}, and {actual}")
            return ()

        refs = [self._division.refs[node] for node in tensors]
        self._add_python(lambda *inputs: check(*(size for each in inputs for size in each.shape)), refs, [])

    def _add_views(self, views: Graph, results: list[Any]) -> list[Any]:
        """Returns the key, or the constant value, of each leaf of the result."""
        keys: dict[Node, Any] = {}
        for node in graphs.placeholders(views):
            source = node.meta.get(SOURCE)
            keys[node] = self._division.refs[self._inputs[source]] if source else results[node.meta[RESULT]]
        leaves = graphs.outputs(views)
        if computed := list(dict.fromkeys(leaf for leaf in leaves if isinstance(leaf, Node) and leaf not in keys)):
            calls = [node for node in views.nodes if node.op == "call_function"]
            graph, inputs = extract(calls, computed, self._division.placement)
            keys |= {node: ("view", node.name) for node in computed}
            self._add_python(
                runnable(graph, self._division.placement), [keys[n] for n in inputs], [keys[n] for n in computed]
            )
        return [keys[leaf] if isinstance(leaf, Node) else leaf for leaf in leaves]

    def _steps_with_releases(self, kept: list[int]) -> list[tuple[Any, list[int]]]:
        """An intermediate tensor is freed after the last step that reads it."""
        read_later = {*kept, *range(len(self._lowering.program.leaves))}
        steps = []
        for step, reads in reversed(self._steps):
            steps.append((step, sorted(set(reads) - read_later)))
            read_later.update(reads)
        return steps[::-1]


def _move(device: torch.device, tensor: torch.Tensor) -> tuple[torch.Tensor]:
    """Dynamo passes a float as a tensor on the CPU. Copying that to a GPU would wait for the GPU."""
    if tensor.is_cpu and tensor.dim() == 0:
        return (torch.full((), tensor.item(), dtype=tensor.dtype, device=device),)
    return (tensor.detach().to(device),)


@torch.no_grad()
def _write(target: torch.Tensor, value: torch.Tensor) -> tuple[()]:
    target.copy_(value)
    return ()
