"""What a Whisper folder says of its model: its sizes, its tokens and its rules for decoding."""

import itertools
from collections.abc import Iterable
from pathlib import Path

from shardrun.errors import UsageError
from shardrun.models.hf.files import read_json

_MULTILINGUAL_VOCABULARY = 51865


class WhisperFolder:
    """It is read without Transformers, which takes seconds to import."""

    def __init__(self, name: str, folder: Path, trusted: bool) -> None:
        from tokenizers.decoders import ByteLevel

        self.name, self.folder, self.trusted = name, folder, trusted
        config = read_json(folder / "config.json")
        rules = read_json(folder / "generation_config.json") or config | {"forced_decoder_ids": None}
        self.bands: int = config["num_mel_bins"]
        self.positions: int = config["max_source_positions"]
        """The encoder gives this many vectors, one for every 20 ms."""
        self.most_tokens: int = config["max_target_positions"] // 2
        layers, heads = config["decoder_layers"], config["decoder_attention_heads"]
        self.bytes_to_decode: int = 4 * (2 * layers + 1) * self.positions * config["d_model"]
        """What a window takes in float32 while it is decoded."""
        self.bytes_of_attention: int = 4 * config["encoder_attention_heads"] * self.positions**2

        self.ids = _read_tokens(folder)
        if "<|notimestamps|>" not in self.ids:
            raise UsageError(f"{name} has no tokenizer. Add it with tokenizer.save_pretrained().")
        self._texts = {number: token for token, number in self.ids.items() if token[:2] not in ("", "<|")}
        self._decoder = ByteLevel()
        self.start, self.end = self.ids["<|startoftranscript|>"], self.ids["<|endoftext|>"]
        self.no_speech = self.ids.get("<|nospeech|>") or self.ids["<|nocaptions|>"]
        is_multilingual = rules.get("is_multilingual", config["vocab_size"] >= _MULTILINGUAL_VOCABULARY)
        languages = range(self.start + 1, self.ids["<|translate|>"]) if is_multilingual else ()
        self.languages = {number: token[2:-2] for token, number in self.ids.items() if number in languages}
        """The code of each language by its token. A model of English alone has none."""

        self.suppressed: list[int] = rules.get("suppress_tokens") or []
        self.suppressed_first: list[int] = rules.get("begin_suppress_tokens") or []
        forced = dict(rules.get("forced_decoder_ids") or ())
        self.own_language: str | None = rules.get("language") or self.languages.get(forced.get(1, -1))
        """A model that was fine-tuned for one language, or to translate, says so."""
        self.translates = rules.get("task") == "translate" or forced.get(2) == self.ids["<|translate|>"]
        # A distilled model may still name the layers of its teacher.
        named = [(layer, head) for layer, head in rules.get("alignment_heads") or () if layer < layers]
        self.alignment_heads = named or list(itertools.product(range(layers // 2, layers), range(heads)))

    def prompt(self, language: str, translates: bool) -> list[int]:
        task = (language, "translate" if translates else "transcribe") if self.languages else ()
        return [self.start, *(self.ids[f"<|{word}|>"] for word in (*task, "notimestamps"))]

    def only_text(self, tokens: Iterable[int]) -> list[int]:
        return [token for token in tokens if token in self._texts]

    def text_of(self, tokens: Iterable[int]) -> str:
        return str(self._decoder.decode([self._texts[token] for token in tokens]))


def _read_tokens(folder: Path) -> dict[str, int]:
    if whole := read_json(folder / "tokenizer.json"):
        return {**whole["model"]["vocab"], **{each["content"]: each["id"] for each in whole["added_tokens"]}}
    return {**read_json(folder / "vocab.json"), **read_json(folder / "added_tokens.json")}
