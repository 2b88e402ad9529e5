import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from shardrun import ItemError
from shardrun.models.base import Placement
from shardrun.models.hf import load as hf_model
from shardrun.models.hf.batching import Budget, parts_by_length
from tests.models.hf.support import build


@pytest.mark.parametrize("seed", range(10))
def test_every_text_is_in_one_part_and_no_part_passes_its_budget(seed):
    chance = random.Random(seed)
    lengths = [chance.randint(1, chance.choice([10, 300])) for _ in range(chance.randint(1, 300))]
    budget = Budget(chance.randint(100, 4000), chance.choice([0, 48, 2000]))
    parts = parts_by_length(lengths, budget)
    assert sorted(place for part in parts for place in part) == list(range(len(lengths)))
    for part in parts:
        own = [lengths[place] for place in part]
        assert own[0] == max(own)
        assert len(own) * own[0] - sum(own) <= budget.padding
        assert len(own) == 1 or len(own) * own[0] <= budget.total


def test_texts_of_one_length_fill_their_parts():
    assert list(map(len, parts_by_length([10] * 25, Budget(100, 0)))) == [10, 10, 5]


def test_a_batch_is_tokenised_in_one_call_and_each_text_keeps_its_own_vector(bert, monkeypatch):
    handler, chance = build(bert, "embed"), random.Random(0)
    texts = [" ".join(chance.choices(["a", "good", "bad", "film"], k=chance.randint(1, 20))) for _ in range(40)]
    alone = [handler.predict([handler.load(text)])[0] for text in texts]
    asked, kind = [], type(handler.reader.tokenizer)
    tokenise = kind.__call__
    monkeypatch.setattr(kind, "__call__", lambda self, some, **how: asked.append(some) or tokenise(self, some, **how))
    np.testing.assert_allclose(handler.predict([handler.load(text) for text in texts]), alone, atol=1e-5)
    assert asked == [texts]


def test_a_text_that_cannot_be_tokenised_fails_as_it_is_loaded(bert):
    with pytest.raises(ItemError, match="lone surrogate"):
        build(bert).load("half of a pair: \ud83d")


def test_a_loader_thread_starts_no_team_of_its_own(bert, monkeypatch):
    for name in ("TOKENIZERS_PARALLELISM", "RAYON_NUM_THREADS"):
        monkeypatch.setenv(name, "1")
    hf_model.build(str(bert), None, {}, Placement(threads=2))
    with ThreadPoolExecutor(1) as loader:
        assert (torch.get_num_threads(), loader.submit(torch.get_num_threads).result()) == (2, 1)
