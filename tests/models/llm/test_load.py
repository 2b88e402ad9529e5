import pytest

from shardrun.models.llm.load import _is_called


@pytest.mark.parametrize(
    ("served", "is_it"),
    [
        ("Qwen/Qwen3-8B", True),
        ("qwen3-8b", True),
        ("Qwen/Qwen3-8B@main", True),
        ("/models/Qwen3-8B-Q4_K_M.gguf", True),
        ("/hub/models--Qwen--Qwen3-8B/snapshots/1a2b", True),
        ("Qwen/Qwen3-8B-Base", False),
        ("Qwen/Qwen3", False),
    ],
)
def test_an_engines_name_for_a_model_is_told_from_another_models(served, is_it):
    assert _is_called("Qwen/Qwen3-8B", served) is is_it
