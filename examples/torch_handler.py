"""A torch model of your own, in batches: here, a classifier that averages over a photo and its mirror image.

shardrun --model examples/torch_handler.py:Mirrored -o name=resnet18.a1_in1k photos/ labels/
"""

import timm
import torch

import shardrun


class Mirrored(shardrun.Handler):
    include = ("*.jpg", "*.jpeg", "*.png")

    def __init__(self, name: str = "resnet50.a1_in1k") -> None:
        self.net = timm.create_model(name, pretrained=True).eval().to(self.device)
        self.transform = timm.data.create_transform(**timm.data.resolve_model_data_config(self.net))

    def load(self, item: shardrun.Item) -> torch.Tensor:
        return self.transform(shardrun.read_image(item))

    @torch.inference_mode()
    def predict(self, batch: list[torch.Tensor]) -> list[dict[str, float]]:
        images = torch.stack(batch).to(self.device)
        scores = (self.net(images).softmax(1) + self.net(images.flip(3)).softmax(1)) / 2
        best, indices = scores.max(1)
        return [{"index": index, "score": score} for index, score in zip(indices.tolist(), best.tolist(), strict=True)]
