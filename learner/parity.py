"""The gap between a sampler's log-probs and the learner's, measured in one process."""

from collections.abc import Sequence

import torch
from torch import Tensor

from groupwise import lora
from groupwise.config.planned import PlannedConfig
from groupwise.learner.packing import Piece, lay_out, plan
from groupwise.learner.policy import Policy
from groupwise.learner.selfcheck import choose_paths
from groupwise.models import load_model
from groupwise.records import Rollout

_TOKENS_AT_ONCE = 2048


def sampler_gaps(config: PlannedConfig, rollouts: Sequence[Rollout]) -> Tensor:
    """For each sampled token, with the starting model and the packing that training would use."""
    images, device = bool(config.data.image_column), torch.device(config.device)
    model = load_model(config.model, images=images).to(device)
    paths = choose_paths(model, config, device)
    if config.model.adapter:
        lora.add(model, config)
    policy = Policy(model.to(device), config.sampling.temperature, chunked=paths.chunked, images=images)
    pieces = []
    for rollout in rollouts:
        if sampled := tuple(each for each in rollout.completions if each.loss_mask.any()):
            prompt = rollout.request.prompt
            pieces.append(Piece(prompt.token_ids, sampled, (0.0,) * len(sampled), prompt.visuals))
    batches = (
        lay_out(each, device, shared=paths.shared) for each in plan(pieces, _TOKENS_AT_ONCE, 1, shared=paths.shared)[0]
    )
    with torch.no_grad():
        return torch.cat([(policy(batch).logprobs - batch.sampler_logprobs).abs() for batch in batches])
