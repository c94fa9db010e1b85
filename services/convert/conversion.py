"""What all conversions share: every key of a recipe is carried over, listed as not needed, or refused."""

import math
import textwrap
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from difflib import get_close_matches
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import yaml

from groupwise.config.loading import validate
from groupwise.errors import InputError
from groupwise.rewards.functions import check_reward

_LONG_COMPLETION = 256  # tokens; `benchmarks.correction` measures what a correction by sequence loses there
SCHEDULES = {name: name for name in ("constant", "linear", "cosine")}

Refusal = tuple[tuple[Any, ...], str]  # the values that are harmless, and the objection to any other


@dataclass(frozen=True)
class KeyTable:
    """What is known about a trainer's keys. In `refused` and `not_needed`, `*` stands for any text."""

    trainer: str
    copied: Mapping[str, tuple[str, Any]]  # from a key to its name here, and its default
    defaults: Mapping[str, Any]  # of the other keys; one that is always read, and off by default, is left out
    refused: Mapping[str, Refusal]
    not_needed: Mapping[str, str]  # from a reason to its keys
    full_name: Callable[[str], str] = str  # a key as a recipe spells it

    def refusal_for(self, key: str) -> Refusal | None:
        return next((refusal for name, refusal in self.refused.items() if fnmatchcase(key, name)), None)

    def reason_for(self, key: str) -> str | None:
        """Why a key that was neither read nor refused is not needed, or None for an unknown key."""
        if key in self.defaults or self.refusal_for(key):
            return "it is switched off or has no effect here"
        for reason, names in self.not_needed.items():
            if any(fnmatchcase(key, name) for name in names.split()):
                return reason
        return None

    def default(self, key: str) -> Any:
        return self.copied[key][1] if key in self.copied else self.defaults.get(key)


class Conversion(ABC):
    """Builds a config from a recipe, and keeps track of the keys that were read."""

    def __init__(self, recipe: dict[str, Any], keys: KeyTable) -> None:
        self._recipe, self._keys = recipe, keys
        self.summary = f", with the defaults of {keys.trainer} written out."
        self._used: set[str] = set()
        self.config: dict[str, Any] = {}
        self.notes: list[str] = []
        self.refusals: list[str] = []

    @abstractmethod
    def run(self) -> None:
        """Fills `config`, `notes` and `refusals`."""

    def __getitem__(self, key: str) -> Any:
        """The recipe's value, or the trainer's default."""
        self._used.add(key)
        value = self._recipe.get(key)
        return self._keys.default(key) if value is None else value

    def number(self, key: str) -> float:
        with suppress(TypeError, ValueError, OverflowError):
            number = float(self[key] or 0)  # YAML reads 1e-6 as text
            if math.isfinite(number):
                return number
        raise InputError(f"{self._keys.full_name(key)}: {self[key]!r:.60} is not a number")

    def count(self, key: str) -> int:
        if self.number(key) < 1 or not self.number(key).is_integer():
            raise InputError(f"{self._keys.full_name(key)}: {self[key]!r} is not a positive whole number")
        return int(self.number(key))

    def choice(self, key: str, options: dict[Any, Any]) -> Any:
        if not isinstance(self[key], str | bool) or self[key] not in options:
            self.refuse(key, f"{self[key]!r:.60} has no counterpart; choose from {', '.join(map(str, options))}")
            return next(iter(options.values()))
        return options[self[key]]

    def refuse(self, key: str, objection: str) -> None:
        self.refusals.append(f"{self._keys.full_name(key)}: {objection}")

    def require(self, *keys: str) -> None:
        self.refusals += [f"{self._keys.full_name(key)}: is missing" for key in keys if not self[key]]

    def put(self, path: str, value: Any) -> None:
        section, _, key = path.rpartition(".")
        if value is not None:
            (self.config.setdefault(section, {}) if section else self.config)[key] = value

    def put_batches(self, prompts: int, minibatches: int, updates: int) -> None:
        self.put("train.prompts_per_step", prompts)
        self.put("objective.minibatches", minibatches)
        self.put("objective.updates_per_batch", updates)
        self.put("train.max_staleness", 0)
        self.notes.append("max_staleness 0 is synchronous, as the recipe is; 1 lets sampling overlap with training.")

    def put_lora(self, rank: int, alpha: float, targets: Any) -> None:
        self.config["lora"] = {"rank": rank, "alpha": alpha}
        if targets not in ("all-linear", ["all-linear"]):
            self.put("lora.targets", [targets] if isinstance(targets, str) else targets)

    def render(self, path: Path) -> str:
        """The config as YAML, under comments that hold the notes and the keys that were not needed."""
        for key, (name, default) in self._keys.copied.items():
            self.put(name, self.number(key) if isinstance(default, float) else self[key])
        self.run()
        unneeded = self._leftovers()
        if self.refusals:
            heading = f"{path} cannot be converted as it is; change or remove these keys:"
            raise InputError("\n  ".join([heading, *dict.fromkeys(self.refusals)]))
        config = validate(self.config, f"{path}, once converted")
        for reward in config.rewards:
            if ":" not in reward.name:
                check_reward(reward)
        objective, length = config.objective, config.sampling.max_new_tokens
        if objective.correction != "none" and objective.correction_level == "sequence" and length >= _LONG_COMPLETION:
            self.notes.append(
                f"Warning: the recipe's sampler correction is by sequence, which at {length:,} tokens can erase much "
                "of the gradient, the more the longer a completion is. Set objective.correction_level to token, or "
                "watch sampling/importance_sampling_ratio/mean."
            )
        ordered = {key: self.config[key] for key in type(config).model_fields if key in self.config}
        comments = [f"Converted from {path.name!r}{self.summary}", *self.notes]
        comments += [f"Not needed, as {reason}: {', '.join(keys)}" for reason, keys in unneeded.items()]
        lines = (line for comment in comments for line in textwrap.wrap(comment, 118, break_long_words=False))
        header = "".join(f"# {''.join(c if c.isprintable() else ' ' for c in line)}\n" for line in lines)
        return header + yaml.safe_dump(ordered, sort_keys=False, allow_unicode=True, width=110)

    def _leftovers(self) -> dict[str, list[str]]:
        """The keys that were not needed, by reason. Those that cannot be honoured join the refusals."""
        unneeded: dict[str, list[str]] = {}
        known = {*self._used, *self._keys.defaults, *self._keys.refused}
        known.update(*map(str.split, self._keys.not_needed.values()))
        for key, value in ((str(key), value) for key, value in self._recipe.items() if key not in self._used):
            refusal = self._keys.refusal_for(key)
            if refusal and value not in (None, *refusal[0]):
                self.refuse(key, refusal[1])
            elif reason := self._keys.reason_for(key):
                unneeded.setdefault(reason, []).append(self._keys.full_name(key))
            else:
                # Finding the nearest name is slow, and a file of some other kind has thousands of unknown keys.
                names = [name for name in known if "*" not in name] if len(self.refusals) < 50 else []
                near = map(self._keys.full_name, get_close_matches(key.lower(), names, n=1, cutoff=0.75))
                self.refuse(key, f"is no key of {self._keys.trainer}" + "".join(f"; did you mean '{n}'?" for n in near))
        return unneeded
