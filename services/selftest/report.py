"""The self-test's results."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from groupwise.errors import GroupwiseError


@dataclass(frozen=True)
class Check:
    """The result of one check."""

    name: str
    passed: bool
    detail: str

    def __str__(self) -> str:
        return f"{'ok' if self.passed else 'FAILED':7}{self.name:10}{self.detail}"


class Report:
    """Collects the checks' results, and shows each as it arrives."""

    def __init__(self, names: list[str], show: Callable[[Check], None]) -> None:
        self._names, self._show = names, show
        self._results: dict[str, Check] = {}
        self._under_way = names[0]

    def begin(self, name: str) -> None:
        """An error from here on is this check's."""
        self._under_way = name

    def add(self, check: Check) -> None:
        if self._results.get(check.name) != check:
            self._results[check.name] = check
            self._show(check)

    def passed(self, name: str) -> bool:
        return name in self._results and self._results[name].passed

    @contextlib.contextmanager
    def catching(self) -> Iterator[None]:
        """An error fails the check that is under way, and those after it are not run."""
        try:
            yield
        except Exception as error:
            kind = "" if isinstance(error, GroupwiseError) else f"{type(error).__name__}: "
            self.add(Check(self._under_way, False, f"{kind}{error}"))

    def finish(self) -> list[Check]:
        """A check that has not run has not passed."""
        failed = [name for name, check in self._results.items() if not check.passed]
        for name in self._names:
            if name not in self._results:
                self.add(Check(name, False, f"not run, since {failed[-1]} failed"))
        return [self._results[name] for name in self._names]
