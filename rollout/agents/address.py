"""How agents reach the endpoint."""

import socket
from collections.abc import Mapping


def reached_as(host: str) -> str:
    """The name for an endpoint that listens on this address."""
    return socket.gethostname() if host in ("0.0.0.0", "::") else host


def agent_environment(env: Mapping[str, str], name: str) -> dict[str, str]:
    """A copy of an environment, in which requests to that name pass by any `HTTP_PROXY`.

    Unless the user has chosen otherwise, OpenAI's Agents SDK does not upload its traces, which hold whole episodes.
    """
    earlier = env.get("no_proxy") or env.get("NO_PROXY")
    names = earlier if earlier == "*" else ",".join(filter(None, (earlier, name)))
    return {"OPENAI_AGENTS_DISABLE_TRACING": "true"} | dict(env) | {"no_proxy": names, "NO_PROXY": names}
