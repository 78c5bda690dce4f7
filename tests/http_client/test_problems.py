"""What a server adds to its handler's headers."""

import pytest

import seawall
from seawall._server import problems


@pytest.mark.parametrize(
    "name", ["CDN-Cache-Control", "Cloudflare-CDN-Cache-Control", "Akamai-Cache-Control", "Edge-Control", "Expires"]
)
def test_a_degraded_response_keeps_no_header_that_a_cache_would_put_before_no_store(name):
    trail = seawall.Trail()
    trail.degraded.add("stock")
    headers = problems.with_call_headers(200, [(name, "max-age=600"), ("Own", "kept")], trail, None)
    assert headers == [("Own", "kept"), ("x-degraded", "stock"), ("cache-control", "no-store")]
