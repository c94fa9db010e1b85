"""MaxRL's advantage estimator, for rewards of 0 or 1: it divides by the group's mean, where GRPO takes the deviation.

groupwise train examples/quickstart.yaml objective.advantage=examples/maxrl.py:maxrl
"""


def maxrl(rewards, lengths, epsilon=1e-6):
    mean = sum(rewards) / len(rewards)
    return [(reward - mean) / (mean + epsilon) for reward in rewards]
