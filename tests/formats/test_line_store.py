import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from shardrun.formats.line_store import LineStore


@settings(derandomize=True, max_examples=100, deadline=None)
@given(
    st.lists(st.tuples(st.integers(0, 20), st.none() | st.integers()), max_size=60), st.sampled_from([0, 500, 10**6])
)
def test_it_is_a_sorted_dict_wherever_its_lines_are(steps, most_held):
    store, plain = LineStore(most_held), {}
    for part, value in steps:
        if value is None:
            assert store.pop(part, None) == plain.pop(part, None)
        else:
            plain[part] = {"result": value}
            store[part] = b'{"result": %d}' % value if value % 2 else plain[part]
    assert (list(store.items()), len(store)) == (sorted(plain.items()), len(plain))


def test_arrays_come_back_from_the_disk_as_they_were():
    store = LineStore(0)
    store[0] = {"result": np.float16([1.5, np.nan])}
    assert store.is_large and store[0]["result"].tobytes() == np.float16([1.5, np.nan]).tobytes()
