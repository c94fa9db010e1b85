import asyncio
import pickle

import pytest

from groupwise import RunError
from groupwise.runtime import actor


class TwoArgumentsError(Exception):
    def __init__(self, layer, reason):
        super().__init__(f"{layer}: {reason}")


class Failing(actor.Actor):
    def __init__(self): ...

    async def fail(self, error):
        raise error


@pytest.mark.parametrize(
    ("error", "kind", "text"),
    [
        (TwoArgumentsError("mlp", "too wide"), RuntimeError, "TwoArgumentsError: mlp: too wide"),
        (ValueError("no such device", (each for each in ())), RuntimeError, "ValueError: ('no such device'"),
        (RunError("the disk is full"), RunError, "the disk is full"),
    ],
    ids=["cannot be rebuilt", "cannot be pickled", "as it is"],
)
def test_error_reaches_the_driver_with_its_cause(error, kind, text):
    with pytest.raises(kind) as caught:
        asyncio.run(Failing().fail(error))
    assert str(pickle.loads(pickle.dumps(caught.value))).startswith(text)
