"""Tiny models that are saved once. Exporting one takes about a second, and the cache then has it for every test."""

import pytest


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    """The folder of a text classifier with two labels."""
    from tests.models.hf.support import save_small_bert

    return save_small_bert(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="session")
def tiny_resnet(tmp_path_factory):
    """The timm name of a ResNet with two blocks and nine labels, for images of 32 x 32."""
    from tests.models.timm.support import save_tiny_resnet

    return save_tiny_resnet(tmp_path_factory.mktemp("resnet"))


@pytest.fixture(scope="session")
def tiny_vit(tmp_path_factory):
    """The timm name of a vision transformer with one block and nine labels, for images of 32 x 32."""
    from tests.models.timm.support import save_tiny

    return save_tiny(tmp_path_factory.mktemp("vit"), "test_vit", depth=1, img_size=32, patch_size=8)
