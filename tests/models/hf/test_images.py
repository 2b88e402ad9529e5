"""CLIP's kind and depth, against the library's own pipelines."""

from pathlib import Path

import numpy as np
import pytest
import skimage
import torch
import transformers
from PIL import Image

from shardrun import Item, UsageError
from shardrun.inputs.decode.images import IMAGE_GLOBS
from shardrun.models.agreement import Agreement
from tests.models.hf.support import build, library, run, save_photos, save_small_clip, save_small_depth

LABELS = ["a good film", "bad", "user bot"]


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return save_photos(tmp_path_factory.mktemp("photos"))


@pytest.fixture(scope="module", params=["CLIPModel", "SiglipModel"])
def clip(request, tmp_path_factory):
    return save_small_clip(tmp_path_factory.mktemp("clip"), request.param)


def assert_labels_as_the_library(model, photos, **options):
    results = run(build(model, **options), photos)
    expected = library("zero-shot-image-classification", model)([str(photo.path) for photo in photos], **options)
    for result, wanted in zip(results, expected, strict=True):
        assert result["predictions"] == [
            each
            | {"index": options["candidate_labels"].index(each["label"]), "score": pytest.approx(each["score"], 1e-3)}
            for each in wanted
        ]
    return results


@pytest.mark.parametrize("options", [{}, {"hypothesis_template": "query {} film"}])
def test_images_are_labelled_as_by_the_library(clip, photos, options):
    assert_labels_as_the_library(clip, photos, candidate_labels=LABELS, **options)


def test_siglip_is_padded_on_the_side_that_its_tokenizer_says(tmp_path, photos):
    folder = save_small_clip(tmp_path, "SiglipModel")
    transformers.AutoTokenizer.from_pretrained(folder, padding_side="left").save_pretrained(folder)
    assert_labels_as_the_library(folder, photos, candidate_labels=LABELS)


def test_the_labels_are_embedded_only_once(clip, photos):
    handler = build(clip, "classify", candidate_labels="good, bad,film", top_k=2)
    handler.model.text_model.register_forward_hook(lambda *_: pytest.fail("the labels were embedded again"))
    assert [len(each["predictions"]) for each in run(handler, photos)] == [2, 2]


def test_labels_that_could_give_no_true_answer_are_refused(tmp_path):
    folder = save_small_clip(tmp_path)
    for labels, message in ((",", "-o candidate_labels="), ("good", "two or more"), ("a," + "bad " * 20, "too long")):
        with pytest.raises(UsageError, match=message):
            build(folder, candidate_labels=labels)


def test_texts_are_embedded_in_the_space_of_the_images(clip, photos, tmp_path):
    model, tokenizer = transformers.AutoModel.from_pretrained(clip), transformers.AutoTokenizer.from_pretrained(clip)
    texts, limit = [*LABELS, "good film " * 50], model.config.text_config.max_position_embeddings
    tokens = tokenizer(texts, padding="max_length", truncation=True, max_length=limit, return_tensors="pt")
    images = transformers.AutoImageProcessor.from_pretrained(clip)([Image.open(each.path) for each in photos])
    with torch.no_grad():
        expected = model(**tokens, pixel_values=torch.stack(images["pixel_values"]))
    of_rows = build(clip, column="text", normalize=True)
    assert (of_rows.task, of_rows.include) == ("embed", ("*.txt",))
    batch = [of_rows.load({"id": 1, "text": text}) for text in texts]
    np.testing.assert_allclose(of_rows.predict(batch), expected.text_embeds, atol=1e-5)
    assert [each.is_cut_off for each in batch] == [False, False, False, True]

    (tmp_path / "query.txt").write_text(f"{texts[0]}\n")
    of_files = build(clip, normalize=True)
    assert (of_files.task, of_files.include) == ("embed", IMAGE_GLOBS)
    vectors = run(of_files, [*photos, Item(tmp_path / "query.txt")])
    np.testing.assert_allclose(vectors, [*expected.image_embeds, expected.text_embeds[0]], atol=1e-5)


def test_a_copy_in_half_precision_runs_what_the_first_loaded(clip, photos, tmp_path):
    (tmp_path / "query.txt").write_text(LABELS[0])
    for item, options in ((Item(tmp_path / "query.txt"), {}), (photos[0], {"candidate_labels": LABELS})):
        exact, half = (build(clip, precision=precision, **options) for precision in ("fp32", "bf16"))
        batch = [exact.load(item)]
        assert exact.measure.compare(*exact.predict(batch), *half.predict(batch)).error < 0.05


@pytest.mark.parametrize("architecture", ["DepthAnythingForDepthEstimation", "ZoeDepthForDepthEstimation"])
def test_depth_is_the_librarys_at_each_images_own_size(tmp_path, photos, architecture):
    handler, pipe = build(save_small_depth(tmp_path, architecture)), library("depth-estimation", tmp_path)
    assert (handler.task, handler.suffix) == ("depth-estimation", ".npy")
    depths = run(handler, [*photos, photos[0]])
    assert [(each.shape, each.dtype) for each in depths[:2]] == [((40, 50), np.float32), ((33, 21), np.float32)]
    for photo, depth in zip([*photos, photos[0]], depths, strict=True):
        assert depth.std() > 0.001 * depth.max()
        np.testing.assert_allclose(depth, pipe(str(photo.path))["predicted_depth"], atol=1e-4 * depth.max())
    for factor, holds in ((1.001, True), (1.01, False)):
        agreement = Agreement(handler.measure)
        agreement.add([depths[0]] * 64, [depths[0] * factor] * 64)
        assert agreement.holds() is holds


@pytest.mark.slow
def test_a_published_siglip_labels_photos_and_finds_them_by_a_query():
    name, labels = "google/siglip-base-patch16-224", ["a cat", "an astronaut", "a cup of coffee"]
    photos = [Item(Path(skimage.data_dir, file)) for file in ("chelsea.png", "astronaut.png", "coffee.png")]
    results = assert_labels_as_the_library(name, photos, candidate_labels=labels)
    assert [each["predictions"][0]["label"] for each in results] == labels
    images, texts = run(build(name, normalize=True), photos), run(build(name, "feature-extraction"), labels)
    assert (np.array(texts) @ np.array(images).T).argmax(1).tolist() == [0, 1, 2]
