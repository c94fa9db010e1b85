"""Puts together the workers of one run."""

import contextlib
from collections.abc import Callable

from groupwise.config.planned import PlannedConfig
from groupwise.rundir.writer import RunWriter
from groupwise.services.cluster.cluster import Cluster, Reservation
from groupwise.services.planning.hardware import Hardware
from groupwise.services.reporting.run_logger import RunLogger
from groupwise.services.waiting import Changes
from groupwise.services.workers.downloads import downloads_by_role
from groupwise.services.workers.learner_group import LearnerGroup
from groupwise.services.workers.placement import Placement
from groupwise.services.workers.pools import Pools
from groupwise.services.workers.producers import Producers
from groupwise.services.workers.restarts import Restarts


class RunWorkers:
    """The placement, pools and restarts of one run's workers."""

    def __init__(
        self,
        config: PlannedConfig,
        cluster: Cluster,
        hardware: Hardware,
        directory: RunWriter,
        run_logger: RunLogger,
        step: Callable[[], int],
    ) -> None:
        self._config = config
        self.changes = Changes()
        self.placement = Placement(config, cluster, hardware, directory, run_logger, self.changes)
        self.restarts = Restarts(config.recovery, run_logger, step)
        self._downloads = downloads_by_role(config)
        self.pools = Pools(config, self.placement, self.restarts, self._downloads["rollout"])
        self.producers = Producers(config, self.pools, cluster, self.changes)

    def outages(self) -> list[str]:
        """What workers are waiting for. Also called from the heartbeat's thread."""
        return sorted({*self.placement.outages(), *self.restarts.outages.copy().values()})

    def reserve_for_learners(self) -> contextlib.AbstractContextManager[Reservation]:
        return self.placement.reserve_for_learners()

    def new_learners(self, reservation: Reservation) -> LearnerGroup:
        return LearnerGroup(self._config, self.placement, reservation, self._downloads["learner"], self.pools.turns)
