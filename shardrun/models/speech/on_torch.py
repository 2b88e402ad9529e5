"""Whisper on a GPU, through torch and the layers of Transformers' model.

The library's `generate` gives every beam its own copy of the sound's keys and values, and moves them at each step. They
are most of the memory, so here a window's beams share them.
"""

import importlib.metadata
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from shardrun.errors import HalfPrecisionError, ItemError
from shardrun.inputs.decode.audio import Samples
from shardrun.models.base import Placement
from shardrun.models.hf.inputs import ModelFolder
from shardrun.models.hf.tasks import load_trained
from shardrun.models.options import Options
from shardrun.models.speech.beams import beam_search
from shardrun.models.speech.checkpoint import WhisperFolder
from shardrun.models.speech.engine import SMOOTHING, Hypothesis, WhisperEngine
from shardrun.models.speech.words import token_starts
from shardrun.models.torch.precision import dtype_name, half_precision, read_precision
from shardrun.models.torch.runtime import prepare_torch, require_cudnn, set_threads


def load_whisper(whisper: WhisperFolder, dtype: torch.dtype) -> Any:
    source = ModelFolder(whisper.name, whisper.folder, whisper.trusted)
    return load_trained(source, "AutoModelForSpeechSeq2Seq", "automatic-speech-recognition", dtype)


class TorchEngine(WhisperEngine):
    def __init__(self, whisper: WhisperFolder, options: Options, placement: Placement) -> None:
        prepare_torch(placement)
        self._whisper, self._device = whisper, placement.device
        in_half = half_precision(options, self._device) == "fp16"  # Whisper was trained in it
        self._dtype = torch.float16 if in_half else read_precision(options, self._device)
        torch.backends.cuda.enable_cudnn_sdp(False)  # it plans for up to half a second at every new length
        require_cudnn(model := load_whisper(whisper, self._dtype), self._device)
        self._model = model.to(self._device).eval()
        if compiled := options.flag("compile", False):
            self._model.get_encoder().compile(dynamic=True)
        versions = f"transformers {importlib.metadata.version('transformers')}, torch {torch.__version__}"
        self.runtime = f"{versions}, {dtype_name(model.dtype)}{', compiled' if compiled else ''}"

    def set_threads(self, count: int) -> None:
        set_threads(count)

    @torch.inference_mode()
    def encode(self, spectrograms: list[Samples]) -> list[Any]:
        features = torch.from_numpy(np.stack(spectrograms)).to(self._device).to(self._dtype)
        return list(self._model.get_encoder()(features).last_hidden_state)

    @torch.inference_mode()
    def languages(self, encoded: list[Any]) -> list[str]:
        whisper = self._whisper
        chances = _Decoder(self._model, encoded)(self._tensor([[whisper.start]] * len(encoded)))[:, 0]
        codes = list(whisper.languages.values())
        return [codes[best] for best in chances[:, self._tensor(list(whisper.languages))].argmax(1).tolist()]

    @torch.inference_mode()
    def decode(self, encoded: list[Any], prompts: list[list[int]], beams: int) -> list[Hypothesis]:
        whisper, decoder = self._whisper, _Decoder(self._model, encoded)
        logits, banned = decoder(self._tensor(prompts)), self._tensor(whisper.suppressed)
        no_speech = logits[:, 0].softmax(1)[:, whisper.no_speech].tolist()

        def chances(logits: Tensor) -> Tensor:
            return logits[:, -1].index_fill(1, banned, -torch.inf).log_softmax(1)

        def step(tokens: Tensor, rows: Tensor, windows: Tensor | None) -> Tensor:
            decoder.keep(rows, windows)
            return chances(decoder(tokens[:, None]))

        first = chances(logits.index_fill(2, self._tensor(whisper.suppressed_first), -torch.inf))
        found = beam_search(first, step, beams, whisper.end, whisper.most_tokens)
        return [Hypothesis(*best, chance) for best, chance in zip(found, no_speech, strict=True)]

    @torch.inference_mode()
    def align(
        self, encoded: list[Any], prompts: list[list[int]], texts: list[list[int]], steps: list[int]
    ) -> list[list[int]]:
        starts = []
        for one, prompt, text, count in zip(encoded, prompts, texts, steps, strict=True):
            (decoder := _Decoder(self._model, [one]))(self._tensor([[*prompt, *text, self._whisper.end]]))
            heads = [decoder.attention(layer, head, count) for layer, head in self._whisper.alignment_heads]
            spread, mean = torch.std_mean(weights := torch.stack(heads), 1, correction=0, keepdim=True)
            padded = functional.pad((weights - mean) / spread.clamp_min(1e-12), (SMOOTHING // 2,) * 2, "reflect")
            smooth = padded.unfold(2, SMOOTHING, 1).median(3).values.mean(0)
            starts.append(token_starts(smooth[len(prompt) - 1 : -1].cpu().numpy()))
        return starts

    def _tensor(self, tokens: list[Any]) -> Tensor:
        return torch.tensor(tokens, dtype=torch.long, device=self._device)


class _Decoder:
    """The decoder for one batch, with the keys and values so far. Each window has the same number of rows."""

    def __init__(self, model: Any, encoded: list[Tensor]) -> None:
        self._network, self._head = model.get_decoder(), model.get_output_embeddings()
        self._heads, sound = model.config.decoder_attention_heads, torch.stack(encoded)
        self._sound = [self._keys_and_values(layer.encoder_attn, sound) for layer in self._network.layers]
        self._past: list[Tensor] = []
        self._queries: list[Tensor] = []

    def __call__(self, tokens: Tensor) -> Tensor:
        """Return the logits after each of rows x tokens. Only the first call may give a row several tokens."""
        before, pasts, self._past, self._queries = self._past[0].shape[3] if self._past else 0, self._past, [], []
        states = self._network.embed_tokens(tokens) + self._network.embed_positions.weight[before:][: tokens.shape[1]]
        for layer, sound in zip(self._network.layers, self._sound, strict=True):
            past = self._keys_and_values(layer.self_attn, normal := layer.self_attn_layer_norm(states))
            self._past.append(past := torch.cat([pasts.pop(0), past], 3) if before else past)
            queries = self._split(layer.self_attn.q_proj(normal))
            mixed = functional.scaled_dot_product_attention(queries, past[0], past[1], is_causal=not before)
            states = states + layer.self_attn.out_proj(mixed.transpose(1, 2).reshape(states.shape))
            queries = layer.encoder_attn.q_proj(layer.encoder_attn_layer_norm(states))
            self._queries.append(queries := self._split(queries.view(sound.shape[1], -1, states.shape[2])))
            mixed = functional.scaled_dot_product_attention(queries, sound[0], sound[1])
            states = states + layer.encoder_attn.out_proj(mixed.transpose(1, 2).reshape(states.shape))
            states = states + layer.fc2(layer.activation_fn(layer.fc1(layer.final_layer_norm(states))))
        logits: Tensor = self._head(self._network.layer_norm(states))
        if not logits.amax().isfinite():  # decoding would turn it into a word
            raise (ItemError if logits.dtype == torch.float32 else HalfPrecisionError)("The output is not a number.")
        return logits.float()

    def keep(self, rows: Tensor, windows: Tensor | None) -> None:
        """Go on with these rows, and if `windows` is given, only with those windows."""
        for at in range(len(self._past)):
            self._past[at] = self._past[at].index_select(1, rows)
            if windows is not None:
                self._sound[at] = self._sound[at].index_select(1, windows)

    def attention(self, layer: int, head: int, steps: int) -> Tensor:
        """Return how much each token of the last call heeded each of the first window's first steps."""
        queries, keys = self._queries[layer][0, head].float(), self._sound[layer][0, 0, head, :steps].float()
        return torch.softmax(queries @ keys.T / keys.shape[1] ** 0.5, 1)

    def _keys_and_values(self, attention: Any, states: Tensor) -> Tensor:
        return torch.stack([self._split(attention.k_proj(states)), self._split(attention.v_proj(states))])

    def _split(self, states: Tensor) -> Tensor:
        return states.view(*states.shape[:2], self._heads, -1).transpose(1, 2)
