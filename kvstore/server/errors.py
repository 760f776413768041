"""Errors as a client sees them, and as the log does."""

import logging
import traceback
from typing import Any

log = logging.getLogger("kvstore.server")


class ApiError(Exception):
    """A reply with an error status. `param` is the request's field that is at fault."""

    def __init__(self, message: str, param: str | None = None, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code

    def details(self) -> dict[str, Any]:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        return {"message": str(self), "type": kind, "param": self.param, "code": self.code}


def reported(error: Exception) -> ApiError:
    """Log an unexpected error without its message, which may quote a prompt."""
    if isinstance(error, ApiError):
        return error.with_traceback(None)  # its frames hold it and the request, in a cycle
    log.error("%s at\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)).rstrip())
    return ApiError(f"the server failed on this request with a {type(error).__name__}", status=500)
