"""gRPC servers on loopback whose messages are plain bytes, so that no generated code is needed."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import grpc

SERVICE = "test.Service"
# A proxy from the environment must not get between a test and its own server.
DIRECT = [("grpc.enable_http_proxy", 0)]


def path(name):
    return f"/{SERVICE}/{name}"


def _handlers(methods):
    """`methods` maps a name to a unary function, or to (kind, function) with a kind such as "unary_stream"."""
    pairs = {name: each if isinstance(each, tuple) else ("unary_unary", each) for name, each in methods.items()}
    made = {name: getattr(grpc, f"{kind}_rpc_method_handler")(function) for name, (kind, function) in pairs.items()}
    return [grpc.method_handlers_generic_handler(SERVICE, made)]


@contextlib.contextmanager
def blocking_server(methods, *interceptors, threads=8, port=0):
    """Yields the address."""
    with ThreadPoolExecutor(threads) as pool:
        server = grpc.server(pool, handlers=_handlers(methods), interceptors=interceptors)
        port = server.add_insecure_port(f"127.0.0.1:{port}")
        server.start()
        try:
            yield f"127.0.0.1:{port}"
        finally:
            server.stop(0).wait()


@contextlib.asynccontextmanager
async def aio_server(methods, *interceptors):
    server = grpc.aio.server(handlers=_handlers(methods), interceptors=interceptors)
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    try:
        yield f"127.0.0.1:{port}"
    finally:
        await server.stop(0)
