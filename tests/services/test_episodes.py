"""A real run of episodes."""

import psutil
import pytest

from benchmarks.harness import Trainer, audit, set_gate, write_task
from tests.support.tiny import make_tokenizer

pytestmark = pytest.mark.slow

EPISODE = """
import asyncio
from pathlib import Path

async def play(episode):
    for _ in range(3):
        turn = await episode.turn()
        if Path(__file__).with_name("hold").exists():
            Path(__file__).with_name("held").touch()
            await asyncio.sleep(999)
        episode.observe(f"{turn.tokens}!")
    return len(episode.messages)
"""


def test_sampler_that_is_killed_in_mid_episode_loses_no_prompt(tmp_path, models):
    settings = {"function": "environment.py:play", "max_turn_tokens": 4}
    config = write_task(tmp_path, models(), episode=settings, sampling={"max_new_tokens": 60}, checkpoint={"every": 2})
    (tmp_path / "environment.py").write_text(EPISODE)
    set_gate(tmp_path, 1)
    with Trainer(config) as trainer:
        trainer.reach(1)
        (tmp_path / "hold").touch()
        set_gate(tmp_path, None)
        trainer.until((tmp_path / "held").exists, "an episode between two turns")
        psutil.Process(trainer.workers("rollout")[0]["pid"]).kill()
        (tmp_path / "hold").unlink()
        assert trainer.wait() == 0, trainer.output
        assert trainer.survivors() == []
    audit(trainer.run, 12, max_staleness=1)
    assert trainer.run.status().ledger["resampled"] > 0
    for row in (*trainer.run.metrics(), *trainer.run.evals()):
        assert (row["episodes/mean_turns"], row["rewards/episode/mean"]) == (3, 7)
    rows = trainer.run.samples(1)
    assert trainer.run.metrics()[0]["completions/mean_length"] == sum(sum(row["loss_mask"]) for row in rows) / 16
    assert trainer.run.metrics()[0]["sampling/sampling_logp_difference/max"] < 1e-4
    unsampled = [token for token, counts in zip(rows[0]["token_ids"], rows[0]["loss_mask"], strict=True) if not counts]
    assert make_tokenizer().decode(unsampled) == "".join(
        f"[u]{each['content']}[a]" for each in rows[0]["messages"][1:4:2]
    )
