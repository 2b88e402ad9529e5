"""OpenVINO, tuned for throughput, in the precision that it picks itself. Run it with no network: it has telemetry.

convert-photos NAME FILE | photos FILE IN OUT | convert-texts FOLDER FILE | texts FILE FOLDER TABLE OUT
"""

import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import openvino

_TEXTS_AT_ONCE, _LONGEST_TEXT = 16, 256
_TEXT_INPUTS = ("input_ids", "attention_mask", "token_type_ids")


def convert_photos(name: str, file: str) -> None:
    """The converted model takes bytes, and normalises them itself."""
    import timm
    import torch

    net = timm.create_model(name, pretrained=True).eval()
    config, names = timm.data.resolve_model_data_config(net), timm.data.ImageNetInfo()
    example = torch.zeros(1, *config["input_size"])
    model = openvino.convert_model(
        torch.nn.Sequential(net, torch.nn.Softmax(1)), example_input=example, input=[list(example.shape)]
    )
    steps = openvino.preprocess.PrePostProcessor(model)
    steps.input().tensor().set_element_type(openvino.Type.u8).set_layout(openvino.Layout("NHWC"))
    steps.input().model().set_layout(openvino.Layout("NCHW"))
    mean, std = ([255 * each for each in config[key]] for key in ("mean", "std"))
    steps.input().preprocess().convert_element_type(openvino.Type.f32).mean(mean).scale(std)
    openvino.save_model(steps.build(), file, compress_to_fp16=False)
    labels = [names.index_to_description(index) for index in range(1000)]
    Path(f"{file}.json").write_text(json.dumps([config["input_size"][1], config["crop_pct"], labels]))


def convert_texts(folder: str, file: str) -> None:
    import torch
    import transformers

    class Embed(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.net = transformers.AutoModel.from_pretrained(folder).eval()

        def forward(self, ids: torch.Tensor, mask: torch.Tensor, types: torch.Tensor) -> torch.Tensor:
            tokens = self.net(**dict(zip(_TEXT_INPUTS, (ids, mask, types), strict=True))).last_hidden_state
            return torch.nn.functional.normalize((tokens * mask[..., None]).sum(1))

    ids = torch.arange(1000, 1016).view(2, 8)
    model = openvino.convert_model(Embed(), example_input=(ids, (ids < 1013).long(), 0 * ids), input=[[-1, -1]] * 3)
    openvino.save_model(model, file, compress_to_fp16=False)


def _queue(file: str, finish: Callable[[np.ndarray, Any], None]) -> Any:
    queue = openvino.AsyncInferQueue(openvino.Core().compile_model(file, "CPU", {"PERFORMANCE_HINT": "THROUGHPUT"}))
    queue.set_callback(lambda request, given: finish(request.get_output_tensor().data, given))
    return queue


def photos(file: str, source: str, out: str) -> None:
    from PIL import Image

    def write(scores: np.ndarray, name: str) -> None:
        best = [{"index": int(i), "label": labels[i], "score": float(scores[0, i])} for i in np.argsort(-scores[0])[:5]]
        Path(out, f"{name}.json").write_text(json.dumps({"predictions": best}))

    os.mkdir(out)
    (size, crop_pct, labels), queue = json.loads(Path(f"{file}.json").read_text()), _queue(file, write)
    for entry in os.scandir(source):
        image = Image.open(entry.path).convert("RGB")
        width, height = (int(size / crop_pct) * side // min(image.size) for side in image.size)
        left, top = round((width - size) / 2), round((height - size) / 2)
        crop = image.resize((width, height), Image.Resampling.BICUBIC).crop((left, top, left + size, top + size))
        queue.start_async(np.asarray(crop)[None], entry.name)
    queue.wait_all()


def texts(file: str, folder: str, table: str, out: str) -> None:
    import pyarrow.parquet
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")
    tokenizer.no_padding()
    tokenizer.enable_truncation(_LONGEST_TEXT)
    tokens = [each.ids for each in tokenizer.encode_batch_fast(Path(table).read_text().splitlines()[1:])]
    vectors: dict[int, np.ndarray] = {}
    queue = _queue(file, lambda found, rows: vectors.update(zip(rows, found.copy(), strict=True)))
    order = sorted(range(len(tokens)), key=lambda row: -len(tokens[row]))
    for first in range(0, len(order), _TEXTS_AT_ONCE):
        rows = order[first : first + _TEXTS_AT_ONCE]
        ids = np.zeros((len(rows), len(tokens[rows[0]])), np.int64)
        for line, row in zip(ids, rows, strict=True):
            line[: len(tokens[row])] = tokens[row]
        queue.start_async([ids, (ids > 0).astype(np.int64), 0 * ids], rows)
    queue.wait_all()
    os.mkdir(out)
    column = pyarrow.FixedSizeListArray.from_arrays(np.concatenate([*vectors.values()]), len(vectors[0]))
    pyarrow.parquet.write_table(pyarrow.table({"row": [*vectors], "result": column}), f"{out}/0.parquet")


if __name__ == "__main__":
    commands = {"convert-photos": convert_photos, "convert-texts": convert_texts, "photos": photos, "texts": texts}
    commands[sys.argv[1]](*sys.argv[2:])
