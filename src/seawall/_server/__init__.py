"""Being called: which requests a server takes on, their deadlines, and the answers given in a handler's place.

This package knows no framework. The ASGI, WSGI, Django and gRPC adapters each pass a request to `admission.py`, which
returns a `RequestContext`. That object follows the request through the rate limit, the load shedder and its handler.
"""
