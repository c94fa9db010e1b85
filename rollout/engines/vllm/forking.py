"""Starts vLLM's engine process by forking the rollout actor, so that vLLM is imported once and not twice."""

import threading
from concurrent.futures import Future
from multiprocessing import connection, context

from groupwise.runtime.actor import die_with_parent
from groupwise.runtime.imports import stop_searching_loaded


class _EngineProcess(context.ForkProcess):
    def start(self) -> None:
        """Forks from a new thread, which stays: OpenMP hangs in the child of a thread that has used it."""
        stop_searching_loaded()  # or the child's first search would copy every page
        started: Future[None] = Future()

        def fork_and_stay() -> None:
            try:
                context.ForkProcess.start(self)
            except Exception as error:
                started.set_exception(error)
                return
            started.set_result(None)
            connection.wait([self.sentinel])  # to `die_with_parent`, this thread is the parent

        threading.Thread(target=fork_and_stay, daemon=True).start()
        started.result()

    def run(self) -> None:
        die_with_parent()  # it holds the actor's sockets, by whose closing Ray learns of the actor's end
        super().run()


class ForkContext(context.ForkContext):
    Process = _EngineProcess
