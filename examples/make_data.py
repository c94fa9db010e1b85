"""Writes the examples' datasets into examples/data."""

import itertools
from pathlib import Path

from groupwise.services.commands.init import split, sums

FOLDER = Path(__file__).parent / "data"


def write(name: str, rows: list[dict[str, str]], held_out: int) -> None:
    FOLDER.mkdir(exist_ok=True)
    for part, text in split(rows, held_out).items():
        (FOLDER / f"{name}-{part}.jsonl").write_text(text)


def review_openings() -> list[dict[str, str]]:
    leads = ["", "Honestly, ", "Overall, ", "I thought ", "In the end, ", "To be fair, ", "For me, ", "Last night "]
    things = ["film", "book", "hotel", "meal", "service", "concert", "game", "phone", "show", "trip", "album", "class"]
    verbs = ["was", "felt", "seemed", "turned out"]
    texts = (f"{lead}the {thing} {verb}" for lead, thing, verb in itertools.product(leads, things, verbs))
    return [{"prompt": text[0].upper() + text[1:]} for text in texts]


if __name__ == "__main__":
    write("sums", sums(), held_out=200)
    write("reviews", review_openings(), held_out=96)
