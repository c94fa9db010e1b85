"""A teacher on a vLLM server, which gives the log-probs of a prompt's tokens."""

import asyncio
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from groupwise.config.frozen import TeacherConfig
from groupwise.config.schema import TimeoutsConfig
from groupwise.errors import InputError, RunError
from groupwise.records import Completion, Rollout, TokenIds
from groupwise.records.branches import Branches
from groupwise.rewards.remote import RemoteArgs, RemoteError, RemoteService

_TOKENS_COMPARED_AT_ONCE = 4096


class TeacherServer(RemoteService):
    """The client of a teacher model on a vLLM server."""

    def __init__(self, teacher: TeacherConfig, timeouts: TimeoutsConfig, patience: float = 0.0) -> None:
        args = RemoteArgs.model_validate({"url": teacher.url, "token_env": teacher.token_env, "concurrency": 64})
        super().__init__(args, "teacher", patience, role="teacher")
        self._root, self._model = str(teacher.url).removesuffix("/v1"), teacher.name
        self._timeout = timeouts.rollout

    async def _ask(self, route: str, **body: Any) -> Any:
        return await self.post(self._root + route, body | {"model": self._model}, self._timeout)

    async def check(self, tokenizer: Any, longest: int) -> None:
        """Raises `InputError` unless it reads every token as the policy does, and has room for the longest sequence."""
        try:
            context = int((await self._ask("/tokenize", prompt="a"))["max_model_len"])
            if context <= longest:
                raise InputError(
                    f"teacher.url: the server takes {context:,} tokens, and a sequence here may have {longest:,} and "
                    "needs one more; raise its --max-model-len"
                )
            for start in range(0, len(tokenizer), step := min(_TOKENS_COMPARED_AT_ONCE, context - 1)):
                tokens = list(range(start, min(start + step, len(tokenizer))))
                if (await self._ask("/detokenize", tokens=tokens))["prompt"] != tokenizer.decode(tokens):
                    raise InputError(
                        f"teacher: {self._model} has another tokenizer than the policy; they must share one"
                    )
        except RemoteError as error:
            raise InputError(f"teacher.url: {error}") from None
        except (KeyError, TypeError, ValueError):
            raise InputError("teacher.url: the server does not answer /tokenize and /detokenize as vLLM does") from None

    async def annotate(self, rollout: Rollout) -> Rollout:
        """With each completion's `teacher_logprobs`."""
        prompt = rollout.request.prompt
        seen = prompt.token_ids if prompt.hinted_ids is None else prompt.hinted_ids
        self.has_worked = True  # it passed `check` before the run
        annotated = await asyncio.gather(*(self._annotated(seen, completion) for completion in rollout.completions))
        return replace(rollout, completions=tuple(annotated))

    async def _annotated(self, prompt: TokenIds, completion: Completion) -> Completion:
        ids = np.concatenate([prompt, completion.token_ids])
        logprobs = np.zeros(len(ids), np.float32)
        # The paths leave out a completion's last token, so it gets one more.
        longer = replace(Completion.written(np.append(completion.token_ids, 0)), forks=completion.forks)
        for path in Branches(len(prompt), longer).paths() if completion.loss_mask.any() else ():
            logprobs[path[1:]] = await self._of_sequence(ids[path].tolist())
        return replace(completion, teacher_logprobs=logprobs[len(prompt) :][completion.loss_mask])

    async def _of_sequence(self, ids: list[int]) -> NDArray[np.float32]:
        """Of all but the first token."""
        try:
            answer = await self._ask("/v1/completions", prompt=ids, max_tokens=1, prompt_logprobs=0)
        except RemoteError as error:
            raise RunError(str(error)) from None
        try:
            given = zip(ids[1:], answer["choices"][0]["prompt_logprobs"][1:], strict=True)
            values = np.array([entry[str(token)]["logprob"] for token, entry in given], np.float32)
        except (LookupError, TypeError, ValueError):
            raise RunError(f"the teacher gave no prompt_logprobs for the tokens sent: {answer!r:.200}") from None
        if not np.isfinite(values).all():
            raise RunError("the teacher gave log-probs that are not finite")
        return values
