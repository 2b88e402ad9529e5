"""A Whisper with random weights, and Transformers' pipeline as a peer: make FOLDER SHAPE, or hear FOLDER DEVICE WAV…"""

import itertools
import json
import sys
import time
import warnings
import wave
from pathlib import Path

import numpy as np
import torch
import transformers

_SHAPES = {"base": (512, 8, 6, 80), "small": (64, 2, 2, 32)}
"""Width, heads, layers, and the tokens that each window gets. Half a minute of English has about 80."""
_WORDS = 50257


def make(folder: Path, shape: str) -> None:
    """Its words depend on the sound, so that a mix-up shows, and it ends each text at the same length."""
    width, heads, layers, length = _SHAPES[shape]
    languages = [f"<|{code}|>" for code in list(transformers.models.whisper.tokenization_whisper.LANGUAGES)[:99]]
    tasks = ["<|translate|>", "<|transcribe|>", "<|startoflm|>", "<|startofprev|>", "<|nocaptions|>"]
    special = ["<|endoftext|>", "<|startoftranscript|>", *languages, *tasks, "<|notimestamps|>"]
    words = [*(f"Ġw{at}" for at in range(_WORDS - 1)), ""]  # CTranslate2 knows a multilingual model by the empty one
    ids = {token: at for at, token in enumerate(words + special)}
    sizes = {"layers": layers, "attention_heads": heads, "ffn_dim": 4 * width}
    sizes = {f"{half}_{key}": value for half in ("encoder", "decoder") for key, value in sizes.items()}
    marks = {"decoder_start_token_id": _WORDS + 1} | dict.fromkeys(
        ("bos_token_id", "eos_token_id", "pad_token_id"), _WORDS
    )
    torch.manual_seed(0)
    model = transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(d_model=width, **sizes, **marks))
    encoder, decoder = model.get_encoder(), model.get_decoder()
    with torch.no_grad():
        encoder.conv1.weight *= 10
        encoder.conv2.weight.normal_(0, 2 / width**0.5)
        for layer in decoder.layers:
            for each in layer.encoder_attn.children():
                each.weight.normal_(0, 1.2 / width**0.5)
        decoder.embed_tokens.weight.normal_(0, 3 / width**0.5)[:, 0] = 0
        decoder.embed_tokens.weight[_WORDS, 0] = 20
        decoder.embed_tokens.weight[ids["<|en|>"], 0] = -20  # or a close call of language would change every word
        positions = decoder.embed_positions.weight.normal_(0, 1.5 * layers**0.5)
        positions[:, 0] = -6 * layers**0.5
        positions[length + 3 :, 0] = 100
    model.generation_config = transformers.GenerationConfig(
        **marks,
        is_multilingual=True,
        max_length=448,
        suppress_tokens=list(range(_WORDS + 1, model.config.vocab_size)),
        lang_to_id={token: ids[token] for token in languages},
        task_to_id={task: ids[f"<|{task}|>"] for task in ("transcribe", "translate")},
        no_timestamps_token_id=ids["<|notimestamps|>"],
        alignment_heads=[[layers - 1, head] for head in range(heads)],
    )
    model.save_pretrained(folder)
    transformers.WhisperFeatureExtractor().save_pretrained(folder)
    (folder / "vocab.json").write_text(json.dumps(ids))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    tokenizer = transformers.WhisperTokenizer.from_pretrained(folder, pad_token=special[0])
    tokenizer.add_special_tokens({"additional_special_tokens": special[1:]})
    tokenizer.save_pretrained(folder)


def hear(folder: str, device: str, *files: str) -> None:
    """Print the time and the count of recordings, until killed. It is told the language, and its sound is in memory."""
    sounds, (dtype, batch) = [], (torch.float32, 4) if device == "cpu" else (torch.float16, 64)
    for file in files:
        with wave.open(file) as sound:
            sounds.append(np.frombuffer(sound.readframes(sound.getnframes()), np.int16) / np.float32(32768))
    torch.backends.cuda.enable_cudnn_sdp(False)  # it would plan at every new length
    pipe = transformers.pipeline("automatic-speech-recognition", folder, device=device, dtype=dtype)
    settings = {"batch_size": batch, "num_workers": 1, "generate_kwargs": {"language": "en", "num_beams": 5}}
    for count, _ in enumerate(pipe((each for each in itertools.cycle(sounds)), **settings), 1):
        if not count % batch:
            print(time.monotonic(), count, flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    make(Path(sys.argv[2]), sys.argv[3]) if sys.argv[1] == "make" else hear(*sys.argv[2:])
