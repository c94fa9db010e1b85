"""Tells an outage of a service from any other error."""

import contextlib
import json
import re
import sys
import traceback
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from operator import attrgetter
from typing import Any, Literal
from urllib.parse import urlsplit

from groupwise.errors import GroupwiseError, TryLater

# busy: the service says so. down: it cannot be reached. doubtful: the call itself may have caused the error.
Kind = Literal["busy", "down", "doubtful"]

EPISODE_PREFIX = "gw"  # of an episode's name in the URLs of our own endpoint
_OWN_URL = re.compile(rf"/episodes/{EPISODE_PREFIX}[0-9a-f]{{16}}/")
_STATUSES: dict[int, Kind] = {
    **dict.fromkeys((429, 503, 529), "busy"),
    **dict.fromkeys((521, 522, 523), "down"),
    **dict.fromkeys((408, 425, 500, 502, 504, 520, 524), "doubtful"),
}
_HTTPX: dict[str, Kind] = {
    **dict.fromkeys(("ConnectError", "ConnectTimeout"), "down"),
    **dict.fromkeys(("TimeoutException", "NetworkError", "RemoteProtocolError", "ProxyError"), "doubtful"),
}
# By package and class, so that no client has to be installed or imported.
_ERRORS: dict[str, dict[str, Kind]] = {
    "httpx": _HTTPX,
    "httpx2": _HTTPX,
    "requests": dict.fromkeys(("ConnectionError", "Timeout", "ChunkedEncodingError", "RetryError"), "doubtful"),
    "urllib3": {"ConnectTimeoutError": "down"},
    "aiohttp": {"ClientConnectorError": "down", "ServerConnectionError": "doubtful"},
    "openai": {"APIConnectionError": "doubtful"},
    "anthropic": {"APIConnectionError": "doubtful"},
    "websockets": {"ConnectionClosedError": "doubtful"},
    "socket": {"gaierror": "down"},
    "builtins": {"ConnectionRefusedError": "down", "ConnectionError": "doubtful"},
}
_BUSY_WORDS = re.compile(r"overloaded|rate.?limit|unavailable|too many requests", re.IGNORECASE)
_REFUSAL_WORDS = re.compile(r"invalid_|authentication_|permission_|not_found|too_large|context_length")


@dataclass(frozen=True)
class Outage:
    """Evidence that a service is down or busy."""

    problem: str  # follows the service's name in the status, so it quotes no URL
    kind: Kind
    pause: float = 0.0  # seconds that the service asked for
    hosts: frozenset[str] = frozenset()

    def is_named_in(self, text: str) -> bool:
        return any(re.search(rf"(?<![\w-]){re.escape(host)}(?![\w-])", text, re.IGNORECASE) for host in self.hosts)

    def given(self, sampled: str) -> "Outage":
        """Makes it doubtful if the model's own text named the host, which then may not exist."""
        may_be_named = self.is_named_in(sampled) if self.hosts else self.kind == "down" and "://" in sampled
        return replace(self, kind="doubtful") if may_be_named else self


class ServiceAwayError(GroupwiseError):
    """Raised by code that has recognised an outage itself."""

    def __init__(self, outage: Outage) -> None:
        super().__init__(f"the service {outage.problem}")
        self.outage = outage


def _asked_pause(headers: Any) -> float:
    """`Retry-After` is seconds or a date, which is by the server's own clock."""
    with contextlib.suppress(ValueError, TypeError, AttributeError):
        asked = headers.get("Retry-After", "").strip()
        if asked.replace(".", "", 1).isdecimal():
            return float(asked)
        now = parsedate_to_datetime(headers["Date"]) if "Date" in headers else datetime.now(UTC)
        return (parsedate_to_datetime(asked) - now).total_seconds()
    return 0.0


def outage_of_status(status: int, headers: Any) -> Outage | None:
    return Outage(f"answered {status}", _STATUSES[status], _asked_pause(headers)) if status in _STATUSES else None


def provider_error(body: Any) -> Any:
    """The error that a provider has sent in place of an answer, if it has."""
    if not isinstance(body, dict) or body.get("rewards"):
        return None
    if isinstance(choices := body.get("choices"), list) and choices:
        return provider_error(choices[0])
    return body if body.get("object") == "error" else body.get("error")


def outage_of_body(error: Any, *, if_unknown: Kind | None = "doubtful") -> Outage | None:
    """For a provider's error that came with the status 200."""
    fields = error if isinstance(error, Mapping) else {}
    codes = [str(fields.get(key)) for key in ("code", "status", "type")]
    if status := next((int(code) for code in codes if re.fullmatch(r"[45]\d\d", code)), None):
        kind = _STATUSES.get(status)
    elif _REFUSAL_WORDS.search(" ".join(codes)):
        kind = None
    else:
        kind = "busy" if _BUSY_WORDS.search(str(error)) else if_unknown
    return kind and Outage(f"answered with the error {status}" if status else "answered with an error", kind)


def _chain(error: BaseException, *, with_context: bool) -> list[BaseException]:
    """The error and all that it wraps, from the outside in. Its context is what was being handled meanwhile."""
    found = [error]
    for outer in found:
        context = outer.__context__ if with_context and not outer.__suppress_context__ else None
        inner = [outer.__cause__ or context, *outer.args]
        inner += outer.exceptions if isinstance(outer, BaseExceptionGroup) else ()
        found += [one for one in inner if isinstance(one, BaseException) and not any(one is seen for seen in found)]
    return found


def _attribute(owner: Any, *paths: str) -> Any:
    """The value at the first of the dotted paths that exists. httpx raises for one that was never set."""
    for path in paths:
        with contextlib.suppress(Exception):
            if (value := attrgetter(path)(owner)) is not None:
                return value
    return None


def _unread_outages(error: BaseException) -> Iterator[Outage]:
    """Clients return a 200 whatever its body, and the code that reads it then fails with the answer in a variable."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for value in [value for frame in frames[-2:] for value in frame.f_locals.values()]:
        with contextlib.suppress(Exception):
            package = type(value).__module__.partition(".")[0]
            if package in ("httpx", "httpx2", "requests"):
                body = json.loads(value._content)  # `content` would read an open stream
            else:
                body = value.model_extra if package in ("openai", "anthropic") else value
            reported = provider_error(body)
            if isinstance(reported, dict) and (outage := outage_of_body(reported, if_unknown=None)):
                # A plain dictionary may be anything, such as JSON that the model wrote.
                yield replace(outage, kind="doubtful") if body is value else outage


def _is_clients_timeout(error: BaseException) -> bool:
    """urllib and aiohttp raise Python's own `TimeoutError`."""
    modules = {frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)}
    return isinstance(error, TimeoutError) and any(re.match(r"(http\.client|aiohttp)\b", module) for module in modules)


def _own_outage(error: BaseException) -> Outage | None:
    """The outage that this error shows by itself, ignoring the errors that it wraps."""
    classes = [(base.__module__.partition(".")[0], base.__name__) for base in type(error).__mro__]
    kind = next((_ERRORS[package][name] for package, name in classes if name in _ERRORS.get(package, ())), None)
    kind = kind or ("doubtful" if _is_clients_timeout(error) else None)
    if kind and not isinstance(error, BrokenPipeError):  # which is mostly a child process's
        return Outage(f"raised {type(error).__name__}", kind)
    is_urllibs = ("urllib", "HTTPError") in classes
    status = _attribute(error, "code" if is_urllibs else "status_code", "response.status_code", "status")
    if isinstance(status, int) and status >= 400:
        outage = outage_of_status(status, _attribute(error, "response.headers", "headers"))
        # Earlier calls of the user's code may never have reached the service, so they cannot clear a gateway.
        return outage and Outage(f"got the status {status}", "down" if status == 502 else outage.kind, outage.pause)
    if {("openai", "APIError"), ("anthropic", "APIError")} & {*classes} and (body := _attribute(error, "body")):
        return outage_of_body(provider_error(body) or body)
    if isinstance(error, TypeError | LookupError | AttributeError):
        return min(_unread_outages(error), key=lambda outage: outage.kind == "doubtful", default=None)
    return None


def _outage_in(chain: list[BaseException]) -> Outage | None:
    for error in chain:
        if isinstance(error, TryLater):
            return Outage("raised TryLater", "busy", error.seconds or 0.0)
        if isinstance(error, ServiceAwayError):
            return error.outage
    urls = [str(url) for error in chain if (url := _attribute(error, "request.url", "request_info.url", "url"))]
    outages = [outage for error in chain if (outage := _own_outage(error))]
    if not outages or any(map(_OWN_URL.search, urls)):
        return None
    hosts = {host for error in chain if isinstance(host := _attribute(error, "host"), str)}
    with contextlib.suppress(ValueError):
        hosts |= {urlsplit(url).netloc.rpartition("@")[2] for url in urls}
    kind: Kind = next((outage.kind for outage in outages if outage.kind != "doubtful"), "doubtful")
    return replace(outages[0], kind=kind, hosts=frozenset(filter(None, hosts)))


def current_outage() -> Outage | None:
    """The outage behind the exception being handled, however it has been wrapped."""
    error = sys.exception() or Exception()
    if outage := _outage_in(_chain(error, with_context=False)):
        return outage
    # The code may have dealt with that error, and then failed for a reason of its own.
    outage = _outage_in(_chain(error, with_context=True))
    return outage and replace(outage, kind="doubtful")
