"""Images as vectors, and CLIP's kind: models that put images and texts in one space, and so can label images."""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardrun.errors import UsageError
from shardrun.inputs.items import TextItem
from shardrun.models.agreement import VECTORS
from shardrun.models.hf.handlers import HfClassify, Inputs, RowPerItem
from shardrun.models.hf.inputs import ModelFolder, Text, TextReader, Tokens
from shardrun.models.hf.pipelines import read_labels
from shardrun.models.options import Options


class EmbedImage(RowPerItem):
    """Embed with the model, or with one of its halves."""

    suffix, measure = ".npy", VECTORS
    options = ("normalize",)
    half = "get_image_features"

    def set_up(self, options: Options) -> None:
        self.normalize = options.flag("normalize", False)
        self.network = getattr(self.model, self.half, self.model)

    def outputs(self, inputs: Inputs) -> Tensor:
        vectors = _vectors(self.network(**inputs)).float()
        return torch.nn.functional.normalize(vectors) if self.normalize else vectors


class EmbedQuery(EmbedImage):
    """Embed texts in the space of the model's images."""

    half = "get_text_features"

    def as_given(self, text: str) -> str:
        return text.strip()

    def ignores_padding(self) -> bool:
        return not _is_siglip(self.model) and super().ignores_padding()

    def tokenise(self, batch: list[Text]) -> list[Tokens]:
        """SigLIP reads its vector at the last position, so it is given every text at full length, as in training."""
        rows, reader = super().tokenise(batch), self.reader
        for tokens in rows if _is_siglip(self.model) else ():
            for key, values in tokens.items():
                padding = [reader.pad_token if key == "input_ids" else 0] * (reader.positions - len(values))
                tokens[key] = padding + values if reader.tokenizer.padding_side == "left" else values + padding
        return rows


class EmbedImageOrText(EmbedImage):
    """It takes images, and embeds a text file only if the user chooses one. A folder's captions are thus left alone."""

    def set_up(self, options: Options) -> None:
        super().set_up(options)
        self._texts: EmbedQuery | None = None
        self._lock = threading.Lock()

    @property
    def texts(self) -> EmbedQuery:
        """It is made when first needed, since images need no tokenizer."""
        with self._lock:
            self._texts = self._texts or _text_half(self, self.normalize)
            return self._texts

    def load(self, item: Any) -> Any:
        is_text = isinstance(item, TextItem) or getattr(item, "name", "").lower().endswith(".txt")
        return self.texts.load(item) if is_text else super().load(item)

    def start(self, batch: list[Any]) -> Callable[[], list[Any]]:
        return self.texts.start(batch) if isinstance(batch[0], Text) else super().start(batch)


class LabelImage(HfClassify):
    """Compare each image with the texts of the user's labels, which are embedded once."""

    options = ("candidate_labels", "hypothesis_template", "top_k")

    @classmethod
    def needs(cls, source: ModelFolder) -> str | None:
        return "-o candidate_labels=A,B"

    def set_up(self, options: Options) -> None:
        model, texts = self.model, _text_half(self, normalize=True)
        self.labels, template = read_labels(options, "This is a photo of {}.")
        self.top_k = min(options.integer("top_k", 5), len(self.labels))
        self.activation = torch.nn.Sigmoid() if _is_siglip(model) else torch.nn.Softmax(1)
        if len(self.labels) == 1 and not _is_siglip(model):
            raise options.invalid("candidate_labels", "two or more labels, since this model's scores add up to 1")
        sentences = [template.format(label) for label in self.labels]
        if max(map(len, texts.reader.tokenizer(sentences)["input_ids"])) > texts.reader.limit:
            raise UsageError(f"A label is too long: with its template, it may have {texts.reader.limit} tokens.")
        vectors = torch.from_numpy(np.stack(texts.predict([texts.load(each) for each in sentences])))
        scale = model.logit_scale.float().exp() if hasattr(model, "logit_scale") else 1 / model.temperature.float()
        self._weights = vectors.to(model.device).T * scale.detach()
        self._bias = model.logit_bias.item() if hasattr(model, "logit_bias") else 0.0
        self.network = model.get_image_features

    def outputs(self, inputs: Inputs) -> Tensor:
        logits: Tensor = torch.nn.functional.normalize(_vectors(self.network(**inputs)).float()) @ self._weights
        return logits + self._bias


def _text_half(handler: RowPerItem, normalize: bool) -> EmbedQuery:
    source, model = handler.source, handler.model
    options = Options({"normalize": normalize}, EmbedQuery.options, source.name)
    texts = EmbedQuery(source, model, TextReader(source, model, options), options)
    texts.device = str(model.device)
    return texts


def _is_siglip(model: Any) -> bool:
    return "siglip" in model.config.model_type


def _vectors(output: Any) -> Tensor:
    """The model's own pooled output, or else a transformer's class token, or else the mean of a feature map."""
    pooled: Tensor | None = output if isinstance(output, Tensor) else output.get("pooler_output")
    if pooled is not None:
        return pooled.flatten(1)
    states: Tensor = output.last_hidden_state
    return states[:, 0] if states.ndim == 3 else states.mean((2, 3))
