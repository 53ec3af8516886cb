import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from canter.processes.mailbox import Mailbox

leaves = arrays.arrays(
    st.sampled_from([bool, np.uint8, np.int64, np.float16, np.float64]),
    arrays.array_shapes(min_dims=0, min_side=0, max_side=30, max_dims=2),
) | st.lists(st.text(max_size=3)).map(lambda items: np.array(items, object))


@given(st.lists(st.dictionaries(st.sampled_from(["a", "b", ("next", "a")]), leaves), max_size=20), st.booleans())
def test_a_mailbox_gives_back_any_rows_as_it_grows(rows, columns):
    mailbox = Mailbox(columns)
    for number, row in enumerate(rows):
        message, found = mailbox.get(*mailbox.put(number, row))
        assert (message, list(found)) == (number, list(row))
        for key, array in row.items():
            np.testing.assert_array_equal(found[key], array, strict=True)
