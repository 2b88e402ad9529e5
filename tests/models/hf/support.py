"""What the Transformers tests share: real models' names, and small models and sounds made on the spot."""

import json
import shutil
import subprocess
import wave

import numpy as np
import pytest

from shardrun import Item
from shardrun.models.base import Placement
from shardrun.models.hf import files as hf_files
from shardrun.models.hf import load as hf_model

SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "good", "bad", "film", "query", "user", "bot"]
SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
STORY = (
    "Good morning and welcome to the news. The weather is very good today, and the children are playing in the "
    "garden. The president will visit the city on Monday. Many people are waiting at the station. The price of "
    "bread is going up again. Our team won the game last night. A new hospital will open in the spring. "
    "Scientists have found water on the moon. Please remember to close the window before you leave the house. "
    "The last word is computer."
)

needs_ffmpeg = pytest.mark.skipif(shutil.which("ffmpeg") is None, reason="ffmpeg is not installed")


def build(name, task=None, **options):
    return hf_model.build(str(name), task, options, Placement())


def build_plain(name, task=None, **options):
    """Build without exporting, which takes a second for each new model."""
    return build(name, task, fast_paths=False, **options)


def run(handler, items):
    """Predict as a worker does: one batch for each shape."""
    loaded = [handler.load(item) for item in items]
    results = {}
    for shape in {one.shape for one in loaded}:
        places = [place for place, one in enumerate(loaded) if one.shape == shape]
        results.update(zip(places, handler.predict([loaded[place] for place in places]), strict=True))
    return [results[place] for place in range(len(items))]


def library(task, name, **keywords):
    from transformers import pipeline

    return pipeline(task, model=str(hf_files.locate(str(name))), device="cpu", **keywords)


def save_small(folder, architecture, **config):
    """Save a model with random weights, large enough that its answers depend on its input."""
    import torch
    import transformers

    torch.manual_seed(0)
    model_class = getattr(transformers, architecture)
    model_class(model_class.config_class(**{"initializer_range": 0.5, **config})).save_pretrained(folder)
    return folder


def save_small_bert(folder, architecture="BertForSequenceClassification", **config):
    from transformers import BertTokenizerFast

    save_small(folder, architecture, **SMALL, vocab_size=len(WORDS), max_position_embeddings=16, **config)
    (folder / "vocab.txt").write_text("\n".join(WORDS))
    BertTokenizerFast.from_pretrained(folder).save_pretrained(folder)
    return folder


def write_json(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value))


def tone(seconds, rate, hertz=440):
    return 0.5 * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)


def write_wav(path, samples, rate, width=2):
    """`samples` is from -1 to 1, with a column per channel if there are several."""
    samples = samples.reshape(len(samples), -1)
    whole = np.round(samples * 2 ** (8 * width - 1)).astype("<i8") + (128 if width == 1 else 0)
    with wave.open(str(path), "wb") as file:
        file.setparams((samples.shape[1], width, rate, 0, "NONE", ""))
        file.writeframes(whole.reshape(-1, 1).view(np.uint8)[:, :width].tobytes())
    return Item(path)


def speak(path, text):
    """Real speech where espeak-ng is installed, and otherwise a tone about as long."""
    if shutil.which("espeak-ng") is None:
        return write_wav(path, tone(len(text) / 12, 22050), 22050)
    subprocess.run(["espeak-ng", "-v", "en-us", "-s", "135", "-w", path, text], check=True)
    return Item(path)


def save_small_clip(folder, architecture="CLIPModel"):
    """A model of CLIP's kind, with the tokenizer of the small BERT. The library gives SigLIP 64 tokens."""
    import torch
    import transformers

    is_siglip = architecture.startswith("Siglip")
    text = {**SMALL, "vocab_size": len(WORDS), "max_position_embeddings": 64 if is_siglip else 16}
    text |= {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
    torch.manual_seed(0)
    kind = getattr(transformers, architecture)
    model = kind(kind.config_class(text_config=text, vision_config={**SMALL, "image_size": 32, "patch_size": 16}))
    if hasattr(model, "logit_bias"):
        model.logit_scale.data.fill_(2)
        model.logit_bias.data.fill_(-1)
    model.save_pretrained(folder)
    inputs = ["input_ids"] if is_siglip else ["input_ids", "attention_mask"]
    vocabulary = {word: at for at, word in enumerate(WORDS)}
    transformers.BertTokenizer(vocabulary, model_input_names=inputs).save_pretrained(folder)
    return with_images(folder)


def with_images(folder):
    import transformers

    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(folder)
    return folder


def save_small_depth(folder, architecture="DepthAnythingForDepthEstimation"):
    import transformers

    backbone = {"model_type": "dinov2", "hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2}
    backbone |= {"image_size": 32, "patch_size": 16, "out_indices": [1, 2, 3, 4], "reshape_hidden_states": False}
    sizes = {"neck_hidden_sizes": [8] * 4, "fusion_hidden_size": 8, "backbone_config": backbone}
    if architecture.startswith("Zoe"):
        sizes |= {"bottleneck_features": 8, "num_relative_features": 8, "bin_embedding_dim": 8}
        processor = transformers.ZoeDepthImageProcessor(size={"height": 64, "width": 64})
    else:
        sizes |= {"patch_size": 16, "reassemble_hidden_size": 16, "head_hidden_size": 8}
        processor = transformers.DPTImageProcessor(size=64, keep_aspect_ratio=True, ensure_multiple_of=16)
    processor.save_pretrained(save_small(folder, architecture, **sizes, initializer_range=0.2))
    return folder


def save_photos(folder):
    from PIL import Image

    for number, size in enumerate([(40, 50, 3), (33, 21, 3)]):
        Image.fromarray(np.random.default_rng(number).integers(0, 255, size, np.uint8)).save(folder / f"{number}.png")
    return [Item(folder / "0.png"), Item(folder / "1.png")]


def start_late(sound, path, seconds, *options):
    """Make a video whose sound starts so long after its picture."""
    picture = f"ffmpeg -v error -f lavfi -i color=s=32x32:r=5:d={seconds + 5} -itsoffset {seconds}".split()
    subprocess.run([*picture, "-i", sound.path, "-c:v", "mpeg4", "-c:a", "aac", *options, path], check=True)
    return Item(path)
