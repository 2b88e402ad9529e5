"""A library's model as a plain graph of torch's operators, exported once for a machine.

A worker that finds one in the cache imports neither the library nor torch's exporter, which take seconds.
"""

import contextlib
import functools
import importlib
import io
import logging
import operator
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Node

from shardrun.models.torch import cache, rewrites
from shardrun.models.torch.network import require_same
from shardrun.models.vision.fast_paths import optional

aten = torch.ops.aten

LARGEST = cache.ROOM * 2 // 3
"""The most bytes of weights that are exported. A larger model runs as its library made it."""

Exported = dict[str, Any]
"""A graph, written as plain values that the cache can hold."""
Bounds = Sequence[tuple[int, int | None]]
"""The least and the greatest length of each leading axis, which all of a model's inputs share."""


def export(model: nn.Module, examples: Sequence[tuple[Tensor, ...]], bounds: Bounds) -> Exported | None:
    """Trace the first example, and check the graph on all. Return None if it cannot stand in for the model.

    The model takes tensors, and returns one. Exporting fails if its code branches on a value or a free length.
    """
    if sum(each.nbytes for each in model.parameters()) > LARGEST:
        return None
    with optional("an exported graph"), torch.no_grad(), _quiet():
        free = {at: torch.export.Dim(f"axis{at}", min=least, max=most) for at, (least, most) in enumerate(bounds)}
        shapes: Any = torch.export.ShapesCollection()  # type: ignore[no-untyped-call]
        for tensor in examples[0]:
            shapes[tensor] = free
        module: Any = torch.export.export(model, examples[0], dynamic_shapes=shapes, strict=False).module()
        rewrites.fold_batch_norms(module)
        rewrites.allow_any_layout(module)
        exported = _encode(module) | {"bounds": list(bounds), "example": examples[-1]}
        exported["answer"] = model(*examples[-1]).clone()
        graph = _decode(exported, "cpu")
        for each in examples:
            require_same(graph(*each), model(*each), _tolerance(exported, "cpu"))
        return exported
    return None


def load(exported: Exported | None, device: str, original: Callable[[], nn.Module], tuned: bool) -> "Program | None":
    """Put a graph on the device, or return None if its answer differs there. `original` loads the library's model."""
    if exported is None:
        return None
    with optional("the exported graph"), torch.no_grad():
        graph = _decode(exported, device)
        if tuned:
            rewrites.use_tuned_layers(graph, on_gpu=device != "cpu")
        answer = graph(*(each.to(device) for each in exported["example"]))
        require_same(answer, exported["answer"], _tolerance(exported, device))
        return Program(graph, exported, original)
    return None


class Program(nn.Module):
    """Runs the graph on inputs of the shapes that it was exported for, and the original model on any others."""

    def __init__(self, graph: GraphModule, exported: Exported, original: Callable[[], nn.Module]) -> None:
        super().__init__()
        self.graph = graph
        fixed = exported["example"][0].shape[len(exported["bounds"]) :]
        self._bounds = [*exported["bounds"], *((length, length) for length in fixed)]
        self._original = functools.cache(original)

    def forward(self, *inputs: Tensor) -> Any:
        shape = inputs[0].shape
        pairs = zip(shape, self._bounds, strict=False)
        fits = len(shape) == len(self._bounds) and all(least <= n <= (most or n) for n, (least, most) in pairs)
        return (self.graph if fits else self._original())(*inputs)


@contextlib.contextmanager
def _quiet() -> Any:
    """Silence torch, which prints a partial graph and logs a traceback when an export fails."""
    loggers = [logging.getLogger(name) for name in logging.root.manager.loggerDict if name.startswith("torch")]
    handlers = {handler: handler.level for logger in loggers for handler in logger.handlers}
    with contextlib.ExitStack() as stack, warnings.catch_warnings(action="ignore"):
        stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
        for handler, level in handlers.items():
            handler.setLevel(logging.CRITICAL)
            stack.callback(handler.setLevel, level)
        yield


def _tolerance(exported: Exported, device: str) -> float:
    in_float32 = 1e-3 if device == "cpu" else 1e-2  # recent GPUs convolve in TF32
    return in_float32 if exported["answer"].dtype == torch.float32 else 0.1


def _encode(module: GraphModule) -> Exported:
    for node in reversed(module.graph.nodes):
        if node.target == aten.dropout.default and not node.args[2]:
            node.replace_all_uses_with(node.args[0])
        is_a_check = node.op == "call_module" or node.target == aten._assert_tensor_metadata.default
        if not node.users and (is_a_check or not node.is_impure()):  # `Program` checks the shapes itself
            module.graph.erase_node(node)

    def plain(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [plain(each) for each in value]
        if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
            return {"torch": str(value).removeprefix("torch.")}
        if isinstance(value, torch.device):
            return {"device": ""}
        return {"node": value.name} if isinstance(value, Node) else value

    nodes, tensors = [], {}
    for node in module.graph.nodes:
        target = node.target
        if node.op == "get_attr":
            tensors[target] = operator.attrgetter(target)(module).detach()
        elif node.op == "call_function":
            is_an_operator = isinstance(target, torch._ops.OpOverload)
            target = ("torch", f"ops.{target}") if is_an_operator else (target.__module__, target.__name__)
        keywords = {name: plain(value) for name, value in node.kwargs.items()}
        nodes.append((node.name, node.op, target, plain(node.args), keywords, rewrites.form(node)))
    return {"nodes": nodes, "tensors": tensors}


def _decode(exported: Exported, device: str) -> GraphModule:
    graph, nodes = Graph(), dict[str, Node]()

    def real(value: Any) -> Any:
        match value:
            case list():
                return [real(each) for each in value]
            case {"torch": name}:
                return getattr(torch, name)
            case {"device": _}:
                return torch.device(device)
            case {"node": name}:
                return nodes[name]
        return value

    for name, op, target, arguments, keywords, form in exported["nodes"]:
        if op == "call_function":
            target = operator.attrgetter(target[1])(importlib.import_module(target[0]))
        given = tuple(real(arguments[0] if op == "output" else arguments))
        nodes[name] = graph.create_node(op, target, given, {key: real(value) for key, value in keywords.items()}, name)
        nodes[name].meta["form"] = form
    tensors = {name: nn.Parameter(tensor.to(device), False) for name, tensor in exported["tensors"].items()}
    return GraphModule(tensors, graph)
