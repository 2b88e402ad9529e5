"""The tasks that are one forward pass of a Transformers model: classify, embed, detect, segment and depth."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from shardrun.errors import HalfPrecisionError, ItemError
from shardrun.models import faults
from shardrun.models.agreement import DEPTHS, LABELS, MASKS, OBJECTS, RANKS, VECTORS, Objects, Predictions
from shardrun.models.base import BuiltIn, require_file
from shardrun.models.hf.batching import ON_A_CPU, ON_A_GPU, Budget, parts_by_length
from shardrun.models.hf.declared import activation_named
from shardrun.models.hf.inputs import Loaded, ModelFolder, Text, TextReader, Tokens
from shardrun.models.hf.pooling import Pooling
from shardrun.models.network import Array
from shardrun.models.options import Options
from shardrun.models.torch.runtime import set_threads
from shardrun.models.torch.transfer import Transfers
from shardrun.util.logs import log

Inputs = dict[str, Tensor]

_PAIRS = "--split 1000 -o column=FIRST,SECOND"
_DECODED = ("logits", "pred_boxes", "class_queries_logits", "masks_queries_logits", "predicted_depth")


class HfHandler(BuiltIn):
    """A reader, which works in the loader threads, and a model, which `run` calls once per batch."""

    options: ClassVar[tuple[str, ...]] = ()
    can_export: ClassVar[bool] = False
    """Whether it can run on the stand-ins of `exported.py`."""
    network: Any = None
    """Set by a task that calls only a part of the model."""

    def __init__(self, source: ModelFolder, model: Any, reader: Any, options: Options) -> None:
        self.source = source
        self.model = model
        self.reader = reader
        self.include = reader.include
        self.transfers = Transfers(str(model.device))
        self._maxima: list[Tensor] = []
        if isinstance(reader, TextReader):  # a decoder that classifies finds a padded row's last real token by this
            model.config.get_text_config().pad_token_id = reader.pad_token
        self.set_up(options)
        reader.pads = self.ignores_padding()
        if not isinstance(self, RowPerItem):
            model.register_forward_hook(torch.compiler.disable(self._record_maxima))  # type: ignore[no-untyped-call]

    @classmethod
    def needs(cls, source: ModelFolder) -> str | None:
        """Return the options without which the task would be refused, or None if it should not be advised at all."""
        return ""

    def ignores_padding(self) -> bool:
        """Try whether padding leaves the output unchanged. Despite a mask, XLNet, convolutions and norms all see it."""
        pair = self.reader.examples()
        if not pair or "attention_mask" not in pair[0].tensors:
            return False
        try:
            with torch.inference_mode():
                alone, padded = (self.outputs(self.collate(batch))[0].float() for batch in (pair[:1], pair))
        except (RuntimeError, IndexError, ValueError) as error:  # the examples may be too short for it
            if faults.is_device_fault(error):
                raise
            return False
        margin = max(1e-3, 4 * torch.finfo(self.model.dtype).eps)
        return bool((padded[: len(alone)] - alone).abs().max() <= margin * alone.abs().max())

    def outputs(self, inputs: Inputs) -> Tensor:
        logits: Tensor = self.model(**inputs).logits
        return logits

    def set_up(self, options: Options) -> None:
        """Read the task's own options."""

    def as_given(self, text: str) -> str:
        """What the model is given for a text."""
        return text

    def set_threads(self, count: int) -> None:
        set_threads(count)

    def compile(self) -> None:
        """Shapes are dynamic, since batch sizes and text lengths vary, and each new one would compile again."""
        if self.network is None:
            self.model.compile(dynamic=True)
        else:
            self.network = torch.compile(self.network, dynamic=True)

    def run(self, batch: list[Loaded]) -> list[Any]:
        raise NotImplementedError

    def load(self, item: Any) -> Any:
        return self.reader.load(item if isinstance(self.reader, TextReader) else require_file(item))

    def start(self, batch: list[Any]) -> Callable[[], list[Any]]:
        self._maxima.clear()
        try:
            with torch.inference_mode():
                results = self.run(batch)
        except (RuntimeError, ValueError) as error:  # sampling, for one, raises at a NaN
            if not faults.is_device_fault(error):
                self._check_maxima()
            raise
        self._check_maxima()
        return lambda: results

    def collate(self, batch: list[Loaded], side: str = "right") -> Inputs:
        """Pad, stack and move a batch to the device. Padding on the right keeps each token at its own position."""
        inputs = {}
        for key in batch[0].tensors:
            tensors = [one.tensors[key] for one in batch]
            if len({tensor.shape for tensor in tensors}) == 1:
                host = torch.stack(
                    tensors, out=self.transfers.buffer((len(batch), *tensors[0].shape), tensors[0].dtype)
                )
            else:
                host = pad_sequence(tensors, True, self.reader.pad_token if key == "input_ids" else 0, side)
            tensor = self.transfers.upload(host)
            inputs[key] = tensor.to(self.model.dtype) if tensor.is_floating_point() else tensor
        return inputs

    def require_finite(self, values: Array) -> None:
        if not np.isfinite(values).all():
            kind = ItemError if self.model.dtype == torch.float32 else HalfPrecisionError
            raise kind("The model's output is not a number.")

    def _record_maxima(self, model: Any, inputs: Any, output: Any) -> None:
        """A forward hook that keeps each output's maximum, since decoding would turn a NaN into a class or a word."""
        if isinstance(output, Mapping):
            self._maxima += [output[key].amax().float() for key in _DECODED if key in output]

    def _check_maxima(self) -> None:
        if self._maxima:
            self.require_finite(torch.stack(self._maxima).cpu().numpy())


class RowPerItem(HfHandler):
    """A task that turns each item into one row of numbers. Its texts are tokenised together, and sorted by length."""

    def rows(self, inputs: Inputs) -> Tensor:
        return self.outputs(inputs)

    def results(self, rows: Tensor) -> list[Any]:
        return list(rows.numpy())

    def load(self, item: Any) -> Any:
        if not isinstance(self.reader, TextReader):
            return super().load(item)
        text, name, first = self.reader.read_pair(item)
        if first is None:
            return self.reader.defer(self.as_given(text), name)
        return self.reader.defer(text, name, self.as_given(first))

    def tokenise(self, batch: list[Text]) -> list[Tokens]:
        tokens: list[Tokens] = self.reader.tokenise(batch)
        return tokens

    def start(self, batch: list[Any]) -> Callable[[], list[Any]]:
        with torch.inference_mode():
            if isinstance(self.reader, TextReader):
                tokens = self.tokenise(batch)
                parts = parts_by_length([len(each["input_ids"]) for each in tokens], self._budget())
                rows = torch.cat([self._rows_of([tokens[index] for index in part]) for part in parts])
            else:
                parts, rows = [list(range(len(batch)))], self.rows(self.collate(batch))
            wait = self.transfers.download({"rows": rows.float()})

        def finish() -> list[Any]:
            self.require_finite(found := wait()["rows"])
            return self.results(torch.from_numpy(found[np.argsort(list(itertools.chain(*parts)))]))

        return finish

    def _rows_of(self, part: list[Tokens]) -> Tensor:
        if self.between_steps:
            self.between_steps()
        return self.rows(self._padded(part))

    def _budget(self) -> Budget:
        budget = ON_A_CPU if self.device == "cpu" else ON_A_GPU
        return budget if self.reader.pads else budget._replace(padding=0)

    def _padded(self, part: list[Tokens]) -> Inputs:
        """Pad texts to the length of the first, which is the longest, and move them to the device in one copy."""
        keys = list(part[0])
        host = self.transfers.buffer((len(keys), len(part), len(part[0]["input_ids"])), torch.long)
        for key, table in zip(keys, host.numpy(), strict=True):
            table.fill(self.reader.pad_token if key == "input_ids" else 0)
            for row, tokens in zip(table, part, strict=True):
                row[: len(tokens[key])] = tokens[key]
        return dict(zip(keys, self.transfers.upload(host).unbind(), strict=True))


class HfClassify(RowPerItem):
    measure = LABELS
    options: ClassVar[tuple[str, ...]] = ("top_k",)
    activation: Callable[[Tensor], Tensor]

    def set_up(self, options: Options) -> None:
        config = self.model.config
        self.labels, self.top_k = config.id2label, min(options.integer("top_k", 5), config.num_labels)
        if config.problem_type == "regression":
            self.activation = torch.nn.Identity()
        elif config.problem_type == "multi_label_classification" or config.num_labels == 1:
            self.activation = torch.nn.Sigmoid()
        else:
            self.activation = torch.nn.Softmax(1)

    def results(self, rows: Tensor) -> list[Any]:
        best = self.activation(rows).topk(self.top_k)
        outputs = rows.topk(min(2, rows.shape[1])).values.tolist()
        found = zip(best.indices.tolist(), best.values.tolist(), outputs, strict=True)
        return [Predictions(classes, scores, self.labels, two) for classes, scores, two in found]


class ClassifyText(HfClassify):
    """Classify a text or a pair of texts. A cross-encoder is run as it declares."""

    can_export = True
    prompt = ""

    @classmethod
    def needs(cls, source: ModelFolder) -> str | None:
        return _PAIRS if source.declared.needs_pairs else ""

    def set_up(self, options: Options) -> None:
        super().set_up(options)
        name, declared, is_one_score = self.source.name, self.source.declared, len(self.labels) == 1
        self.reader.takes_pairs = True
        if declared.needs_pairs:
            fix = f"Put them in two columns of a table, and add {_PAIRS}."
            if declared.judges_entailment:
                fix += " To label single texts, use --task zero-shot-classification -o candidate_labels=A,B."
            self.reader.require_pairs(f"{name} compares two texts, and would be given only one.\n{fix}")
        elif is_one_score and not self.model.config.problem_type and not self.reader.may_have_pairs:
            message = "%s gives one score, as a reranker does. If it compares two texts, give it both: %s."
            log.warning(message, name, _PAIRS, extra={"once": True})
        if is_one_score and self.reader.may_have_pairs:
            self.measure = RANKS
        if declared.is_cross_encoder:
            self.prompt = declared.prompt
            self.reader.follow(declared, options)
            # Several classes are declared with no activation, and their softmax is left to the caller.
            if declared.activation and (is_one_score or not declared.activation.endswith(".Identity")):
                self.activation = activation_named(declared.activation)

    def as_given(self, text: str) -> str:
        return self.prompt + text


class EmbedText(RowPerItem):
    suffix, measure = ".npy", VECTORS
    options = ("pooling", "normalize", "prompt")
    can_export = True

    def set_up(self, options: Options) -> None:
        declared = self.source.declared
        self.pooling = Pooling(self.source.name, declared, options).to(self.model.device)
        self.network = self.model.get_encoder() if self.model.config.is_encoder_decoder else self.model
        self.prompt = options.text("prompt", declared.prompt)
        self.reader.follow(declared, options)
        self.skipped = 0
        if self.prompt and not self.pooling.counts_prompt:
            tokens = self.reader.tokenizer(self.prompt.strip())["input_ids"]
            self.skipped = len(tokens) - (tokens[-1] in self.reader.tokenizer.all_special_ids)

    def as_given(self, text: str) -> str:
        text = (self.prompt + text).strip()  # to some tokenizers, a file's last line feed is a token
        return text.lower() if self.source.declared.lower_case else text

    def outputs(self, inputs: Inputs) -> Tensor:
        tokens: Tensor = self.network(**inputs).last_hidden_state
        return tokens

    def rows(self, inputs: Inputs) -> Tensor:
        tokens = self.outputs(inputs).float()
        mask = inputs.get("attention_mask", torch.ones_like(inputs["input_ids"])).clone()  # no mask, no padding
        mask[:, : self.skipped] = 0
        vectors: Tensor = self.pooling(tokens, mask)
        return vectors


class HfDetect(HfHandler):
    measure = OBJECTS
    options = ("threshold",)

    def set_up(self, options: Options) -> None:
        self.threshold = options.number("threshold", 0.5)
        if not 0 <= self.threshold <= 1:
            raise options.invalid("threshold", "from 0 to 1")

    def run(self, batch: list[Loaded]) -> list[Any]:
        output = self.model(**self.collate(batch))
        output.logits, output.pred_boxes = output.logits.float().cpu(), output.pred_boxes.float().cpu()
        sizes = [one.content for one in batch]
        found = self.reader.processor.post_process_object_detection(output, 0.0, sizes)
        return [self._objects(one["scores"], one["labels"], one["boxes"]) for one in found]

    def _objects(self, scores: Tensor, labels: Tensor, boxes: Tensor) -> Objects:
        kept = scores > self.threshold
        objects = Objects(map(self._describe, scores[kept], labels[kept], boxes[kept]))
        objects.lead = min((scores - self.threshold).abs().tolist(), default=objects.lead)
        return objects

    def _describe(self, score: Tensor, label: Tensor, box: Tensor) -> dict[str, Any]:
        corners = dict(zip(("xmin", "ymin", "xmax", "ymax"), box.int().tolist(), strict=True))
        return {"score": float(score), "label": self.model.config.id2label[int(label)], "box": corners}


class HfSegment(HfHandler):
    suffix, measure = ".png", MASKS

    def run(self, batch: list[Loaded]) -> list[Any]:
        output = self.model(**self.collate(batch))
        maps = self.reader.processor.post_process_semantic_segmentation(
            output, target_sizes=[one.content for one in batch]
        )
        narrowest = torch.uint8 if self.model.config.num_labels <= 256 else torch.int32
        return list(self.transfers.download({str(at): each.to(narrowest) for at, each in enumerate(maps)})().values())


class EstimateDepth(HfHandler):
    suffix, measure = ".npy", DEPTHS

    def run(self, batch: list[Loaded]) -> list[Any]:
        output, sizes = self.model(**self.collate(batch)), [one.content for one in batch]
        output.predicted_depth = output.predicted_depth.float()
        # By position, since ZoeDepth has another name for these sizes.
        found = self.reader.processor.post_process_depth_estimation(output, sizes)
        maps = {str(at): each["predicted_depth"].reshape(sizes[at]) for at, each in enumerate(found)}
        return list(self.transfers.download(maps)().values())
