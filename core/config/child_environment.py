"""The environment of agents' programs and MCP servers: the trainer's, without its secrets."""

import os
import re
from collections.abc import Sequence

from groupwise.config.frozen import TeacherConfig
from groupwise.config.schema import Config
from groupwise.config.task import Reward

_SECRET_NAME = re.compile(
    r"(?:(?<!TIK)TOKEN|KEY|SECRETS?|PASSWORD|PASSWD|PASSPHRASE|CREDENTIALS?|CONNECTION_STRING)\d*(?:_|$)"
    r"|(?:^|_)(?:AUTH|AUTHORIZATION|PASS(?!_AT_)|PAT|DSN|HEADERS|COOKIE|SAS|JWT|KEYS)\d*(?:_|$)"
    r"|(?:HF|HUB|API|ACCESS|AUTH|GITHUB)_TOKENS$|_PWD$"
    r"|^GIT_CONFIG_(?:COUNT|VALUE_\d+|PARAMETERS)$"  # may hold headers, and git fails on a count without its keys
    r"|^(?:FSSPEC|RAY)_",  # fsspec's options may be keys under any name, and Ray's job config copies other variables
    re.IGNORECASE,
)
_URL_WITH_USER = re.compile(r"://[^/\s]+@")


def is_secret_variable(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


def token_variables(rewards: Sequence[Reward], teacher: TeacherConfig) -> list[str]:
    named = [teacher.token_env, *((reward.args or {}).get("token_env") for reward in rewards)]
    return [name for name in named if isinstance(name, str)]


def child_environment(config: Config) -> dict[str, str]:
    named = token_variables(config.rewards, config.teacher)
    return {
        name: value
        for name, value in os.environ.items()
        if name in config.episode.pass_env
        or not (name in named or is_secret_variable(name) or _URL_WITH_USER.search(value))
    }
