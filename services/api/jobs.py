"""Ray's Jobs API. Its Python client sets no deadline on a request, so this speaks its HTTP routes."""

import os
import shlex
from pathlib import Path
from typing import Any

import httpx

from groupwise.errors import GroupwiseError
from groupwise.rundir.submissions import Submitted

_STOP_WAIT = "600"  # seconds for `ray job stop` to allow a checkpoint; Ray's own default is 3


class ClusterError(GroupwiseError):
    """Ray's Jobs API failed or refused a request."""


class RayJobsClient:
    """A client of Ray's Jobs API that submits, stops and checks the jobs of runs."""

    def __init__(self, address: str) -> None:
        self._client = httpx.Client(base_url=address, timeout=3, trust_env=False)

    def _call(self, method: str, path: str, **options: Any) -> Any:
        """None if Ray knows no such job."""
        file = Path(os.environ.get("RAY_AUTH_TOKEN_PATH") or Path.home() / ".ray" / "auth_token")
        token = (os.environ.get("RAY_AUTH_TOKEN") or (file.read_text() if file.is_file() else "")).strip()
        try:
            headers = {"Authorization": f"Bearer {token}"} if token else {}
            response = self._client.request(method, f"/api/jobs/{path}", headers=headers, **options)
            if response.status_code in (401, 403):
                raise ClusterError("Ray refused the service's token; set RAY_AUTH_TOKEN to the cluster's")
            return None if path and response.status_code == 404 else response.raise_for_status().json()
        except (httpx.HTTPError, ValueError) as error:
            where = self._client.base_url.netloc.decode()
            raise ClusterError(f"Ray's Jobs API at {where} failed: {str(error).partition(chr(10))[0]}") from None

    def submit(self, submitted: Submitted, env: dict[str, str]) -> None:
        job = {
            "submission_id": submitted.job_id,
            "entrypoint": shlex.join(["groupwise", "train", str(submitted.config_file)]),
            "runtime_env": {"env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": _STOP_WAIT} | env},
        }
        self._call("POST", "", json=job, timeout=30)

    def stop(self, submitted: Submitted) -> None:
        self._call("POST", f"{submitted.job_id}/stop", timeout=30)

    def ending(self, submitted: Submitted, *, may_be_unknown: bool) -> tuple[str, str | None] | None:
        """A run's state and error for a job that is over; None for one that is not."""
        job = self._call("GET", submitted.job_id)
        if job is None:
            return None if may_be_unknown else ("failed", "the cluster no longer knows the job; submit it again")
        if job["status"] == "FAILED":
            log = (self._call("GET", f"{submitted.job_id}/logs") or {}).get("logs", "")
            _, ours, message = f"\n{log}".rpartition("\nerror: ")
            return "failed", (message if ours else job.get("message") or "the job failed").strip()[:2000]
        return {"STOPPED": ("stopped", None), "SUCCEEDED": ("finished", None)}.get(job["status"])
