import pytest
from yarl import URL

from reconciler.runtime import redirects

START = URL("https://example.org/a/b")


@pytest.mark.parametrize(
    ("location", "expected"),
    [
        ("../c", "https://example.org/c"),
        ("https://user:secret@other.example/c", "https://other.example/c"),
        ("/c%2Fd?signature=a%2Bb%3D", "https://example.org/c%2Fd?signature=a%2Bb%3D"),
    ],
)
def test_a_redirect_is_taken_as_written_but_for_its_login(location, expected):
    chain = redirects.Chain(START)
    assert chain.follow(302, {"Location": location})
    assert not chain.follow(200, {"Location": "/ignored"})
    assert str(chain.url) == expected


@pytest.mark.parametrize("location", ["http://example.org/", "file:///a", "https://["])
def test_an_invalid_or_less_secure_redirect_is_refused(location):
    with pytest.raises(redirects.UnsafeLink):
        redirects.Chain(START).follow(301, {"Location": location})


def test_five_redirects_are_followed_and_no_more():
    chain = redirects.Chain(START)
    assert all(chain.follow(307, {"Location": "b"}) for _ in range(5))
    with pytest.raises(redirects.TooMany):
        chain.follow(307, {"Location": "b"})
