"""The proxy variables, by Go's rules."""

from ipaddress import ip_network
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forward.model.errors import ConfigError
from forward.net.proxy_env import Proxy, choose_proxy, listed, read_proxy_vars_from_env
from tests.support.environment import set_environment


@pytest.mark.parametrize(
    ("no_proxy", "direct", "proxied"),
    [
        ("*", ["a.test", "10.0.0.1"], []),
        (" , ", [], ["a.test", "a.test."]),
        ("10.0.0.0/8", ["10.9.9.9", "::ffff:10.0.0.1"], ["11.0.0.1", "10.test", "fd00::1"]),
        ("10.1.2.3/8,fd00::/8", ["10.0.0.1", "fd12::1"], ["fe00::1"]),
        ("10.1.2.3", ["10.1.2.3"], ["10.1.2.30", "110.1.2.3"]),
        ("2.3,.3", [], ["10.1.2.3"]),
        ("fd00::1", ["fd00:0::1"], ["fd00::2"]),
        ("[fd00::1]:443,[fd00::2]:80,10.0.0.1:80", ["fd00::1"], ["fd00::2", "10.0.0.1"]),
        ("other, Example.COM ", ["example.com", "a.b.EXAMPLE.com"], ["badexample.com", "example.com.x"]),
        (".example.com", ["a.example.com"], ["example.com"]),
        ("*.example.com", ["a.example.com"], ["example.com"]),
        ("a.test:443,b.test:80,:443", ["a.test", "x.a.test"], ["b.test"]),
        ("bücher.test", ["xn--bcher-kva.test", "a.bücher.test"], ["bucher.test"]),
    ],
)
def test_no_proxy_entries(no_proxy, direct, proxied):
    assert [host for host in direct + proxied if listed(host, 443, no_proxy)] == direct


@given(st.ip_addresses(v=4), st.ip_addresses(v=4), st.integers(0, 32), st.text("[]:/.*,%a1é "))
def test_a_range_holds_just_its_addresses_beside_any_other_entry(host, base, bits, noise):
    inside = host in ip_network((base, bits), strict=False)
    assert listed(str(host), 443, f"{noise},{base}/{bits}") == (inside or listed(str(host), 443, noise))


@pytest.mark.parametrize(
    ("variables", "secure", "expected"),
    [
        ({"HTTPS_PROXY": "upper:1", "https_proxy": "lower:1"}, True, "http://upper:1"),
        ({"HTTPS_PROXY": "", "https_proxy": "socks5h://lower"}, True, "socks5://lower:1080"),
        ({"HTTP_PROXY": "https://[fd00::1]/"}, False, "https://[fd00::1]:443"),
        ({"HTTP_PROXY": "p", "ALL_PROXY": "p"}, True, "None"),
        ({"HTTPS_PROXY": "p"}, False, "None"),
        ({"HTTPS_PROXY": "p", "no_proxy": "a.test"}, True, "None"),
        ({"HTTPS_PROXY": "p", "REQUEST_METHOD": "GET"}, True, "http://p:80"),
    ],
)
def test_which_variable_counts(monkeypatch, variables, secure, expected):
    set_environment(monkeypatch, **variables)
    assert str(choose_proxy("a.test", 443, secure=secure)) == expected


@pytest.mark.parametrize("host", ["localhost", "127.0.0.1", "127.9.9.9", "::1"])
def test_loopback_bypasses_the_variables_but_not_proxy_url(monkeypatch, host):
    set_environment(monkeypatch, HTTPS_PROXY="p", NO_PROXY="other")
    assert choose_proxy(host, 443, secure=True) is None
    monkeypatch.setenv("NO_PROXY", "*")
    assert choose_proxy(host, 443, secure=True, proxy_url="http://own:1") == Proxy("http", "own", 1)


def test_http_proxy_is_refused_under_cgi(monkeypatch):
    set_environment(monkeypatch, HTTP_PROXY="p", REQUEST_METHOD="GET")
    with pytest.raises(ConfigError, match="CGI"):
        choose_proxy("a.test", 80, secure=False)


@given(st.text(min_size=1), st.text())
def test_any_password_survives_percent_encoding_and_stays_hidden(user, password):
    proxy = Proxy.parse(f"http://{quote(user, safe='')}:{quote(password, safe='')}@p:1")
    assert proxy.login == (user.encode(), password.encode())
    assert (str(proxy), repr(proxy)) == ("http://p:1", repr(Proxy("http", "p", 1)))


@pytest.mark.parametrize(
    "url", ["ftp://me:4711@p", "http://me:4711@p:x", "http://me:4711/x@p", "me:4711#x@p", "http://me:4711@"]
)
def test_a_bad_url_is_refused_without_its_password(url):
    with pytest.raises(ConfigError, match="HTTPS_PROXY is not a proxy's URL") as caught:
        Proxy.parse(url, "HTTPS_PROXY")
    assert "4711" not in str(caught.value)


def test_variables_are_passed_down_in_both_cases(monkeypatch):
    set_environment(monkeypatch)
    assert read_proxy_vars_from_env() == []
    set_environment(monkeypatch, NO_PROXY="", https_proxy="lower", HTTP_PROXY="upper", http_proxy="other")
    assert read_proxy_vars_from_env() == [
        {"name": "HTTP_PROXY", "value": "upper"},
        {"name": "http_proxy", "value": "upper"},
        {"name": "HTTPS_PROXY", "value": "lower"},
        {"name": "https_proxy", "value": "lower"},
        {"name": "NO_PROXY", "value": ""},
        {"name": "no_proxy", "value": ""},
    ]
