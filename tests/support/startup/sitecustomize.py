"""Python imports this as it starts, in every process whose `PYTHONPATH` is `after_import.startup_path()`."""

import os

if "GROUPWISE_TEST_IMPORT_CACHE" in os.environ:
    from tests.support import import_cache

    import_cache.install()

if "EMULATED_GPUS" in os.environ:
    from tests.support import emulation

    emulation.install()

if "STAND_IN_CARDS" in os.environ:
    from tests.support.after_import import after_import
    from tests.support.stand_in.values import PATCHES

    after_import(PATCHES)
