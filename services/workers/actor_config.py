"""The config as it is sent to actors."""

from groupwise.config.planned import PlannedConfig
from groupwise.services.cluster.shared_paths import relative_to_job, with_paths


def for_actors(config: PlannedConfig, *, with_rewards: bool = False, with_episodes: bool = False) -> PlannedConfig:
    """Without in-memory data, nor the user's callables where they are not needed."""
    config = with_paths(config, relative_to_job)
    rewards = (
        config.rewards
        if with_rewards
        else tuple(reward.model_copy(update={"function": None}) for reward in config.rewards)
    )
    if not with_episodes:
        config = config.with_values({"tools": (), "episode.function": None})
    if not (with_episodes or with_rewards):  # rewards may be given its instances
        config = config.with_values({"episode.environment": None})
    of_the_driver = {"data.train": (), "data.eval": (), "callbacks": (), "curriculum.function": None}
    return config.with_values(of_the_driver | {"rewards": rewards})
