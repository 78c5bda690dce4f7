from seawall import CircuitOpen
from seawall.durable import Saga, StepFailed


class Calls(list):
    """Makes steps that note their calls. A step raises or calls each of its `script` in turn, and then succeeds."""

    def __init__(self):
        self.contexts = []

    def step(self, name, *script):
        script = list(script)

        def function(context):
            self.append(name)
            self.contexts.append(context)
            cue = script.pop(0) if script else lambda context: None
            if isinstance(cue, Exception):
                raise cue
            cue(context)
            return name.upper()

        return function

    def saga(self, *, version=1, deadline=None, pivot=None, **scripts):
        """Steps a, b and c, with two attempts each, and undos up to the pivot."""
        saga = Saga("trip", version=version, deadline=deadline)
        for name in "abc":
            undo = None if pivot and name >= pivot else self.step(f"undo_{name}", *scripts.get(f"undo_{name}", ()))
            forward = self.step(name, *scripts.get(name, ()))
            saga.step(name, forward, undo=undo, pivot=name == pivot, attempts=2, undo_attempts=2, backoff=0.01)
        return saga


NO, DOWN, SHUT = StepFailed("no"), ConnectionError("down"), CircuitOpen(retry_after=0.01)


def start(store, saga, input=None, **options):
    with store.engine.begin() as tx:
        return store.start(tx, saga, input, **options)


def finish(store, saga, input=None, **options):
    id = start(store, store.register(saga), input, **options)
    store.drain()
    return store.saga(id)
