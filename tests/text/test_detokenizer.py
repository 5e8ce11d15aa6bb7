import random

import pytest

from baton.text.detokenizer import Detokenizer


def stream(pieces, stops=()):
    detokenizer, shown = Detokenizer(stops), []
    for index, piece in enumerate(pieces):
        shown.append(detokenizer.push(piece, last=index == len(pieces) - 1))
        if detokenizer.stopped_by:
            break
    return shown


def test_a_character_is_shown_once_it_is_whole():
    assert [text for text in stream([bytes([byte]) for byte in "🦉霧🦉".encode()]) if text] == ["🦉", "霧", "🦉"]
    assert stream([b"a", "霧".encode()[:2]]) == ["a", "\ufffd"]


def test_text_is_held_only_while_it_may_begin_a_stop():
    assert stream([b"xa", b"b", b"x", b"a"], ["abc"]) == ["x", "", "abx", "a"]
    assert stream([b"abcd"], ["cd", "b"]) == ["a"]


@pytest.mark.parametrize("seed", range(10))
def test_the_text_does_not_depend_on_where_tokens_divide_it(seed):
    rng = random.Random(seed)
    for _ in range(200):
        text = "".join(rng.choices("abé", k=12))
        stops = ["".join(rng.choices("abé", k=rng.randint(2, 5))) for _ in range(2)]
        cut = (
            end - len(stop) for end in range(13) for stop in sorted(stops, key=len)[::-1] if text[:end].endswith(stop)
        )
        data = text.encode()
        edges = [0, *sorted(rng.sample(range(1, len(data)), rng.randint(0, 8))), len(data)]
        pieces = [data[edges[i] : edges[i + 1]] for i in range(len(edges) - 1)]
        assert "".join(stream(pieces, stops)) == text[: next(cut, None)]
