"""Which errors are outages. The clients are the real ones, against a server on loopback."""

import asyncio
import json
import socket
import urllib.request

import pytest

from groupwise import TryLater
from groupwise.runtime.outages import current_outage
from tests.support.flaky import flaky_service

QUESTION = {"model": "m", "messages": [{"role": "user", "content": "?"}], "max_tokens": 1}
OVERLOADED = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}


def with_httpx(url):
    import httpx

    response = httpx.post(url, verify=False, trust_env=False).raise_for_status()
    return response.json()["choices"]


def with_requests(url):
    import requests

    (response := requests.post(url)).raise_for_status()
    return response.json()["choices"]


def with_openai(url, **options):
    import openai

    with openai.OpenAI(base_url=url, api_key="none", max_retries=0) as client:
        reply = client.chat.completions.create(**QUESTION, **options)
        return list(reply) if options else reply.choices[0]


def with_anthropic(url, **options):
    import anthropic

    with anthropic.Anthropic(base_url=url, api_key="none", max_retries=0) as client:
        reply = client.messages.create(**QUESTION, **options)
        return list(reply) if options else reply.content[0]


def outage_of(function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except Exception:
        return current_outage()
    raise AssertionError("it raised nothing")


@pytest.fixture(scope="module")
def url():
    def answer(path):
        if (name := path.split("/")[1]).isdigit():
            return int(name), {}, {"Retry-After": "7"}
        if name == "stream":
            event = b'event: error\ndata: {"type": "error", "error": {"type": "overloaded_error"}}\n\n'
            return 200, event, {"Content-Type": "text/event-stream"}
        return 200, OVERLOADED if name == "busy" else {"error": {"code": 400, "message": "too long"}}, {}

    with flaky_service(answer) as url:
        yield url


@pytest.fixture
def closed():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{bound.getsockname()[1]}"


@pytest.mark.parametrize("ask", [with_httpx, with_requests, with_openai, with_anthropic, urllib.request.urlopen])
def test_clients_statuses_and_connection_errors_are_outages_unless_they_are_our_endpoints(ask, url, closed):
    kinds = {400: None, 401: None, 429: "busy", 529: "busy", 502: "down", 522: "down", 500: "doubtful", 524: "doubtful"}
    outages = {status: outage_of(ask, f"{url}/{status}") for status in kinds}
    assert {status: outage and outage.kind for status, outage in outages.items()} == kinds
    assert (outages[429].pause, outage_of(ask, closed).kind) == (7, "down")
    assert outage_of(ask, f"{url}/500/episodes/gw{'0' * 16}/v1") is None


@pytest.mark.parametrize("ask", [with_httpx, with_requests, with_openai, with_anthropic])
def test_200_with_a_providers_error_is_an_outage_unless_it_blames_the_request(ask, url):
    assert (outage_of(ask, f"{url}/busy").kind, outage_of(ask, f"{url}/refusal")) == ("busy", None)
    if ask in (with_openai, with_anthropic):
        assert outage_of(ask, f"{url}/stream", stream=True).kind == "busy"


def test_outage_is_found_however_it_is_wrapped_and_other_errors_are_none(closed):
    def fail(error):
        raise error

    def wrapped(wrap):
        try:
            with_httpx(closed)
        except Exception as error:
            caught = error
        raise wrap(caught)

    def caused(error):
        outer = ValueError("no answer")
        outer.__cause__ = error
        return outer

    for wrap in (caused, RuntimeError, lambda error: ExceptionGroup("", [KeyError(), error])):
        assert outage_of(wrapped, wrap).kind == "down"
    assert outage_of(fail, TryLater(3)).pause == 3
    assert [outage_of(fail, each) for each in (TimeoutError(), BrokenPipeError(), KeyError("error"))] == [None] * 3


def test_error_that_may_be_the_calls_own_is_never_a_certain_outage(closed):
    def with_fallback():
        try:
            return with_httpx(closed)
        except Exception:
            return int("the model's text")

    def reads_completion(text):
        answer = json.loads(text)
        return answer["result"]

    assert outage_of(with_fallback).kind == "doubtful"
    assert outage_of(reads_completion, json.dumps(OVERLOADED)).kind == "doubtful"


def test_time_out_of_urllib_or_aiohttp_is_doubtful_and_ours_around_them_is_none():
    import aiohttp

    async def with_aiohttp(url, ours=None, **limits):
        async with asyncio.timeout(ours), aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(**limits)) as session:
            await session.get(url)

    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        assert outage_of(urllib.request.urlopen, url, timeout=0.1).kind == "doubtful"
        for limit in ("total", "sock_read"):
            assert outage_of(asyncio.run, with_aiohttp(url, **{limit: 0.1})).kind == "doubtful"
        assert outage_of(asyncio.run, with_aiohttp(url, ours=0.1)) is None
