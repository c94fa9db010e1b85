"""The sampling of one episode: its turns go to the engine, within its limits, and into its tree."""

import asyncio
from collections.abc import Awaitable, Callable

from groupwise.config.schema import Config
from groupwise.data.order import turn_seed
from groupwise.errors import GroupwiseError
from groupwise.records import Completion, Ending, Request, TokenIds
from groupwise.rollout.engines.protocol import Query, Reply
from groupwise.rollout.episodes.tree import TokenTree

Ask = Callable[[Query], Awaitable[Reply]]


class NoRoomError(GroupwiseError):
    """The episode is out of turns, or has no room for this context and a token more."""

    def __init__(self, ending: Ending, limit: int = 0) -> None:
        super().__init__(f"the episode is out of {ending}")
        self.ending, self.limit = ending, limit  # the longest context that would have had room


class Trajectory:
    def __init__(self, config: Config, request: Request, seed: int, ask: Ask, context_length: int | None) -> None:
        self._settings, self._request, self._seed, self._ask = config.episode, request, seed, ask
        self._has_episodes = config.has_episodes
        self.max_new_tokens = request.max_new_tokens or config.sampling.max_new_tokens
        longest = max(config.data.max_prompt_tokens, len(request.prompt.token_ids)) + self.max_new_tokens
        self.max_tokens = min(longest, context_length or longest)  # of the whole tree
        self.max_context = min(self.max_tokens, self._settings.max_context_tokens or self.max_tokens)
        self.tree = TokenTree()
        self.versions: list[int] = []  # of each turn
        self.last: Completion | None = None
        self.fault: Exception | None = None  # the engine's, and so to be raised whatever the user's code makes of it
        self.waiting = 0  # turns that the engine has
        self._asked = self._sampled = self._reserved = 0
        self._settled = asyncio.Condition()

    def check_turns(self, context: int = 0) -> None:
        if self._asked >= self._settings.max_turns:
            raise NoRoomError("tokens" if self.last and self.last.finish_reason == "length" else "turns", context - 1)

    def _room(self, context: TokenIds, new: int) -> int:
        """For a turn after this context, of which so many tokens are new."""
        self.check_turns(len(context))
        room = min(self.max_tokens - self.tree.size - new, self.max_context - len(context))
        if min(room, self.max_new_tokens - self._sampled) < 1:
            raise NoRoomError("tokens", len(context) + min(room, 0) - 1)
        return min(room, self.max_new_tokens - self._sampled)

    async def sample(
        self, context: TokenIds, most: int | None = None, stop: tuple[str, ...] = ()
    ) -> tuple[Completion, bool]:
        """A turn, and whether it began a branch. Turns that are asked for together run together if all would fit."""
        async with self._settled:
            while True:
                new = len(context) - (known := self.tree.known(context))
                room = self._room(context, new)
                tokens = min(room, most or room, self._settings.max_turn_tokens or room)
                spare = min(self.max_tokens - self.tree.size - new, self.max_new_tokens - self._sampled)
                if tokens <= spare - self._reserved or not self.waiting:
                    break
                await self._settled.wait()
        query = Query(
            context,
            turn_seed(self._seed, self._asked),
            self._request.temperature,
            tokens,
            known=known,
            may_go_on=self._has_episodes and self._asked + 1 < self._settings.max_turns,
            visuals=self._request.prompt.visuals,
            top_p=self._request.top_p,
            stop=stop,
        )
        self._asked, self.waiting, self._reserved = self._asked + 1, self.waiting + 1, self._reserved + new + tokens
        try:
            reply = await self._ask(query)
        except Exception as error:
            self.fault = error
            raise
        else:
            self.last = reply.completion
            self.versions.append(reply.version)
            self._sampled += len(reply.completion.token_ids)
            return reply.completion, self.tree.add(context, reply.completion)
        finally:
            self.waiting, self._reserved = self.waiting - 1, self._reserved - new - tokens
            async with self._settled:
                self._settled.notify_all()
