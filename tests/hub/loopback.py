"""A Hub on the loopback interface, with as much of the API as uploading and loading use."""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants
from huggingface_hub.utils import httpx

OWNER, TOKEN = "owner", "loopback-token"
API = re.compile(
    r"/api/(?P<kind>model|space)s/(?P<repo>[^/]+/[^/]+)(/(?P<action>\w+)/(?P<revision>[^/]+)(?P<path>.*))?"
)
FILE = re.compile(r"/((?P<kind>space)s/)?(?P<repo>[^/]+/[^/]+)/resolve/(?P<revision>[^/]+)/(?P<path>.+)")


class Repo:
    def __init__(self, settings):
        self.settings, self.commits, self.branches, self.messages = settings, {}, {}, []
        self.commit("main", {}, "initial commit")

    def commit(self, branch, files, message):
        sha = hashlib.sha1(f"{self.settings}{len(self.commits)}".encode()).hexdigest()
        self.commits[sha], self.branches[branch] = files, sha
        self.messages.append(message)
        return sha

    @property
    def files(self):
        return self.commits[self.branches["main"]]


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.repos = f"http://127.0.0.1:{self.server_port}", {}
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def host(self, repo_id, folder, licence):
        """Puts a backbone there."""
        files = {path.name: path.read_bytes() for path in Path(folder).iterdir()}
        self.repos["model", repo_id] = repo = Repo({"name": repo_id})
        repo.commit("main", files | {"README.md": f"---\nlicense: {licence}\n---\n".encode()}, "upload")
        return repo_id

    def client(self):
        """One that sends every request here, whichever endpoint the libraries read when they were imported."""
        port = self.server_port

        class Transport(httpx.HTTPTransport):
            def handle_request(self, request):
                request.url = request.url.copy_with(scheme="http", host="127.0.0.1", port=port)
                return super().handle_request(request)

        return httpx.Client(transport=Transport(), trust_env=False)


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def send(self, content, status=200, **headers):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(content)}).items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)

    def answer(self):
        path, body = urlsplit(self.path).path, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if path == "/api/validate-yaml":
            return self.send({"errors": [], "warnings": []})
        if self.command == "POST" and self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self.send({"error": "Invalid credentials"}, 401)
        if path == "/api/repos/create":
            return self.create(json.loads(body))
        match = API.fullmatch(path) or FILE.fullmatch(path)
        if not (repo := match and self.server.repos.get((match["kind"] or "model", match["repo"]))):
            return self.send({}, 404, X_Error_Code="RepoNotFound")
        action, revision = match.groupdict().get("action", "resolve"), unquote(match["revision"] or "main")
        if action == "branch":
            return self.send(repo.branches.setdefault(revision, repo.branches["main"]))
        if (sha := repo.branches.get(revision, revision)) not in repo.commits:
            return self.send({}, 404, X_Error_Code="RevisionNotFound")
        files, name = repo.commits[sha], unquote(match["path"] or "").strip("/")
        if action == "resolve" and name in files:
            return self.send(files[name], ETag=f'"{hashlib.sha1(files[name]).hexdigest()}"', X_Repo_Commit=sha)
        if action == "tree" and (found := [each for each in files if each.startswith(name)]):
            oids = {each: hashlib.sha1(files[each]).hexdigest() for each in found}
            return self.send([{"type": "file", "path": n, "size": len(files[n]), "oid": oids[n]} for n in found])
        if action == "tree" and not name:
            return self.send([])
        if action in ("resolve", "tree"):
            return self.send({}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=sha)
        if action == "preupload":
            modes = {"uploadMode": "regular", "shouldIgnore": False}
            return self.send({"files": [{"path": each["path"], **modes} for each in json.loads(body)["files"]]})
        if action == "commit":
            return self.commit(match, repo, revision, dict(files), body)
        is_private = repo.settings.get("private") or repo.settings.get("visibility") == "private"
        siblings = [{"rfilename": each} for each in files]
        return self.send({"id": match["repo"], "sha": sha, "private": is_private, "siblings": siblings})

    do_GET = do_HEAD = do_POST = answer

    def create(self, settings):
        kind, repo_id = settings.get("type", "model"), f"{settings['organization'] or OWNER}/{settings['name']}"
        self.server.repos.setdefault((kind, repo_id), Repo(settings))
        self.send({"url": repo_url(kind, repo_id)})

    def commit(self, match, repo, branch, files, body):
        header, *operations = map(json.loads, body.splitlines())
        for operation in operations:
            if operation["key"] == "file":
                files[operation["value"]["path"]] = base64.b64decode(operation["value"]["content"])
            else:
                del files[operation["value"]["path"]]
        sha = repo.commit(branch, files, header["value"]["summary"])
        self.send({"commitUrl": f"{repo_url(match['kind'], match['repo'])}/commit/{sha}", "commitOid": sha})


def repo_url(kind, repo_id):
    return f"{constants.ENDPOINT}/{'spaces/' * (kind == 'space')}{repo_id}"
