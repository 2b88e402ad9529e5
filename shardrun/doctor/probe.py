"""The subprocess that tests one runtime on one device, with the checks that a worker makes."""

import json
import sys
from pathlib import Path

from shardrun.doctor.finding import Finding
from shardrun.errors import UsageError
from shardrun.models import faults
from shardrun.models.base import Placement


def main(runtime: str, device: str, where: str, folder: str) -> None:
    """Write the finding to a file, since runtimes print to stdout. An unexpected error writes none."""
    placement = Placement(device)
    try:
        build = _torch(placement) if runtime == "torch" else _onnx(placement, Path(folder))
        finding = Finding("ok", runtime, f"computes on {where} ({build})")
    except UsageError as error:
        # A run's error recommends `shardrun doctor`, which is no help inside it.
        finding = Finding.from_error(runtime, str(error).replace("with `shardrun doctor`", "with nvidia-smi"))
    except Exception as error:
        if faults.is_out_of_memory(error) or "busy or unavailable" in str(error):
            text = f"could not be tried on {where}: it is full, or held in exclusive mode"
            finding = Finding("note", runtime, text, "Ask again once it is free.")
        elif faults.is_sticky_cuda_error(error):
            fix = "Have it looked at, and choose the others with --gpus."
            finding = Finding("problem", runtime, f"The GPU fails: {faults.first_line(error)}", fix)
        else:
            raise
    draft = Path(folder, "draft")
    draft.write_text(json.dumps(vars(finding)))
    draft.rename(draft.with_name("answer"))


def _torch(placement: Placement) -> str:
    from shardrun.models.torch.runtime import prepare_torch

    prepare_torch(placement)
    torch = sys.modules["torch"]
    ones = torch.ones(1, 1, 4, 4, device=placement.device)
    torch.nn.functional.conv2d(ones, ones).item()  # cuDNN is loaded only by the first convolution
    return f"torch {torch.__version__}"


def _onnx(placement: Placement, folder: Path) -> str:
    import numpy as np

    from shardrun.models.onnx.runtime import open_session, run

    (model := folder / "probe.onnx").write_bytes(_one_convolution())
    session, description = open_session(str(model), placement)
    ones = np.ones((1, 1, 4, 4), np.float32)
    run(session, ["y"], {"x": ones, "w": ones})
    return description


def _one_convolution() -> bytes:
    """The ONNX model `y = Conv(x, w)`, spelt out in protobuf because users do not have the onnx package."""

    def field(number: int, value: int | bytes) -> bytes:  # enough for values and lengths below 128
        return bytes([number << 3, value]) if isinstance(value, int) else bytes([number << 3 | 2, len(value)]) + value

    def floats(name: bytes) -> bytes:
        return field(1, name) + field(2, field(1, field(1, 1)))

    node = field(1, b"x") + field(1, b"w") + field(2, b"y") + field(4, b"Conv")
    inputs, output = field(11, floats(b"x")) + field(11, floats(b"w")), field(12, floats(b"y"))
    ir_version, graph, opset = field(1, 8), field(1, node) + field(2, b"probe") + inputs + output, field(2, 13)
    return ir_version + field(7, graph) + field(8, opset)
