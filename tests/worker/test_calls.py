"""What becomes of the tensors that a user's `predict` returns, on fake CUDA tensors."""

import pytest
import torch

from shardrun.handler import Handler
from shardrun.models.base import Placement
from shardrun.models.spec import ModelSpec
from shardrun.models.traits import traits_of
from shardrun.worker import calls
from shardrun.worker.messages import WorkerConfig
from shardrun.worker.work.base import Context
from tests.services.fake_cuda import cuda  # noqa: F401


class Doubles(Handler):
    def __init__(self, shape):
        self.shape, self.buffer = shape, torch.zeros(3, 2, device="cuda:0")

    def predict(self, batch):
        return self.shape(self.buffer.copy_(2 * torch.tensor([[each, each] for each in batch])))


class SavesItself(Doubles):
    def save(self, result, item, path):
        raise NotImplementedError


def predict(handler, values):
    config = WorkerConfig("me", "in", "out", ModelSpec("object"), placement=Placement("cuda:0"))
    return calls.predict(Context(config, handler, traits_of(handler, config.model), None, None, None), handler, values)


def test_a_batch_of_results_comes_to_the_host_in_one_copy_and_each_owns_its_memory(cuda):
    handler = Doubles(lambda tensor: tensor)
    results = predict(handler, [1, 2, 3])
    assert cuda.downloads == [((3, 2), torch.float32)]
    predict(handler, [0, 0, 0])
    assert [each.tolist() for each in results] == [[2, 2], [4, 4], [6, 6]]
    assert {(each.device.type, each.untyped_storage().nbytes()) for each in results} == {("cpu", 8)}


@pytest.mark.parametrize(("kind", "device"), [(Doubles, "cpu"), (SavesItself, "cuda")])
def test_the_whole_device_is_waited_for_before_a_copy(cuda, monkeypatch, kind, device):
    handler = kind(lambda tensor: [{"row": row} for row in tensor])
    # As if a stream of the handler's own were still at work.
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: handler.buffer.fill_(9))
    results = predict(handler, [1, 2, 3])
    handler.buffer.zero_()
    assert [(each["row"].device.type, each["row"].tolist()) for each in results] == [(device, [9, 9])] * 3
