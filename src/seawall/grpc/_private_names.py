"""The one private flag of grpcio that we rely on, and the check that it still exists."""

from typing import Any

import grpc.aio

from seawall._util.version_checks import require, unsupported

require("grpcio", grpc.aio, "_call")
_grpcs_calls = vars(grpc.aio)["_call"]
require("grpcio", _grpcs_calls, "_StreamRequestMixin")
# An instance needs an open channel, so we look at the class's annotations.
if "_done_writing_flag" not in _grpcs_calls._StreamRequestMixin.__annotations__:
    raise unsupported("grpcio", "_StreamRequestMixin._done_writing_flag")


class WritingFlag:
    """A `grpc.aio` channel reads this flag from an interceptor's call before it passes on each write."""

    def current_call(self) -> Any:
        """gRPC's own call for the latest attempt, or None."""
        raise NotImplementedError

    @property
    def _done_writing_flag(self) -> bool:
        return bool(getattr(self.current_call(), "_done_writing_flag", False))
