"""Trains a model with a loop of your own, and no Ray, rewards or run directory: python own_loop.py MODEL"""

import sys

from transformers import AutoTokenizer

import groupwise

learner = groupwise.create_learner(sys.argv[1], objective={"type": "cispo"})
encode = AutoTokenizer.from_pretrained(sys.argv[1]).encode
right, wrong = (encode(text, add_special_tokens=False) for text in (" 4", " 5"))
data = [groupwise.Datum.from_tokens(encode("2 + 2 ="), [right, wrong], advantages=[1.0, -1.0])]
for step in range(10):
    metrics = learner.forward_backward(data)
    grad_norm = learner.optim_step(lr=1e-4)
    print(f"step {step}: loss {metrics['loss']:.3f}, gradient norm {grad_norm:.3f}")
