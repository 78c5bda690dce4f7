import pytest
from hypothesis import given
from hypothesis import strategies as st

from seawall._calls.rate_limiter.limiter import RateLimiter
from seawall._policies.rate_limit.rates import RateLimit
from seawall._server.clients import client_ip, log_identifier
from seawall._server.rate_headers import rate_headers
from seawall._server.request import Request
from seawall._util import clock
from seawall.testing import in_virtual_time

OURS = ["10.0.0.0/8", "fd00::/8"]


@in_virtual_time
def test_headers_tell_every_policy_and_the_tightest_limit():
    limiter = RateLimiter(["1000/day", "2/minute"])
    policy = ("RateLimit-Policy", '"1000/day";q=1000;w=86400, "2/minute";q=2;w=60')
    assert rate_headers(limiter.hit()) == [policy, ("RateLimit", '"2/minute";r=1;t=30')]
    limiter.hit()
    clock.sleep(0.9)
    assert rate_headers(limiter.hit()) == [("Retry-After", "30"), policy, ("RateLimit", '"2/minute";r=0;t=30')]


def test_windows_are_whole_seconds_and_names_differ():
    limiter = RateLimiter(["3/1.5s", RateLimit("3/1.5s", algorithm="fixed_window")])
    policy = dict(rate_headers(limiter.hit()))["RateLimit-Policy"]
    assert policy == '"3/1500 milliseconds #1";q=6;w=3, "3/1500 milliseconds #2";q=6;w=3'


@pytest.mark.parametrize(
    ("trusted", "peer", "forwarded", "key"),
    [
        ((), "203.0.113.9", "192.0.2.1", "203.0.113.9"),
        (OURS, "203.0.113.9", "192.0.2.1, 10.0.0.2", "203.0.113.9"),
        (OURS, "10.0.0.1", "192.0.2.1, 203.0.113.9, 10.0.0.2", "203.0.113.9"),
        (OURS, "10.0.0.1", "10.9.9.9, 203.0.113.9", "203.0.113.9"),
        (OURS, "10.0.0.1", "", "10.0.0.1"),
        (OURS, "10.0.0.1", "10.0.0.3,10.0.0.2", "10.0.0.3"),
        (OURS, "10.0.0.1", "192.0.2.1, unknown", "10.0.0.1"),
        (OURS, "::ffff:10.0.0.1", "203.0.113.9:4711", "203.0.113.9"),
        (OURS, "fd00::1", "[2001:DB8:0:1::7]:443", "2001:db8:0:1::/64"),
        (OURS, None, "192.0.2.1", "unknown"),
        ("unix, 10.0.0.1", "", "203.0.113.9, 10.0.0.1", "203.0.113.9"),
        (1, "198.51.100.1", "192.0.2.1, 203.0.113.9", "203.0.113.9"),
        (2, "198.51.100.1", "192.0.2.1, 203.0.113.9, 198.51.100.2", "203.0.113.9"),
        (0, "198.51.100.1", "192.0.2.1", "198.51.100.1"),
    ],
)
def test_forwarded_addresses_are_believed_only_from_trusted_proxies(trusted, peer, forwarded, key):
    assert client_ip(trusted_proxies=trusted)(Request(peer=peer, headers={"X-Forwarded-For": forwarded})) == key


@given(st.text() | st.lists(st.ip_addresses().map(str)).map(", ".join))
def test_nothing_that_a_client_writes_changes_its_key(forged):
    request = Request(peer="10.0.0.1", headers=[("X-Forwarded-For", forged), ("X-Forwarded-For", "203.0.113.9")])
    assert client_ip(trusted_proxies=OURS)(request) == client_ip(trusted_proxies=1)(request) == "203.0.113.9"


@pytest.mark.parametrize("trusted", ["*", "0.0.0.0/0", ["proxy.internal"], True, -1, None])
def test_proxies_must_be_named(trusted):
    with pytest.raises((TypeError, ValueError), match="trusted_proxies"):
        client_ip(trusted_proxies=trusted)


def test_logs_show_an_address_and_hash_anything_else():
    for address in ("203.0.113.9", "2001:db8::/64", "unknown"):
        assert log_identifier(address) == address
    assert log_identifier("abc") == log_identifier(b"abc") == "sha256:ba7816bf8f01"
    for secret in ("sk-live-1\nforged", "fe80::1%secret", 12345):
        assert log_identifier(secret).startswith("sha256:")
