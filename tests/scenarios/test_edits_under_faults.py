"""Whatever is killed, frozen or edited, the end is a fresh run's and no finished result is lost."""

import pytest

from tests.scenarios.edit_chaos import SEEDS, Files, Folder, Game, InBucket, ManyFiles, Table
from tests.services.s3 import s3, s3_server  # noqa: F401

pytestmark = pytest.mark.parametrize("seed", SEEDS)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Files, ManyFiles, Table])
def test_on_a_local_disk(lab, kind, seed):
    place = Folder(lab.path)
    Game(lab, kind(place), [place], seed).play()


@pytest.mark.service
@pytest.mark.parametrize("kind", [Files, Table])
def test_with_in_and_out_on_s3(lab, s3, kind, seed):
    place = InBucket(s3)
    Game(lab, kind(place), [place], seed).play()
