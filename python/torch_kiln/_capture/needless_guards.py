"""On CUDA, causal attention compares its two lengths to choose one of PyTorch's kernels, which all agree.

Once that guard is there, a branch of the model's on the same condition leaves none of its own. So it is dropped only
where the model's source shows that there was no such branch.
"""

import ast
import linecache
from collections.abc import Collection
from pathlib import Path
from typing import Any

import sympy
import torch
from torch.fx import Graph

from torch_kiln._graph.graphs import value_of
from torch_kiln._graph.places import frames_of
from torch_kiln._graph.sizes import expression_of

_DECISIONS = (ast.Compare, ast.If, ast.IfExp, ast.While, ast.BoolOp, ast.Not, ast.Match, ast.Assert, ast.Try)
_PYTORCH = (torch, torch.Tensor, torch.nn.functional)


def needless_guards(graph: Graph, guards: Collection[Any]) -> set[Any]:
    """Those of the guards that only chose a kernel."""
    calls = graph.find_nodes(op="call_function", target=torch.ops.aten.scaled_dot_product_attention.default)
    pairs = [[expression_of(value_of(tensor).shape[-2]) for tensor in node.args[:2]] for node in calls]
    found = {sympy.Ne(*order) for pair in pairs for order in (pair, pair[::-1])}.intersection(guards)
    return found if found and decides_nothing(graph) else set()


def decides_nothing(graph: Graph) -> bool:
    """Whether the model's functions hold no condition, and call nothing but PyTorch and each other."""
    frames = {frame for node in graph.nodes for frame in frames_of(node)}
    own = {frame for frame in frames if not Path(frame[0]).is_relative_to(Path(torch.__file__).parent)}
    trees = {file: _parsed(file) for file in {file for file, _ in own}}
    functions = [_function_around(trees[file], line) for file, line in own]
    if not functions or None in functions:
        return False
    parts = [part for function in functions if function for part in ast.walk(function)]
    modules = (path for node in graph.nodes for path, _ in (node.meta.get("nn_module_stack") or {}).values())
    traced = {name for path in modules for name in path.split(".")} | {getattr(each, "name", "") for each in functions}
    aliases = {ast.unparse(part.targets[0]): part.value for part in parts if isinstance(part, ast.Assign)}

    def is_visible(callee: ast.expr) -> bool:
        callee = aliases.get(ast.unparse(callee), callee)
        name = callee.attr if isinstance(callee, ast.Attribute) else ast.unparse(callee)
        return name in traced or (isinstance(callee, ast.Attribute) and any(hasattr(each, name) for each in _PYTORCH))

    return not any(
        isinstance(part, _DECISIONS)
        or (isinstance(part, ast.comprehension) and part.ifs)
        or (isinstance(part, ast.Call) and not is_visible(part.func))
        for part in parts
    )


def _parsed(file: str) -> ast.AST:
    try:
        return ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:
        return ast.parse("")


def _function_around(tree: ast.AST, line: int) -> ast.FunctionDef | None:
    """The innermost."""
    functions = (part for part in ast.walk(tree) if isinstance(part, ast.FunctionDef))
    around = [function for function in functions if function.lineno <= line <= (function.end_lineno or 0)]
    return max(around, key=lambda function: function.lineno, default=None)
