"""The config as it is sent to actors."""

from groupwise.config.marks import Mark
from groupwise.config.planned import PlannedConfig
from groupwise.services.cluster.shared_paths import relative_to_job, with_paths


def for_actors(config: PlannedConfig, *, with_rewards: bool = False, with_episodes: bool = False) -> PlannedConfig:
    """Without in-memory data, nor the user's callables where they are not needed."""
    config = with_paths(config, relative_to_job)
    if not with_rewards:
        rewards = tuple(reward.model_copy(update={"function": None}) for reward in config.rewards)
        config = config.with_values({"rewards": rewards})
    needed = config.marked((Mark.SAMPLERS if with_episodes else Mark(0)) | (Mark.SCORERS if with_rewards else Mark(0)))
    objects = config.marked(Mark.DRIVER | Mark.SAMPLERS | Mark.SCORERS)
    emptied = {key: () if isinstance(value, tuple) else None for key, value in objects.items()}
    return config.with_values(emptied | needed)
