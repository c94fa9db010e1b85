"""Ray's private names, which any release of it may drop."""

import inspect
import re
from pathlib import Path

from groupwise.services.cluster import ray_compat

ROOT = Path(__file__).parents[2]


def test_each_private_name_is_still_there_and_still_used_by_ray():
    from ray._private import services
    from ray._private.state import state

    ray_compat.forget_token()
    assert callable(state.get_draining_nodes)
    assert callable(ray_compat.nvml().nvmlSystemGetCudaDriverVersion)
    with ray_compat.on_loopback_through(print):
        assert services.ConsolePopen is print
    assert "ConsolePopen(" in inspect.getsource(services.start_ray_process)


def test_no_other_module_uses_one():
    sources = (
        path
        for folder in ("core", "learner", "rewards", "rollout", "services")
        for path in (ROOT / folder).rglob("*.py")
    )
    assert [path.name for path in sources if re.search(r"\bray\._", path.read_text())] == ["ray_compat.py"]
