"""From a question to token ids: the one place where a prompt is templated and tokenised."""

from typing import Any

import numpy as np
from jinja2 import TemplateError

from groupwise.config.schema import Config
from groupwise.conversation.tools import load_tools
from groupwise.errors import InputError
from groupwise.records import Messages, TokenIds


def prompt_limit(config: Config, context: int | None) -> tuple[int, str]:
    """In tokens, and what sets it."""
    new = config.sampling.max_new_tokens
    if context is None or context - new >= config.data.max_prompt_tokens:
        return config.data.max_prompt_tokens, "data.max_prompt_tokens"
    if context <= new:
        raise InputError(
            f"sampling.max_new_tokens: {new} leaves no room for a prompt in the model's context of {context}"
        )
    return context - new, f"the model's context of {context} less sampling.max_new_tokens"


def _in_parts(message: dict[str, Any]) -> dict[str, Any]:
    content = message["content"]
    return message | {"content": [{"type": "text", "text": content}]} if isinstance(content, str) else message


def _with_images(messages: Messages, count: int) -> Messages:
    """Unless the messages say where the images go, they open the first one from the user."""
    if not count or any(part["type"] == "image" for each in messages for part in _in_parts(each)["content"]):
        return messages
    first = next((each for each in messages if each["role"] == "user"), messages[0])
    shown = first | {"content": [{"type": "image"}] * count + _in_parts(first)["content"]}
    return [shown if each is first else each for each in messages]


class Prompter:
    def __init__(self, config: Config, tokenizer: Any, context: int | None) -> None:
        self._tokenizer = tokenizer
        self._system = config.data.system_prompt
        self._template_kwargs = config.model.chat_template_kwargs
        self.chat = bool(tokenizer.chat_template) if config.data.chat == "auto" else config.data.chat
        if self.chat and not tokenizer.chat_template:
            raise InputError(f"data.chat: {config.model.name} has no chat template; set model.chat_template")
        self.tools = [tool.schema() for tool in load_tools(config.tools).values()]
        self.limit, self.limit_name = prompt_limit(config, context)

        from groupwise.models import load_architecture, sees_images  # slow to import
        from groupwise.vision import placeholder_id

        self._image_token = placeholder_id(load_architecture(config.model)) if sees_images(config.model) else None

    def render(self, question: str | Messages, images: int = 0) -> tuple[str | Messages, str]:
        """The prompt as reward functions see it, and its text."""
        if not self.chat:
            if not isinstance(question, str):
                raise InputError(
                    "the prompt is a list of messages, which needs a chat template; "
                    "see data.chat and model.chat_template"
                )
            text = f"{self._system}\n\n{question}" if self._system else question
            return text, text
        messages = [{"role": "user", "content": question}] if isinstance(question, str) else question
        if self._system and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self._system}, *messages]
        prefilled = messages[-1]["role"] == "assistant"
        shown = _with_images(messages, images)
        return messages, self.template(shown, add_generation_prompt=not prefilled, continue_final_message=prefilled)

    def template(self, messages: Messages, **options: bool) -> str:
        settings: dict[str, Any] = {"add_generation_prompt": True} | ({"tools": self.tools} if self.tools else {})
        if self._image_token is not None:
            messages = list(map(_in_parts, messages))
        elif any(isinstance(each["content"], list) for each in messages):
            raise InputError("a message's content is a list of parts, which only a vision-language model takes")
        try:
            return str(
                self._tokenizer.apply_chat_template(
                    messages, tokenize=False, **settings | options | self._template_kwargs
                )
            )
        except (TemplateError, ValueError, TypeError) as error:
            raise InputError(f"the chat template refuses this prompt: {error}") from None

    def tokenise(self, texts: list[str]) -> list[TokenIds]:
        # A tokenizer that adds a BOS gives exactly one, whether or not a chat template wrote it, and never an EOS.
        rows: list[list[int]] = self._tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
        bos = self._tokenizer.bos_token_id
        if self._tokenizer("a")["input_ids"][:1] == [bos]:
            rows = [ids if ids[:1] == [bos] else [bos, *ids] for ids in rows]
        return [np.array(ids, np.int32) for ids in rows]

    def check_placeholders(self, token_ids: TokenIds, images: int) -> None:
        if (found := int((token_ids == self._image_token).sum())) != images:
            raise InputError(f"the templated prompt has places for {found} images, and the row has {images}")

    def overhead(self) -> int:
        """No fewer tokens than the template and system prompt add to a message."""
        return len(self.tokenise([self.render("a")[1]])[0]) + 8
