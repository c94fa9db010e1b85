import gc

import pytest

from groupwise.runtime.imports import collector_paused


def test_collector_runs_again_after_a_failed_import_and_not_before_the_outermost_pause_ends():
    with collector_paused():
        with collector_paused():
            pass
        assert not gc.isenabled()
    with pytest.raises(ImportError), collector_paused():
        raise ImportError
    assert gc.isenabled()
