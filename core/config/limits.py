"""Upper limits of the config's numbers. They are far above real use, and stop a slip before it fills the memory."""

from typing import Annotated

from pydantic import Field

MAX_CAP = 2**31 - 1
MAX_GROUP_TOKENS = 2**30
MAX_COMPLETIONS_IN_FLIGHT = 2**24

Count = Annotated[int, Field(gt=0, le=2**16)]  # of completions in a group, workers, processes or updates
Prompts = Annotated[int, Field(gt=0, le=2**20)]
Length = Annotated[int, Field(gt=0, le=2**24)]  # in tokens
Cap = Annotated[int, Field(gt=0, le=MAX_CAP)]  # only bounds something else, so a large value means "no bound"
