"""The models that a run reads and does not train: a teacher, and a reference other than the starting model."""

import re
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, PositiveFloat, field_validator, model_validator

from groupwise.config.marks import Mark
from groupwise.config.section import Section

YarnFactor = Annotated[float, Field(gt=1, le=1024)]


class FrozenModel(Section):
    """A model that is not trained. It is written as its name alone, or with these keys of `model`."""

    name: Annotated[str | None, Mark.MODEL | Mark.TEXT] = Field(default=None, min_length=1)
    adapter: Annotated[str | None, Mark.MODEL] = None
    revision: Annotated[str, Mark.TEXT] = "main"
    yarn_factor: YarnFactor | None = None

    @model_validator(mode="before")
    @classmethod
    def _expand_a_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str | Path) else value

    @model_validator(mode="after")
    def _needs_name(self) -> Self:
        if not self.name and (self.adapter or self.revision != "main" or self.yarn_factor):
            raise ValueError("yarn_factor, adapter and revision belong to a model; give its name")
        return self


class TeacherConfig(FrozenModel):
    """The `teacher` section: the model that is distilled from."""

    weight: PositiveFloat = 1.0
    hint_column: str | None = Field(default=None, min_length=1)
    hint_template: Annotated[str, Mark.TEXT] = "\n\nHint: {hint}"
    url: Annotated[str | None, Mark.SECRETS | Mark.FREE] = None  # of a vLLM server, which calls the model `name`
    token_env: Annotated[str | None, Mark.FREE] = None

    @field_validator("url")
    @classmethod
    def _is_url(cls, url: str | None) -> str | None:
        if url is None:
            return None
        if not re.fullmatch(r"https?://[^\s/?#@]+[^\s?#]*", url):  # the message leaves it out, as it may hold a secret
            raise ValueError("write it like http://HOST:8000/v1, with no user or query; a key goes in token_env")
        return url.rstrip("/").removesuffix("/v1") + "/v1"

    @model_validator(mode="after")
    def _refuse_settings_without_effect(self) -> Self:
        if not self.is_set and self.weight != 1:
            raise ValueError("weight has no effect without a teacher; give name, url or hint_column")
        if self.url and not self.name:
            raise ValueError("give the name under which the server has the model")
        if self.url and (self.adapter or self.revision != "main" or self.yarn_factor):
            raise ValueError("yarn_factor, adapter and revision are the server's own matter; remove them")
        if self.token_env and not self.url:
            raise ValueError("token_env is for a server; give its url")
        if "{hint}" not in self.hint_template:
            raise ValueError("hint_template needs {hint} where the hint is to stand")
        if not self.hint_column and self.hint_template != type(self).model_fields["hint_template"].default:
            raise ValueError("hint_template has no effect without a hint_column")
        return self

    @property
    def is_set(self) -> bool:
        return bool(self.name or self.hint_column)
