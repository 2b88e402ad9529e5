"""Text models that classify or embed, as exported graphs, so that later workers need not import Transformers.

The stand-ins offer just what `TextReader`, `Chunks` and those two tasks use of the library's model and tokenizer.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from shardrun.models.hf.inputs import NO_LIMIT, ModelFolder, TextReader
from shardrun.models.options import Options
from shardrun.models.torch import cache, programs

LIBRARIES = ("transformers", "tokenizers")
_FIELDS = {"input_ids": "ids", "token_type_ids": "type_ids", "attention_mask": "attention_mask"}
_TRIAL_TEXTS = ["", "a good film", " It's  NAÏVE:\n3.14 <s> [SEP] 映画 😀 "]
_TRIAL_PAIRS = [(first, second) for first in _TRIAL_TEXTS[1:] for second in _TRIAL_TEXTS]


def load(
    source: ModelFolder, identity: object, embeds: bool, device: str, load_model: Callable[[], Any]
) -> tuple[ModelFolder, "ExportedModel"] | None:
    """Return stand-ins for the folder and the model, or None. `identity` is the cache's key for that model."""
    facts = cache.kept(("hf", identity), lambda: _export(source, load_model(), embeds), LIBRARIES)

    def original() -> nn.Module:
        return _OneOutput(load_model().to(device), facts["inputs"], embeds, facts["config"]["pad_token_id"])

    if (program := programs.load(facts["graph"], device, original, tuned=True)) is None:
        return None
    tokenizer = facts["tokenizer"] and _Tokenizer(facts["inputs"], **facts["tokenizer"])
    return replace(source, tokenizer=tokenizer), ExportedModel(program, facts, device)


def _export(source: ModelFolder, model: Any, embeds: bool) -> dict[str, Any]:
    reader = TextReader(source, model, Options({}, (), source.name))
    short, longer = (each.tensors for each in reader.examples())
    padding = {key: reader.pad_token if key == "input_ids" else 0 for key in short}
    padded = tuple(pad_sequence([short[key], longer[key], short[key]], True, pad) for key, pad in padding.items())
    bounds = [(1, None), (2, None if reader.positions == NO_LIMIT else reader.positions)]
    network = _OneOutput(model, list(short), embeds, reader.pad_token)
    labels = {name: getattr(model.config, name) for name in ("num_labels", "id2label", "problem_type")}
    return {
        "graph": programs.export(network, [padded, tuple(each[None] for each in longer.values())], bounds),
        "inputs": list(short),
        "config": labels | {"pad_token_id": reader.pad_token, "max_position_embeddings": reader.positions},
        "parameters": model.num_parameters(),
        "dtype": model.dtype,
        "tokenizer": _describe(reader.tokenizer, list(short)),
    }


class _OneOutput(nn.Module):
    """The library's model as a function from tensors to its token vectors or its logits."""

    def __init__(self, model: Any, keys: list[str], embeds: bool, pad_token: int) -> None:
        super().__init__()
        model.config.get_text_config().pad_token_id = pad_token
        self.model = model.get_encoder() if embeds and model.config.is_encoder_decoder else model
        self._keys, self._output = keys, "last_hidden_state" if embeds else "logits"
        self.eval().requires_grad_(False)

    def forward(self, *tensors: Tensor) -> Any:
        return getattr(self.model(**dict(zip(self._keys, tensors, strict=True))), self._output)


class _Config(SimpleNamespace):
    is_encoder_decoder = False

    def get_text_config(self) -> Self:
        return self


class ExportedModel(nn.Module):
    base_model = None

    def __init__(self, program: programs.Program, facts: dict[str, Any], device: str) -> None:
        super().__init__()
        self.program, self.config = program, _Config(**facts["config"])
        self.device, self.dtype = torch.device(device), facts["dtype"]
        self._keys, self._count = facts["inputs"], int(facts["parameters"])

    def num_parameters(self) -> int:
        return self._count

    def forward(self, **inputs: Tensor) -> Any:
        output = self.program(*(inputs[key] for key in self._keys))
        return SimpleNamespace(logits=output, last_hidden_state=output)


@dataclass
class _Tokenizer:
    """The `tokenizers` object that the library's tokenizer wraps."""

    keys: list[str]
    definition: str
    splits_special_tokens: bool
    all_special_ids: list[int]
    model_max_length: int
    pad_token_id: int | None
    eos_token_id: int | None
    is_fast = True

    def __post_init__(self) -> None:
        import tokenizers

        self._backend = tokenizers.Tokenizer.from_str(self.definition)
        self._backend.encode_special_tokens = self.splits_special_tokens

    def __len__(self) -> int:
        return int(self._backend.get_vocab_size())

    def __call__(
        self,
        text: str | list[Any],
        add_special_tokens: bool = True,
        return_special_tokens_mask: bool = False,
        return_offsets_mapping: bool = False,
    ) -> dict[str, Any]:
        fields = {key: _FIELDS[key] for key in self.keys}
        fields |= {"special_tokens_mask": "special_tokens_mask"} if return_special_tokens_mask else {}
        fields |= {"offset_mapping": "offsets"} if return_offsets_mapping else {}
        encode = self._backend.encode_batch if return_offsets_mapping else self._backend.encode_batch_fast
        encodings = encode([text] if isinstance(text, str) else text, add_special_tokens=add_special_tokens)
        columns = {key: [getattr(each, field) for each in encodings] for key, field in fields.items()}
        return {key: column[0] for key, column in columns.items()} if isinstance(text, str) else columns


def _describe(tokenizer: Any, keys: list[str]) -> dict[str, Any] | None:
    """Return the arguments of a `_Tokenizer`, or None if the library's class does more than call its backend."""
    from transformers import PreTrainedTokenizerFast as Plain

    methods = ("__call__", "_encode_plus", "_convert_encoding")
    if any(getattr(type(tokenizer), name, None) is not getattr(Plain, name, object()) for name in methods):
        return None
    try:
        definition = tokenizer.backend_tokenizer.to_str()
    except Exception:  # a step of it is written in Python, as RoFormer's is
        return None
    facts = {name: getattr(tokenizer, name) for name in ("all_special_ids", "pad_token_id", "eos_token_id")}
    facts["definition"], facts["splits_special_tokens"] = definition, bool(tokenizer.split_special_tokens)
    facts["model_max_length"] = min(int(tokenizer.model_max_length), NO_LIMIT)
    if not set(keys) <= _FIELDS.keys():
        return None
    ours = _Tokenizer(keys, **facts)
    return facts if all(ours(trial) == dict(tokenizer(trial)) for trial in (_TRIAL_TEXTS, _TRIAL_PAIRS)) else None
