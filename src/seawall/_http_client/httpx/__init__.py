"""Fits `_http_client` to httpx and httpx2, which differ in little but their names."""
