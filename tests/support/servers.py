"""Servers on loopback that note what reaches them."""

import contextlib
import hashlib
import http.server
import json
import ssl
import subprocess
import threading

COMMIT = "c" * 40


class Handler(http.server.BaseHTTPRequestHandler):
    """It serves `server.files` as the hub does, and answers any other request with `hello`."""

    def respond(self):
        length = int(self.headers.get("Content-Length") or 0)
        self.server.requests.append((self.command, self.path, self.rfile.read(length)))
        name = self.path.rpartition("/")[2]
        body = self.server.files.get(name, b"hello")
        is_missing = self.path.startswith("/api/") or ("/resolve/" in self.path and name not in self.server.files)
        self.send_response(404 if is_missing else 200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", json.dumps(hashlib.sha256(body).hexdigest()))
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("X-Error-Code", "EntryNotFound" if is_missing else "")
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = respond

    def log_message(self, *_):
        pass


def certificate(folder):
    """The path of a key and a certificate for 127.0.0.1, which is its own authority."""
    path = folder / "server.pem"
    subject = ["-subj", "/CN=127.0.0.1", "-addext", "subjectAltName=IP:127.0.0.1"]
    key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes", "-keyout", folder / "key"]
    subprocess.run(["openssl", "req", "-x509", *key, "-out", path, *subject], check=True, capture_output=True)
    path.write_text(path.read_text() + (folder / "key").read_text())
    return path


@contextlib.contextmanager
def http_server(files=None, certificate=None):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.requests, server.files = [], files or {}
    if certificate:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certificate)
        server.socket = context.wrap_socket(server.socket, server_side=True)
    server.address = f"127.0.0.1:{server.server_port}"
    server.url = f"{'https' if certificate else 'http'}://{server.address}"
    threading.Thread(target=server.serve_forever, daemon=True).start()
    with server:
        yield server
        server.shutdown()
