"""Faults to plant in the actors of a real command. Each function changes its module once that has been imported."""

import dataclasses
import threading

WITHHELD = "model.layers.2.mlp.up_proj.weight"
MODULES = {
    "host_tensor": "groupwise.learner.batching.packing",
    "withheld_tensor": "groupwise.rollout.engines.transformers.engine",
    "blocked_broadcast": "groupwise.rollout.engines.transformers.engine",
}


def host_tensor(packing):
    """The learner forgets to move one tensor to the GPU."""
    lay_out = packing.lay_out

    def faulty(*args, **kwargs):
        batch = lay_out(*args, **kwargs)
        return dataclasses.replace(batch, advantages=batch.advantages.cpu())

    packing.lay_out = faulty


def withheld_tensor(engine):
    """The sampler reports success, and leaves one tensor as it was."""
    receive = engine.Channel.receive
    engine.Channel.receive = lambda channel: (each for each in receive(channel) if each[0] != WITHHELD)


def blocked_broadcast(engine):
    """As behind a firewall that lets the sampler reach the group's store, and drops the rest."""
    engine.Channel._connect = lambda *_: threading.Event().wait()
