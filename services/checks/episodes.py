"""What `groupwise check --sample` says of the episodes that it has played."""

from collections import Counter
from collections.abc import Callable

from groupwise.config.planned import PlannedConfig
from groupwise.errors import GroupwiseError, InputError
from groupwise.records import Group, Metrics, Transcript

Say = Callable[[str], None]
_SHOWN_REASONS = 5
_COSTLY_FORKS = 0.25  # of all tokens
_LARGEST_FLOAT32_GAP, _MEAN_BFLOAT16_GAP = 1e-3, 0.1  # the limits on differences in log-probs


def _transcripts(groups: list[Group]) -> list[Transcript]:
    completions = (completion for group in groups for completion in group.rollout.completions)
    return [completion.transcript for completion in completions if completion.transcript]


def refuse_if_all_failed(groups: list[Group], kind: type[GroupwiseError] = InputError) -> None:
    played = _transcripts(groups)
    if played and all(transcript.error for transcript in played):
        raise kind(
            f"every one of {len(played)} episodes failed. The first, which ended with "
            f"'{played[0].ending}':\n{played[0].error}"
        )


def describe_episodes(groups: list[Group], metrics: Metrics, say: Say) -> list[str]:
    """Prints the episodes' turns, endings, tool calls and forks, and returns warnings about them."""
    endings = Counter(transcript.ending for transcript in _transcripts(groups))
    ended = ", ".join(f"{count} {ending}" for ending, count in endings.most_common())
    say(f"  {metrics['episodes/mean_turns']:.1f} turns an episode; endings: {ended}")
    return _calls(groups, metrics, say) + _forks(groups, metrics, say)


def _calls(groups: list[Group], metrics: Metrics, say: Say) -> list[str]:
    calls, failing = metrics["tools/call_frequency"], metrics["tools/failure_frequency"]
    if failing is None:
        if not any(group.rollout.request.prompt.tools for group in groups):
            return []
        return ["No episode called a tool, so these samples would teach nothing about them; ask for one in the prompt."]
    unread = [text for transcript in _transcripts(groups) for text in transcript.unparsed]
    say(f"  {calls:.1f} tool calls an episode, of which {failing:.0%} failed; {len(unread)} did not parse")
    if unread:
        say(f"    the first in: {unread[0]!r:.300}")
    return [f"{failing:.0%} of the tool calls failed."] if failing > 0.5 else []


def _forks(groups: list[Group], metrics: Metrics, say: Say) -> list[str]:
    forks = [fork for transcript in _transcripts(groups) for fork in transcript.forks]
    if not forks:
        say("  No history forked: each episode is one sequence.")
        return []
    tokens = sum(len(group.rollout.request.prompt.token_ids) for group in groups)
    tokens += sum(len(completion.token_ids) for group in groups for completion in group.rollout.completions)
    share = sum(fork["tokens"] for fork in forks) / tokens
    say(f"  {metrics['episodes/mean_branches']:.1f} branches an episode; their contexts are {share:.0%} of the tokens")
    for (turn, reason), count in Counter((fork["turn"], fork["reason"]) for fork in forks).most_common(_SHOWN_REASONS):
        say(f"    {count} × the history forks at turn {turn}: {reason}")
    if share <= _COSTLY_FORKS:
        return []
    advice = "Where the agent need not rewrite its history, have it only append to it."
    return [f"Forks cost {share:.0%} of the tokens that the learner computes. {advice}"]


def describe_parity(config: PlannedConfig, groups: list[Group], say: Say) -> list[str]:
    """Whether the learner's own forward pass gives the sampled tokens the sampler's log-probs. Returns warnings."""
    if not config.has_sampler_parity:
        return []
    from groupwise.learner.parity import sampler_gaps

    gaps = sampler_gaps(config, [group.rollout for group in groups]).abs()
    mean, largest = float(gaps.mean()), float(gaps.max())
    reproduces = largest <= _LARGEST_FLOAT32_GAP if config.model.dtype == "float32" else mean <= _MEAN_BFLOAT16_GAP
    verdict = f"The learner {'reproduces' if reproduces else 'does not reproduce'} the sampler's log-probs"
    found = f"on {len(gaps):,} tokens the gap is {mean:.1e} on average, and {largest:.1e} at most"
    say(f"  {verdict}: {found}")
    return [] if reproduces else [f"{verdict}: {found}."]
