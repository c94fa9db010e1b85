"""An environment of two turns. Nothing but the shopkeeper's answer to a first guess says what the price is."""

import re

from groupwise import Episode


def last_number(text: str) -> int:
    numbers = re.findall(r"\d{1,6}", text)
    return int(numbers[-1]) if numbers else 0


async def play(episode: Episode) -> float:
    price = int(episode.row["answer"])
    guess = last_number((await episode.turn()).text)
    if guess == price:
        return 1.0
    episode.observe(f"No, it is {guess} {'+' if price > guess else '-'} {abs(price - guess)}. What is that?")
    second = await episode.turn()
    return float(last_number(second.text) == price and not second.truncated)
