"""Make the models, with random weights, so that no network is needed: FOLDER ARCHITECTURE SIZE PHOTOS.

A model that cannot be made leaves the reason in NAME.skipped.
"""

import json
import sys
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from torch import nn

from benchmarks.inputs import MADE_UP_WORDS


def resnet(architecture: str, size: int, photos: Path) -> nn.Module:
    """timm would zero the last norm of each block, and a wrong convolution before it would change nothing."""
    model = timm.create_model(architecture, zero_init_last=False)
    for name, module in model.named_modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
        if hasattr(module, "zero_init_last") and name:
            last = module.bn3 if hasattr(module, "bn3") else module.bn2
            nn.init.constant_(last.weight, 0.2)  # at 1 the net is chaotic, and rounding alone changes its answers
    images = [np.asarray(Image.open(path).convert("RGB").resize((size, size))) for path in sorted(photos.iterdir())[:8]]
    with torch.no_grad():  # gives the norms real statistics, which keep the values within half precision's range
        model(torch.tensor(np.stack(images)).permute(0, 3, 1, 2) / 64 - 2)
    return model.eval()


class Small(nn.Module):
    """It makes a tensor on its input's device and calls `.float()`, at which traces and exports have failed."""

    def __init__(self) -> None:
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 32, 3, 2), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 64, 3, 2))
        self.head = nn.Linear(64, 64, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.body(x).mean((2, 3)).float() * (1 + torch.arange(64, device=x.device) / 64))


def exported(path: Path) -> None:
    free = ({0: torch.export.Dim("batch", max=4096)},)
    torch.export.save(torch.export.export(Small().eval(), (torch.zeros(2, 3, 64, 64),), dynamic_shapes=free), path)


def overflowing(path: Path) -> None:
    layer = nn.Conv2d(3, 8, 1)
    layer.weight.data *= 1e7
    torch.jit.script(nn.Sequential(nn.AdaptiveAvgPool2d(1), layer).eval()).save(path)


def segmenter(path: Path) -> None:
    torch.jit.script(nn.Sequential(nn.Conv2d(3, 16, 3, 2, 1), nn.ReLU(), nn.Conv2d(16, 5, 3, 1, 1)).eval()).save(path)


def onnx_net(path: Path) -> None:
    """It needs 256 bytes for each pixel of an image of any size."""
    from tests.models.vision_files import node, onnx_file, tensor

    nodes = [node("Conv", "x w", "a"), node("Relu", "a", "b"), node("GlobalAveragePool", "b", "y")]
    weights = np.random.default_rng(0).normal(0, 0.2, (64, 3, 3, 3)).astype(np.float32)
    onnx_file(path, nodes, [tensor("x", ("n", 3, "height", "width"))], [tensor("y", ("n", 64, 1, 1))], w=weights)


def minilm(folder: Path, layers: int) -> None:
    """Of the shape of all-MiniLM-L6-v2, and laid out as sentence-transformers reads it."""
    from transformers import BertConfig, BertModel, BertTokenizerFast

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *MADE_UP_WORDS]
    BertModel(
        BertConfig(vocab_size=len(words), hidden_size=384, num_hidden_layers=layers, intermediate_size=1536)
    ).save_pretrained(folder)
    (folder / "vocab.txt").write_text("\n".join(words))
    BertTokenizerFast.from_pretrained(folder).save_pretrained(folder)
    steps = {"": "Transformer", "1_Pooling": "Pooling", "2_Normalize": "Normalize"}
    files = {
        "modules.json": [
            {"idx": at, "name": str(at), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for at, (path, kind) in enumerate(steps.items())
        ],
        "sentence_bert_config.json": {"max_seq_length": 256},
        "1_Pooling/config.json": {"word_embedding_dimension": 384, "pooling_mode_mean_tokens": True},
    }
    (folder / "1_Pooling").mkdir()
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))


def main(folder: Path, architecture: str, size: int, photos: Path) -> None:
    makers: dict[str, Callable[[Path], object]] = {
        "resnet.pth": lambda path: torch.save(resnet(architecture, size, photos).state_dict(), path),
        "traced.pt": lambda path: torch.jit.trace(Small().eval(), torch.zeros(1, 3, 64, 64)).save(path),
        "overflowing.pt": overflowing,
        "segmenter.pt": segmenter,
        "minilm": lambda path: minilm(path, 6 if architecture == "resnet50" else 1),
        "exported.pt2": exported,
        "net.onnx": onnx_net,
    }
    folder.mkdir()
    warnings.simplefilter("ignore")
    for name, make in makers.items():
        torch.manual_seed(0)
        try:
            make(folder / name)
        except ModuleNotFoundError as error:
            (folder / f"{name}.skipped").write_text(f"{error.name} is not installed")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]), Path(sys.argv[4]))
