"""The choice of proxy, as a pure function. Nothing here connects."""

import ipaddress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from yarl import URL

from reconciler.api.errors import UsageError
from reconciler.runtime.proxies import choose

PROXY = URL("http://proxy:3128")


def is_direct(url, no_proxy):
    return choose(URL(url), {"HTTPS_PROXY": str(PROXY), "NO_PROXY": no_proxy}) is None


@pytest.mark.parametrize(
    ("host", "no_proxy", "direct"),
    [
        ("git.example.org", "", False),
        ("git.example.org", "other, *", True),
        ("git.example.org", "a, EXAMPLE.org ,", True),
        ("example.org", "example.org", True),
        ("git.example.org", ".example.org", True),
        ("git.example.org", "*.example.org", True),
        ("example.org", ".example.org", False),
        ("example.org", "*.example.org", False),
        ("example.org", "ample.org", False),
        ("example.org", "example.org:443", True),
        ("example.org:6443", "example.org:443", False),
        ("example.org", ":443", False),
        ("example.org", "10.0.0.0/8", False),
        ("bücher.example", "bücher.example", True),
        ("10.96.0.1", "10.0.0.0/8", True),
        ("10.96.0.1", "10.1.2.3/8", True),
        ("11.96.0.1", "10.0.0.0/8,fd00::/8", False),
        ("10.96.0.1", "10.0.0.0/99", False),
        ("10.96.0.1", "96.0.1", False),
        ("10.96.0.1:6443", "10.96.0.1", True),
        ("10.96.0.1:6443", "10.96.0.1:6443", True),
        ("10.96.0.1", "10.96.0.1:6443", False),
        ("[fd00::1]", "fd00::/8", True),
        ("[fd00::1]", "fd00:0::1", True),
        ("[fd00::1]", "[fd00::1]:443", True),
        ("[fd00::1]:6443", "[fd00::1]:443", False),
        ("[::ffff:10.96.0.1]", "10.0.0.0/8", True),
        ("localhost:6443", "", True),
        ("127.8.0.1", "", True),
        ("[::1]", "", True),
    ],
)
def test_no_proxy(host, no_proxy, direct):
    assert is_direct(f"https://{host}", no_proxy) == direct


@pytest.mark.parametrize(
    ("environ", "expected"),
    [
        ({"HTTPS_PROXY": "proxy:3128"}, PROXY),
        ({"https_proxy": "pat:word@proxy:3128"}, PROXY.with_user("pat").with_password("word")),
        ({"HTTPS_PROXY": "proxy:3128", "https_proxy": "other"}, PROXY),
        ({"HTTPS_PROXY": "", "https_proxy": "proxy:3128"}, PROXY),
        ({"HTTPS_PROXY": "socks5h://proxy"}, URL("socks5h://proxy")),
        ({"HTTPS_PROXY": "proxy:3128", "no_proxy": "example.org"}, None),
        ({"HTTP_PROXY": "proxy:3128", "ALL_PROXY": "proxy:3128"}, None),
    ],
)
def test_which_variable_counts(environ, expected):
    assert choose(URL("https://example.org"), environ) == expected


def test_all_proxy_is_the_last_choice_for_git():
    environ = {"all_proxy": "proxy:3128", "HTTP_PROXY": "other"}
    assert choose(URL("https://example.org"), environ, all_proxy=True) == PROXY
    assert choose(URL("http://example.org"), environ, all_proxy=True) == URL("http://other")


@pytest.mark.parametrize("text", ["ftp://pat:s3cr3t@proxy", "pat:s3cr3t@proxy:99999", "http://pat:s3cr3t@"])
def test_a_bad_proxy_is_named_and_not_quoted(text):
    with pytest.raises(UsageError, match="HTTPS_PROXY is not") as raised:
        choose(URL("https://example.org"), {"HTTPS_PROXY": text})
    assert "s3cr3t" not in str(raised.value)


@settings(derandomize=True, deadline=None)
@given(st.integers(0, 2**24 - 1), st.integers(0, 2**24 - 1), st.integers(8, 32))
def test_a_range_covers_the_addresses_with_its_prefix(one, other, bits):
    host, base = (ipaddress.ip_address(10 << 24 | number) for number in (one, other))
    assert is_direct(f"https://{host}", f"{base}/{bits}") == (one >> 32 - bits == other >> 32 - bits)


@settings(derandomize=True, deadline=None)
@given(st.text("a.:[]/*1é ,"), st.sampled_from(["a.a", "10.1.1.1", "[1::1]"]))
def test_a_malformed_entry_does_not_spoil_the_others(junk, host):
    assert is_direct(f"https://{host}", f"{junk},{host}:443")
