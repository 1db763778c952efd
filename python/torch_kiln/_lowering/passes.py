"""The passes over a program's graph, by name. The passes over an engine's network are in src/optimize."""

import dataclasses
import difflib
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any

import torch
from torch.fx import GraphModule, Node

from torch_kiln import _core
from torch_kiln._capture.shape_rules import with_true_results
from torch_kiln._errors import InputError
from torch_kiln._graph import graphs
from torch_kiln._graph.mutation import functionalize
from torch_kiln._lowering.aliases import put_in_constants, split_off_views
from torch_kiln._lowering.casts import spell_out_autocast
from torch_kiln._lowering.tidy import remove_unread_draws, tidy, warn_of_training
from torch_kiln._lowering.zero_points import expose_zero_points

if TYPE_CHECKING:
    from torch_kiln._lowering.lower import Lowering

LoweringPass = Callable[[GraphModule, Any], GraphModule]  # It also takes the settings.

USER_PASSES: list[LoweringPass] = []
# It works on all variants of a model at once, after the others, and settings of its own switch it on.
MIX_PRECISION = "mix_precision"


@dataclasses.dataclass
class Pass:
    """One step of a lowering."""

    name: str
    run: Callable[["Lowering"], Any]
    required: bool = True  # Whether the later steps rely on it.


def graph_passes() -> list[Pass]:
    """In the order in which they run."""
    return [
        Pass("tidy", _tidy),
        Pass("split_off_views", _split_off_views),
        Pass("functionalize", _functionalize),
        *map(_users_pass, USER_PASSES),
        Pass("remove_unread_draws", lambda lowering: remove_unread_draws(lowering.program.graph), required=False),
        Pass("expose_zero_points", lambda lowering: expose_zero_points(lowering.program), required=False),
        Pass("decompose", lambda lowering: lowering.simplify(lowering.program.graph)),
        Pass("finish_outputs", _finish_outputs),
    ]


def pass_names() -> dict[str, bool]:
    """Each pass of a compile in order, and whether it is required."""
    own = {each.name: each.required for each in graph_passes()}
    return own | {MIX_PRECISION: False} | dict(_core.pass_names())


def unknown_pass(name: Any) -> str:
    """What to say of a name that no pass has."""
    nearest = difflib.get_close_matches(str(name), pass_names(), n=1, cutoff=0)[0]
    return f"Kiln has no pass named {name!r}; did you mean {nearest!r}?"


def checked_disabled_passes(names: Collection[Any]) -> list[str]:
    """The names in one order, once it is sure that each can be switched off."""
    required = pass_names()
    for name in names:
        if name not in required:
            raise InputError(f"in disabled_passes: {unknown_pass(name)}")
        if required[name]:
            optional = ", ".join(each for each in required if not required[each])
            raise InputError(
                f"the pass {name} cannot be disabled, since later stages rely on it. These can: {optional}"
            )
    return sorted(set(names))


def _tidy(lowering: "Lowering") -> None:
    program = lowering.program
    tidy(program.graph, program.mode)
    spell_out_autocast(program.graph)
    program.graph = with_true_results(program.graph, program.mode)
    warn_of_training(program.graph)


def _split_off_views(lowering: "Lowering") -> None:
    lowering.views = split_off_views(lowering.program)


def _functionalize(lowering: "Lowering") -> None:
    program = lowering.program
    program.graph, written = functionalize(program.graph, program.mode)
    program.updated += [node.meta[graphs.SOURCE] for node in written]


def name_of_pass(function: LoweringPass) -> str:
    """A user's pass goes by its function's name."""
    return getattr(function, "__name__", type(function).__name__)


def _users_pass(function: LoweringPass) -> Pass:
    name = name_of_pass(function)

    def run(lowering: "Lowering") -> None:
        """Traces the result again, so that the pass need not give its new nodes fake values."""
        program = lowering.program
        module = function(graphs.to_module(program.graph), lowering.settings)
        if not isinstance(module, GraphModule):
            raise InputError(f"the lowering pass {name} must return a GraphModule, and returned {module!r}")
        changed = graphs.from_module(module, program.mode)
        program.graph = graphs.retrace(graphs.replaying(changed), changed, program.mode)

    return Pass(name, run, required=False)


def _finish_outputs(lowering: "Lowering") -> None:
    """Lowering may leave an input, or one node twice, where the model gave tensors of their own."""
    graph = lowering.program.graph
    fresh: list[Any] = []
    for value in graphs.outputs(graph):
        shared = isinstance(value, Node) and (value.op == "placeholder" or value in fresh)
        if shared and isinstance(graphs.value_of(value), torch.Tensor):
            fresh.append(graphs.insert_call(graph.output_node(), torch.ops.aten.clone.default, value, like=value))
        else:
            fresh.append(value)
    graphs.set_outputs(graph, fresh)
    put_in_constants(lowering.views, graph)
