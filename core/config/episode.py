"""The settings of episodes: the user's tools and episode function, and their limits."""

from pydantic import PositiveFloat, PositiveInt

from groupwise.config.functions import Function
from groupwise.config.section import Section

EPISODE_REWARD = "episode"  # the built-in reward that is what the episode function returned


class EpisodeConfig(Section):
    function: Function | None = None
    max_turns: PositiveInt = 8
    max_turn_tokens: PositiveInt | None = None
    max_observation_tokens: PositiveInt = 1024
    timeout: PositiveFloat = 300.0
    tool_timeout: PositiveFloat = 30.0
    processes: PositiveInt = 4
