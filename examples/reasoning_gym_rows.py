"""Prints rows of a reasoning-gym task for the `unit_tests` reward: `python reasoning_gym_rows.py TASK SIZE SEED`.

Some of its scorers call `eval` on the answer, so they run as the row's test, in the sandbox.
"""

import json
import sys

import reasoning_gym

FORMAT = 'End with your answer as a string in a code block:\n```python\nanswer = "..."\n```'
# Only a full score passes: the default scorer gives part credit to any text that contains the answer.
TEST = """
import reasoning_gym
puzzles = reasoning_gym.create_dataset({task!r}, size={size}, seed={seed})
assert puzzles.score_answer(str(answer), puzzles[{index}]) == 1
"""

if __name__ == "__main__":
    task, size, seed = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    for index, entry in enumerate(reasoning_gym.create_dataset(task, size=size, seed=seed)):
        row = {
            "prompt": f"{entry['question']}\n\n{FORMAT}",
            "tests": [TEST.format(task=task, size=size, seed=seed, index=index)],
            "solution": None if entry["answer"] is None else f"answer = {entry['answer']!r}",
        }
        print(json.dumps(row))
