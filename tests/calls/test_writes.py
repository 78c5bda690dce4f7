"""A write must never run twice, nor be reported as not having happened when it may have."""

import asyncio
import socket

import botocore.exceptions
import httpx
import pytest

import seawall
import seawall.httpx2
from seawall import Dependency, Fallback
from seawall.testing import in_virtual_time
from tests.calls.conftest import HANG, end_of


def unknown_after(function, billing=None):
    billing = billing or Dependency("billing", timeout=9, retry=None)
    return seawall.outcome_unknown(end_of(billing.protect(idempotent=True, thread=False)(function)))


def test_a_bare_clients_refusal_does_not_speak_for_a_write_before_it():
    billing, charges = Dependency("billing", timeout=1), []

    @billing.protect(idempotent=False, thread=False, fallback=Fallback(call=lambda: charges.append("second provider")))
    def charge_and_fetch_the_receipt():
        charges.append("first provider")
        raise httpx.ConnectError("refused")

    assert seawall.outcome_unknown(end_of(charge_and_fetch_the_receipt))
    assert charges == ["first provider"]


def test_a_function_that_ran_may_have_had_its_effect_even_if_it_is_idempotent():
    def keyed_charge_then_receipt():
        raise httpx.ConnectError("refused")

    assert unknown_after(keyed_charge_then_receipt)


def test_an_error_that_seawall_did_not_watch_is_unknown():
    assert seawall.outcome_unknown(httpx.ConnectError("refused"))
    with seawall.deadline(0):
        refusal = end_of(Dependency("billing", timeout=1).protect(idempotent=False, thread=False)(int))
    sdk_error = RuntimeError("the SDK's second try failed")
    sdk_error.__cause__ = refusal
    assert (seawall.outcome_unknown(refusal), seawall.outcome_unknown(sdk_error)) == (False, True)


@pytest.mark.parametrize("in_clean_up", [ConnectionRefusedError, seawall.CircuitOpen])
@in_virtual_time
async def test_a_refusal_while_a_timed_out_write_is_stopped_proves_nothing(in_clean_up):
    async def charge():
        try:
            await asyncio.sleep(9)
        finally:
            raise in_clean_up

    billing = Dependency("billing", timeout=1)
    with pytest.raises(seawall.AttemptTimeout) as error:
        await billing.acall(charge, idempotent=False, fallback=Fallback(call=lambda: "a second charge"))
    assert (seawall.outcome_unknown(error.value), billing.stats().timeouts) == (True, 1)


def test_a_refused_look_up_after_a_lost_answer_proves_nothing():
    def charge():
        try:
            raise httpx.ReadTimeout("lost")
        except httpx.ReadTimeout:
            raise httpx.ConnectError("refused")  # noqa: B904

    assert unknown_after(charge)
    assert seawall.outcome_unknown(end_of(charge))


def test_a_client_that_retries_by_itself_is_not_believed():
    def charge():
        raise botocore.exceptions.EndpointConnectionError(endpoint_url="")

    assert unknown_after(charge)


@pytest.mark.parametrize("seconds", [0, 9])
def test_another_dependencys_refusal_proves_nothing(world, seconds):
    audit = world.script(Dependency("audit", timeout=1), ConnectionRefusedError)

    def charge_with_a_bare_client_then_audit():
        with seawall.deadline(seconds):
            audit()

    assert unknown_after(charge_with_a_bare_client_then_audit)


@pytest.mark.parametrize("observe_only", [False, True])
def test_a_detached_or_observed_write_is_not_forgotten(world, observe_only):
    billing = Dependency("billing", timeout=1, retry=None, observe_only=observe_only)
    charge, receipt = world.script(billing, "charged"), world.script(billing, ConnectionRefusedError)

    def both():
        with seawall.detached():
            charge()
        receipt()

    assert unknown_after(both, billing=billing)


@pytest.mark.parametrize("same", [True, False])
def test_no_layer_repeats_a_write_inside_it(world, same):
    outer = Dependency("checkout", timeout=9)
    charge = world.script(outer if same else Dependency("billing", timeout=1), "charged", idempotent=False)

    @outer.protect(idempotent=True, thread=False)
    def checkout():
        charge()
        raise ConnectionError

    assert "a call inside it is not idempotent" in end_of(checkout).__notes__[0]
    assert len(charge.starts) == 1


def test_a_timeout_that_overtakes_the_inner_layers_error_does_not_multiply_retries(world):
    inner = world.script(Dependency("store", timeout=9), ConnectionError, ConnectionError, HANG)

    def service():
        end_of(inner)
        world.clock.sleep(0.01)  # clean-up
        raise TimeoutError

    with pytest.raises(TimeoutError):
        Dependency("service", timeout=1).call(service, idempotent=True, thread=True)
    assert len(inner.starts) == 3


@in_virtual_time
async def test_an_inner_hang_is_counted_though_the_outer_timeout_ends_it():
    store = Dependency("store", timeout=9)

    async def slow_to_stop():
        try:
            await asyncio.sleep(99)
        finally:
            await asyncio.sleep(0.02)

    with pytest.raises(TimeoutError):
        await Dependency("service", timeout=1).acall(
            lambda: store.acall(slow_to_stop, idempotent=False), idempotent=True
        )
    assert (store.stats().attempts, store.stats().timeouts) == (1, 1)


def test_our_own_clients_refusal_does_not_speak_for_the_function_around_it():
    billing, charges = Dependency("billing", timeout=5), []

    @billing.protect(idempotent=False, thread=False, fallback=Fallback(call=lambda: charges.append("second provider")))
    def charge():
        charges.append("first provider, through its SDK")
        with seawall.httpx2.Client(billing) as client:
            return client.get(f"http://127.0.0.1:{closed.getsockname()[1]}/receipt")

    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert seawall.outcome_unknown(end_of(charge))
    assert len(charges) == 1
