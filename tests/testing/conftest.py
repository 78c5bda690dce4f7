from tests.calls.conftest import clock, heard, world  # noqa: F401
