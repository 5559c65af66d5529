"""What is suggested for a word that is not known."""

import pytest

from forward.model.words import suggestion


@pytest.mark.parametrize(
    ("word", "known", "expected"),
    [
        ("MAXCONNECTION", ["listen", "maxConnections"], "did you mean maxConnections?"),
        ("web", ["db", "web-6d4cf56db6-x7k2p"], "did you mean web-6d4cf56db6-x7k2p?"),
        ("cache", ["db", "web"], "there are: db, web"),
        ("", ["db"], "there are: db"),
        ("cache", [], "there are none"),
        ("cache", list(map(str, range(25))), f"there are: {', '.join(map(str, range(20)))} and 5 more"),
    ],
)
def test_a_close_word_is_suggested_and_otherwise_the_choices_are_listed(word, known, expected):
    assert suggestion(word, known) == expected
