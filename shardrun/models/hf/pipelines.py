"""The tasks with decoding rules of their own: generation, and the library's other pipelines."""

import ast
import copy
from typing import Any

import torch

from shardrun.errors import ItemError, UsageError
from shardrun.formats.encode import extension_of
from shardrun.models.hf.handlers import HfHandler
from shardrun.models.hf.inputs import Loaded, ModelFolder, length_class
from shardrun.models.llm.template import Template
from shardrun.models.options import Options
from shardrun.util.logs import log


def make_pipeline(task: str, model: Any, **parts: Any) -> Any:
    import transformers

    # Without `device`, the library would pick one itself.
    return transformers.pipeline(task, model=model, device=model.device, **parts)


class Generate(HfHandler):
    """Continue, answer, translate or summarise a text, with the model's own generation settings."""

    options = ("chat", "do_sample", "max_new_tokens", "num_beams", "prompt")
    other_suffixes = (".txt", ".md", ".npz")

    def set_up(self, options: Options) -> None:
        tokenizer, defaults = self.reader.tokenizer, self.model.generation_config
        self.prompt = options.text("prompt", "")
        for name in Template(self.prompt).names[:1]:
            message = "-o prompt goes before each text as it is, so {%s} is not filled in. --model llm:NAME fills it."
            log.warning(message, name, extra={"once": True})
        self.chat = options.flag("chat", bool(tokenizer.chat_template))
        if self.chat and not tokenizer.chat_template:
            raise options.invalid("chat", "false, since the model has no chat template")
        self.settings = {
            "max_new_tokens": options.integer("max_new_tokens", defaults.max_new_tokens or 256),
            "num_beams": options.integer("num_beams", defaults.num_beams or 1),
            "do_sample": options.flag("do_sample", bool(defaults.do_sample)),
            "num_return_sequences": 1,
            "pad_token_id": self.reader.pad_token,
        }
        self.is_decoder_only = not self.model.config.is_encoder_decoder
        if self.is_decoder_only:  # the text, the template and the answer share the model's positions
            template = len(self._as_chat("")["input_ids"]) + 2 if self.chat else 0
            self.reader.limit = min(
                self.reader.limit, self.reader.positions - self.settings["max_new_tokens"] - template
            )
            if self.reader.limit < 1:
                raise UsageError(f"The model has {self.reader.positions} positions in all. Lower -o max_new_tokens.")

    def ignores_padding(self) -> bool:
        """Padding for generation is on the left, and the library counts positions from the mask."""
        return True

    def as_given(self, text: str) -> str:
        """Put the prompt first. A file's last line feed is dropped, or the model would start a new paragraph."""
        return self.prompt + text.removesuffix("\n")

    def load(self, item: Any) -> Loaded:
        text, name = self.reader.read(item)
        text = self.as_given(text)
        loaded: Loaded = self.reader.encode(text, name, special_tokens=not self.chat)
        if not self.chat:
            return loaded
        if len(loaded.tensors["input_ids"]) == self.reader.limit:  # cut the text, never the template's ending
            text = self.reader.tokenizer.decode(loaded.tensors["input_ids"])
        else:
            text = loaded.content
        tensors = {key: torch.tensor(values) for key, values in self._as_chat(text).items()}
        return Loaded(tensors, length_class(len(tensors["input_ids"])), is_cut_off=loaded.is_cut_off)

    def run(self, batch: list[Loaded]) -> list[Any]:
        inputs = self.collate(batch, "left" if self.is_decoder_only else "right")
        tokens = self.model.generate(inputs["input_ids"], attention_mask=inputs["attention_mask"], **self.settings)
        new = tokens[:, inputs["input_ids"].shape[1] :] if self.is_decoder_only else tokens
        for loaded, answer in zip(batch, (new if self.is_decoder_only else new[:, 1:]).tolist(), strict=True):
            if self._was_stopped(answer):
                loaded.is_cut_off = True
                log.warning("Some answers stop at the limit of -o max_new_tokens.", extra={"once": True})
        texts = self.reader.tokenizer.batch_decode(new, skip_special_tokens=True)
        return (
            list(texts) if extension_of(self.suffix) in ("txt", "md") else [{"generated_text": text} for text in texts]
        )

    def _was_stopped(self, answer: list[int]) -> bool:
        """Whether an answer reached the limit with no end token. One that is forced there, as BART's is, is no end."""
        defaults, limit = self.model.generation_config, self.settings["max_new_tokens"]
        ends = defaults.eos_token_id if isinstance(defaults.eos_token_id, list) else [defaults.eos_token_id]
        checked = limit - (defaults.forced_eos_token_id is not None)
        return len(answer) >= limit and set(ends).isdisjoint(answer[:checked])

    def _as_chat(self, text: str) -> Any:
        messages = [{"role": "user", "content": text}]
        return self.reader.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)


class TextPipeline(HfHandler):
    """An unmodified text pipeline. It tokenizes for itself; the reader's tokens serve only for sorting and warnings."""

    pipeline: str
    settings: dict[str, Any]

    def set_up(self, options: Options) -> None:
        tokenizer = copy.deepcopy(self.reader.tokenizer)  # the pipeline reconfigures it, unseen by the loaders
        tokenizer.model_max_length, tokenizer.truncation_side = self.reader.limit, "right"
        tokenizer.padding_side = "right"  # as `ignores_padding` tests it
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token
        self.pipe = make_pipeline(self.pipeline, self.model, tokenizer=tokenizer)

    def run(self, batch: list[Loaded]) -> list[Any]:
        size = len(batch) if self.reader.pads else 1  # zero-shot's hypotheses differ in length even if texts do not
        return list(self.pipe([one.content for one in batch], batch_size=size, **self.settings))


class TagTokens(TextPipeline):
    pipeline = "token-classification"
    options = ("aggregation_strategy",)

    def set_up(self, options: Options) -> None:
        super().set_up(options)
        strategies = ("none", "simple", "first", "average", "max")
        self.settings = {"aggregation_strategy": options.choice("aggregation_strategy", strategies, "none")}


class FillMask(TextPipeline):
    pipeline = "fill-mask"
    options = ("top_k",)

    def set_up(self, options: Options) -> None:
        super().set_up(options)
        self.settings = {"top_k": options.integer("top_k", 5), "tokenizer_kwargs": {"truncation": True}}

    def load(self, item: Any) -> Loaded:
        text, name = self.reader.read(item)
        loaded: Loaded = self.reader.encode(text, name)
        if self.reader.tokenizer.mask_token_id not in loaded.tensors["input_ids"]:
            raise ItemError(f"{name} has no {self.reader.tokenizer.mask_token} to fill. For vectors, use --task embed.")
        return loaded

    def run(self, batch: list[Loaded]) -> list[Any]:
        results = super().run(batch)
        return [results] if len(batch) == 1 else results  # this pipeline unwraps a list of one


class ZeroShot(TextPipeline):
    pipeline = "zero-shot-classification"
    options = ("candidate_labels", "hypothesis_template", "multi_label")
    other_suffixes = (".npz",)

    @classmethod
    def needs(cls, source: ModelFolder) -> str | None:
        return "-o candidate_labels=A,B" if source.declared.judges_entailment else None

    def set_up(self, options: Options) -> None:
        config = self.model.config  # the pipeline looks only at `label2id`, which a fine-tuned model may not fill in
        config.label2id = {label: index for index, label in config.id2label.items()} | (config.label2id or {})
        super().set_up(options)
        labels, template = read_labels(options, "This example is {}.")
        if self.pipe.entailment_id < 0:
            message = "%s has no class named entailment, so its last is used. That is right only for a model of NLI."
            log.warning(message, self.source.name, extra={"once": True})
        multi_label = options.flag("multi_label", False)
        self.settings = {"candidate_labels": labels, "hypothesis_template": template, "multi_label": multi_label}
        self.reader.limit -= max(self.reader.count(template.format(label)) for label in labels)


def read_labels(options: Options, default_template: str) -> tuple[list[str], str]:
    """Return the user's labels, which are "a,b" or a list, and the sentence that each is put in."""
    text = options.text("candidate_labels", "")
    words = ast.literal_eval(text) if text.startswith(("['", '["', "('")) else text.split(",")
    if not (labels := [word.strip() for word in words if word.strip()]):
        raise UsageError("This model classifies by labels that you give it: -o candidate_labels=sport,politics,science")
    if "{}" not in (template := options.text("hypothesis_template", default_template)):
        raise options.invalid("hypothesis_template", "a sentence with {} where the label goes")
    return labels, template
