"""`FILE.pt2` (torch.export) and `FILE.pt` (TorchScript): files that hold a model's code as well as its weights."""

import copy
import logging
import re
import warnings
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils import _pytree as pytree

from shardrun.errors import UsageError
from shardrun.models import faults
from shardrun.models.base import BuiltIn, Placement
from shardrun.models.network import Port
from shardrun.models.options import Options
from shardrun.models.torch import rewrites, tuning
from shardrun.models.torch.network import TORCH_OPTIONS, TorchNetwork, named_tensors, require_same
from shardrun.models.torch.precision import allow_other_dtypes, read_precision
from shardrun.models.torch.runtime import prepare_torch, require_cudnn
from shardrun.models.vision import assemble
from shardrun.models.vision.fast_paths import Trial, optional

_NO_LIMIT = 2**31
_SAVED_GPU = re.compile(rb'"type": "cuda", "index": (\d*)')


def build(path: str, task: str | None, options: dict[str, Any], placement: Placement) -> BuiltIn:
    checked = assemble.read_options(path, task, options, (*assemble.FILE_OPTIONS, *TORCH_OPTIONS))
    load = _loader(path)
    prepare_torch(placement)
    network = load(path, placement.device, checked)
    require_cudnn(network.module, placement.device)
    return assemble.assemble(network, task, checked, placement, partial(_tune, network))


def _loader(path: str) -> Callable[[str, str, Options], TorchNetwork]:
    """Tell the kind of file from the names in its archive, so that nothing is ever unpickled."""
    if not Path(path).is_file():
        raise UsageError(f"There is no model file {path}.")
    try:
        with zipfile.ZipFile(path) as archive:
            names = {name.split("/", 1)[-1] for name in archive.namelist()}
    except zipfile.BadZipFile:
        with open(path, "rb") as file:
            names = {"data.pkl"} if file.read(1) == b"\x80" else set()  # torch.save wrote bare pickles until 1.6.
    if names & {"archive_format", "serialized_exported_program.json"}:
        return _exported
    if "constants.pkl" in names:
        return _scripted
    if "data.pkl" in names:
        raise UsageError(
            f"{path} was written by torch.save, so it is a state dict or a pickled module, without the model's code.\n"
            f"Use --model timm:NAME -o checkpoint={path}, save the model with torch.export.save, or write a handler."
        )
    raise UsageError(f"{path} is cut off, or is not from torch.export.save or torch.jit.save. Copy or save it again.")


def _tune(network: TorchNetwork, trial: Trial | None) -> None:
    """Unknown code may depend on its input's memory format, so a faster copy is kept only if its outputs match."""
    if trial is not None:
        with optional("a faster copy of the model"), torch.no_grad():
            pixels = network.encode(network.upload_images(network.pad_batch(trial.examples(1))), trial.images.encoding)
            faster = _faster(network)
            tolerance = 1e-3 if network.device == "cpu" else 1e-2  # recent GPUs convolve in TF32
            require_same(faster(pixels.clone(memory_format=torch.channels_last)), network.module(pixels), tolerance)
            network.module, network.channels_last = faster, True
    tuning.tune(network, trial)


def _faster(network: TorchNetwork) -> torch.nn.Module:
    with warnings.catch_warnings(action="ignore"):
        faster = copy.deepcopy(network.module)
        if isinstance(faster, torch.fx.GraphModule):
            rewrites.fold_batch_norms(faster)
            if network.device == "cpu" and not network.is_compiled:
                rewrites.use_tuned_layers(faster)
        faster.to(memory_format=torch.channels_last)
        freezes = isinstance(faster, torch.jit.ScriptModule) and not network.is_mixed  # frozen weights cannot be cast
        return torch.jit.freeze(faster) if freezes else faster


def _scripted(path: str, device: str, options: Options) -> TorchNetwork:
    if options.flag("compile", False):
        raise UsageError(f"{path} is TorchScript, which -o compile cannot compile. Leave it out, or export a .pt2.")
    # Not module.to(): that leaves behind the constants of a traced or frozen model.
    module = _load(path, lambda: torch.jit.load(path, map_location=device))  # type: ignore[no-untyped-call]
    _move_devices(module, device)  # first, since torch keeps the graphs as they are when it first inlines them
    if not hasattr(module, "forward"):
        raise UsageError(f"{path} has no forward method. Run it from a Python handler.")
    arguments = [argument for argument in module.forward.schema.arguments[1:] if not argument.has_default_value()]
    _require_tensors(path, [str(argument.type) == "Tensor" for argument in arguments])
    _require_eval_trace(path, module)
    if hasattr(module, "training"):  # Freezing removes it.
        module.eval()
    return TorchNetwork(path, module, device, options, [Port(argument.name) for argument in arguments])


def _move_devices(module: Any, device: str) -> None:
    """Replace the devices that tracing wrote in as constants, as it does for `torch.arange(n, device=x.device)`."""
    for part in module.modules():
        for method in part._c._method_names():
            graph = part._c._get_method(method).graph  # Keep a reference: its nodes do not keep it alive.
            for node in graph.findAllNodes("prim::Constant"):
                if node.hasAttribute("value") and node.output().type().kind() == "DeviceObjType":
                    node.s_("value", device)


def _exported(path: str, device: str, options: Options) -> TorchNetwork:
    from torch.export.passes import move_to_device_pass

    program = _load(path, lambda: _read_program(path, device))
    _require_eval_export(path, program)
    values = {node.name: node.meta.get("val") for node in program.graph.nodes if node.op == "placeholder"}
    inputs = [(name, values.get(name)) for name in program.graph_signature.user_inputs]
    _require_tensors(path, [isinstance(value, torch.Tensor) for _, value in inputs])
    ports, outputs = [_port(name, value) for name, value in inputs], _outputs(program)
    smallest, largest = _batch_range(program, inputs[0][1])
    with warnings.catch_warnings(action="ignore"):
        module: Any = move_to_device_pass(program, device).module()
    if read_precision(options, device) != torch.float32:
        allow_other_dtypes(module)
    layout = program.call_spec.in_spec
    if pytree.tree_unflatten(list(range(len(ports))), layout) != (tuple(range(len(ports))), {}):
        module = _FlatArguments(module, layout)
    network = TorchNetwork(path, module, device, options, ports, outputs)
    network.smallest_batch, network.largest_batch = smallest, largest
    return network


def _read_program(path: str, device: str) -> Any:
    """Load a `.pt2`, and raise the real cause of a failure, which torch only logs."""
    with zipfile.ZipFile(path) as archive:
        texts = [archive.read(name) for name in archive.namelist() if name.endswith(".json")]
    available = {device, "cuda:0"} if torch.cuda.is_initialized() else {device}  # type: ignore[no-untyped-call]
    for gpu in {f"cuda:{int(index or 0)}" for text in texts for index in _SAVED_GPU.findall(text)} - available:
        raise UsageError(
            f"{path} was exported on {gpu}, and torch loads it only there. This worker has {device}.\n"
            "Export it again after model.cpu(), with inputs on the CPU. It then runs on any device."
        )
    causes: list[BaseException] = []

    def keep(record: logging.LogRecord) -> bool:
        if record.exc_info and record.exc_info[1]:
            causes.append(record.exc_info[1])
        return not record.exc_info

    logging.getLogger("torch.export").addFilter(keep)
    try:
        return torch.export.load(path)
    except Exception as error:
        raise (causes[0] if causes else error) from None
    finally:
        logging.getLogger("torch.export").removeFilter(keep)


class _FlatArguments(torch.nn.Module):
    """Takes tensors in order, for a program that was exported with keyword or nested arguments."""

    def __init__(self, module: torch.nn.Module, layout: Any) -> None:
        super().__init__()
        self.module, self.layout = module, layout

    def forward(self, *tensors: torch.Tensor) -> Any:
        arguments, keywords = pytree.tree_unflatten(list(tensors), self.layout)
        return self.module(*arguments, **keywords)


def _load(path: str, load: Callable[[], Any]) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):  # TorchScript is deprecated, which the user cannot act on.
            return load()
    except Exception as error:
        if isinstance(error, UsageError) or faults.is_device_fault(error):
            raise
        cause = faults.first_line(error).rstrip(". ")
        raise UsageError(
            f"torch {torch.__version__} could not load {path}: {cause}.\n"
            "Save it with this version of torch. A model with operators from another package needs a Python handler."
        ) from error


def _require_tensors(path: str, is_tensor: list[bool]) -> None:
    if not is_tensor or not all(is_tensor):
        raise UsageError(f"{path} takes arguments that are not tensors. Run it from a Python handler.")


def _require_eval_export(path: str, program: Any) -> None:
    """Refuse a program exported in training mode, in which an item's result is random or depends on its batch."""
    for node in program.graph.nodes:
        if hasattr(node.target, "_schema") and _is_training(rewrites.arguments(node)):
            raise UsageError(f"{path} was exported in training mode. Call model.eval(), and export it again.")


def _require_eval_trace(path: str, module: Any) -> None:
    """Refuse a module traced in training mode. A scripted one passes, since it reads its mode as it runs."""
    graph = module.inlined_graph  # Keep a reference: its nodes do not keep it alive.
    for node in graph.nodes():
        if "dropout" in node.kind() or node.kind() == "aten::batch_norm":
            names = (argument.name for argument in torch._C.parse_schema(node.schema()).arguments)
            values = (each.toIValue() if each.node().kind() == "prim::Constant" else each for each in node.inputs())
            if _is_training(dict(zip(names, values, strict=False))):
                raise UsageError(f"{path} was traced in training mode. Call model.eval(), and trace it again.")


def _is_training(arguments: dict[str, Any]) -> bool:
    """Whether an operator with these arguments drops values at random, or normalises by its batch."""
    dropping = arguments.get("train") is True and bool(arguments.get("p"))
    return dropping or (arguments.get("training") is True and arguments.get("running_mean") is not None)


def _port(name: str, tensor: Any) -> Port:
    dtype = None if tensor.dtype == torch.bfloat16 else torch.empty(0, dtype=tensor.dtype).numpy().dtype
    return Port(name, tuple(length if isinstance(length, int) else None for length in tensor.shape), dtype)


def _outputs(program: Any) -> list[Port]:
    values = {node.name: node.meta.get("val") for node in program.graph.nodes}
    flat = [values.get(name) for name in program.graph_signature.user_outputs]
    nested = pytree.tree_unflatten(flat, program.call_spec.out_spec)
    return [_port(name, tensor) for name, tensor in named_tensors(nested)]


def _batch_range(program: Any, tensor: Any) -> tuple[int, int | None]:
    length = tensor.shape[0] if tensor.ndim else 1
    if isinstance(length, int):
        return length, length
    bounds = program.range_constraints.get(length.node.expr)
    if bounds is None:
        return 1, None
    # torch records a minimum of 2 for an axis that it has merely assumed is not 0 or 1, and does not enforce that.
    return (int(bounds.lower) if bounds.lower > 2 else 1), (int(bounds.upper) if bounds.upper < _NO_LIMIT else None)
