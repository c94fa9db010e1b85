"""A stand-in for the hub on loopback, which serves folders and records every request."""

import contextlib
import json
import threading
from dataclasses import dataclass, field
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants
from huggingface_hub.hf_api import api as shared_client
from transformers.utils.hub import hf_api

COMMIT = "c" * 40


@dataclass
class Hub:
    """What the stand-in serves, and what it was asked."""

    repositories: dict = field(default_factory=dict)  # from a hub id to its folder
    requests: list = field(default_factory=list)

    def answer(self, path):
        """The body, or None for a file that the repository lacks."""
        parts = unquote(urlsplit(path).path).strip("/").split("/")
        is_api = parts[0] == "api"
        owner, name, *rest = parts[2:] if is_api else parts
        folder = Path(self.repositories[f"{owner}/{name}"])
        if not is_api:
            file = folder.joinpath(*rest[2:])
            return file.read_bytes() if file.is_file() else None
        if rest[:1] != ["tree"]:
            return json.dumps({"id": f"{owner}/{name}", "sha": COMMIT}).encode()
        files = folder.joinpath(*rest[2:]).glob("*")
        listing = [{"type": "file", "path": each.name, "size": each.stat().st_size, "oid": COMMIT} for each in files]
        return json.dumps(listing).encode()


@contextlib.contextmanager
def stand_in_hub(cache):
    """For this process and those that it starts."""
    hub = Hub()

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            hub.requests.append(f"{self.command} {self.path}")
            body = hub.answer(self.path)
            if is_part := body and (wanted := self.headers["Range"]):
                first, last = map(int, wanted.removeprefix("bytes=").split("-"))
                body = body[first : last + 1]
            self.send_response(404 if body is None else 206 if is_part else 200)
            headers = {
                "X-Repo-Commit": COMMIT,
                "ETag": sha1(body or b"").hexdigest(),
                "Content-Length": len(body or ""),
            }
            for key, value in (headers | ({"X-Error-Code": "EntryNotFound"} if body is None else {})).items():
                self.send_header(key, str(value))
            self.end_headers()
            if self.command == "GET" and body:
                self.wfile.write(body)

        do_GET = do_HEAD = answer  # noqa: N815

        def log_message(self, *_): ...

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server, pytest.MonkeyPatch.context() as patch:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        patch.setattr(constants, "ENDPOINT", address)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}")
        patch.setattr(constants, "HF_HUB_CACHE", str(cache))
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        for client in (hf_api(), shared_client):  # they keep the address that they were made with
            patch.setattr(client, "endpoint", address)
        environment = {"HF_ENDPOINT": address, "HF_HUB_CACHE": cache, "HF_HUB_OFFLINE": 0, "NO_PROXY": "127.0.0.1"}
        for name, value in environment.items():
            patch.setenv(name, str(value))
        try:
            yield hub
        finally:
            server.shutdown()


# transformers knows, by this hub id alone, that the repository names the wrong class for its tokenizer.
MISLABELLED = "deepseek-ai/DeepSeek-R1-Distill-Llama-tiny"


def mislabel_tokenizer(folder):
    path = Path(folder, "tokenizer_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"tokenizer_class": "LlamaTokenizerFast"}))
    return folder
