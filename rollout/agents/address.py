"""How agents reach the endpoint."""

import os
import socket


def reached_as(host: str) -> str:
    """The name for an endpoint that listens on this address."""
    return socket.gethostname() if host in ("0.0.0.0", "::") else host


def unproxied(name: str) -> dict[str, str]:
    """This process's environment, in which requests to that name pass by any `HTTP_PROXY`."""
    earlier = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    names = earlier if earlier == "*" else ",".join(filter(None, (earlier, name)))
    return dict(os.environ) | {"no_proxy": names, "NO_PROXY": names}
