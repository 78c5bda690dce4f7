"""Interceptors for gRPC clients and servers, blocking and `grpc.aio`.

A client interceptor (`_client.py`, `_aio_client.py`) runs each RPC under a `Dependency`. `_rpc.py` decides for both
whether an RPC may be sent again.

A server interceptor (`_server.py`) passes each RPC through the same admission as the HTTP middleware. `_incoming.py`
follows one RPC to its status and trailers, and `_health.py` answers health checks. `_wire.py` names the trailers by
which a server tells its client whether to retry.
"""

from seawall._util.extras import needs_extra

with needs_extra("grpc"):
    from seawall.grpc._aio_client import aio_client_interceptors
    from seawall.grpc._client import ClientInterceptor
    from seawall.grpc._server import AioServerInterceptor, ServerInterceptor

__all__ = ["AioServerInterceptor", "ClientInterceptor", "ServerInterceptor", "aio_client_interceptors"]
