"""A Hub on 127.0.0.1 that serves local directories, and this process's client pointed at it."""

import hashlib
from dataclasses import dataclass, field

import pytest
from fastapi import FastAPI, Request, Response
from huggingface_hub import constants

from tests.suspects.serving import serve_app


@dataclass
class MockHub:
    """`commits` maps (repository, revision) to a commit, and `files` maps a commit to its contents."""

    commits: dict = field(default_factory=dict)
    files: dict = field(default_factory=dict)
    downloaded_names: list = field(default_factory=list)

    def publish_directory(self, repository, directory, revision="main"):
        """Point `revision` at a new commit with the files of `directory`, and return that commit."""
        commit = hashlib.sha1(str(len(self.files)).encode()).hexdigest()
        paths = (path for path in directory.rglob("*") if path.is_file())
        self.files[commit] = {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}
        self.commits |= {(repository, revision): commit, (repository, commit): commit}
        return commit

    def create_app(self):
        app = FastAPI()

        @app.get("/api/models/{owner}/{name}/revision/{revision:path}")
        def get_revision(owner: str, name: str, revision: str):
            if commit := self.commits.get((f"{owner}/{name}".lower(), revision)):
                return {"id": f"{owner}/{name}", "sha": commit}
            return Response(status_code=404, headers={"X-Error-Code": "RepoNotFound"})

        @app.get("/api/models/{owner}/{name}/tree/{commit}")
        def list_files(commit: str):
            return [
                {"type": "file", "path": path, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
                for path, content in self.files[commit].items()
            ]

        @app.api_route("/{owner}/{name}/resolve/{commit}/{path:path}", methods=["GET", "HEAD"])
        def get_file(commit: str, path: str, request: Request):
            if request.method == "GET":
                self.downloaded_names.append(path)
            content = self.files[commit][path]
            return Response(
                content, headers={"ETag": hashlib.sha1(content).hexdigest(), "X-Repo-Commit": commit}
            )

        return app


@pytest.fixture(name="hub")
def hub_fixture(tmp_path, monkeypatch):
    hub = MockHub()
    with serve_app(hub.create_app()) as url:
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub-cache"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        yield hub
