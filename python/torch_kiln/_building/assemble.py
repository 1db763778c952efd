"""Describes the lowered variants of a model as one `Model`."""

from collections.abc import Hashable, Sequence
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node

from torch_kiln import _core
from torch_kiln._building.copies import copying_network
from torch_kiln._building.fallback import adapt, extract
from torch_kiln._building.stages import Division, Stage
from torch_kiln._graph import graphs
from torch_kiln._graph.graphs import SOURCE, value_of
from torch_kiln._graph.places import place_of
from torch_kiln._graph.sizes import expression_of
from torch_kiln._lowering.aliases import RESULT
from torch_kiln._lowering.lower import Lowering
from torch_kiln._lowering.serialize import Ref
from torch_kiln._running import model as data
from torch_kiln._running.code import code_of
from torch_kiln._running.link import Linked
from torch_kiln._running.ports import merged, number_type, port_of
from torch_kiln._running.weights import Inventory, snapshot


class Assembly:
    """What the variants share."""

    def __init__(self) -> None:
        self.inventory = Inventory()
        self.state: dict[str, torch.Tensor] = {}
        self.networks: list[_core.Network] = []
        self.recipes: list[_core.Recipe] = []
        self.engine_weights: list[list[str]] = []
        self._writers: list[_VariantWriter] = []

    def add(self, lowering: Lowering, division: Division) -> None:
        """Adds a variant."""
        self._writers.append(_VariantWriter(self, lowering, division))

    def link(self, choice: dict[str, Any]) -> Linked:
        """Builds the engines."""
        variants = [writer.variant for writer in self._writers]
        used = {*(name for names in self.engine_weights for name in names), *(h.name for v in variants for h in v.held)}
        originals = {name: each for name, each in self.inventory.originals.items() if name in used - self.state.keys()}
        model = data.Model(
            device=self._writers[0].device,
            variants=variants,
            choice=choice,
            inputs=merged([writer.inputs for writer in self._writers]),
            outputs=merged([writer.outputs for writer in self._writers]),
            recipes=self.recipes,
            engine_weights=self.engine_weights,
            weights=snapshot(originals),
            state=self.state,
            names=self.inventory.names(used),
            parameters=self.inventory.parameters(),
        )
        linked = Linked(model, originals)
        linked.networks = self.networks
        return linked


class _VariantWriter:
    """Gives each value of a call a numbered slot. The leaves of the arguments come first."""

    def __init__(self, assembly: Assembly, lowering: Lowering, division: Division) -> None:
        program = lowering.program
        self.device = division.placement.device
        self._assembly = assembly
        self._lowering = lowering
        self._division = division
        self._inputs = program.inputs()
        self._slots: dict[Hashable, int] = {}
        self._names = {
            node.name: assembly.inventory.add(source.name, source.value)
            for source, node in self._inputs.items()
            if isinstance(source.value, torch.Tensor)
        }
        self._notes = {
            node.name: f"{graphs.operator_name(node.target)}: {reason} ({place_of(node)})"
            for node, reason in zip(division.nodes, division.partition.reasons, strict=True)
            if reason
        }
        arguments = [
            data.Argument(each.name, each.position, each.structure, each.by_name) for each in program.parameters
        ]
        self.variant = variant = data.Variant(0, [], [], arguments, [], [], program.result_structure, [], None, None)

        self.inputs = []
        for node in (self._inputs[source] for source in program.leaves):
            slot, value = data.Slot(self._slot(division.refs[node])), value_of(node)
            is_constant = not isinstance(value, (torch.Tensor, *graphs.SYMBOLIC))
            variant.argument_leaves.append(value if is_constant else slot)
            self.inputs.append(port_of(node.name, value, program.sizes, is_constant=is_constant))
        stages, results, updates = division.stages()
        self._add_guards()
        for stage in stages:
            if isinstance(stage.body, Graph):
                kind = data.ResultStep if stage.gives_numbers else data.FallbackStep
                self._add_code(kind, stage.body, stage.inputs, stage.outputs)
            else:
                self._add_engine(stage.body, stage)
        for value, target in updates.items():
            variant.steps.append(data.WriteStep(self._slots_of([target, value]), []))
        self._add_results(lowering.views, results)

    def _slot(self, key: Any) -> int:
        if key not in self._slots:
            self._slots[key] = self.variant.slots
            self.variant.slots += 1
            node = self._division.holders.get(key)
            if node is not None and node.op == "placeholder":
                self._hold(self._slots[key], node)
        return self._slots[key]

    def _slots_of(self, keys: Sequence[Any]) -> list[int]:
        return [self._slot(key) for key in keys]

    def _hold(self, slot: int, node: Node) -> None:
        """State is the model's own tensor, unless it has to move."""
        source = node.meta[SOURCE]
        if not isinstance(source.value, torch.Tensor):
            self.variant.constants += [] if source.value is None else [[slot, source.value]]
            return
        name, device = self._names[node.name], self._division.placement.of(source.value.device)
        self.variant.held.append(data.Held(slot, name, device))
        if source.role != "weight" and name not in self._assembly.state:
            moves = source.value.device != device
            self._assembly.state[name] = source.value.detach().to(device) if moves else source.value

    def _add_code(self, kind: type[data.FallbackStep], graph: Graph, inputs: list[Any], outputs: list[Any]) -> None:
        calls = (node for node in graph.nodes if node.op == "call_function" and not graphs.is_item(node))
        names = list(dict.fromkeys(graphs.operator_name(node.target) for node in calls))
        operators = [name for name in names if not name.startswith(("python.", "aten.sym_"))] or names
        notes = [
            self._notes[node.name] for node in graph.nodes if node.name in self._notes and node.op != "placeholder"
        ]
        adapt(graph, self._division.placement)
        self.variant.steps.append(
            kind(self._slots_of(inputs), self._slots_of(outputs), code_of(graph), operators, notes)
        )

    def _add_move(self, key: Any, moved: Any, device: torch.device) -> None:
        self.variant.steps.append(data.MoveStep([self._slot(key)], [self._slot(moved)], device))

    def _on_device(self, ref: Ref) -> Any:
        """The key of the value as an engine sees it, which is a copy if the model keeps it on another device."""
        return ref if self._division.is_on_device(ref) else ("moved", ref)

    def _add_recipe(self, network: _core.Network) -> int:
        assembly, added = self._assembly, self._lowering.weights
        assembly.engine_weights.append(
            [
                assembly.inventory.add(name, added[name]) if name in added else self._names[name]
                for name in network.weights()
            ]
        )
        assembly.recipes.append(network.recipe(self._lowering.options))
        return len(assembly.recipes) - 1

    def _add_engine(self, network: _core.Network, stage: Stage) -> None:
        self._assembly.networks.append(network)
        self._lowering.dump_passes_of(network)
        for ref in network.inputs():
            if self._on_device(ref) != ref:
                self._add_move(ref, self._on_device(ref), self.device)
        values = {ref: value_of(self._division.holders[ref]) for ref in stage.outputs}
        tensors = [ref for ref in values if isinstance(values[ref], torch.Tensor | torch.SymFloat | float)]
        step = data.EngineStep(
            inputs=[self._slot(self._on_device(ref)) for ref in network.inputs()],
            outputs=[self._slot(self._on_device(ref)) for ref in tensors],
            engine=self._add_recipe(network),
            size_inputs=[[self._slot(ref), dimension] for ref, dimension in network.size_inputs()],
            size_outputs=[self._slot(ref) for ref in values if ref not in tensors],
        )
        self.variant.steps.append(step)
        for ref in tensors:
            if self._on_device(ref) != ref:
                self._add_move(self._on_device(ref), ref, values[ref].device)
        for value, target in stage.updates.items():
            self._slots[value] = self._slot(target)

    def _add_guards(self) -> None:
        if not self._division.other_guards:
            return
        tensors = [node for node in self._inputs.values() if node.meta[SOURCE].role == "argument"]
        tensors = [node for node in tensors if isinstance(value_of(node), torch.Tensor)]
        names = self._lowering.program.sizes.names
        renamed = {each: sympy.Symbol(name, integer=True) for each, name in names.items() if each.is_Symbol}
        sizes = [expression_of(size).xreplace(renamed) for node in tensors for size in value_of(node).shape]
        guards = [guard.xreplace(renamed) for guard in self._division.other_guards]
        inputs = self._slots_of([self._division.refs[node] for node in tensors])
        self.variant.steps.append(data.GuardStep(inputs, [], sizes, guards))

    def _add_results(self, views: Graph, results: list[Any]) -> None:
        """`results` has the key, or the constant value, of each of the program's outputs."""
        keys: dict[Node, Any] = {}
        for node in graphs.placeholders(views):
            source = node.meta.get(SOURCE)
            keys[node] = self._division.refs[self._inputs[source]] if source else results[node.meta[RESULT]]
        leaves, sizes = graphs.outputs(views), self._lowering.program.sizes
        # Dynamo's graphs are never saved, and may have sizes that nothing names.
        is_whole_model = self._lowering.program.guards is not None
        values = [value_of(leaf) if isinstance(leaf, Node) else leaf for leaf in leaves] if is_whole_model else []
        self.outputs = [port_of(f"output_{i}", value, sizes) for i, value in enumerate(values)]
        if computed := list(dict.fromkeys(leaf for leaf in leaves if isinstance(leaf, Node) and leaf not in keys)):
            calls = [node for node in views.nodes if node.op == "call_function"]
            graph, inputs = extract(calls, computed, self._division.placement)
            keys |= {node: ("view", node.name) for node in computed}
            self._add_code(data.ResultStep, graph, [keys[n] for n in inputs], [keys[n] for n in computed])
        found = [keys[leaf] if isinstance(leaf, Node) else leaf for leaf in leaves]
        self.variant.result_leaves = [data.Slot(self._slot(key)) if isinstance(key, tuple) else key for key in found]
        if is_whole_model and all(isinstance(step, data.EngineStep | data.ResultStep) for step in self.variant.steps):
            self._add_copies(leaves, keys)

    def _add_copies(self, leaves: list[Any], keys: dict[Node, Any]) -> None:
        """An engine's new tensor is a result as it is, once."""
        variant, refs = self.variant, self._division.refs
        unclaimed = {slot for step in variant.steps if isinstance(step, data.EngineStep) for slot in step.outputs}
        results, copied = [], {}
        for leaf, found in zip(leaves, variant.result_leaves, strict=True):
            if isinstance(found, data.Slot) and found.index in unclaimed:
                unclaimed.remove(found.index)
                results.append(found.index)
            elif isinstance(found, data.Slot) or number_type(found):
                results.append(self._slot(("copy", len(results))))
                copied[results[-1]] = leaf if isinstance(found, data.Slot) else found
        outputs = graphs.outputs(self._lowering.program.graph)

        def source_of(node: Node) -> Any:
            """Where the program has what the views start from."""
            return outputs[node.meta[RESULT]] if RESULT in node.meta and node in keys else node

        if copied:
            made = copying_network(
                self._lowering, list(copied.values()), source_of, lambda n: n in refs or n.op == "placeholder"
            )
            if made is None:
                return
            network, given = made
            slots = [self._slot(refs[node] if node in refs else keys[node]) for node in given]
            sizes = [[slots[ref[0]], dimension] for ref, dimension in network.size_inputs()]
            inputs = [slots[ref[0]] for ref in network.inputs()]
            variant.copy_step = data.EngineStep(inputs, list(copied), self._add_recipe(network), sizes, [])
        variant.native_results = results
