"""An item need not be data: train one model for each config file, two at a time on every GPU.

shardrun --model examples/train_sweep.py:Train --workers-per-gpu 2 configs/ runs/

configs/fast.json, holding {"learning_rate": 0.1, "epochs": 5}, becomes the folder runs/fast.json.run. That appears
only when its training has ended, so after a crash or a pre-emption the same command trains just the missing ones.
"""

import json
from typing import Any

import torch

import shardrun


class Train(shardrun.Handler):
    include = ("*.json",)
    suffix = ".run"
    batch_size = 1

    def load(self, item: shardrun.Item) -> tuple[shardrun.Item, dict[str, Any]]:
        return item, json.loads(item.read_bytes())

    def predict(self, batch: list[tuple[shardrun.Item, dict[str, Any]]]) -> list[None]:
        [(item, config)] = batch
        net, loss = self.train(**config)
        item.out.mkdir()
        torch.save(net.state_dict(), item.out / "weights.pt")
        (item.out / "metrics.json").write_text(json.dumps({"loss": loss}))
        return [None]

    def train(self, learning_rate: float, epochs: int) -> tuple[torch.nn.Module, float]:
        torch.manual_seed(0)
        inputs = torch.randn(256, 4)
        data = torch.utils.data.TensorDataset(inputs, inputs.sum(1, keepdim=True))
        net = torch.nn.Linear(4, 1).to(self.device)
        optimiser = torch.optim.SGD(net.parameters(), learning_rate)
        for _ in range(epochs):
            for x, y in torch.utils.data.DataLoader(data, batch_size=32, shuffle=True, num_workers=1):
                loss = torch.nn.functional.mse_loss(net(x.to(self.device)), y.to(self.device))
                optimiser.zero_grad()
                loss.backward()
                optimiser.step()
        return net, loss.item()
