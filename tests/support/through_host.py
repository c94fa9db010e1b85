"""A transport for members that are threads of one process on one GPU, which both NCCL and CUDA IPC refuse."""

from groupwise.weight_sync.links import GlooLink
from groupwise.weight_sync.transport import Broadcast


class ThroughHost(Broadcast):
    def connect(self, spec, store, rank, device):
        return GlooLink(spec, store, rank)
