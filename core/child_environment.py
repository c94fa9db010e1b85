"""The environment of agents' programs and MCP servers: the trainer's, without its secrets."""

import os
import re

from groupwise.config.schema import Config

_SECRET_NAME = re.compile(
    r"(?:TOKEN|KEY|SECRETS?|PASSWORD|PASSWD|PASSPHRASE|CREDENTIALS?|CONNECTION_STRING)(?:_|$)"
    r"|(?:^|_)(?:AUTH|AUTHORIZATION|PASS|PAT|DSN|HEADERS|COOKIE|SAS|JWT|KEYS)(?:_|$)"
    r"|^(?:FSSPEC|RAY)_",  # fsspec's options may be keys under any name, and Ray's job config copies other variables
    re.IGNORECASE,
)
_URL_WITH_USER = re.compile(r"://[^/\s]+@")


def child_environment(config: Config) -> dict[str, str]:
    named = [config.teacher.token_env, *((reward.args or {}).get("token_env") for reward in config.rewards)]
    return {
        name: value
        for name, value in os.environ.items()
        if name in config.episode.pass_env
        or not (name in named or _SECRET_NAME.search(name) or _URL_WITH_USER.search(value))
    }
