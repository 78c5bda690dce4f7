"""Fits `_http_client` to requests and to urllib3, on which it is built."""
