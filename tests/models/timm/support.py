"""timm models with random weights, made on the spot."""

import timm
import torch
from torch import nn

from shardrun.models.base import Placement
from shardrun.models.timm import load as timm_model

LABELS = list("abcdefghi")


def build(name, task=None, **options):
    return timm_model.build(name, task, options, Placement())


def trained(name, **arguments):
    torch.manual_seed(1)
    return with_trained_norms(timm.create_model(name, **arguments))


def with_trained_norms(model):
    """Move the batch norms far enough from the identity that a wrong fold shows."""
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):
            for values in (norm.weight.data, norm.running_var):
                values.uniform_(0.5, 1.5)
            for values in (norm.bias.data, norm.running_mean):
                values.normal_(0, 0.2)
    return model.eval()


def save_tiny(folder, name, **arguments):
    """Save a folder as timm does, and return the name that loads it."""
    model = trained(name, num_classes=len(LABELS), **arguments)
    model.pretrained_cfg["input_size"] = (3, 32, 32)
    timm.models._hub.save_for_hf(model, folder, model_config={"label_names": LABELS}, model_args=arguments)
    return f"local-dir:{folder}"


def save_tiny_resnet(folder):
    """Its blocks have 64 channels, the fewest for which Winograd's method is tried."""
    return save_tiny(folder, "resnet18", layers=[2, 0, 0, 0], channels=[64] * 4)
