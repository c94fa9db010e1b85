"""One rank of the learner. It needs `torch.distributed` to be set up, and nothing of Ray."""

import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.profiler import record_function

from groupwise.config.planned import PlannedConfig
from groupwise.errors import InputError, RunError
from groupwise.learner.backend import zero
from groupwise.learner.backend.deepspeed_compat import full_shape
from groupwise.learner.backend.sequence_parallel import RowSplit
from groupwise.learner.batching.inputs import GroupSlice, filler
from groupwise.learner.batching.packing import MicroBatch, lay_out
from groupwise.learner.batching.rank_work import MiniBatchWork, RankWork, divide
from groupwise.learner.checkpoint import snapshots
from groupwise.learner.checkpoint.tensor_files import BackgroundWriter
from groupwise.learner.losses import critic
from groupwise.learner.losses.objectives import Sums, Totals, micro_batch_loss, tally_of
from groupwise.learner.losses.reference import FrozenCopy, WithoutAdapter
from groupwise.learner.losses.schedules import learning_rate, next_kl_coef
from groupwise.learner.losses.teacher import create_teacher
from groupwise.learner.losses.terms import Tokens
from groupwise.learner.model.fusion import fuse
from groupwise.learner.model.policy import Outputs, Policy, experts_per_token, recompute_layers
from groupwise.learner.model.router_replay import RouterReplay
from groupwise.learner.model.selfcheck import agree_on_paths, check_replay, check_split
from groupwise.learner.profiling.flops import ModelFlops
from groupwise.learner.profiling.throughput import RankThroughput, StepMeter
from groupwise.learner.sampler_check import check_sampler
from groupwise.models import lora
from groupwise.models.loading import load_model
from groupwise.records import Group, Metrics
from groupwise.records.summary import GroupSummary
from groupwise.records.tally import Tally
from groupwise.weight_sync.channel import plan_buckets
from groupwise.weight_sync.contents import sent_tensors
from groupwise.weight_sync.protocol import TensorSpec

_GAP_METRICS = ("sampling/sampling_logp_difference/mean", "sampling/sampling_logp_difference/max")


@dataclass
class LearnerState:
    kl_coef: float
    step: int = 0
    reference_step: int = 0  # the step whose weights the reference has; 0 is the base model
    updates_skipped: int = 0
    skipped_in_a_row: int = 0


@dataclass
class _Pass:
    """A micro-batch, and what stays the same about it through the updates of a step."""

    batch: MicroBatch
    real: bool
    old_logprobs: Tensor | None = None
    reference_logprobs: Tensor | None = None
    teacher_logprobs: Tensor | None = None
    teacher_gap: Tensor | None = None
    targets: critic.Targets | None = None

    def note_start(self, outputs: Outputs) -> None:
        """Takes the outputs of the weights that the step began with."""
        self.old_logprobs = outputs.logprobs.detach()
        if self.teacher_logprobs is not None:
            self.teacher_gap = self.teacher_logprobs - outputs.whole_logprobs


@dataclass(frozen=True)
class _MiniBatch:
    passes: list[_Pass]  # this rank's
    totals: Totals


class Learner:
    def __init__(self, config: PlannedConfig, horizon: int, checkpoint: Path | None = None) -> None:
        """`horizon` is the schedule's length in steps."""
        self.config = config
        self.device = (
            torch.device("cuda", torch.cuda.current_device()) if config.device == "cuda" else torch.device("cpu")
        )
        self.state = LearnerState(config.objective.kl_coef)
        self.progress = 0
        self.bucket_bytes = int(config.learner.bucket_mb * 2**20)
        self._horizon = horizon
        self._has_updated = False
        saved = snapshots.read_state(checkpoint) if checkpoint else None
        if saved:
            self.state = LearnerState(**saved["learner"])
            if config.objective.kl_target is None or not self.state.kl_coef:
                self.state.kl_coef = config.objective.kl_coef
            if not self.state.kl_coef:
                self.state.reference_step = 0

        images = bool(config.data.image_column)
        self.model = load_model(config.model, weights=zero.loads_weights(config), images=images)
        if config.objective.aux_coef and not experts_per_token(self.model):
            raise InputError(f"objective.aux_coef: {config.model.name} is no mixture of experts; set it to 0")
        if config.learner.zero_stage != 3:
            self.model.to(self.device)
        self.paths = agree_on_paths(self.model, config, self.device)
        if config.lora.rank:
            lora.add(self.model, config, as_reference=bool(self.state.kl_coef) and not config.objective.reference_model)
        if config.learner.gradient_checkpointing:
            recompute_layers(self.model)
        balance, has_critic = config.objective.aux_coef > 0, config.objective.has_critic
        unfused = fuse(self.model, config, self.device)
        replay = RouterReplay(self.model) if config.replays_routes else None
        policy = Policy(
            self.model,
            config.sampling.temperature,
            chunked=self.paths.chunked,
            balance=balance,
            critic=has_critic,
            images=images,
            replay=replay,
        )
        self.trained = policy.trained()
        self._meter = StepMeter(ModelFlops.of(self.model), self.device, config.model.dtype)
        if checkpoint and zero.loads_weights(config):
            snapshots.load_weights(self.model, self.trained, checkpoint, "weights")
        self.engine = zero.ZeroEngine(policy, config, self.device, policy.value_head)
        self._split = split = RowSplit.among_ranks(config.learner.sequence_parallel)
        if split:
            check_split(
                lambda batches: [self.engine(batch).logprobs for batch in batches],
                self.model,
                config,
                self.paths,
                split,
                self.device,
            )
        self.notices = self.paths.notices + unfused
        if replay:
            self.notices += check_replay(self.engine, self.model, config, replay, self.paths, self.device)
        self.reference = self._create_reference(checkpoint) if self.state.kl_coef else None
        self.teacher = create_teacher(config, self.engine, self.paths, self.device, split)
        self.notices += self.teacher.notices if self.teacher else ()
        if checkpoint and saved:
            self._idle_update()
            snapshots.load_optimizer(self.model, self.trained, self.engine, checkpoint, saved["updates"])

    def _create_reference(self, checkpoint: Path | None) -> WithoutAdapter | FrozenCopy:
        config = self.config
        if config.objective.reference_model:
            self.state.reference_step = 0
            other = FrozenCopy.of_another(config, "objective.reference_model", self.device, self._split)
            self.notices += other.paths.notices
            return other
        if config.lora.rank:
            return WithoutAdapter(self.model, self.engine)
        return FrozenCopy.of_the_start(
            config, self.paths, self.device, checkpoint if self.state.reference_step else None
        )

    def warm_up(self) -> None:
        """Has a new run's optimizer take its memory now, while the samplers start, and not in the first step."""
        self._idle_update()
        self.engine.updates = 0

    def _idle_update(self) -> None:
        """Changes no weight, and makes AdamW create the state that a checkpoint is then loaded into."""
        outputs = self.engine(lay_out([filler()], self.device, shared=self.paths.shared))
        self.engine.backward(
            0 * (outputs.logprobs if outputs.values is None else outputs.logprobs + outputs.values).sum()
        )
        self.engine.step(0.0)

    def step(self, groups: Sequence[Group], steps_saved: float = 0.0) -> Metrics:
        """`train`, for ranks that each have the whole batch."""
        shares = divide(
            list(map(GroupSummary.of, groups)), self.config, dist.get_world_size(), shared=self.paths.shared
        )
        return self.train(shares[dist.get_rank()], dict(enumerate(groups)), steps_saved)

    def train(self, share: RankWork, groups: Mapping[int, Group], steps_saved: float = 0.0) -> Metrics:
        """One step. Every rank does its share, and returns the same metrics.

        `steps_saved` is by how many steps the run has become shorter than its schedule.
        """
        objective, state = self.config.objective, self.state
        self._meter.reset()
        with self._meter.phase("layout"):
            minibatches = [self._prepare(minibatch, groups) for minibatch in share.minibatches]
        with self._meter.phase("old_and_reference"):
            assessment = self._score_before_updates(minibatches)

        updates = Tally()
        rates = [
            learning_rate(
                state.step * objective.updates_per_batch + index,
                self._horizon * objective.updates_per_batch,
                self.config.optimizer,
                steps_saved * objective.updates_per_batch,
            )
            for index in range(objective.updates_per_batch)
        ]
        updates.observe("learning_rate", rates)
        for index, rate in enumerate(rates if minibatches else ()):
            local = self._gradient(minibatches[index % len(minibatches)])
            if share.checks_sampler and not self._has_updated:
                self._check_sampler(minibatches)
            for name, value in self._update(local, rate).items():
                if name.endswith("/max") and value is not None:
                    updates.peak(name, value)
                else:
                    updates.observe(name, [value])

        metrics: Metrics = dict.fromkeys(self._metric_names()) | assessment | updates.values() | self._meter.timings()
        if not self.config.has_sampler_parity:
            metrics |= dict.fromkeys(_GAP_METRICS)
        metrics["frac_groups_skipped"] = share.frac_groups_skipped
        metrics["updates_skipped"] = state.updates_skipped
        state.step += 1
        if self.reference is not None:
            metrics["kl_coef"] = state.kl_coef
            state.kl_coef = next_kl_coef(state.kl_coef, metrics["kl"], objective)
            if objective.reference_reset_every and state.step % objective.reference_reset_every == 0:
                assert isinstance(self.reference, FrozenCopy)
                zero.copy_weights(self.model, self.reference.model)
                state.reference_step = state.step
        return metrics

    def work_by_rank(self) -> list[RankThroughput]:
        """Of the last step. Every rank must call this."""
        ranks: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(ranks, self._meter.work())
        return ranks

    def _metric_names(self) -> list[str]:
        """Those that a step reports even when it observed nothing."""
        objective = self.config.objective
        names = ["loss", *objective.loss_parts, "grad_norm", "entropy", "clip_ratio/region_mean", *_GAP_METRICS]
        return [*names, "kl", *(["teacher/kl"] if self.teacher else [])]

    def _prepare(self, share: MiniBatchWork, groups: Mapping[int, Group]) -> _MiniBatch:
        laid_out = functools.partial(lay_out, device=self.device, shared=self.paths.shared, split=self._split)
        piece = functools.partial(GroupSlice.of, has_mixture=self.config.objective.samples_a_mixture)
        batches = ([piece(part, groups[part.group].rollout) for part in parts] for parts in share.micro_batches)
        passes = [_Pass(laid_out(pieces), real=True) for pieces in batches]
        passes += [_Pass(laid_out([filler()]), real=False) for _ in range(share.fillers)]
        return _MiniBatch(passes, Totals(share.completions, share.tokens, self.config.sampling.max_new_tokens))

    @torch.no_grad()
    def _score_before_updates(self, minibatches: list[_MiniBatch]) -> Metrics:
        objective, passes = (
            self.config.objective,
            [forward_pass for part in minibatches for forward_pass in part.passes],
        )
        if self.reference is not None and passes:
            for each, logprobs in zip(
                passes, self.reference.logprobs([forward_pass.batch for forward_pass in passes]), strict=True
            ):
                each.reference_logprobs = logprobs
                self.progress += 1
        if self.teacher is not None and passes:
            for each, logprobs in zip(
                passes, self.teacher.logprobs([forward_pass.batch for forward_pass in passes]), strict=True
            ):
                each.teacher_logprobs = logprobs
                self.progress += 1
        seen = []
        # Without a critic, the first update's own forward pass gives all that the first mini-batch needs.
        first = 0 if objective.has_critic else 1
        for each in (forward_pass for part in minibatches[first:] for forward_pass in part.passes):
            each.note_start(outputs := self.engine(each.batch))
            if (values := outputs.values) is not None:
                anchor = outputs.logprobs if each.reference_logprobs is None else each.reference_logprobs
                seen.append(critic.Seen(each.batch, values, outputs.logprobs - anchor, each.real))
            self.progress += 1
        if not seen:
            return {}
        targets, metrics = critic.assess(seen, objective, self.state.kl_coef, self._over_all_ranks)
        for each, own in zip(passes, targets, strict=True):
            each.targets = own
        return metrics

    def _accumulate(self, each: _Pass, totals: Totals) -> Sums:
        """A forward and a backward pass. Nothing of their graph outlives this call, to lie beside the next one's."""
        batch = each.batch
        with record_function("forward"):
            logprobs, entropy, balance, values, _ = outputs = self.engine(batch)
        if each.old_logprobs is None:
            each.note_start(outputs)
        assert each.old_logprobs is not None
        tokens = Tokens(
            logprobs,
            each.old_logprobs,
            batch.sampler_logprobs,
            each.reference_logprobs,
            entropy,
            batch.owners,
            batch.advantages,
            values,
            each.targets,
            teacher_gap=each.teacher_gap,
            teacher_weight=self.config.teacher.weight,
        )
        with record_function("loss"):
            loss, sums = micro_batch_loss(
                tokens, balance, totals, self.config.objective, self.state.kl_coef, batch.own_tokens
            )
        with record_function("backward"):
            self.engine.backward(loss if each.real else 0 * loss)
        if each.real:
            self._meter.count(batch)
        self.progress += 1
        return sums

    def _gradient(self, minibatch: _MiniBatch) -> Tally:
        """Accumulates an update's gradient. Returns what this rank measured."""
        with self._meter.phase("forward_backward"):
            measured = [
                (forward_pass, self._accumulate(forward_pass, minibatch.totals)) for forward_pass in minibatch.passes
            ]
            return tally_of([sums for each, sums in measured if each.real])

    def _check_sampler(self, minibatches: list[_MiniBatch]) -> None:
        """After the first gradient, when every pass has the log-probs of the weights that the step began with."""
        passes = (forward_pass for part in minibatches for forward_pass in part.passes if forward_pass.real)
        gaps = [
            forward_pass.old_logprobs - forward_pass.batch.sampler_logprobs
            for forward_pass in passes
            if forward_pass.old_logprobs is not None
        ]
        check_sampler(gaps, self.config, self._over_all_ranks, has_experts=bool(experts_per_token(self.model)))

    def _update(self, local: Tally, rate: float) -> Metrics:
        """One optimizer update, by the accumulated gradient. One that is skipped observes nothing."""
        with self._meter.phase("optimizer"):
            grad_norm = self.engine.step(rate)

        if grad_norm is None:
            self._count_skip()
            return {}
        self.state.skipped_in_a_row, self._has_updated = 0, True
        whole = self._over_all_ranks(local)
        parts = self.config.objective.loss_parts
        for name in parts:
            whole.add(name, 0.0)
        means = whole.values()
        return means | {"loss": math.fsum(means[name] or 0.0 for name in parts), "grad_norm": grad_norm}

    def _count_skip(self) -> None:
        self.state.updates_skipped += 1
        self.state.skipped_in_a_row += 1
        if self.state.skipped_in_a_row >= self.config.optimizer.max_skipped_updates:
            raise RunError(
                f"{self.state.skipped_in_a_row} updates in a row had a non-finite gradient and were skipped "
                "(optimizer.max_skipped_updates); lower optimizer.lr, or look for a reward of huge size"
            )

    def manifest(self) -> tuple[TensorSpec, ...]:
        return tuple(
            TensorSpec(name, full_shape(each), str(each.dtype).removeprefix("torch."))
            for name, each in sent_tensors(self.model).items()
        )

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """The current version, in the manifest's order. Under ZeRO-3 every rank must run this to its end."""
        tensors = sent_tensors(self.model)
        # A bucket at a time: a gather waits for the whole GPU, so only one overlaps with the last broadcast.
        for _, slots in plan_buckets(self.manifest(), self.bucket_bytes):
            members = {spec.name: tensors[spec.name] for spec, _ in slots}
            with zero.whole([member for member in members.values() if isinstance(member, torch.nn.Parameter)]):
                for name, tensor in members.items():
                    self.progress += 1
                    yield name, tensor.data

    def save(self, folder: Path) -> None:
        self.begin_save(folder).finish()

    def begin_save(self, folder: Path) -> BackgroundWriter:
        """Every rank must call this. Training may go on as soon as it returns."""

        def on_progress() -> None:
            self.progress += 1

        copy = self.reference
        reference: Iterable[tuple[str, Tensor]] = (
            zero.gathered(copy.model) if isinstance(copy, FrozenCopy) and self.state.reference_step else ()
        )
        reference = (each for each in reference if each[0] in self.trained)
        state = {"learner": asdict(self.state), "updates": self.engine.updates}
        return snapshots.begin_save(folder, self.trained, self.engine, reference, state, on_progress)

    def _over_all_ranks(self, local: Tally) -> Tally:
        """Ranks that share their rows have measured the same."""
        tallies: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(tallies, local)
        whole = Tally()
        for tally in tallies[:: self.config.learner.sequence_parallel]:
            whole.merge(tally)
        return whole
