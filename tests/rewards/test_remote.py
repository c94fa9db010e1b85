"""Outages of a remote grader, against a server on loopback."""

import asyncio
import time

import pytest
from aiohttp import web

from benchmarks.judge import served
from groupwise import InputError, RunError
from groupwise.rewards.remote import RemoteArgs, RemoteError, RemoteService


def posted(handler, bodies, patience=30.0):
    """Each body's answer or error, after one request that is answered."""

    async def run():
        async with served(handler) as url:
            service = RemoteService(RemoteArgs(url=url, backoff=0.01, concurrency=4), "http", patience)
            try:
                await service.post(url, "first", 5)
                return await asyncio.gather(*(service.post(url, each, 5) for each in bodies), return_exceptions=True)
            finally:
                await service.close()

    return asyncio.run(run())


@pytest.mark.parametrize(
    "headers",
    [{"Retry-After": "1"}, {"Retry-After": "Sat, 01 Jan 2000 00:00:01 GMT", "Date": "Sat, 01 Jan 2000 00:00:00 GMT"}],
)
def test_all_requests_pause_together_for_as_long_as_the_grader_asks(headers):
    refused, answered = [], []

    async def busy_once(request):
        if (body := await request.json()) != "first" and len(refused) < 4:
            refused.append(time.monotonic())
            return web.Response(status=429, headers=headers)
        answered.append(time.monotonic())
        return web.json_response(body)

    assert posted(busy_once, range(40)) == list(range(40))
    assert min(answered[1:]) >= refused[0] + 1


def test_request_that_breaks_a_sound_grader_fails_alone_and_errors_for_all_are_waited_out():
    failures = iter(range(16))

    async def handler(request):
        body = await request.json()
        is_down = bool(seen)
        seen.append(body)
        return (
            web.Response(status=500)
            if body == 1 or (is_down and next(failures, None) is not None)
            else web.json_response(body)
        )

    seen = []
    zero, one, two = posted(handler, range(3))
    assert (zero, type(one), two) == (0, RemoteError, 2)


def test_grader_that_comes_and_goes_costs_no_request():
    statuses = iter([200, *[502] * 4, 200, 502, 502, 200, 502])

    async def handler(request):
        return web.json_response(await request.json(), status=next(statuses, 200))

    assert posted(handler, [7]) == [7]


def test_outage_past_the_budget_ends_the_run_and_scores_nothing():
    async def handler(request):
        return web.Response(status=200 if await request.json() == "first" else 503)

    assert {type(each) for each in posted(handler, range(9), patience=0.2)} == {RunError}


def test_newer_statuses_and_a_200_with_a_providers_error_are_waited_out():
    faults = [web.Response(status=status) for status in (529, 520, 521, 522, 523, 524)]
    faults += [web.json_response({"error": error}) for error in ({"code": 502}, {"type": "overloaded_error"}, "oops")]

    async def handler(request):
        if (body := await request.json()) == "long":
            return web.json_response({"error": {"type": "invalid_request_error"}})
        fault = isinstance(body, int) and faults[body]
        return fault if isinstance(fault, web.Response) and not fault.prepared else web.json_response(body)

    *answers, refused = posted(handler, [*range(len(faults)), "long"])
    assert (answers, type(refused)) == (list(range(len(faults))), RemoteError)


def test_grader_that_has_never_answered_ends_the_run_and_scores_nothing():
    async def handler(request):
        return web.Response(status=502)

    with pytest.raises(InputError, match=r"answered 502.*check its url"):
        posted(handler, [])
