"""The tasks that are one pass through a Transformers model: classify, embed, detect and segment."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from shardrun.errors import ItemError
from shardrun.models import faults
from shardrun.models.base import BuiltIn
from shardrun.models.hf_files import read_json
from shardrun.models.hf_inputs import Loaded, Source, TextReader
from shardrun.models.hf_pooling import Pooling
from shardrun.models.options import Options


class HfHandler(BuiltIn):
    """A reader, which works in the loader threads, and a model, which `run` calls once per batch."""

    options: ClassVar[tuple[str, ...]] = ()

    def __init__(self, source: Source, model: Any, reader: Any, options: Options) -> None:
        self.source = source
        self.model = model
        self.reader = reader
        self.include = reader.include
        if isinstance(reader, TextReader):  # a decoder that classifies finds a padded row's last real token by this
            model.config.get_text_config().pad_token_id = reader.pad_token
        self.set_up(options)
        reader.pads = self.ignores_padding()

    def ignores_padding(self) -> bool:
        """Try it: despite a mask, XLNet reads the last position, and convolutions and norms reach along a sequence."""
        pair = self.reader.examples()
        if not pair:
            return False
        try:
            with torch.inference_mode():
                alone, padded = (self.outputs(batch)[0].float() for batch in (pair[:1], pair))
        except (RuntimeError, IndexError, ValueError) as error:  # the examples may be too short for it
            if faults.is_out_of_memory(error) or faults.spoils_the_process(error):
                raise
            return False
        margin = max(1e-3, 4 * torch.finfo(self.model.dtype).eps)
        return bool((padded[: len(alone)] - alone).abs().max() <= margin * alone.abs().max())

    def outputs(self, batch: list[Loaded]) -> Tensor:
        logits: Tensor = self.model(**self.collate(batch)).logits
        return logits

    def set_up(self, options: Options) -> None:
        """Read the task's own options."""

    def run(self, batch: list[Loaded]) -> list[Any]:
        raise NotImplementedError

    def load(self, item: Any) -> Loaded:
        loaded: Loaded = self.reader.load(item)
        return loaded

    def predict(self, batch: list[Loaded]) -> list[Any]:
        with torch.inference_mode():
            return self.run(batch)

    def collate(self, batch: list[Loaded], side: str = "right") -> dict[str, Tensor]:
        """Pad, stack and move to the device. On the right, so that no token's position depends on its neighbours."""
        inputs = {}
        for key in batch[0].tensors:
            fill = self.reader.pad_token if key == "input_ids" else 0
            tensor = pad_sequence([one.tensors[key] for one in batch], True, fill, side)
            inputs[key] = tensor.to(self.model.device, self.model.dtype if tensor.is_floating_point() else None)
        return inputs


def _finite(values: Tensor) -> Tensor:
    values = values.float().cpu()
    if not values.isfinite().all():
        raise ItemError("The model's output is not a number. With -o precision=fp16, try bf16 or fp32.")
    return values


class Classify(HfHandler):
    options = ("top_k",)

    def set_up(self, options: Options) -> None:
        self.top_k = min(options.integer("top_k", 5), self.model.config.num_labels)

    def run(self, batch: list[Loaded]) -> list[Any]:
        best = self._scores(_finite(self.outputs(batch))).topk(self.top_k)
        labels = self.model.config.id2label
        return [
            {"predictions": [{"index": i, "label": labels[i], "score": s} for i, s in zip(*row, strict=True)]}
            for row in zip(best.indices.tolist(), best.values.tolist(), strict=True)
        ]

    def _scores(self, logits: Tensor) -> Tensor:
        problem = self.model.config.problem_type
        if problem == "regression":
            return logits
        if problem == "multi_label_classification" or logits.shape[1] == 1:
            return logits.sigmoid()
        return logits.softmax(1)


class EmbedText(HfHandler):
    suffix = ".npy"
    options = ("pooling", "normalize", "prompt")

    def set_up(self, options: Options) -> None:
        folder = self.source.folder
        self.pooling = Pooling(self.source.name, folder, options).to(self.model.device)
        self.network = self.model.get_encoder() if self.model.config.is_encoder_decoder else self.model
        settings = read_json(folder / "sentence_bert_config.json")
        self.lower_case = settings.get("do_lower_case", False)
        if "max_length" not in options and settings.get("max_seq_length"):
            self.reader.limit = min(self.reader.positions, settings["max_seq_length"])
        usage = read_json(folder / "config_sentence_transformers.json")
        self.prompt = options.text("prompt", (usage.get("prompts") or {}).get(usage.get("default_prompt_name")) or "")
        self.skipped = 0
        if self.prompt and not self.pooling.counts_prompt:
            tokens = self.reader.tokenizer(self.prompt.strip())["input_ids"]
            self.skipped = len(tokens) - (tokens[-1] in self.reader.tokenizer.all_special_ids)

    def load(self, item: Any) -> Loaded:
        text, name = self.reader.read(item)
        text = (self.prompt + text).strip()  # to some tokenizers, a file's last line feed is a token
        loaded: Loaded = self.reader.encode(text.lower() if self.lower_case else text, name)
        return loaded

    def outputs(self, batch: list[Loaded]) -> Tensor:
        tokens: Tensor = self.network(**self.collate(batch)).last_hidden_state
        return tokens

    def run(self, batch: list[Loaded]) -> list[Any]:
        tokens = self.outputs(batch).float()
        mask = pad_sequence([torch.ones_like(one.tensors["input_ids"]) for one in batch], True).to(tokens.device)
        mask[:, : self.skipped] = 0
        return list(_finite(self.pooling(tokens, mask)).numpy())


class EmbedImage(HfHandler):
    suffix = ".npy"
    options = ("normalize",)

    def set_up(self, options: Options) -> None:
        self.normalize = options.flag("normalize", False)
        self.network = getattr(self.model, "get_image_features", self.model)  # the image half of CLIP and its kin

    def run(self, batch: list[Loaded]) -> list[Any]:
        vectors = _finite(_image_vectors(self.network(**self.collate(batch))))
        return list((torch.nn.functional.normalize(vectors) if self.normalize else vectors).numpy())


def _image_vectors(output: Any) -> Tensor:
    """The model's own pooled output, or else a transformer's class token, or else the mean of a feature map."""
    pooled: Tensor | None = output if isinstance(output, Tensor) else output.get("pooler_output")
    if pooled is not None:
        return pooled.flatten(1)
    states: Tensor = output.last_hidden_state
    return states[:, 0] if states.ndim == 3 else states.mean((2, 3))


class Detect(HfHandler):
    options = ("threshold",)

    def set_up(self, options: Options) -> None:
        self.threshold = options.number("threshold", 0.5)
        if not 0 <= self.threshold <= 1:
            raise options.invalid("threshold", "from 0 to 1")

    def run(self, batch: list[Loaded]) -> list[Any]:
        output = self.model(**self.collate(batch))
        output.logits, output.pred_boxes = _finite(output.logits), _finite(output.pred_boxes)
        sizes = [one.content for one in batch]
        found = self.reader.processor.post_process_object_detection(output, self.threshold, sizes)
        return [list(map(self._describe, one["scores"], one["labels"], one["boxes"])) for one in found]

    def _describe(self, score: Tensor, label: Tensor, box: Tensor) -> dict[str, Any]:
        corners = dict(zip(("xmin", "ymin", "xmax", "ymax"), box.int().tolist(), strict=True))
        return {"score": float(score), "label": self.model.config.id2label[int(label)], "box": corners}


class Segment(HfHandler):
    suffix = ".png"

    def run(self, batch: list[Loaded]) -> list[Any]:
        output = self.model(**self.collate(batch))
        maps = self.reader.processor.post_process_semantic_segmentation(
            output, target_sizes=[one.content for one in batch]
        )
        return [classes.int().cpu().numpy() for classes in maps]
