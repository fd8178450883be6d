"""A stand-in for S3 on loopback, which serves a folder, counts what it sends, and can fail."""

import contextlib
import itertools
import re
import socket
import threading
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit
from xml.sax.saxutils import escape

import yaml

BUCKET = "bucket"
_profiles = itertools.count()  # the client keeps each profile for the life of the process


class S3(ThreadingHTTPServer):
    """`fault(method, key, byte_range)` gives None, a status, "cut" (midway), "drop" (no answer) or "hang"."""

    def __init__(self, root):
        with socket.create_server(("127.0.0.1", 0)) as probe:  # only a port that was named outlasts `refuse`
            address = probe.getsockname()
        super().__init__(address, _Handler)
        self.root, self.connections = root, []
        self.ended = threading.Event()
        self.reset()
        threading.Thread(target=self._accept, daemon=True).start()

    def reset(self):
        self.fault, self.sent = lambda *request: None, []  # the key and the bytes of each answer

    @property
    def bytes_sent(self):
        return sum(size for _, size in self.sent)

    def connect(self, patch, folder, retries=False):
        """Returns the address of the root. `retries` leaves the clients their own, which sleep for seconds."""
        options = {
            "base_path": BUCKET,
            "region_name": "us-east-1",
            "endpoint_url": f"http://127.0.0.1:{self.server_port}",
        }
        keys = {"access_key": "dummy", "secret_key": "dummy"}
        profile = {
            "storage_provider": {"type": "s3", "options": options},
            "credentials_provider": {"type": "S3Credentials", "options": keys},
        }
        if not retries:
            options["retries"], profile["retry"] = {"total_max_attempts": 1}, {"attempts": 1, "delay": 0}
        name = f"s3-{next(_profiles)}"
        (folder / f"{name}.yaml").write_text(yaml.safe_dump({"profiles": {name: profile}}))
        patch.setenv("MSC_CONFIG", str(folder / f"{name}.yaml"))
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("no_proxy", "127.0.0.1")
        for variable in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
            patch.setenv(variable, str(folder / "none"))
        return f"msc://{name}"

    def refuse(self):
        """Until `server_activate`. Unlike closing, this also holds for the copies in forked processes."""
        for each in (self.socket, *self.connections):
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def end(self):
        self.ended.set()
        self.refuse()
        self.socket.close()

    def handle_error(self, request, client_address):
        pass  # a client that was killed

    def _accept(self):
        while not self.ended.is_set():
            try:
                connection, address = self.get_request()
            except OSError:
                self.ended.wait(0.01)
            else:
                self.connections.append(connection)
                self.process_request(connection, address)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        url = urlsplit(self.path)
        query = {name: values[0] for name, values in parse_qs(url.query).items()}
        self.key = query.get("prefix") or unquote(url.path).removeprefix(f"/{BUCKET}").lstrip("/")
        self.fault = self.server.fault("LIST" if query else self.command, self.key, self.headers["Range"])
        if isinstance(self.fault, int):
            self._fail(self.fault)
        elif query:
            self._answer(200, self._listing(query.get("delimiter")))
        elif (path := self.server.root / self.key).is_file():
            self._object(path)
        else:
            self._fail(404)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass

    def _object(self, path):
        status = path.stat()
        size = status.st_size
        headers = {"ETag": f'"{status.st_mtime_ns}"', "Last-Modified": formatdate(status.st_mtime, usegmt=True)}
        asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        start, end = (int(asked[1]), min(int(asked[2]) + 1, size)) if asked else (0, size)
        if asked and start >= size:
            return self._fail(416)
        if asked:
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{size}"
        with path.open("rb") as file:
            file.seek(start)
            self._answer(206 if asked else 200, file.read(end - start), headers)

    def _listing(self, delimiter):
        root, entries = self.server.root, {}
        for path in sorted(root.rglob("*")):
            if path.is_file() and (key := str(path.relative_to(root))).startswith(self.key):
                folder, is_deeper, _ = key.removeprefix(self.key).partition("/")
                if delimiter and is_deeper:
                    entries[f"<CommonPrefixes><Prefix>{escape(self.key + folder)}/</Prefix></CommonPrefixes>"] = None
                else:
                    facts = f"<Size>{path.stat().st_size}</Size><LastModified>2020-01-01T00:00:00Z</LastModified>"
                    entries[f'<Contents><Key>{escape(key)}</Key>{facts}<ETag>"0"</ETag></Contents>'] = None
        return f"<ListBucketResult><IsTruncated>false</IsTruncated>{''.join(entries)}</ListBucketResult>".encode()

    def _fail(self, status):
        self._answer(status, f"<Error><Code>{status}</Code></Error>".encode())

    def _answer(self, status, body, headers=None):
        if self.fault == "hang":
            self.server.ended.wait()
        self.close_connection = self.fault in ("cut", "drop", "hang")
        if self.close_connection and (self.fault != "cut" or self.command == "HEAD"):
            return
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        body = b"" if self.command == "HEAD" else body[: len(body) // 2] if self.fault == "cut" else body
        self.server.sent.append((self.key, len(body)))
        self.end_headers()
        self.wfile.write(body)
