import contextlib

import pytest

from tests.job.sources.folders import Folders


@pytest.fixture
def folders(tmp_path):
    with contextlib.closing(Folders(tmp_path)) as folders:
        yield folders
