"""Every name that groupwise uses and transformers does not export. `tests/test_private_names.py` fails when one goes.

transformers is imported late, because that takes seconds.
"""

from collections.abc import Mapping
from typing import Any


def attention_of(model: Any) -> Any:
    """The name of the model's attention function."""
    return model.config._attn_implementation


def is_stateful(model: Any) -> bool:
    """Whether it has recurrent layers, whose cache cannot be cut or shared by position."""
    return bool(model._is_stateful)


def is_decoder_layer(module: Any) -> bool:
    from transformers.modeling_layers import GradientCheckpointingLayer

    return isinstance(module, GradientCheckpointingLayer)


def is_conv1d(module: Any) -> bool:
    """GPT-2's kind of linear layer."""
    from transformers.pytorch_utils import Conv1D

    return isinstance(module, Conv1D)


def sdpa_attention(*args: Any, **options: Any) -> Any:
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    return sdpa_attention_forward(*args, **options)[0]


def as_in_checkpoint(model: Any, tensors: Mapping[str, Any]) -> dict[str, Any]:
    """The tensors with the names and shapes that they have in the model's files."""
    from transformers.core_model_loading import revert_weight_conversion

    return dict(revert_weight_conversion(model, tensors))


def cached_file(repository: str, name: str, revision: str) -> str:
    """The path of a hub file, downloaded if need be."""
    from transformers.utils.hub import cached_file

    return str(cached_file(repository, name, revision=revision))


def parse_docstring(text: str) -> tuple[str | None, dict[str, str]]:
    """The summary of a docstring in Google's style, and what it says of each argument."""
    from transformers.utils.chat_template_utils import parse_google_format_docstring

    summary, described, _ = parse_google_format_docstring(text)
    return summary, described or {}
