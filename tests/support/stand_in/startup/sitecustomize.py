"""Python imports this as it starts, in every process that has `stand_in.environment()`."""

from tests.support.after_import import after_import
from tests.support.stand_in.values import PATCHES

after_import(PATCHES)
