import hashlib
import io
import json
import os
import sys
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import standin

from gemmrepro.pipeline.toolkits import runtimes
from gemmrepro.pipeline.toolkits.config import Config
from gemmrepro.pipeline.toolkits.lock import Package, ToolkitLock
from gemmrepro.pipeline.toolkits.project import OVERRIDES, Project

# Takes main.cu for a shell script, and notes how it was called.
NVCC = """#!/bin/sh
PATH=/usr/bin:/bin
grep -e error: -e 'No space' main.cu && exit 1
echo "$@" > arguments
cp main.cu worker && chmod +x worker
"""


# A locked Python is this one, with the locked packages first on its path. A worker's `-sE` would hide those.
PYTHON = f"""#!/bin/sh
[ "$1" = -sE ] && shift
PYTHONPATH="${{0%/bin/python}}/lib/python3.11/site-packages" exec {sys.executable} "$@"
"""


class Channels(ThreadingHTTPServer):
    """conda-forge and PyPI, on loopback."""

    has_pep_700 = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files, self.listings, self.requests, self.repodata = {}, {}, [], {}
        self.cut_after, self.resumes, self.login, self.logins = None, True, None, []

    def python(self, packages=None):
        """`packages` are files that it comes with."""
        site = {f"lib/python3.11/site-packages/{name}": text for name, text in (packages or {"README": ""}).items()}
        return self.conda("interpreter", {"bin/python": PYTHON} | site)

    def conda(self, name, files, version="1"):
        index = {"name": name, "version": version, "build": "0", "build_number": 0, "subdir": "linux-64"}
        paths = [{"_path": path, "path_type": "hardlink"} for path in files]
        info = {"info/index.json": index, "info/paths.json": {"paths": paths, "paths_version": 1}}
        with tarfile.open(fileobj=(data := io.BytesIO()), mode="w:bz2") as archive:
            for path, text in (files | {path: json.dumps(value) for path, value in info.items()}).items():
                member = tarfile.TarInfo(path)
                contents = text if isinstance(text, bytes) else text.encode()
                member.size, member.mode = len(contents), 0o755
                archive.addfile(member, io.BytesIO(contents))
        package = self._add(name, version, "conda-forge/linux-64", f"{name}-{version}-0.tar.bz2", data.getvalue())
        self.repodata[package.file] = index | {"size": package.size, "sha256": package.sha256, "depends": []}
        self.files["/conda-forge/linux-64/repodata.json"] = json.dumps({"packages": self.repodata}).encode()
        return package

    def wheel(self, name, version, files, platform="manylinux1_x86_64", needs=(), python=None, tag="py3-none"):
        info = f"{name.replace('-', '_')}-{version}.dist-info"
        metadata = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
        metadata += [f"Requires-Dist: {requirement}" for requirement in needs]
        files = files | {f"{info}/METADATA": "\n".join(metadata), f"{info}/WHEEL": "Wheel-Version: 1.0"}
        with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
            for path, text in files.items():
                member = zipfile.ZipInfo(path)
                member.external_attr = (0o755 if text.startswith("#!") else 0o644) << 16
                archive.writestr(member, text)
        file = f"{name.replace('-', '_')}-{version}-{tag}-{platform}.whl"
        package = self._add(name, version, "pypi", file, data.getvalue())
        entry = {"filename": file, "url": f"../../pypi/{file}", "requires-python": python}
        if self.has_pep_700:
            entry |= {"size": package.size, "upload-time": "2024-01-01T00:00Z"}
        self.listings.setdefault(name, []).append(entry | {"hashes": {"sha256": package.sha256}})
        self.files[f"/simple/{name}/"] = json.dumps({"files": self.listings[name]}).encode()
        return package

    def _add(self, name, version, channel, file, data):
        self.files[f"/{channel}/{file}"] = data
        sha256 = hashlib.sha256(data).hexdigest()
        return Package(name=name, version=version, channel=channel, file=file, size=len(data), sha256=sha256)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        start = int(self.headers.get("Range", "bytes=0-")[6:-1]) if self.server.resumes else 0
        self.server.requests.append((self.path, start))
        self.server.logins.append(self.headers.get("Authorization"))
        if self.server.login not in (None, self.server.logins[-1]):
            return self.send_error(403)
        if self.path not in self.server.files:
            return self.send_error(404)
        body = self.server.files[self.path][start:]
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(len(body)))
        if self.path.startswith("/simple/"):
            self.send_header("Content-Type", "application/vnd.pypi.simple.v1+json")
        self.end_headers()
        self.wfile.write(body[: self.server.cut_after])

    def log_message(self, *_):
        pass


@pytest.fixture
def channels(tmp_path, monkeypatch):
    """Also gives the test an empty cache, and hides any GPU."""
    with Channels() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        url = f"http://127.0.0.1:{server.server_port}"
        variables = {"CONDA_CHANNEL_ALIAS": url, "PIP_INDEX_URL": f"{url}/simple", "no_proxy": "127.0.0.1"}
        variables |= {"GEMMREPRO_CACHE": str(tmp_path / "cache"), OVERRIDES: "{}"} | standin.NO_GPU
        variables["DOCKER_HOST"] = f"unix://{tmp_path}/no-engine"
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
        monkeypatch.setenv("PIP_NO_CACHE_DIR", "1")
        for name in ("PIP_FIND_LINKS", "PIP_EXTRA_INDEX_URL"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setattr("gemmrepro.pipeline.toolkits.download.PAUSE_S", 0)
        runtimes.missing.cache_clear()
        yield server
        server.shutdown()
        runtimes.missing.cache_clear()


@pytest.fixture
def project(tmp_path, channels, monkeypatch):
    """A project with the toolkit `tiny`, as a plain folder."""
    compiler = channels.conda("cuda-nvcc", {"bin/nvcc": NVCC, "share/doc/unused": "text"})
    sparse = channels.wheel("nvidia-cusparse-cu12", "12.0", {"nvidia/cusparse/lib/libcusparse.so.12": "sparse"})
    for release in ("3.8.0.0", "4.2.0.0"):
        header = {"cutlass_library/source/include/cutlass/cutlass.h": release}
        cutlass = channels.wheel("nvidia-cutlass", release, header, "any")
    root = tmp_path / "a project"
    ToolkitLock(cuda="12.4", packages=[compiler, sparse], cutlass=cutlass).save(root / "containers/tiny.lock.yaml")
    monkeypatch.chdir(root)
    return Project(root, Config(toolkits=["tiny"], runtime="none"))


@pytest.fixture
def gpu(tmp_path, channels, monkeypatch):
    def plug_in(**properties):
        for name, value in standin.gpu(tmp_path, **properties).items():
            monkeypatch.setenv(name, value)

    return plug_in
