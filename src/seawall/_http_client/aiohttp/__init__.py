"""Fits `_http_client` to aiohttp."""
