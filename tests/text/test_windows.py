import numpy as np
import pytest

from jaxref.corpus.protocols import Protocol
from jaxref.corpus.windows import Windowing
from jaxref.text.tokenising import without_text

LLAMA_CPP = Protocol.LLAMA_CPP


@pytest.mark.parametrize(
    ("windowing", "expected"),
    [
        (Windowing(window=4), [([10], [11, 12, 13]), ([14], [15, 16, 17])]),
        (Windowing(window=5, bos=1), [([1], [10, 11, 12, 13]), ([1], [14, 15, 16, 17]), ([1], [18])]),
        (Windowing(window=5, stride=5, bos=1), [([1], [10, 11, 12, 13]), ([1], [14, 15, 16, 17]), ([1], [18])]),
        (Windowing(window=5, stride=3), [([10], [11, 12, 13, 14]), ([13, 14], [15, 16, 17]), ([16, 17], [18])]),
        (
            Windowing(window=7, stride=2, bos=1),
            [([1], [*range(10, 16)]), ([1, 12, 13, 14, 15], [16, 17]), ([1, 14, 15, 16, 17], [18])],
        ),
        (Windowing(LLAMA_CPP, 4), [([10, 11, 12], [13]), ([14, 15, 16], [17])]),
        (Windowing(LLAMA_CPP, 5, bos=1), [([1, 10, 11], [12, 13]), ([1, 15, 16], [17, 18])]),
    ],
)
def test_each_window_holds_and_scores_exactly_these_ids(windowing, expected):
    def cut(tokens):
        return windowing.cut_stream([without_text(tokens)])

    def parts(windows):
        return [
            (each.tokens[: each.first_scored].tolist(), each.tokens[each.first_scored :].tolist()) for each in windows
        ]

    tokens = np.arange(10, 19)
    assert parts(cut(tokens)) == expected
    one_by_one = windowing.cut_stream(without_text(piece) for piece in np.array_split(tokens, 12))
    assert parts(one_by_one) == expected
    if windowing.bos is not None:
        assert parts(cut(np.array([1, *tokens]))) == expected
    assert all(each.tokens[-1] == tokens[each.offset + len(each.tokens) - 1] for each in cut(tokens))
