"""MCP servers as tools."""

import asyncio
import contextlib
import contextvars
import json
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from groupwise.chat.tools import check_tools
from groupwise.config.episode import McpServer
from groupwise.config.secrets import redacted
from groupwise.errors import InputError
from groupwise.runtime.outages import Outage, ServiceAwayError, outage_of_status

_TO_LIST = 60.0  # seconds
# The HTTP responses to one call. The SDK's errors leave their status out, but it posts in the caller's context.
_responses: contextvars.ContextVar[list[Any]] = contextvars.ContextVar("responses")


async def _note_response(response: Any) -> None:
    _responses.get([]).append(response)


@contextlib.asynccontextmanager
async def _client(server: McpServer, env: dict[str, str]) -> AsyncIterator[Any]:
    try:
        import httpx2
        from mcp import Client, StdioServerParameters
        from mcp.client.streamable_http import streamable_http_client
    except ImportError:
        raise InputError("episode.mcp needs the MCP client; install groupwise[mcp]") from None
    async with contextlib.AsyncExitStack() as stack:
        if server.url:
            # Listing and calls have time limits of their own.
            http = httpx2.AsyncClient(
                timeout=httpx2.Timeout(None, connect=10), event_hooks={"response": [_note_response]}
            )
            client = Client(streamable_http_client(server.url, http_client=await stack.enter_async_context(http)))
        else:
            client = Client(StdioServerParameters(command=server.command[0], args=list(server.command[1:]), env=env))
        yield await stack.enter_async_context(client)


async def _schemas(client: Any) -> list[dict[str, Any]]:
    schemas: list[dict[str, Any]] = []
    page = await client.list_tools()
    while True:
        for tool in page.tools:
            function = {"name": tool.name, "description": tool.description or "", "parameters": tool.input_schema}
            schemas.append({"type": "function", "function": function})
        check_tools(schemas)
        if not page.next_cursor:
            return schemas
        page = await client.list_tools(cursor=page.next_cursor)


def _innermost(error: BaseException) -> BaseException:
    return _innermost(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


def list_tools(server: McpServer, env: dict[str, str]) -> list[dict[str, Any]]:
    """The schemas of a server's tools, as chat templates take them."""

    async def listed() -> list[dict[str, Any]]:
        async with asyncio.timeout(_TO_LIST), _client(server, env) as client:
            return await _schemas(client)

    try:
        with ThreadPoolExecutor(1) as thread:  # the caller may have a loop of its own
            return thread.submit(asyncio.run, listed()).result()
    except Exception as error:
        if isinstance(cause := _innermost(error), InputError):
            raise cause from None
        where = redacted(server.url or " ".join(server.command))
        raise InputError(f"episode.mcp: {where} did not list its tools ({type(cause).__name__}: {cause})") from None


class _Session:
    """One connection. A task of its own holds it open, since it must be closed where it was opened."""

    def __init__(self, server: McpServer, env: dict[str, str]) -> None:
        self.opened: asyncio.Future[tuple[Any, set[str]]] = asyncio.get_running_loop().create_future()
        self.holder = asyncio.create_task(self._hold(server, env))

    async def _hold(self, server: McpServer, env: dict[str, str]) -> None:
        try:
            async with _client(server, env) as client:
                self.opened.set_result((client, {schema["function"]["name"] for schema in await _schemas(client)}))
                await asyncio.Future()
        except Exception as error:
            if not self.opened.done():  # it listed its tools before the run, so its settings are right
                problem = f"could not reach its MCP server ({type(_innermost(error)).__name__})"
                self.opened.set_exception(ServiceAwayError(Outage(problem, "down")))


class McpServers:
    """Connections that all episodes of a host share. One that breaks, or whose session is gone, is made again."""

    def __init__(self, servers: Sequence[McpServer], env: dict[str, str]) -> None:
        self._sessions: dict[McpServer, _Session | None] = dict.fromkeys(servers)
        self._env = env
        self._names: dict[McpServer, set[str]] = {}

    async def _open(self, server: McpServer) -> _Session:
        if (session := self._sessions[server]) is None or session.holder.done():
            session = self._sessions[server] = _Session(server, self._env)
        _, self._names[server] = await asyncio.shield(session.opened)
        return session

    async def _call(self, server: McpServer, name: str, arguments: dict[str, Any], *, may_renew: bool = True) -> Any:
        from mcp.shared.exceptions import ConnectionClosedError

        session = await self._open(server)
        _responses.set(responses := list[Any]())
        try:
            return await session.opened.result()[0].call_tool(name, arguments)
        except Exception as error:
            status, headers = (responses[-1].status_code, responses[-1].headers) if responses else (0, {})
            is_forgotten = status == 404 or (status == 400 and "session" in str(error).lower())
            if not (is_forgotten or isinstance(error, ConnectionClosedError)):
                if outage := outage_of_status(status, headers):
                    raise ServiceAwayError(outage) from None
                raise
        if self._sessions[server] is session:
            session.holder.cancel()
            self._sessions[server] = None
        if is_forgotten and may_renew:
            return await self._call(server, name, arguments, may_renew=False)
        raise ServiceAwayError(Outage("lost its MCP connection", "doubtful"))

    async def call(self, name: str, arguments: dict[str, Any]) -> tuple[str, bool]:
        """The result's text, and whether it is an error."""
        for server in self._sessions:
            if server not in self._names:
                await self._open(server)
            if name in self._names[server]:
                result = await self._call(server, name, arguments)
                texts = [getattr(part, "text", None) or f"[{part.type}]" for part in result.content]
                return "\n".join(texts) or json.dumps(result.structured_content), bool(result.is_error)
        return f"there is no tool {name}", True
