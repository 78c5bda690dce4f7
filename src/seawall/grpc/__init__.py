"""Interceptors for gRPC clients and servers, blocking and `grpc.aio`."""

from seawall._util.extras import needs_extra

with needs_extra("grpc"):
    from seawall.grpc._aio_client import aio_client_interceptors
    from seawall.grpc._client import ClientInterceptor
    from seawall.grpc._server import AioServerInterceptor, ServerInterceptor

__all__ = ["AioServerInterceptor", "ClientInterceptor", "ServerInterceptor", "aio_client_interceptors"]
