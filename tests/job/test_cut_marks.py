import pytest

from shardrun.job.protocol.cut_marks import publish_marked, read_marks
from shardrun.storage import open_output


@pytest.mark.parametrize("winner_is_cut_off", [False, True])
@pytest.mark.parametrize("loser_is_cut_off", [False, True])
@pytest.mark.parametrize("overlap", [False, True])
def test_the_mark_is_that_of_the_result_which_stands(tmp_path, winner_is_cut_off, loser_is_cut_off, overlap):
    storage = open_output(str(tmp_path), False)

    def win():
        publish_marked(storage, "winner", "a.md", ["a"] * winner_is_cut_off, lambda: True)
        return False

    if not overlap:
        win()
    publish_marked(storage, "loser", "a.md", ["a"] * loser_is_cut_off, win if overlap else lambda: False)
    assert (tmp_path / ".a.md.cut-off").exists() == winner_is_cut_off


def test_all_are_counted_and_the_first_hundred_named(tmp_path):
    storage, names = open_output(str(tmp_path), False), [f"{at:03}" for at in range(120)]
    for name in names:
        publish_marked(storage, "runner", name, [name], lambda: True)
    assert read_marks(storage, names, may_hold_many=False) == {"count": 120, "names": names[:100]}
    publish_marked(storage, "runner", names[-1], names, lambda: True)
    assert read_marks(storage, names, may_hold_many=True)["count"] == 239
