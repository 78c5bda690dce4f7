"""Errors that quote a command or a malformed URL are described without it."""

import http.client
import struct
import subprocess

import pytest
import requests

from seawall._util.text import describe_error


def test_a_type_that_is_only_called_error_is_named_with_its_module():
    assert describe_error(struct.error("too short")) == "struct.error: too short"


def test_a_commands_arguments_are_left_out():
    command = ["mysql", "-pSECRET"]
    assert describe_error(subprocess.CalledProcessError(2, command)) == "CalledProcessError: exit status 2"
    assert describe_error(subprocess.TimeoutExpired(command, 5)) == "TimeoutExpired: after 5 s"


@pytest.mark.parametrize(
    "use",
    [
        lambda: requests.Request("POST", "hooks.test/SECRET").prepare(),
        lambda: http.client.HTTPConnection("hooks.test").putrequest("POST", "/a b/SECRET"),
    ],
)
def test_a_malformed_url_is_left_out(use):
    with pytest.raises(Exception, match="SECRET") as caught:
        use()
    assert "SECRET" not in describe_error(caught.value)
