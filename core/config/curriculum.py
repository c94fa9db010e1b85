"""The `curriculum` section."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from groupwise.config.functions import Function
from groupwise.config.marks import Mark
from groupwise.config.section import Section


class CurriculumConfig(Section):
    """The `curriculum` section: which drawn prompts are skipped."""

    retire_above: float | None = None
    skip_equal: bool = False
    return_chance: float = Field(default=0.2, gt=0, le=1)
    function: Annotated[Function | None, Mark.DRIVER] = None

    @model_validator(mode="after")
    def _refuse_settings_without_effect(self) -> Self:
        if not self.skip_equal and self.return_chance != type(self).model_fields["return_chance"].default:
            raise ValueError("return_chance has no effect without skip_equal")
        return self

    @property
    def selects(self) -> bool:
        """Whether a prompt that is drawn may be skipped."""
        return self.retire_above is not None or self.skip_equal or self.function is not None
