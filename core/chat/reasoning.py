"""Where a completion's reasoning begins and ends, in the markers of each model family."""

import re

_TAG = r"(?:\w+[:|])?think(?:ing|_fast|_faster)?(?::\w+)?"  # <think>, <seed:think>, <thinking>
OPENS = re.compile(
    rf"<{_TAG}>|\[THINK\]|◁think▷|<\|START_THINKING\|>|<\|begin_of_thought\|>|<\|content_thinking\|>"
    r"|<\|channel>(?:thought)?"  # Gemma
    r"|<\|channel\|>(?!final)(?:\w+<\|message\|>)?"  # in gpt-oss, every channel but the final one
)
CLOSES = re.compile(
    rf"</{_TAG}>|\[/THINK\]|◁/think▷|<\|END_THINKING\|>|<\|end_of_thought\|>|<\|content_text\|>|<channel\|>"
    r"|<\|channel\|>final(?:\s*<\|constrain\|>\w+)?\s*<\|message\|>"
)
_LONGEST_MARKER = 64


def after_reasoning(text: str) -> str:
    """What the model says when it has done reasoning. Reasoning that never ends leaves nothing."""
    rest = CLOSES.split(text)[-1]
    return "" if OPENS.search(rest) else rest


def opened_reasoning(prompt: str) -> str:
    """The marker with which a chat template has opened the reasoning that follows this text, if it has."""
    ending = prompt.rstrip()[-_LONGEST_MARKER:]
    return next((found[0] for found in OPENS.finditer(ending) if found.end() == len(ending)), "")
