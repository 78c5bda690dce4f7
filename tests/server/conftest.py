import pytest

import seawall.events


@pytest.fixture
def heard():
    """The events of the test."""
    events = []
    unsubscribe = seawall.events.subscribe(events.append)
    yield events
    unsubscribe()
