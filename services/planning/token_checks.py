"""Checks that a model's tokenizer, chat template and stop tokens fit the model and each other."""

import re
from contextlib import suppress
from typing import Any

from groupwise.chat.turn_end import undeclared_turn_end
from groupwise.data.task import OverlongPromptError, Task
from groupwise.errors import InputError

_SEARCHED_ROWS = 20_000  # of each source; the rest are checked as they are drawn


def check_embedding(task: Task, tokenizer: Any, size: int) -> None:
    """An added token beyond the embedding's `size` does no harm while it is unused. Gemma 3 is published with one."""
    config, prompter, added = task.config, task.prompter, tokenizer.get_added_vocab()
    if set(range(size, tokenizer.vocab_size)) - set(added.values()):
        raise InputError(
            f"model.name: the tokenizer of {config.model.name} has {tokenizer.vocab_size:,} tokens, and its embedding "
            f"only {size:,}; save the tokenizer that the model was trained with into the folder"
        )
    if (highest := max(config.sampling.stop_token_ids, default=0)) >= size:
        raise InputError(
            f"sampling.stop_token_ids: {config.model.name} has {size:,} tokens and never samples {highest}"
        )
    beyond = {text: number for text, number in added.items() if number >= size}
    if not beyond:
        return
    spelled = re.compile("|".join(map(re.escape, sorted(beyond, key=len, reverse=True))))
    template = tokenizer.chat_template if prompter.chat else ""
    prompter.check_embedded([beyond[text] for text in spelled.findall(f"{template} {tokenizer.eos_token}")])
    for part in (*task.train, *task.evaluation):
        with suppress(OverlongPromptError):
            task.prompt(part.examples, int(part.rows[0]))  # with the system prompt, the tools and any BOS
        for row in part.rows[:_SEARCHED_ROWS].tolist():
            with part.examples.naming(row):
                prompter.check_embedded([beyond[text] for text in spelled.findall(str(part.examples[row].question))])


def turn_end_notices(task: Task, tokenizer: Any) -> list[str]:
    from groupwise.models.loading import end_token_ids  # slow to import

    config = task.config
    declared = end_token_ids(config.model, tokenizer) | set(config.sampling.stop_token_ids)
    if (token := undeclared_turn_end(config, tokenizer, declared)) is None:
        return []
    return [
        f"The chat template ends a turn with {tokenizer.decode([token])}, which the files of {config.model.name} do "
        f"not name as a stop token. Sampling stops there too; to serve the model, add {token} to eos_token_id in its "
        "generation_config.json."
    ]
