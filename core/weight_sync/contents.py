"""Which of a model's tensors a weight update carries. The learner and the engines all ask here."""

from torch import Tensor, nn

from groupwise.models import lora


def persistent_buffers(model: nn.Module) -> dict[str, Tensor]:
    """The buffers that a checkpoint holds. They do not train, but vLLM keeps some as parameters, which sleep wipes."""
    stored = model.state_dict(keep_vars=True)
    return {name: buffer for name, buffer in model.named_buffers() if name in stored}


def sent_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The adapter if the model has one, and otherwise its parameters and persistent buffers."""
    adapter: dict[str, Tensor] = dict(lora.tensors(model))
    return adapter or dict(model.named_parameters()) | persistent_buffers(model)
