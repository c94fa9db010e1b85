import pytest

from groupwise.runtime import actor
from groupwise.services.cluster import connect
from tests.support.scenario import Scenario, local_cluster


@pytest.fixture
def scenario(tmp_path, models, monkeypatch):
    monkeypatch.setattr(connect, "connect", local_cluster)
    monkeypatch.setattr(actor, "send_output_to", lambda log: None)
    return Scenario(tmp_path, models())
