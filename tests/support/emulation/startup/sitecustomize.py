"""Python imports this as it starts, in every process that has `emulation.environment()`."""

from tests.support import emulation

emulation.install()
