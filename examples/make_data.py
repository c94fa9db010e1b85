"""Writes the examples' datasets into examples/data."""

import itertools
import json
import random
from pathlib import Path

FOLDER = Path(__file__).parent / "data"


def write(name: str, rows: list[dict[str, str]], held_out: int) -> None:
    random.Random(0).shuffle(rows)
    FOLDER.mkdir(exist_ok=True)
    for split, part in (("test", rows[:held_out]), ("train", rows[held_out:])):
        (FOLDER / f"{name}-{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in part))


def sums() -> list[dict[str, str]]:
    """Each pair of numbers occurs in one order only, so no held-out sum is a training sum turned round."""
    generator = random.Random(0)
    pairs = (generator.sample(pair, 2) for pair in itertools.combinations(range(10, 100), 2))
    return [{"prompt": f"What is {a} + {b}? Reply with the number only.", "answer": str(a + b)} for a, b in pairs]


def review_openings() -> list[dict[str, str]]:
    leads = ["", "Honestly, ", "Overall, ", "I thought ", "In the end, ", "To be fair, ", "For me, ", "Last night "]
    things = ["film", "book", "hotel", "meal", "service", "concert", "game", "phone", "show", "trip", "album", "class"]
    verbs = ["was", "felt", "seemed", "turned out"]
    texts = (f"{lead}the {thing} {verb}" for lead, thing, verb in itertools.product(leads, things, verbs))
    return [{"prompt": text[0].upper() + text[1:]} for text in texts]


if __name__ == "__main__":
    write("sums", sums(), held_out=200)
    write("reviews", review_openings(), held_out=96)
