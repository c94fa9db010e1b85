"""What to tell a user whose learner has run out of memory. Importing it does not import torch."""

from groupwise.config.planned import PlannedConfig


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or "out of memory" in str(error) or "can't allocate memory" in str(error)


def advice(config: PlannedConfig, longest: int | None) -> str:
    """Only settings that would lower this config's memory. `longest` is the step's longest sequence, if in a step."""
    learner, remedies = config.learner, []
    if longest is not None:
        if not learner.gradient_checkpointing:
            remedies.append("set learner.gradient_checkpointing to true")
        if learner.micro_batch_tokens > longest:  # a sequence is never cut into passes
            remedies.append(f"lower learner.micro_batch_tokens (now {learner.micro_batch_tokens})")
        else:
            remedies.append(f"lower sampling.max_new_tokens (a sequence had {longest:,} tokens)")
            if learner.sequence_parallel < learner.workers:
                remedies.append(f"raise learner.sequence_parallel (now {learner.sequence_parallel})")
    if config.device == "cuda":
        if learner.workers != 1 and not learner.parallel_dims().shards_weights:
            remedies.append(f"raise learner.zero_stage (now {learner.zero_stage})")
        if not (learner.offload_optimizer or config.lora.rank):
            remedies.append("set learner.offload_optimizer")
        if learner.parallel_dims().shards_weights:
            remedies.append("raise learner.workers")
    if not config.lora.rank:
        remedies.append("train a LoRA adapter (lora.rank)")
    return f"the learner ran out of memory; {', or '.join(remedies) or 'use a smaller model, or more memory'}"
