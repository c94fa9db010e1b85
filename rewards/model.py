"""The `reward_model` reward: a sequence classifier. Importing this does not import torch."""

import asyncio
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt

from groupwise.chat.messages import message_text
from groupwise.config.marks import Mark
from groupwise.config.section import Section, suggest
from groupwise.errors import InputError
from groupwise.models.hub_cache import load_from_cache
from groupwise.records import Prompt
from groupwise.rewards.inputs import RewardResult

_TOKENIZER_FILES = ("config.json", "tokenizer_config.json", "tokenizer.json", "chat_template.jinja")


class RewardModelArgs(Section):
    """The `args` of the `reward_model` reward."""

    model: str
    revision: str = "main"
    trust_remote_code: bool = False
    label: str | None = None
    output: Literal["logit", "probability"] = "logit"
    with_prompt: bool = True
    batch_size: Annotated[PositiveInt, Mark.FREE] = 32
    batch_tokens: Annotated[PositiveInt, Mark.FREE] = 16384
    gpus: Annotated[float, Mark.FREE] = Field(default=0.0, ge=0, le=1)


class RewardModel:
    """Scores texts with a classifier. Groups that arrive while a batch runs are scored together in the next."""

    def __init__(self, args: RewardModelArgs, device: str) -> None:
        import torch
        from transformers import AutoModelForSequenceClassification, AutoTokenizer

        from groupwise.models.loading import avoid_cudnn_attention

        avoid_cudnn_attention()
        origin: dict[str, Any] = {"revision": args.revision, "trust_remote_code": args.trust_remote_code}
        dtype = torch.bfloat16 if device == "cuda" else torch.float32

        def load(loader: Any, files: tuple[str, ...], **options: Any) -> Any:
            return load_from_cache(
                lambda source: loader.from_pretrained(source, **options, **origin), args.model, args.revision, files
            )

        try:
            # An overlong text loses its beginning: the end of the completion is what must be judged.
            self._tokenizer: Any = load(AutoTokenizer, _TOKENIZER_FILES, truncation_side="left", padding_side="right")
            self._model, report = load(
                AutoModelForSequenceClassification, ("config.json",), dtype=dtype, output_loading_info=True
            )
        except (OSError, ValueError) as error:
            raise InputError(f"reward_model: cannot load {args.model}: {str(error).strip()[:400]}") from None
        if report["missing_keys"]:
            raise InputError(
                f"reward_model: {args.model} is no trained classifier; it lacks {min(report['missing_keys'])}"
            )
        self._model.to(device).eval()
        self._model.config.get_text_config().use_cache = self._model.config.use_cache = False
        self._args = args
        self._budget = args.batch_tokens  # with padding; lowered when a batch runs out of memory
        self._column = _column(self._model.config, args)
        # A decoder finds a row's last token by the pad id, so one that has none is run a text at a time.
        pad_id = self._tokenizer.pad_token_id
        can_pad = pad_id is not None and pad_id == self._model.config.pad_token_id
        self._batch_size = args.batch_size if can_pad else 1
        positions = getattr(self._model.config, "max_position_embeddings", 2**20)
        self._limit = min(self._tokenizer.model_max_length, positions)
        self._waiting: list[tuple[list[list[int]], asyncio.Future[RewardResult]]] = []
        self._running = asyncio.Lock()
        self.batches = 0

    def _encode(self, prompt: Prompt, completion: str) -> list[int]:
        messages = [{"role": "user", "content": prompt.content}] if isinstance(prompt.content, str) else prompt.content
        messages = [message | {"content": message_text(message)} for message in messages]
        templated = self._args.with_prompt and bool(self._tokenizer.chat_template)
        if templated:
            messages.append({"role": "assistant", "content": completion})
            text = self._tokenizer.apply_chat_template(messages, tokenize=False)
        elif not self._args.with_prompt:
            text = completion
        elif isinstance(prompt.content, str):
            text = prompt.content + completion
        else:
            text = "".join(f"{message['content']}\n" for message in messages) + completion
        encoded = self._tokenizer(text, add_special_tokens=not templated, truncation=True, max_length=self._limit)
        return encoded["input_ids"] or [self._tokenizer.eos_token_id or 0]

    async def score(self, prompt: Prompt, completions: list[str]) -> RewardResult:
        result: asyncio.Future[RewardResult] = asyncio.get_running_loop().create_future()
        self._waiting.append(([self._encode(prompt, text) for text in completions], result))
        async with self._running:
            if not result.done():
                taken, self._waiting = self._waiting, []
                try:
                    values = iter(await asyncio.to_thread(self._classify, [ids for rows, _ in taken for ids in rows]))
                    verdicts = [_result([next(values) for _ in rows]) for rows, _ in taken]
                except Exception as error:  # every group of the batch needs an answer
                    verdicts = [RewardResult.failed(len(rows), f"{error!r:.300}") for rows, _ in taken]
                for (_, future), verdict in zip(taken, verdicts, strict=True):
                    future.set_result(verdict)
        return result.result()

    def _classify(self, rows: list[list[int]]) -> list[float | None]:
        """Longest first, so that a batch's first text sets its width. None for one that alone is too much."""
        waiting = sorted(range(len(rows)), key=lambda index: -len(rows[index]))
        values: list[float | None] = [None] * len(rows)
        while waiting:
            width = len(rows[waiting[0]])
            indices = waiting[: max(min(self._batch_size, self._budget // width), 1)]
            scores = self._forward([rows[index] for index in indices])
            self.batches += 1
            if scores is None and len(indices) > 1:
                self._budget = len(indices) // 2 * width
                continue
            for index, value in zip(indices, scores or (), strict=False):
                values[index] = value
            del waiting[: len(indices)]
        return values

    def _forward(self, rows: list[list[int]]) -> list[float] | None:
        """None if it ran out of memory."""
        import torch

        batch = self._tokenizer.pad({"input_ids": rows}, padding=len(rows) > 1, return_tensors="pt")
        try:
            with torch.inference_mode():
                scores = self._model(**batch.to(self._model.device)).logits.float()
        except (RuntimeError, MemoryError) as error:
            if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
                return None
            raise
        if self._args.output == "probability":
            scores = scores.softmax(-1) if scores.shape[1] > 1 else scores.sigmoid()
        return list(scores[:, self._column].tolist())


def _result(values: list[float | None]) -> RewardResult:
    result = RewardResult.of(values, len(values))
    too_long = {index: "ran out of memory on this text alone" for index, value in enumerate(values) if value is None}
    return replace(result, errors=result.errors | too_long)


def _column(config: Any, args: RewardModelArgs) -> int:
    labels = {str(name).lower(): int(index) for index, name in config.id2label.items()}
    if len(labels) == 1:
        return 0
    label = args.label or ""
    if label.lower() not in labels:
        raise InputError(f"reward_model: args.label must name the class to reward; {suggest(label, list(labels))}")
    return labels[label.lower()]
