"""A rough time for sampling, and for a whole step of a run in either layout. It only serves to compare layouts."""

from groupwise.config.planned import PlannedConfig
from groupwise.config.vllm_args import checked_vllm_args
from groupwise.services.planning.hardware import Hardware
from groupwise.services.planning.memory_plan import MemoryPlan
from groupwise.services.planning.step_time import FLOPS, MEAN_LENGTH, TO_HOST, link_rate, step_time

_BANDWIDTH = 2.5e12  # bytes a second, of a GPU's own memory
_LATENCY_PER_LAYER = {"vllm": 50e-6, "transformers": 500e-6}  # seconds that a decoding pass takes whatever its size
_SLEEP_AND_WAKE = 1.0  # seconds, beside the copies


class Decoding:
    """One sampler's part of a batch. Each decoding pass reads the weights and the running sequences' KV cache."""

    def __init__(self, config: PlannedConfig, memory: MemoryPlan) -> None:
        self._config, self._model = config, memory.model
        self._prompt, self._mean = memory.model.longest_prompt(config), MEAN_LENGTH * config.sampling.max_new_tokens
        self._completions = config.train.prompts_per_step * config.sampling.group_size / config.rollout.workers
        length = (self._prompt + self._mean) / memory.model.longest_sampled(config)
        self._cached = memory.sampler.sequence * min(length, 1)  # bytes of a running sequence, on each GPU
        allowed = checked_vllm_args(config).get("max_num_seqs", config.rollout.max_sequences)
        wanted = min(allowed, self._completions * (1 + config.train.max_staleness))
        self._running: float = max(min(wanted, memory.sampler.cache / self._cached), 1)
        self.is_short_of_cache: bool = self._running < wanted

    def _pass(self, sequences: float) -> float:
        """Without the cache. Few sequences need only some of the experts."""
        model, rollout = self._model, self._config.rollout
        weights = model.width * min(model.parameters, sequences * model.active) / rollout.tensor_parallel
        return weights / _BANDWIDTH + _LATENCY_PER_LAYER[rollout.engine] * model.size("num_hidden_layers")

    def _computing(self, tokens: float) -> float:
        return 2 * self._model.active * tokens / self._config.rollout.tensor_parallel / FLOPS

    def _decoding(self, running: float) -> float:
        tokens, prompts = self._completions * self._mean, self._completions / self._config.sampling.group_size
        reading = tokens / running * self._pass(running) + tokens * self._cached / _BANDWIDTH
        return reading + self._computing(tokens + prompts * self._prompt)

    @property
    def busy(self) -> float:
        """Seconds for each batch, while later batches keep the sampler full."""
        return self._decoding(self._running)

    @property
    def alone(self) -> float:
        """Seconds for one batch alone, which ends with a single completion that runs to the limit."""
        tail = (self._config.sampling.max_new_tokens - self._mean) * self._pass(1)
        return self._decoding(max(min(self._running, self._completions), 1)) + tail

    @property
    def prefilling_again(self) -> float:
        """Seconds to rebuild the cache of the sequences that were running when the sampler slept."""
        return self._computing(self._running * (self._prompt + self._mean))


def run_step_seconds(config: PlannedConfig, memory: MemoryPlan, hardware: Hardware) -> float:
    """From one version of the weights to the next. A completion has `1 + max_staleness` steps in which to finish."""
    model, decoding, steps = memory.model, Decoding(config, memory), 1 + config.train.max_staleness
    learning, update = step_time(config, model, hardware).seconds, model.width * model.trained
    if config.learner.parallel_dims().shards_weights:
        learning += update / link_rate(config.learner.workers, hardware)
    if not config.rollout.colocate:
        gpus = config.learner.workers + config.rollout.workers * config.rollout.tensor_parallel
        return max(learning, decoding.busy, (decoding.alone + learning) / steps) + update / link_rate(gpus, hardware)
    moved = memory.learner.moved + (memory.sampler.weights if config.lora.rank else 0)
    switching = _SLEEP_AND_WAKE + 2 * moved / TO_HOST + 2 * update / _BANDWIDTH
    switching += decoding.prefilling_again if steps > 1 else 0
    return max(decoding.busy, decoding.alone / steps) + learning + switching
