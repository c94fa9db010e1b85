"""A model seen as the learner needs it: a micro-batch in, the log-probs of its loss tokens out."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from groupwise.learner import attention
from groupwise.learner.attention import Segment
from groupwise.learner.head import ChunkedHead, LogitTransform, logprobs_and_entropy
from groupwise.learner.packing import MicroBatch


def experts_per_token(model: Any) -> int | None:
    """None for a model that is no mixture of experts."""
    text = model.config.get_text_config()
    return getattr(text, "num_experts_per_tok", None) if hasattr(text, "output_router_logits") else None


class Policy(nn.Module):
    def __init__(self, model: Any, temperature: float, *, chunked: bool, balance: bool = False) -> None:
        super().__init__()
        self.model = model
        transform = LogitTransform.of(model.config, temperature)
        self.head = ChunkedHead(model.get_output_embeddings(), transform) if chunked else None
        self._temperature = temperature
        self._balance = balance

    def forward(self, batch: MicroBatch) -> tuple[Tensor, Tensor, Tensor | None]:
        """Log-probs [T], entropies [T] and, if asked for, each completion's load-balancing loss [S]."""
        inputs: dict[str, Any] = {"input_ids": batch.input_ids, "use_cache": False}
        if batch.layout is not None:
            inputs |= {"position_ids": batch.position_ids, "shared_layout": batch.layout}
        if experts_per_token(self.model):
            inputs["output_router_logits"] = self._balance

        if self.head is not None:
            output = self.model.base_model(**inputs)
            hidden = output.last_hidden_state.flatten(0, 1).index_select(0, batch.predictors)
            logprobs, entropy = self.head(hidden, batch.targets)
        else:
            output = self.model(**inputs)
            logits = output.logits.flatten(0, 1).index_select(0, batch.predictors).float()
            logprobs, entropy = logprobs_and_entropy(logits / self._temperature, batch.targets)

        top_k = experts_per_token(self.model) if self._balance else None
        return logprobs, entropy, load_balance(output.router_logits, top_k, batch.segments) if top_k else None


def share_prompts(model: Any, *, fused: bool = False) -> None:
    """From here on the model takes shared-prompt micro-batches only."""
    model.set_attn_implementation(attention.FUSED if fused else attention.IN_BLOCKS)


def load_balance(router_logits: Sequence[Tensor], top_k: int, segments: Sequence[Segment]) -> Tensor:
    """The Switch Transformer loss of each sequence by itself, so that it does not depend on its neighbours."""
    probabilities = [logits.float().softmax(-1) for logits in router_logits]  # each [inputs, experts]
    picks = [torch.zeros_like(each).scatter_(1, each.topk(top_k).indices, 1.0) for each in probabilities]
    per_input = torch.stack([torch.stack(probabilities).mean(0), torch.stack(picks).mean(0)], dim=1)
    losses = []
    for segment in segments:
        rows = torch.cat([per_input[part.start : part.stop] for part in (segment.prefix, segment.own)])
        probability, share = rows.mean(0)
        losses.append(len(share) * (probability * share).sum())
    return torch.stack(losses)
