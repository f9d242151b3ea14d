from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from fastdeploy_vl.decoding.text import TextStream

ALPHABET = "ab é形😀"


def decode(tokens):
    """Byte-level. Like SentencePiece, it drops a leading space."""
    return b"".join(tokens).decode(errors="replace").removeprefix(" ")


def pieces_of(tokens, stops=()):
    stream, pieces = TextStream(decode, stops), []
    for token in tokens:
        if not stream.stopped:
            pieces.append(stream.add(token))
    pieces.append(stream.flush())
    assert "".join(pieces) == stream.text
    return pieces


@st.composite
def tokenized(draw, parts):
    data = b"".join(draw(st.lists(st.sampled_from(parts), max_size=20)))
    cuts = sorted(draw(st.lists(st.integers(0, len(data)), min_size=len(data) // 2)))
    return [data[start:end] for start, end in pairwise([0, *cuts, len(data)])]


valid = tokenized([character.encode() for character in ALPHABET])


@given(valid)
def test_each_character_comes_whole_and_as_soon_as_it_is_complete(tokens):
    pieces = pieces_of(tokens)
    for count in range(len(tokens) + 1):
        assert "".join(pieces[:count]) == decode(tokens[:count]).removesuffix("\ufffd")


@given(tokenized([b"a", b" ", b"\xff", b"\xe5", b"\xbd", "形".encode(), "\ufffd".encode()]))
def test_invalid_bytes_add_up_to_the_full_decode(tokens):
    assert "".join(pieces_of(tokens)) == decode(tokens)


@given(valid, st.lists(st.text(ALPHABET, min_size=1, max_size=3), min_size=1, max_size=4))
def test_the_text_ends_before_the_first_stop_string(tokens, stops):
    for count in range(len(tokens) + 1):
        expected = decode(tokens[:count])
        if starts := [expected.index(stop) for stop in stops if stop in expected]:
            expected = expected[: min(starts)]
            break
    assert "".join(pieces_of(tokens, stops)) == expected


def test_a_possible_stop_is_held_back_only_while_it_is_possible():
    assert pieces_of([b"xa", b"b", b"da", b"ab", b"cy"], ["abc"]) == ["x", "", "abd", "a", "", ""]
    assert pieces_of([b"xa", b"b"], ["abc"]) == ["x", "", "ab"]
