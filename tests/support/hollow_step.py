"""Real DeepSpeed steps of a full-size model on one emulated GPU of many, without the values: see `emulation.hollow`."""

import contextlib
import gc
import multiprocessing
import os
import tempfile
from collections import defaultdict, deque
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

from groupwise.actor import send_output_to
from tests.support import emulation
from tests.support.published import write_architecture
from tests.support.tiny import make_config, merged


def _peaks(config, batches):
    send_output_to(Path(config.model.name, "log"))
    os.environ.update(RANK="0", WORLD_SIZE=str(config.learner.workers), LOCAL_RANK="0", DS_ACCELERATOR="cuda")
    import torch
    import torch.distributed as dist
    from torch.testing._internal.distributed.fake_pg import FakeStore
    from transformers import AutoModelForCausalLM

    from groupwise import models
    from groupwise.learner import learner, reference, selfcheck, tensor_files
    from groupwise.learner.worst_case import made_up_groups
    from tests.support.emulation import hollow
    from tests.support.emulation.card import counters, start_afresh

    def load_model(model, **_):
        return AutoModelForCausalLM.from_config(
            models.load_architecture(model), dtype=getattr(torch, model.dtype)
        ).eval()

    def peak_of(work, *args):
        torch.cuda.reset_peak_memory_stats()
        work(*args)
        return counters.peak_bytes

    if not dist.is_initialized():  # the other ranks are not there: their collectives do nothing
        dist.distributed_c10d.init_process_group("fake", store=FakeStore(), rank=0, world_size=config.learner.workers)
    hollow.enabled = True
    gc.freeze()
    start_afresh()  # DeepSpeed never lets go of all that an earlier learner had
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(tensor_files, "write_file"))
        stack.enter_context(mock.patch.object(selfcheck, "_difference", return_value=None))
        stack.enter_context(mock.patch.object(learner, "check_split"))
        for module in (learner, reference):
            stack.enter_context(mock.patch.object(module, "load_model", load_model))
        rank = learner.Learner(config, horizon=10)
        rank._idle_update()  # AdamW's state comes with the first update
        peaks = {"state": counters.live_bytes}
        peaks["step"] = max(peak_of(rank.step, made_up_groups(each * 2 * config.learner.workers)) for each in batches)
        peaks["broadcast"] = peak_of(lambda: deque(rank.weights(), maxlen=0))
        peaks["checkpoint"] = peak_of(rank.save, Path(stack.enter_context(tempfile.TemporaryDirectory())))
    return peaks


class HollowLearners(contextlib.ExitStack):
    """A process for each number of ranks, since DeepSpeed remembers its process groups."""

    def __init__(self):
        super().__init__()
        context = multiprocessing.get_context("spawn")
        self._processes = defaultdict(lambda: self.enter_context(ProcessPoolExecutor(1, context)))

    def peaks(self, config, batches):
        """The most live bytes in each phase of a learner's life, with a step of two of each micro-batch."""
        with mock.patch.dict(os.environ, emulation.environment(gib=2**20)):
            return self._processes[config.learner.workers].submit(_peaks, config, batches).result()

    def compare(self, folder, name, tokens, layers=None, every_batch=True, **sections):
        """The plan's estimate of the tensors on a learner's GPU, and their real peak, with `tokens` in a sequence."""
        from groupwise.services.planning.learner_memory import learner_memory
        from groupwise.services.planning.model_profile import ModelProfile

        model = write_architecture(folder, name, **{"num_hidden_layers": layers} if layers else {})
        settings = {
            "device": "cuda",
            "model": {"dtype": "bfloat16"},
            "sampling": {"max_new_tokens": tokens - 512, "group_size": 8},
            "learner": {"zero_stage": 1},
        }
        config = make_config(model, **merged(settings, sections))
        profile = ModelProfile(config)
        assert profile.unmeasurable is None, profile.unmeasurable
        real = self.peaks(config, profile.fullest_batches(config)[: None if every_batch else 1])
        return learner_memory(config, profile).tensors, max(
            real[phase] for phase in ("step", "broadcast", "checkpoint")
        )
