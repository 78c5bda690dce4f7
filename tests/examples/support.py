"""Starts the shop as its README does, in a folder and on ports of its own."""

import contextlib
import sys

import pytest

from examples.shop import settings
from tests.support.docs import ROOT
from tests.support.processes import Server, accepts, free_port

SHOP = [sys.executable, "-m", "examples.shop"]


def free_shop_ports():
    return free_port(in_a_row=len(settings.SERVICES))


def is_up():
    return all(accepts(settings.port(service)) for service in settings.SERVICES)


@contextlib.contextmanager
def running_shop(folder, **environment):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(settings, "DATA", folder)
        patch.setattr(settings, "FIRST_PORT", free_shop_ports())
        patch.delenv("SEAWALL_REDIS", raising=False)
        for name, value in {"SHOP_DATA": str(folder), "SHOP_PORT": str(settings.FIRST_PORT), **environment}.items():
            patch.setenv(name, value)
        with Server(SHOP, settings.FIRST_PORT, ready=is_up, cwd=ROOT) as server:
            yield server
