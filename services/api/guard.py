"""Access control. It runs before the routes, so the body of an unauthorised request is never read."""

import ipaddress
import secrets

from starlette.datastructures import MutableHeaders
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

TOKEN_VARIABLE = "GROUPWISE_API_TOKEN"

_OPEN = ("/", "/healthz", "/openapi.json")  # with the page's files, these say nothing about any run
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'; base-uri 'none'; form-action 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


async def _is_for_localhost(scope: Scope, receive: Receive) -> bool:
    """Whether Starlette's check of the Host header passes. Its refusal is plain text, so the guard sends its own."""
    passed = []

    async def note(*_: object) -> None:
        passed.append(True)

    async def drop(_: Message) -> None: ...

    address = (scope.get("server") or ("",))[0]  # such as 127.0.0.2
    hosts = ["localhost", "127.0.0.1", "[::1]", *filter(is_loopback, [address])]
    await TrustedHostMiddleware(note, hosts, www_redirect=False)(scope, receive, drop)
    return bool(passed)


class AuthMiddleware:
    """Middleware that checks the token or, without one, allows only reading from this machine."""

    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self._app, self._token = app, token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        refusal = await self._refusal(Request(scope, receive)) if scope["type"] == "http" else None
        await (refusal or self._app)(scope, receive, with_headers)

    async def _refusal(self, request: Request) -> Response | None:
        # Another site can point its own name at 127.0.0.1, and so have a browser read from here.
        if self._token is None and not await _is_for_localhost(request.scope, request.receive):
            return JSONResponse({"detail": f"without {TOKEN_VARIABLE}, the service answers only as localhost"}, 403)
        reading, path = request.method in ("GET", "HEAD"), request.scope["path"]
        if reading and (path in _OPEN or path.startswith("/page/")):
            return None
        if self._token is not None:
            scheme, _, given = request.headers.get("Authorization", "").partition(" ")
            if scheme.lower() == "bearer" and secrets.compare_digest(given.strip().encode(), self._token.encode()):
                return None
            detail = f"send the service's {TOKEN_VARIABLE} as a bearer token"
            return JSONResponse({"detail": detail}, 401, {"WWW-Authenticate": "Bearer"})
        if not reading:
            return JSONResponse({"detail": f"writes need a token; start the service with {TOKEN_VARIABLE} set"}, 403)
        return None
