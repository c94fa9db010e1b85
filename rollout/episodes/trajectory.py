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

    def __init__(self, ending: Ending, limit: int = 0, cause: str = "") -> None:
        super().__init__(cause or f"the episode is out of {ending}")
        self.ending, self.limit = ending, limit  # the longest context that would have had room


class Trajectory:
    def __init__(self, config: Config, request: Request, seed: int, ask: Ask, context_length: int | None) -> None:
        self._settings, self._request, self._seed, self._ask = config.episode, request, seed, ask
        self._has_episodes = config.has_episodes
        self._wants_kept = config.renormalises and not request.is_evaluation
        self._wants_routes = config.replays_routes and not request.is_evaluation
        is_mixed = config.objective.samples_a_mixture and not request.is_evaluation and seed in request.seeds[1::2]
        self._mixture = config.objective.mixture_coef if is_mixed else 0.0
        self.max_new_tokens = request.max_new_tokens or config.sampling.max_new_tokens
        # Of the whole tree, whose branches together may be longer than the model's context.
        self.max_tokens = max(config.data.max_prompt_tokens, len(request.prompt.token_ids)) + self.max_new_tokens
        self.max_context = min(filter(None, (self.max_tokens, context_length, self._settings.max_context_tokens)))
        self.tree = TokenTree()
        self.versions: list[int] = []  # of each turn
        self.last: Completion | None = None
        self.is_cut_off = False  # whether the last turn met a limit of the run, not just one that its request gave
        self.fault: Exception | None = None  # the engine's, and so to be raised whatever the user's code makes of it
        self.waiting = 0  # turns that the engine has
        self._asked = self._turns = self._sampled = self._reserved = 0
        self._settled = asyncio.Condition()

    def check_turns(self, context: int = 0, wanted: int = 1) -> None:
        if self._turns + wanted > (most := self._settings.max_turns):
            cause = f"the episode is out of turns (episode.max_turns: {most})"
            raise NoRoomError("tokens" if self.is_cut_off else "turns", context - 1, cause)

    def _room(self, context: TokenIds, new: int) -> int:
        """For a turn after this context, of which so many tokens are new."""
        self.check_turns(len(context))
        rooms = {
            "the model's context, or episode.max_context_tokens": self.max_context - len(context),
            "data.max_prompt_tokens plus sampling.max_new_tokens, for all branches": self.max_tokens
            - self.tree.size
            - new,
            "sampling.max_new_tokens": self.max_new_tokens - self._sampled,
        }
        name = min(reversed(rooms), key=rooms.__getitem__)
        if (room := rooms[name]) < 1:
            raise NoRoomError("tokens", len(context) + room - 1, f"the episode is out of tokens ({name})")
        return room

    async def sample(
        self, context: TokenIds, most: int | None = None, stop: tuple[str, ...] = (), *, is_runs_limit: bool = False
    ) -> tuple[Completion, bool]:
        """A turn, and whether it began a branch. Turns that are asked for together run together if all would fit."""
        async with self._settled:
            while True:
                new = len(context) - (known := self.tree.known(context))
                room = self._room(context, new)
                allowed = min(room, self._settings.max_turn_tokens or room)
                tokens = min(allowed, most or allowed)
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
            may_go_on=self._has_episodes and self._turns + 1 < self._settings.max_turns,
            visuals=self._request.prompt.visuals,
            top_p=self._request.top_p,
            stop=stop,
            wants_kept=self._wants_kept,
            wants_routes=self._wants_routes,
            mixture=self._mixture,
        )
        self._asked, self._turns = self._asked + 1, self._turns + 1
        self.waiting, self._reserved = self.waiting + 1, self._reserved + new + tokens
        try:
            reply = await self._ask(query)
        except asyncio.CancelledError:
            self._turns -= 1
            raise
        except Exception as error:
            self.fault = error
            raise
        else:
            self.last = reply.completion
            self.is_cut_off = reply.completion.finish_reason == "length" and (tokens == allowed or is_runs_limit)
            self.versions.append(reply.version)
            self._sampled += len(reply.completion.token_ids)
            return reply.completion, self.tree.add(context, reply.completion, reply.routes)
        finally:
            self.waiting, self._reserved = self.waiting - 1, self._reserved - new - tokens
            async with self._settled:
                self._settled.notify_all()
