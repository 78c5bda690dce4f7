"""Being called: which requests a server takes on, their deadlines, and the answers given in a handler's place.

This package knows no framework. The ASGI, WSGI, Django and gRPC adapters each pass a request to `admission.py`, which
returns a `RequestContext`. That object follows the request through the rate limit, the load shedder and its handler.

`entry.py` has the way in, `context.py` the handler's run, and `request_deadline.py` the rule that a deadline never
splits a write. `workers/` keeps a blocking server's workers for its healthy routes, and `health/` answers probes.
"""
