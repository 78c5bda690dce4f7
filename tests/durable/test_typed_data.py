"""Dataclasses and models go in, plain JSON is stored, and `data=` gives the type back."""

import dataclasses
import enum
import json
import uuid
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import pydantic
import pytest

from seawall.durable import InvalidMessage, Saga
from seawall.durable._message import dump_data
from tests.durable.support import MemoryBroker, on_sqlite, publish

ID = uuid.UUID(int=7)


class Currency(enum.Enum):
    EUR = "eur"


@dataclasses.dataclass
class Paid:
    id: uuid.UUID
    total: Decimal
    at: datetime
    currency: Currency = Currency.EUR
    taxes: dict[str, Decimal] = dataclasses.field(default_factory=dict)


class Invoice(pydantic.BaseModel, strict=True, extra="forbid"):
    paid: Paid
    due: date = pydantic.Field(alias="dueDate")
    grace: timedelta = pydantic.Field(timedelta(0), serialization_alias="graceTime")
    rate: float = 0

    @pydantic.computed_field
    def is_large(self) -> bool:
        return self.paid.total > 1000


class Login(pydantic.BaseModel):
    passwords: list[pydantic.SecretStr]


PAID = Paid(ID, Decimal("12345678901234567890.123456789010"), datetime(2026, 1, 2, 3, 4, 5, 678901, UTC))
INVOICE = Invoice(paid=PAID, dueDate=date(2026, 2, 1), grace=timedelta(days=1, microseconds=1))
PLAIN = {"id": str(ID), "total": str(PAID.total), "at": "2026-01-02T03:04:05.678901Z", "currency": "eur", "taxes": {}}


def test_a_handler_gets_its_type_back_and_another_gets_plain_json(store):
    typed, plain, invoices = [], [], []

    @store.handler("invoice", name="invoices", data=Invoice, batch=10)
    async def book(tx, messages):
        invoices.extend(message.data for message in messages)

    store.handler("order.paid", name="typed", data=Paid)(lambda tx, message: typed.append(message.data))
    store.handler("order.paid", name="plain")(lambda tx, message: plain.append(message.data))
    publish(store, PAID)
    with store.engine.begin() as tx:
        store.publish_many(tx, "invoice", [INVOICE, {"paid": "not this one"}, INVOICE])
    store.drain()
    assert (typed, str(typed[0].total), plain, invoices) == ([PAID], str(PAID.total), [PLAIN], [INVOICE] * 2)
    assert store.status().dead_letters == 1


class Transfer(pydantic.BaseModel, strict=True):
    total: Decimal = pydantic.Field(decimal_places=3)
    fees: list[Decimal | None]
    rate: float
    note: object
    limit: Decimal | str


@pytest.mark.parametrize("envelope", ["%s", '{"specversion":"1.0","id":"1","source":"bank","type":"sent","data":%s}'])
def test_a_decimal_gets_every_digit_of_another_producers_number(store, envelope):
    long, typed, plain, broker = "12345678901234567.891", [], [], MemoryBroker()
    data = f'{{"total":{long},"fees":[null,0.1,-1.000000000000000001e-2],"rate":{long},"note":{long},"limit":{long}}}'
    store.listen(broker, "sent", group="ledger")
    store.handler("sent", name="typed", data=Transfer)(lambda tx, message: typed.append(message.data))
    store.handler("sent", name="plain")(lambda tx, message: plain.append(message.data["total"]))
    broker.put((envelope % data).encode(), topic="sent")
    store.drain()
    [transfer] = typed
    assert transfer.total == Decimal(long)
    assert transfer.fees == [None, Decimal("0.1"), Decimal("-0.01000000000000000001")]
    assert [transfer.rate, transfer.note, *plain] == [float(long)] * 3 and type(plain[0]) is float
    assert isinstance(transfer.limit, Decimal)


@on_sqlite
def test_what_does_not_fit_is_a_dead_letter_at_once_and_no_value_is_quoted(store, emitted):
    store.handler("order.paid", name="ledger", data=Invoice)(lambda tx, message: None)
    publish(store, {"paid": PLAIN | {"total": "hush", "currency": "hush", "taxes": {"hush": "hush"}}, "hush": 1})
    store.drain()
    [letter] = store.dead_letters.list()
    [error] = letter.errors
    assert "does not fit Invoice" in error.error and "paid.total (decimal parsing)" in error.error
    assert "hush" not in f"{error}{emitted}"


@on_sqlite
def test_a_saga_takes_them_as_input_result_and_signal(store):
    saga = store.register(Saga("pay").step("a", lambda step: {"id": ID}, undo=None).wait_for("paid"))
    with store.engine.begin() as tx:
        for _ in range(2):
            store.start(tx, saga, PAID, id="7")
        store.signal(tx, "7", "paid", [PAID.total])
    store.drain()
    assert (store.saga("7").input, store.saga("7").results) == (PLAIN, {"a": {"id": str(ID)}, "paid": [PLAIN["total"]]})


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (Login(passwords=["hush"]), "only asterisks"),
        (dataclasses.replace(PAID, total=float("nan")), "Out of range"),
        (INVOICE.model_copy(update={"rate": float("inf")}), "Out of range"),
        (dataclasses.replace(PAID, total=object()), "cannot be stored"),
        (dataclasses.replace(PAID, taxes=json.loads("[" * 70 + "]" * 70)), "nested more than"),
        (Paid, "no JSON value"),
    ],
)
def test_what_would_not_come_back_is_refused(data, reason):
    with pytest.raises(InvalidMessage, match=reason):
        dump_data(data, 1000)


@on_sqlite
def test_data_must_be_a_type(store):
    with pytest.raises(TypeError, match="data must be a type"):
        store.handler("t", name="h", data=PAID)(lambda tx, message: None)
