import pytest

from seawall.durable.sagas import attempts
from tests.durable.conftest import emitted, kind, new_store, store, url  # noqa: F401 - fixtures


@pytest.fixture
def patient_undos(monkeypatch):
    """An undo shares its step's timeout. Here it has a minute, so that only the step runs out of time."""
    attempt = attempts.attempt

    def patient(function, context, timeout, *rest):
        return attempt(function, context, 60 if context.forward_key else timeout, *rest)

    monkeypatch.setattr(attempts, "attempt", patient)
