import fractions
import json
import socket

import numpy as np
import pytest
import timm
import torch
from PIL import Image

from shardrun.errors import UsageError
from shardrun.item import Item
from shardrun.models.base import Placement
from shardrun.models.onnx import load as onnx_model
from shardrun.models.timm import load as timm_model
from shardrun.models.timm.weights import find_model, weights_file
from tests.models.timm.support import LABELS, build, trained
from tests.models.vision_files import PHOTOS, assert_classified_as, picture, results

RESNET18 = "resnet18.a1_in1k"
needs_photos = pytest.mark.skipif(not PHOTOS.is_dir(), reason="needs the reference photos")


def through_timm(model, item):
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    with torch.no_grad():
        return model(transform(Image.open(item.path))[None])[0]


@pytest.fixture
def photo(tmp_path):
    return picture(tmp_path / "a.png", 200, 300)


@pytest.fixture
def no_network(monkeypatch):
    def cut():
        for name in ("getaddrinfo", "create_connection"):
            monkeypatch.setattr(socket, name, lambda *_, **__: pytest.fail("the network was used"))

    return cut


def assert_reference_answers(handler, name):
    reference = json.loads((PHOTOS / f"{name}.json").read_text())
    assert len(reference) == 200
    for file, expected in reference.items():
        best = results(handler, Item(PHOTOS / file))[0]["predictions"][0]
        assert best["index"] == expected["top5"][0], file
        assert best["score"] == pytest.approx(expected["scores"][0], abs=0.02), file


@needs_photos
@pytest.mark.slow
@pytest.mark.parametrize("name", [RESNET18, "resnet50.a1_in1k"])
def test_real_photos_get_timms_answers(name):
    assert_reference_answers(build(name), name)


@needs_photos
@pytest.mark.slow
@pytest.mark.parametrize("side_file", [False, True])
def test_real_photos_get_timms_answers_through_onnx(tmp_path, side_file):
    model, path = timm.create_model(RESNET18, pretrained=True).eval(), str(tmp_path / "m.onnx")
    batch = ({0: torch.export.Dim("batch")},)
    torch.onnx.export(model, (torch.zeros(2, 3, 224, 224),), path, dynamic_shapes=batch, external_data=side_file)
    assert (tmp_path / "m.onnx.data").exists() == side_file
    assert_reference_answers(onnx_model.build(path, None, {"preprocess": f"timm:{RESNET18}"}, Placement()), RESNET18)


@pytest.mark.parametrize("name", [RESNET18, f"hf-hub:timm/{RESNET18}"])
def test_downloaded_model_needs_no_network(name, photo, no_network):
    timm_model.download(name)
    no_network()
    handler = build(name, fast_paths=False)
    assert (handler.task, handler.suffix, handler.labels[281]) == ("classify", ".json", "tabby")
    assert handler.weights.startswith("80c49dee3da4822c")
    model = timm.create_model(RESNET18, checkpoint_path=str(weights_file(find_model(name)))).eval()
    assert_classified_as(results(handler, photo)[0], through_timm(model, photo).softmax(0).numpy(), 0.002)


def test_random_weights_need_no_network_and_are_the_same_in_every_worker(photo, no_network):
    no_network()
    first, second = (build("test_resnet", "embed", pretrained=False, fast_paths=False) for _ in range(2))
    assert first.weights is None
    np.testing.assert_array_equal(results(first, photo), results(second, photo))


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet", "test_nfnet", "test_vit"])
def test_fine_tuned_checkpoint_gives_what_timm_gives(tmp_path, photo, name, no_network):
    no_network()
    model, checkpoint, labels = trained(name, num_classes=3), tmp_path / "best.pth", tmp_path / "labels.txt"
    torch.save({"epoch": 3, "state_dict": {f"module.{k}": v for k, v in model.state_dict().items()}}, checkpoint)
    labels.write_text("cat\ndog\nfox\n")
    handler = build(name, checkpoint=checkpoint, labels=labels, fast_paths=False)
    (result,) = results(handler, photo)
    assert_classified_as(result, through_timm(model, photo).softmax(0).numpy(), 1e-3)
    assert all(each["label"] == ["cat", "dog", "fox"][each["index"]] for each in result["predictions"])

    (vector,) = results(build(name, "embed", checkpoint=checkpoint, fast_paths=False), photo)
    model.reset_classifier(0)
    np.testing.assert_allclose(vector, through_timm(model, photo), atol=2e-3)


@pytest.mark.parametrize("fixture", ["tiny_resnet", "tiny_vit"])
def test_saved_folder_is_exported_and_brings_its_own_labels(request, fixture, photo):
    handler = build(name := request.getfixturevalue(fixture))
    (result,) = results(handler, photo)
    model = timm.create_model(name, pretrained=True).eval()
    assert_classified_as(result, through_timm(model, photo).softmax(0).numpy(), 1e-3)
    assert all(each["label"] == LABELS[each["index"]] for each in result["predictions"])
    exports = fixture != "tiny_vit" or torch.__version__ >= "2.7"  # torch 2.6 cannot leave a ViT's batch free
    assert handler.fast_paths == (["exported graph"] if exports else [])


def test_model_without_a_classifier_embeds(tmp_path):
    torch.save(trained("test_vit", num_classes=0).state_dict(), path := tmp_path / "a.pth")
    assert build("test_vit", checkpoint=path, fast_paths=False).task == "embed"
    with pytest.raises(UsageError, match="no classifier"):
        build("test_vit", "classify", checkpoint=path, fast_paths=False)


def test_transformer_can_be_given_another_size(photo):
    handler = build("test_vit", pretrained=False, size=64, fast_paths=False)
    assert handler.load(photo).arrays[0].shape == (64, 64, 3)
    assert len(results(handler, photo)[0]["predictions"]) == 5


def test_wrong_checkpoint_is_refused(tmp_path):
    torch.save(trained("test_vit").state_dict(), tmp_path / "a.pth")
    with pytest.raises(UsageError, match="does not fit timm:test_resnet: Missing key"):
        build("test_resnet", checkpoint=tmp_path / "a.pth")
    torch.save({"model": fractions.Fraction(1, 2)}, tmp_path / "a.pth")
    with pytest.raises(UsageError, match="never unpickled"):
        build("test_resnet", checkpoint=tmp_path / "a.pth")


@pytest.mark.parametrize(
    ("name", "task", "message"),
    [
        ("resnet18.a1_ink", None, "Did you mean 'resnet18.a1_in1k'"),
        ("resent18", None, "Did you mean 'resnet18'"),
        ("lab/net", None, "timm:hf-hub:lab/net"),
        ("resnet18", "segment", "It can do: classify, embed, raw"),
    ],
)
def test_wrong_name_or_task_is_explained(name, task, message, no_network):
    no_network()
    with pytest.raises(UsageError, match=message):
        build(name, task)
