import numpy as np
import pytest
from PIL import Image
from timm.data import create_transform
from torchvision import transforms

from shardrun.errors import UsageError
from shardrun.models.options import Options
from shardrun.models.vision import preprocess, resampling
from tests.models.vision_files import picture

SHAPES = [(60, 80), (333, 500), (500, 375), (257, 257), (31, 400), (225, 224)]


@pytest.fixture(params=["vector instructions", "Pillow"])
def resizer(request, monkeypatch):
    if request.param == "Pillow":
        monkeypatch.setattr(resampling, "simd", None)


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "lanczos"])
def test_both_resizers_agree_on_any_shape(interpolation, monkeypatch):
    chance = np.random.default_rng(0)
    for _ in range(60):
        shape = chance.integers(1, chance.choice([8, 100, 400]), 2)
        image = chance.integers(0, 256, (*shape, chance.choice([3, 4])), np.uint8)
        size = tuple(map(int, chance.integers(1, 70, 2)))
        mode, crop = chance.choice(["center", "squash", "border"]), chance.choice([1.0, 0.875])
        stated = preprocess.Preprocess(size, crop_pct=crop, crop_mode=mode, interpolation=interpolation)
        ours = stated.apply(image)
        with monkeypatch.context() as patch:
            patch.setattr(resampling, "simd", None)
            assert abs(ours.astype(int) - stated.apply(image)).max() <= 2, (shape, stated)


def assert_same_pixels(ours, theirs):
    difference = abs(np.asarray(ours).astype(int) - theirs)
    assert difference.max() <= 4  # Only rounding: the order of Pillow's two passes depends on the shapes.
    assert difference.mean() < 0.25


@pytest.mark.parametrize("mode", ["center", "squash", "border"])
@pytest.mark.parametrize(("size", "crop"), [((224, 224), 0.95), ((96, 160), 0.875), ((64, 64), 1.15)])
def test_pixels_are_those_of_timms_transform(resizer, tmp_path, mode, size, crop):
    mean = (0, 0, 0) if crop > 1 else (0.5, 0.4, 0.3)  # torchvision pads a crop larger than the image with black.
    config = {"input_size": (3, *size), "crop_pct": crop, "crop_mode": mode, "interpolation": "bicubic", "mean": mean}
    theirs = create_transform(**config, normalize=False)
    for shape in SHAPES:
        image = Image.open(picture(tmp_path / "a.bmp", *shape).path)
        assert_same_pixels(
            preprocess.from_timm(config).apply(np.asarray(image)), theirs(image).permute(1, 2, 0).numpy()
        )


def test_imagenet_is_torchvisions_usual_transform(resizer, tmp_path):
    theirs = transforms.Compose([transforms.Resize(256), transforms.CenterCrop(224)])
    for shape in SHAPES:
        image = Image.open(picture(tmp_path / "a.bmp", *shape).path)
        assert_same_pixels(preprocess.IMAGENET.apply(np.asarray(image)), np.asarray(theirs(image)))


@pytest.mark.parametrize("shape", [(333, 500), (500, 333)])
def test_photo_of_ordinary_shape_is_even_rounded_alike(resizer, tmp_path, shape):
    image = Image.open(picture(tmp_path / "a.bmp", *shape).path)
    theirs = transforms.CenterCrop(224)(transforms.Resize(256)(image))
    assert (np.asarray(preprocess.IMAGENET.apply(np.asarray(image))) != np.asarray(theirs)).mean() < 0.01


def read(**values):
    return preprocess.read(Options(values, preprocess.OPTIONS, "model"), None)


def test_options_override_a_preset():
    stated = read(preprocess="imagenet", size=288, mean=0.5)
    assert (stated.size, stated.mean, stated.std) == ((288, 288), (0.5,), preprocess.IMAGENET.std)


def test_timm_name_without_a_tag_takes_that_models_default():
    stated = read(preprocess="timm:inception_v3")
    assert (stated.size, stated.interpolation) == ((299, 299), "bicubic")


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"preprocess": "imagnet"}, "imagenet or timm:NAME"),
        ({"preprocess": "timm:resnet81"}, "no model 'resnet81'"),
        ({"mean": "123,117,104"}, "divide it and std by 255"),
        ({"std": 0}, "above zero"),
        ({"size": 8, "crop_pct": 87.5}, "such as 0.875"),
        ({"crop_pct": 0.9}, "no effect without -o size"),
    ],
)
def test_senseless_preprocessing_is_refused(values, message):
    with pytest.raises(UsageError, match=message):
        read(**values)


@pytest.mark.parametrize("shape", [(206, 208), (208, 206)])
def test_a_border_of_one_pixel_is_timms(resizer, tmp_path, shape):
    config = {"input_size": (3, 56, 56), "crop_pct": 1.0, "crop_mode": "border", "mean": (0.5, 0.4, 0.3)}
    image = Image.open(picture(tmp_path / "a.bmp", *shape).path)
    theirs = create_transform(**config, interpolation="bicubic", normalize=False)(image)
    assert_same_pixels(preprocess.from_timm(config).apply(np.asarray(image)), theirs.permute(1, 2, 0).numpy())


@pytest.mark.parametrize("interpolation", ["nearest", "box"])
def test_filters_with_a_hard_edge_take_the_pixels_that_pillow_takes(interpolation):
    chance, stated = (
        np.random.default_rng(0),
        preprocess.Preprocess((56, 56), None, None, 0.875, "center", interpolation),
    )
    resize = transforms.Resize(64, transforms.InterpolationMode(interpolation))
    for shape in [(480, 640), (640, 480), *chance.integers(20, 200, (40, 2))]:
        pixels = chance.integers(0, 256, (*shape, 3), np.uint8)
        assert_same_pixels(stated.apply(pixels), np.asarray(transforms.CenterCrop(56)(resize(Image.fromarray(pixels)))))
