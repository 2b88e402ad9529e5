import tempfile

import pytest

from shardrun.models.torch import layers


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    """The folder in which the cache will be made."""
    (folder := tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setattr(layers, "_chosen", {})
    return folder
