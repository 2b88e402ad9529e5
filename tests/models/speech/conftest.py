import pytest


@pytest.fixture(scope="session")
def small_whisper(tmp_path_factory):
    """The folder of a Whisper with random weights, whose words depend on the sound."""
    from benchmarks.gpu.whisper import make

    make(folder := tmp_path_factory.mktemp("whisper"), "small")
    return folder
