"""Who may ask, and how much. All of it is checked before a body is parsed."""

import ipaddress
import secrets
from dataclasses import dataclass

import anyio
from starlette.requests import Request

from kvstore.server.errors import ApiError

UPLOAD_SECONDS = 120  # or a client that vanishes would keep its place in the queue


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


@dataclass(frozen=True)
class AccessRules:
    api_key: str | None
    any_host: bool  # whether a request may call the server by another name than loopback's
    body_bytes: int
    open_choices: int

    def check_caller(self, request: Request) -> None:
        """A web page can reach loopback under a name of its own, by DNS rebinding."""
        if self.api_key is not None:
            given = request.headers.get("authorization", "").encode("latin-1")
            if given[:7].lower() != b"bearer " or not secrets.compare_digest(given[7:], self.api_key.encode()):
                raise ApiError("the API key is missing or wrong", status=401, code="invalid_api_key")
        elif not self.any_host and not is_loopback(request.url.hostname or ""):
            raise ApiError("without an API key, the Host header must name loopback", status=403)


def too_large(most_bytes: int) -> ApiError:
    return ApiError(
        f"the body is past the server's limit of {most_bytes:,} bytes", status=413, code="request_too_large"
    )


async def read_body(request: Request, most_bytes: int) -> bytearray:
    """A web page can post the other types of content without the server's consent."""
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise ApiError("the Content-Type must be application/json", status=415)
    if int(request.headers.get("content-length", 0)) > most_bytes:
        raise too_large(most_bytes)
    body = bytearray()
    with anyio.move_on_after(UPLOAD_SECONDS):
        async for chunk in request.stream():
            body += chunk
            if len(body) > most_bytes:
                raise too_large(most_bytes)
        return body
    raise ApiError(f"the body has not arrived within {UPLOAD_SECONDS} seconds", status=408)
