import http.server
import threading

import pytest

from jaxformer.config import DataConfig
from jaxformer.data import prepare


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXFORMER_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def write(tmp_path):
    """Writes text or bytes to a file, and returns its path as a config holds it."""

    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return str(path)

    return write


@pytest.fixture
def training_split():
    """Prepares all of `train`, with nothing held out, and returns the corpus."""

    def make(task, train, length=256, **settings):
        config = DataConfig(train=train, valid=train, **settings)
        return prepare(task, config, length, splits=["train"])

    return make


@pytest.fixture
def server(monkeypatch):
    """A loopback server of `server.files`, which records `server.asked`.

    Any other path gets the status `server.refusal`.
    """

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            httpd.asked.append(self.path)
            body = httpd.files.get(self.path)
            self.send_response(httpd.refusal if body is None else 200)
            self.send_header("Content-Length", str(len(body or b"")))
            self.end_headers()
            self.wfile.write(body or b"")

        def log_message(self, *arguments):
            pass

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    httpd = http.server.HTTPServer(("127.0.0.1", 0), Handler)
    httpd.files, httpd.asked, httpd.address = {}, [], f"http://127.0.0.1:{httpd.server_port}"
    httpd.refusal = 404
    threading.Thread(target=httpd.serve_forever, args=[0.01], daemon=True).start()
    yield httpd
    httpd.shutdown()
    httpd.server_close()
