"""Changes to an exported graph that make it quicker. Whoever makes them checks that its answers are the same."""

import operator
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule, Node

from shardrun.models.torch.fused import FusedConvolution, show_overflows
from shardrun.models.torch.layers import ACTIVATIONS, Attention, Convolution, Layer, Linear

aten = torch.ops.aten
_ADDITIONS = (aten.add.Tensor, aten.add_.Tensor)


def fold_batch_norms(module: GraphModule) -> None:
    """Fold each batch norm into the convolution before it."""
    for norm in module.graph.find_nodes(op="call_function", target=aten.batch_norm.default):
        convolution: Any = norm.args[0]
        if convolution.target != aten.conv2d.default or len(convolution.users) > 1:
            continue
        image, weight, bias = (*convolution.args, None)[:3]
        scale, shift, mean, variance, training, _, epsilon = norm.args[1:8]
        if training or not (values := _constants(module, weight, bias, mean, variance, scale, shift)):
            continue
        fused = nn.utils.fuse_conv_bn_weights(*values[:4], epsilon, *values[4:])  # type: ignore[call-arg]
        module.add_module(name := f"{convolution.name}_folded", folded := nn.Module())
        folded.weight, folded.bias = fused
        with module.graph.inserting_before(convolution):
            parameters = map(module.graph.get_attr, (f"{name}.weight", f"{name}.bias"))
            convolution.args = (image, *parameters, *convolution.args[3:])
        norm.replace_all_uses_with(convolution)
        module.graph.erase_node(norm)
    module.recompile()


def allow_any_layout(module: GraphModule) -> None:
    """Make each view a reshape, since exporting drops any `.contiguous()` that its own example did not need."""
    for node in module.graph.nodes:
        if node.target == aten.view.default:
            node.target = aten.reshape.default
    module.recompile()


def use_tuned_layers(module: GraphModule, on_gpu: bool = False) -> None:
    """Make a `Layer` of each attention, convolution or linear operator, with the steps that follow it.

    On a GPU, only convolutions have a quicker method than torch's own.
    """
    allow_any_layout(module)
    calls, others = [], () if on_gpu else (aten.linear.default, aten.scaled_dot_product_attention.default)
    for node in list(module.graph.nodes):
        if node.target not in (aten.conv2d.default, *others):
            continue
        given = arguments(node)
        chain = [node]
        layer: Layer | None = None
        if node.target == aten.scaled_dot_product_attention.default:
            if not (given["dropout_p"] or given["is_causal"] or given["enable_gqa"]):
                layer, inputs = Attention(given["scale"]), list(given.values())[:4]
        elif weights := _constants(module, given.pop("weight"), given.pop("bias")):
            inputs = [given.pop("input")]
            if node.target == aten.conv2d.default and (residual := _residual(node)):
                chain.append(next(iter(node.users)))
                inputs.append(residual)
            if activation := _activation(chain[-1]):
                chain.append(next(iter(chain[-1].users)))
            if not on_gpu:
                layer = (Convolution if given else Linear)(weights[0], weights[1], activation, **given)
            elif FusedConvolution.suits(activation, given):
                layer = FusedConvolution(weights[0], weights[1], activation, **given)
        if layer is not None:
            module.add_module(name := f"{node.name}_tuned", layer)
            with module.graph.inserting_before(chain[-1]):
                calls.append(call := module.graph.call_module(name, tuple(inputs)))
            call.meta = chain[-1].meta
            chain[-1].replace_all_uses_with(call)
            for each in reversed(chain):
                module.graph.erase_node(each)
    if on_gpu and calls:
        show_overflows(module, calls)
    for node in module.graph.find_nodes(op="get_attr"):
        if not node.users:  # each would be looked up in every call
            module.graph.erase_node(node)
    module.recompile()


def form(node: Node) -> str:
    """Describe the shape and the type of a node's value."""
    value = node.meta.get("val")
    return f"{value.shape} {value.dtype}" if isinstance(value, torch.Tensor) else str(node.meta.get("form"))


def arguments(node: Any) -> dict[str, Any]:
    """Return the arguments of an operator's call by name, with the defaults filled in."""
    named = {each.name: each.default_value for each in node.target._schema.arguments}
    return named | dict(zip(named, node.args, strict=False)) | dict(node.kwargs)


def _constants(module: GraphModule, *nodes: Any) -> list[Any]:
    """Return the values of these nodes, or nothing if any of them is computed."""
    if any(node is not None and node.op != "get_attr" for node in nodes):
        return []
    return [node and operator.attrgetter(node.target)(module) for node in nodes]


def _residual(node: Node) -> Node | None:
    """Return the node that is added to this one, if that addition is its only use."""
    user, *others = list(node.users) or [node]
    if others or user.target not in _ADDITIONS or user.kwargs or len(user.all_input_nodes) != 2:
        return None
    (residual,) = (each for each in user.all_input_nodes if each is not node)
    is_changed_in_place = user.target == aten.add_.Tensor and user.args[0] is residual
    return residual if form(residual) == form(node) and not is_changed_in_place else None


def _activation(node: Node) -> str | None:
    user, *others = list(node.users) or [node]
    name = str(user.target).removeprefix("aten.").removesuffix(".default").removesuffix("_")
    return name if name in ACTIVATIONS and not (others or user.kwargs or user is node) else None
