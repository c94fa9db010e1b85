"""One episode: a sequence of token ids that only grows, by turns that are sampled and observations that are not."""

import asyncio
import contextlib
import copy
import functools
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from groupwise.config.schema import Config
from groupwise.conversation.calls import ToolCall
from groupwise.conversation.dialogue import Dialogue
from groupwise.data.order import turn_seed
from groupwise.records import Completion, Ending, Messages, Request, TokenIds, Transcript, as_reward
from groupwise.rollout.engines.protocol import Query, Reply
from groupwise.rollout.episodes.toolbox import Toolbox
from groupwise.rollout.episodes.user_loop import Raised, UserLoop

T = TypeVar("T")
_MAX_REFUSALS = 100


@dataclass(frozen=True)
class Turn:
    """What the model said. Past a limit it is empty and false."""

    text: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tokens: int = 0
    truncated: bool = False

    def __bool__(self) -> bool:
        return self.tokens > 0


@dataclass(frozen=True)
class EpisodeResources:
    """What the episodes of a worker share. Episodes of a single turn need none of it."""

    dialogue: Dialogue
    toolbox: Toolbox
    user_loop: UserLoop


class Episode:
    """What an episode function is given. Its methods may be called from any event loop."""

    def __init__(self, runner: "EpisodeRunner") -> None:
        self._runner = runner
        self.seed = runner.seed
        self.state: dict[str, Any] = {}

    @functools.cached_property
    def row(self) -> dict[str, Any]:
        return copy.deepcopy(self._runner.request.prompt.columns)

    @property
    def messages(self) -> Messages:
        content = self._runner.request.prompt.content
        opening = [{"role": "user", "content": content}] if isinstance(content, str) else content
        return copy.deepcopy([*opening, *self._runner.messages])

    async def turn(self) -> Turn:
        return await self._runner.at_home(self._runner.turn())

    def observe(self, text: str, *, role: str = "user") -> None:
        if not isinstance(text, str) or role not in ("user", "system", "tool"):
            raise TypeError(f"observe takes text, and the role user, system or tool; got {text!r:.60} and {role!r}")
        self._runner.observe(text, role)

    async def call_tools(self, turn: Turn) -> bool:
        """Runs the turn's calls in order and observes their results. False if it made none."""
        if turn.tool_calls:
            supplied = {"episode_state": self.state, "episode_row": self.row}
            await self._runner.at_home(self._runner.call_tools(turn, supplied))
        return bool(turn.tool_calls)


async def until_no_tool_is_called(episode: Episode) -> None:
    """The default episode. Without tools it is a single turn."""
    while await episode.call_tools(await episode.turn()):
        pass


class EpisodeRunner:
    """An episode as the worker sees it, on the worker's loop."""

    def __init__(
        self,
        config: Config,
        resources: EpisodeResources | None,
        request: Request,
        seed: int,
        ask: Callable[[Query], Awaitable[Reply]],
    ) -> None:
        self._settings, self._resources, self._ask = config.episode, resources, ask
        self.request, self.seed = request, seed
        self.messages: Messages = []
        self._home = asyncio.get_running_loop()
        self._room = request.max_new_tokens or config.sampling.max_new_tokens
        self._parts: list[Completion] = []  # turns, and what stands between them
        self._unseen: Messages = []
        self.versions: list[int] = []  # of each turn
        self._calls = self._failures = self._refusals = 0
        self._ending: Ending | None = None
        self._fault: Exception | None = None
        self._clock: asyncio.Timeout | None = None
        self._busy = asyncio.Lock()

    async def at_home(self, work: Coroutine[Any, Any, T]) -> T:
        if asyncio.get_running_loop() is self._home:
            return await work
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self._home))

    @contextlib.contextmanager
    def _off_the_clock(self) -> Iterator[None]:
        """How busy the worker is must not decide which episodes run out of time."""
        clock = self._clock
        deadline = clock.when() if clock and not clock.expired() else None
        left = deadline and deadline - self._home.time()
        if clock and left:
            clock.reschedule(None)
        try:
            yield
        finally:
            if self._clock and left:
                self._clock.reschedule(self._home.time() + left)

    def observe(self, text: str, role: str, name: str = "tool") -> None:
        if not self.versions and self._ending is None:
            raise RuntimeError("an episode starts with a turn; what the model should see first belongs in the prompt")
        message = {"role": role, "content": text} | ({"name": name} if role == "tool" else {})
        self.messages.append(message)
        self._unseen.append(message)

    def _show_observations(self) -> list[int]:
        if not self._resources or not self._parts:
            return []
        for message in self._unseen:
            message["content"] = self._resources.dialogue.as_observation(message["content"])
        return self._resources.dialogue.between(int(self._parts[-1].token_ids[-1]), self._unseen)

    async def turn(self) -> Turn:
        async with self._busy:
            if self._ending is None and len(self.versions) == self._settings.max_turns:
                self._ending = "tokens" if self._parts[-1].finish_reason == "length" else "turns"
            between = np.array([] if self._ending else self._show_observations(), np.int32)
            if self._ending is None and len(between) >= self._room:
                self._ending = "tokens"
            if self._ending is None:
                return await self._sample(between)
            self._refusals += 1
            if self._refusals > _MAX_REFUSALS:
                raise RuntimeError(f"the episode is out of {self._ending}; return when a turn is empty")
            return Turn()

    async def _sample(self, between: TokenIds) -> Turn:
        so_far = [self.request.prompt.token_ids, *(part.token_ids for part in self._parts)]
        room, seen = self._room - len(between), len(self._unseen)
        query = Query(
            np.concatenate([*so_far, between]),
            turn_seed(self.seed, len(self.versions)),
            self.request.temperature,
            min(room, self._settings.max_turn_tokens or room),
            known=sum(map(len, so_far)) if self._parts else 0,
            may_go_on=bool(self._resources) and len(self.versions) + 1 < self._settings.max_turns,
            visuals=self.request.prompt.visuals,
            top_p=self.request.top_p,
        )
        try:
            with self._off_the_clock():
                reply = await self._ask(query)
        except Exception as error:  # the engine's, and so to be raised whatever the episode function makes of it
            self._fault, self._ending = error, "error"
            raise
        said = reply.completion
        self._parts += [Completion.written(between, counts=False), said]
        self._room = room - len(said.token_ids)
        self.versions.append(reply.version)
        del self._unseen[:seen]
        calls = tuple(self._resources.dialogue.calls(query.token_ids.tolist(), said)) if self._resources else ()
        entries = [call.entry(number) for number, call in enumerate(calls) if not call.problem]
        self.messages.append({"role": "assistant", "content": said.text} | ({"tool_calls": entries} if entries else {}))
        return Turn(said.text, calls, len(said.token_ids), said.finish_reason == "length")

    async def call_tools(self, turn: Turn, supplied: dict[str, Any]) -> None:
        assert self._resources is not None
        async with self._busy:
            for call in turn.tool_calls:
                if self._ending in ("time", "error"):
                    return
                self._calls += 1
                self._failures += 1  # until it has answered: the episode's time may run out first
                result = await self._resources.toolbox.run(call, supplied, self._off_the_clock)
                if not result.failed:
                    self._failures -= 1
                self.observe(result.text, "tool", call.name)

    async def run(self, function: Callable[[Episode], Awaitable[Any]] | None) -> Completion:
        episode, outcome = Episode(self), None
        try:
            async with asyncio.timeout(self._settings.timeout if self._resources else None) as self._clock:
                if function and self._resources:
                    outcome = await self._resources.user_loop.run(lambda: function(episode))
                else:
                    await until_no_tool_is_called(episode)
        except TimeoutError:
            self._ending, self._clock = "time", None
            if function and self._resources:
                outcome = Raised(f"did not return within episode.timeout, {self._settings.timeout:g} s")
                await self._resources.user_loop.replace_if_stuck()
        except Exception as error:
            outcome = Raised(f"{type(error).__name__}: {error}")
        finally:
            self._clock = None
        if self._fault:
            raise self._fault
        return self._completion(outcome)

    def _completion(self, outcome: Any) -> Completion:
        last = self._parts[-1] if self._parts else None
        cut = last is not None and last.finish_reason == "length"
        error = outcome.traceback if isinstance(outcome, Raised) else None
        reward = None if error else as_reward(outcome)
        if not error and outcome is not None and reward is None:
            error = f"returned {outcome!r:.80}, which is neither a finite number nor None"
        if not error and not last:
            error = "asked for no turn"
        ending: Ending = "error" if error and self._ending != "time" else self._ending or ("tokens" if cut else "done")
        self._ending = ending
        transcript = None
        if self._resources:
            for message in self._unseen:
                message["content"] = self._resources.dialogue.as_observation(message["content"])
            transcript = Transcript(list(self.messages), ending, self._calls, self._failures, reward, error)
        return Completion(
            np.concatenate([np.zeros(0, np.int32), *(part.token_ids for part in self._parts)]),
            np.concatenate([np.zeros(0, np.float32), *(part.logprobs for part in self._parts)]),
            np.concatenate([np.zeros(0, np.bool_), *(part.loss_mask for part in self._parts)]),
            "length" if ending == "tokens" else "stop",
            last.text if last else "",
            transcript,
        )
