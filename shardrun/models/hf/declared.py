"""What a model's files declare about its use: its labels, and the settings of sentence-transformers."""

import re
from pathlib import Path
from typing import Any

import torch

from shardrun.errors import UsageError
from shardrun.models.hf.files import read_json


class Declared:
    def __init__(self, name: str, folder: Path) -> None:
        self._name, self._folder = name, folder
        config, usage = read_json(folder / "config.json"), read_json(folder / "config_sentence_transformers.json")
        settings = read_json(folder / "sentence_bert_config.json")
        modules = read_json(folder / "modules.json")
        self.steps = [(step["type"].rpartition(".")[2], folder / step["path"]) for step in modules]
        """The kind and the folder of each step that sentence-transformers would run."""
        self.limit: int | None = settings.get("max_seq_length")
        self.lower_case: bool = settings.get("do_lower_case", False)
        self.prompt: str = (usage.get("prompts") or {}).get(usage.get("default_prompt_name")) or ""
        self.activation: str | None = (
            usage.get("activation_fn")
            or (config.get("sentence_transformers") or {}).get("activation_fn")
            or config.get("sbert_ce_default_activation_function")
        )
        labels = [str(label).lower() for label in (config.get("id2label") or {}).values()]
        self.judges_entailment = any(label.startswith("entail") for label in labels)
        self.pools = any(kind == "Pooling" for kind, _ in self.steps)
        # A model that was fine-tuned from a cross-encoder for another purpose inherits its activation.
        is_retrained = self.pools or (len(labels) != 1 and config.get("problem_type"))
        # Many rerankers, such as BGE's, differ from a classifier with one output only in their names.
        names = f"{folder.name if name.startswith('hf:/') else name} {Path(config.get('_name_or_path') or '').name}"
        is_named_so = len(labels) == 1 and re.search("rerank|cross.?encoder", names, re.IGNORECASE)
        seems_so = bool(self.activation or is_named_so) and not is_retrained
        self.is_cross_encoder = seems_so or usage.get("model_type") == "CrossEncoder"

    @property
    def needs_pairs(self) -> bool:
        return self.is_cross_encoder or self.judges_entailment

    @property
    def chats(self) -> bool:
        settings = read_json(self._folder / "tokenizer_config.json")
        return any(self._folder.glob("chat_template.*")) or bool(settings.get("chat_template"))

    def require_steps(self, *known: str) -> None:
        for kind, _ in self.steps:
            if kind not in known:
                raise self.unknown(f"a {kind} step")

    def unknown(self, what: str) -> UsageError:
        fix = "Run it with the sentence-transformers package in a handler."
        return UsageError(f"{self._name} has {what}, which shardrun does not know.\n{fix}")


def activation_named(name: str) -> Any:
    """It is looked up in torch.nn only, since importing the dotted name would let a settings file run anything."""
    return getattr(torch.nn, name.rpartition(".")[2])()
