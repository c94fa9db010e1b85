"""MCP servers as tools."""

import asyncio
import json
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from groupwise.config.episode import McpServer
from groupwise.config.secrets import redacted
from groupwise.errors import InputError

_TO_LIST = 60.0  # seconds


def _client(server: McpServer) -> Any:
    try:
        from mcp import Client, StdioServerParameters
    except ImportError:
        raise InputError("episode.mcp needs the MCP client; install groupwise[mcp]") from None
    if server.url:
        return Client(server.url)
    return Client(StdioServerParameters(command=server.command[0], args=list(server.command[1:]), env=dict(os.environ)))


async def _schemas(client: Any) -> list[dict[str, Any]]:
    pages = [await client.list_tools()]
    while pages[-1].next_cursor:
        pages.append(await client.list_tools(cursor=pages[-1].next_cursor))
    functions = (
        {"name": tool.name, "description": tool.description or "", "parameters": tool.input_schema}
        for page in pages
        for tool in page.tools
    )
    return [{"type": "function", "function": each} for each in functions]


def list_tools(server: McpServer) -> list[dict[str, Any]]:
    """Their schemas, as chat templates take them."""

    async def listed() -> list[dict[str, Any]]:
        async with asyncio.timeout(_TO_LIST), _client(server) as client:
            return await _schemas(client)

    try:
        with ThreadPoolExecutor(1) as thread:  # the caller may have a loop of its own
            return thread.submit(asyncio.run, listed()).result()
    except InputError:
        raise
    except Exception as error:
        cause: BaseException = error
        while isinstance(cause, BaseExceptionGroup):
            cause = cause.exceptions[0]
        where = redacted(server.url or " ".join(server.command))
        raise InputError(f"episode.mcp: {where} did not list its tools ({type(cause).__name__}: {cause})") from None


class _Session:
    """One connection. A task of its own holds it open, since it must be closed where it was opened."""

    def __init__(self, server: McpServer) -> None:
        self.opened: asyncio.Future[tuple[Any, set[str]]] = asyncio.get_running_loop().create_future()
        self.holder = asyncio.create_task(self._hold(server))

    async def _hold(self, server: McpServer) -> None:
        try:
            async with _client(server) as client:
                self.opened.set_result((client, {each["function"]["name"] for each in await _schemas(client)}))
                await asyncio.Future()
        except Exception as error:
            if not self.opened.done():
                self.opened.set_exception(error)


class McpServers:
    """Connections that all episodes of a host share. One that breaks is made again for the next call."""

    def __init__(self, servers: Sequence[McpServer]) -> None:
        self._sessions: dict[McpServer, _Session | None] = dict.fromkeys(servers)

    async def call(self, name: str, arguments: dict[str, Any]) -> tuple[str, bool]:
        """The result's text, and whether it is an error."""
        for server, session in self._sessions.items():
            if session is None or session.holder.done():
                session = self._sessions[server] = _Session(server)
            client, names = await asyncio.shield(session.opened)
            if name not in names:
                continue
            try:
                result = await client.call_tool(name, arguments)
            except Exception as error:
                if "closed" in repr(error).lower():
                    session.holder.cancel()
                    self._sessions[server] = None
                raise
            texts = [getattr(part, "text", None) or f"[{part.type}]" for part in result.content]
            return "\n".join(texts) or json.dumps(result.structured_content), bool(result.is_error)
        return f"there is no tool {name}", True
