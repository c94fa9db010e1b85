"""A loss of your own: the policy gradient, with a quadratic penalty on the update in place of clipping.

groupwise train examples/quickstart.yaml objective.type=examples/own_loss.py:penalised objective.args.strength=2
"""


def penalised(tokens, strength=1.0):
    log_ratio = tokens.logprobs - tokens.old_logprobs
    return -log_ratio.exp() * tokens.advantages + strength * log_ratio**2
