"""Servers for the tests and benchmarks of remote files. All listen on 127.0.0.1 alone.

Run as a program, it serves a folder and prints its URL. `GET /_stats` then gives the counts.
"""

import argparse
import contextlib
import hashlib
import json
import os
import re
import secrets
import shutil
import socket
import subprocess
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from email.message import Message
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Self
from urllib.parse import parse_qsl, quote, unquote, urlsplit
from xml.sax.saxutils import escape

HOST = "127.0.0.1"
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", Path(__file__).resolve().parents[2] / "target"))

# Variables that could give a client real credentials, or send it to another machine.
OUTSIDE = re.compile(
    r"(AWS|AZURE|GOOGLE|GCE|HF|HUGGING_?FACE|TENSORFILE)_.*|.*_PROXY", re.IGNORECASE
)


@dataclass
class Request:
    method: str
    path: str
    query: dict[str, str]
    headers: Message
    port: int
    """The client's, which tells connections apart."""
    time: float = field(default_factory=time.monotonic)
    sent: int = 0
    """The bytes of the reply's body that have been sent."""

    @property
    def start(self) -> int:
        """The first byte that it asks for."""
        return int(self.headers.get("Range", "bytes=0-")[6:].split("-")[0] or 0)


@dataclass
class Reply:
    status: int
    headers: dict[str, str] = field(default_factory=dict)
    body: bytes | tuple[Path, int, int] = b""
    """Bytes, or a file with an offset and a length."""
    cut_after: int | None = None
    """Closes the connection after this many bytes of the body."""
    stalls: bool = False
    """Goes silent instead of closing: before the headers, unless `cut_after` is set."""
    has_length: bool = True


class Server(ThreadingHTTPServer):
    """Serves a folder over HTTP with ranges, and as unsigned S3 whose buckets are its sub-folders.

    Each request waits `delay` seconds, and each connection carries `rate` bytes a second. `fault`
    sees every request with its reply, and may change that or return another.
    """

    request_queue_size = 512

    def __init__(
        self, root: Path, delay: float = 0, rate: float | None = None, port: int = 0
    ) -> None:
        super().__init__((HOST, port), Handler)
        self.root, self.delay, self.rate = Path(root), delay, rate
        self.url = f"http://{HOST}:{self.server_port}"
        self.fault: Callable[[Request, Reply], Reply | None] = lambda request, reply: None
        self.serves_ranges = True
        self.requests: list[Request] = []
        self.closing = threading.Event()

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.closing.set()
        self.shutdown()
        self.server_close()

    @property
    def sent(self) -> int:
        return sum(request.sent for request in self.requests)

    def reset(self) -> None:
        self.requests = []

    def s3_environment(self) -> dict[str, str]:
        keys = {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy"}
        return keys | {"AWS_ENDPOINT_URL": self.url, "AWS_REGION": "us-east-1"}

    def answer(self, request: Request) -> Reply:
        path = self.root / request.path.lstrip("/")
        if ".." in path.parts:
            return Reply(400)
        if "list-type" in request.query:
            return s3_listing(path, request.query)
        return self.file(request, path)

    def file(self, request: Request, path: Path) -> Reply:
        if not path.is_file():
            return Reply(404, body=b"<Error><Code>NoSuchKey</Code></Error>")
        status = path.stat()
        size, etag = status.st_size, f'"{status.st_mtime_ns:x}-{status.st_size:x}"'
        headers = {"ETag": etag, "Last-Modified": formatdate(status.st_mtime, usegmt=True)}
        if request.headers.get("If-Match", etag) != etag:
            return Reply(412)
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("Range", ""))
        if not (wanted and self.serves_ranges):
            return Reply(200, headers, (path, 0, size))
        start, end = int(wanted[1]), min(int(wanted[2] or size) + 1, size)
        if start >= size:
            return Reply(416, {"Content-Range": f"bytes */{size}"})
        headers["Content-Range"] = f"bytes {start}-{end - 1}/{size}"
        return Reply(206, headers, (path, start, end - start))


def s3_listing(bucket: Path, query: dict[str, str]) -> Reply:
    prefix, delimiter = query.get("prefix", ""), query.get("delimiter")
    files = {path.relative_to(bucket).as_posix(): path for path in sorted(bucket.rglob("*"))}
    parts = {}
    for key, path in files.items():
        if not (key.startswith(prefix) and path.is_file()):
            continue
        if delimiter and delimiter in (rest := key.removeprefix(prefix)):
            folder = escape(prefix + rest.split(delimiter)[0] + delimiter)
            parts[1, folder] = f"<CommonPrefixes><Prefix>{folder}</Prefix></CommonPrefixes>"
        else:
            fields = f"<Key>{escape(key)}</Key><Size>{path.stat().st_size}</Size>"
            date = "<LastModified>2020-01-01T00:00:00.000Z</LastModified>"
            parts[0, key] = f"<Contents>{fields}{date}</Contents>"
    text = "<IsTruncated>false</IsTruncated>" + "".join(part for _, part in sorted(parts.items()))
    return Reply(200, body=f"<ListBucketResult>{text}</ListBucketResult>".encode())


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Server

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):
            super().handle()

    def do_GET(self) -> None:
        server, url = self.server, urlsplit(self.path)
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        query = dict(parse_qsl(url.query, keep_blank_values=True))
        port = self.client_address[1]
        request = Request(self.command, unquote(url.path), query, self.headers, port)
        if server.closing.is_set():
            self.close_connection = True
        elif request.path == "/_stats":
            counts = {"requests": len(server.requests), "bytes": server.sent}
            self.send(request, Reply(200, body=json.dumps(counts).encode()))
        else:
            server.requests.append(request)
            time.sleep(server.delay)
            reply = server.answer(request)
            self.send(request, server.fault(request, reply) or reply)

    do_HEAD = do_POST = do_PUT = do_GET

    def send(self, request: Request, reply: Reply) -> None:
        length = len(reply.body) if isinstance(reply.body, bytes) else reply.body[2]
        if not reply.stalls or reply.cut_after is not None:
            self.send_response(reply.status)
            framing = {"Content-Length": length} if reply.has_length else {"Connection": "close"}
            for name, value in (framing | reply.headers).items():
                self.send_header(name, str(value))
            self.end_headers()
            if request.method != "HEAD":
                limit = length if reply.cut_after is None else min(length, reply.cut_after)
                self.send_body(request, reply.body, limit)
        if reply.stalls:
            self.server.closing.wait()
        self.close_connection |= reply.stalls or reply.cut_after is not None

    def send_body(self, request: Request, body: bytes | tuple[Path, int, int], length: int) -> None:
        if isinstance(body, bytes):
            request.sent = length
            self.wfile.write(body[:length])
            return
        rate, began = self.server.rate, time.monotonic()
        step = max(1, min(1 << 20, int(rate / 50))) if rate else 1 << 20
        with body[0].open("rb") as file:
            for done in range(0, length, step):
                count = min(step, length - done)
                if rate:
                    time.sleep(max(0, began + (done + count) / rate - time.monotonic()))
                # Counted first, so that a client which has its bytes never sees too low a count.
                request.sent += count
                self.connection.sendfile(file, body[1] + done, count)

    def log_message(self, *_: object, **__: object) -> None:
        pass


class Hub(Server):
    """Speaks the Hugging Face Hub's protocol. Large files redirect to signed URLs on `cdn`.

    If `token` is set, every request to the Hub needs it. The folder `root` holds the blobs.
    """

    LARGE = 10_000
    PAGE = 3

    def __init__(self, root: Path, delay: float = 0, rate: float | None = None) -> None:
        super().__init__(root, delay, rate)
        self.root.mkdir(parents=True, exist_ok=True)
        self.cdn = Cdn(root, delay, rate)
        self.token: str | None = None
        self.has_tree_api = True
        self.revisions: dict[tuple[str, str], str] = {}
        self.commits: dict[str, dict[str, str]] = {}

    def __enter__(self) -> Self:
        self.cdn.__enter__()
        return super().__enter__()

    def __exit__(self, *_: object) -> None:
        self.cdn.__exit__()
        super().__exit__()

    def push(self, repo: str, folder: Path, revision: str = "main") -> str:
        """Makes a folder's files a new commit of `OWNER/NAME` or `datasets/OWNER/NAME`."""
        commit, files = secrets.token_hex(20), {}
        for path in filter(Path.is_file, sorted(folder.rglob("*"))):
            data = path.read_bytes()
            is_large = len(data) >= self.LARGE
            git = b"blob %d\0" % len(data)
            digest = (hashlib.sha256(data) if is_large else hashlib.sha1(git + data)).hexdigest()
            if not (self.root / digest).exists():
                (self.root / digest).write_bytes(data)
            files[path.relative_to(folder).as_posix()] = digest
        self.commits[commit] = files
        self.revisions[repo, revision] = self.revisions[repo, commit] = commit
        return commit

    def answer(self, request: Request) -> Reply:
        if self.token and request.headers.get("Authorization") != f"Bearer {self.token}":
            return hub_error(401, "RepoNotFound", "Invalid username or password.")
        routes = r"/(?:api/(?:resolve-cache/)?(?:models/)?)?((?:datasets/)?[^/]+/[^/]+)"
        route = re.fullmatch(routes + r"/(resolve|tree|blob)/(.*)", request.path)
        if not route or (route[2] == "tree" and not self.has_tree_api):
            return Reply(404)
        repo, action, rest = route.groups()
        known = {name: commit for (of, name), commit in self.revisions.items() if of == repo}
        revision = next((name for name in known if f"{rest}/".startswith(f"{name}/")), None)
        if revision is None:
            what = "Revision" if known else "Repo"
            return hub_error(404, f"{what}NotFound", f"{what} not found")
        commit, path = known[revision], rest[len(revision) + 1 :]
        if action == "tree":
            return self.tree(request, self.commits[commit], path)
        if (digest := self.commits[commit].get(path)) is None:
            reply = hub_error(404, "EntryNotFound", "Entry not found")
        elif action == "blob":
            reply = self.file(request, self.root / digest)
            reply.headers["ETag"] = f'"{digest}"'
        elif (size := (self.root / digest).stat().st_size) >= self.LARGE:
            linked = {"X-Linked-Etag": f'"{digest}"', "X-Linked-Size": str(size)}
            reply = Reply(302, linked | {"Location": self.cdn.sign(digest)}, b"Found.")
        else:
            target = f"/api/resolve-cache/{repo}/blob/{commit}/{quote(path)}"
            reply = Reply(307, {"X-Linked-Etag": f'"{digest}"', "Location": target}, b"Moved.")
            if request.method == "HEAD" and path.endswith(".json"):
                reply = Reply(200, {"ETag": f'"{digest}"'}, (self.root / digest, 0, size))
        reply.headers["X-Repo-Commit"] = commit
        return reply

    def tree(self, request: Request, files: dict[str, str], folder: str) -> Reply:
        prefix, entries = f"{folder}/".lstrip("/"), {}
        for path, digest in files.items():
            if path.startswith(prefix):
                name, is_folder, _ = path.removeprefix(prefix).partition("/")
                size = 0 if is_folder else (self.root / digest).stat().st_size
                kind = "directory" if is_folder else "file"
                entries[name] = {"type": kind, "oid": digest, "size": size, "path": prefix + name}
        if not entries:
            return hub_error(404, "EntryNotFound", "Entry not found")
        start = int(request.query.get("cursor", 0))
        end, headers = start + self.PAGE, {"Content-Type": "application/json"}
        if end < len(entries):
            headers["Link"] = f'<{self.url}{quote(request.path)}?cursor={end}>; rel="next"'
        return Reply(200, headers, json.dumps(list(entries.values())[start:end]).encode())


def hub_error(status: int, code: str, message: str) -> Reply:
    return Reply(status, {"X-Error-Code": code, "X-Error-Message": message}, message.encode())


class Cdn(Server):
    """Serves GETs whose signatures are in `signatures`. Clear that to make them expire."""

    def __init__(self, root: Path, delay: float, rate: float | None) -> None:
        super().__init__(root, delay, rate)
        self.signatures: set[str] = set()

    def sign(self, name: str) -> str:
        self.signatures.add(signature := f"signed-{secrets.token_hex(8)}")
        return f"{self.url}/{name}?Signature={signature}"

    def answer(self, request: Request) -> Reply:
        signature = request.query.get("Signature")
        if request.method != "GET" or signature not in self.signatures:
            return Reply(403, body=f"the signature {signature} has expired".encode())
        return super().answer(request)


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in sockets]


@contextlib.contextmanager
def running(command: list[object], log: Path, probe: Callable[[], object]) -> Iterator[None]:
    """Runs a server, from when `probe` stops raising `OSError`."""
    environment = {name: value for name, value in os.environ.items() if not OUTSIDE.fullmatch(name)}
    with log.open("wb") as out:
        process = subprocess.Popen(list(map(str, command)), stdout=out, stderr=out, env=environment)
    try:
        deadline = time.monotonic() + 90
        while True:
            try:
                probe()
                break
            except OSError as error:
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(log.read_text()[-3000:]) from error
                time.sleep(0.05)
        yield
    finally:
        process.kill()
        process.wait()


def find_nginx() -> str | None:
    return shutil.which("nginx") or shutil.which("/usr/sbin/nginx")


@dataclass
class Nginx:
    root: Path
    url: str
    tls_url: str
    certificate: Path
    log: Path
    """A line for each request: its connection, status, bytes and URI."""


@contextlib.contextmanager
def nginx(root: Path, scratch: Path, rate: int = 0) -> Iterator[Nginx]:
    """Serves `root` over HTTP and HTTPS, at `rate` bytes a second for each request if that is set."""
    (port, tls_port), key, certificate = free_ports(2), scratch / "key", scratch / "certificate"
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    extensions = f"-addext subjectAltName=IP:{HOST} -addext basicConstraints=CA:false"
    command = [*f"{make} {extensions}".split(), "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)
    kinds = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
    (scratch / "nginx.conf").write_text(f"""
        daemon off; master_process off; pid {scratch}/pid; error_log stderr; events {{}}
        http {{
            log_format brief '$connection $status $body_bytes_sent $uri';
            access_log {scratch}/access.log brief;
            {" ".join(f"{kind}_temp_path {scratch};" for kind in kinds)}
            server {{
                listen {HOST}:{port}; listen {HOST}:{tls_port} ssl;
                ssl_certificate {certificate}; ssl_certificate_key {key};
                root {root}; sendfile on; limit_rate {rate};
            }}
        }}""")
    command = [find_nginx(), "-e", "stderr", "-p", scratch, "-c", scratch / "nginx.conf"]
    with running(command, scratch / "out", lambda: socket.create_connection((HOST, port)).close()):
        urls = f"http://{HOST}:{port}", f"https://{HOST}:{tls_port}"
        yield Nginx(root, *urls, certificate, scratch / "access.log")


def find_seaweed() -> str | None:
    return shutil.which(TARGET / "seaweedfs/bin/weed") or shutil.which("weed")


@dataclass
class Seaweed:
    """S3 that checks signatures. Anyone may read the bucket `public`."""

    url: str
    filer: str
    key: str = "dummy-key"
    secret: str = "dummy-secret"

    def put(self, path: str, data: bytes) -> None:
        """Stores an object at `BUCKET/KEY`."""
        request = urllib.request.Request(f"{self.filer}/buckets/{quote(path)}", data, method="PUT")
        request.add_header("Content-Type", "application/octet-stream")
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).close()

    def upload(self, folder: Path, prefix: str) -> None:
        for path in filter(Path.is_file, folder.rglob("*")):
            self.put(f"{prefix}/{path.relative_to(folder).as_posix()}", path.read_bytes())

    def s3_environment(self) -> dict[str, str]:
        keys = {"AWS_ACCESS_KEY_ID": self.key, "AWS_SECRET_ACCESS_KEY": self.secret}
        return keys | {"AWS_ENDPOINT_URL": self.url}


@contextlib.contextmanager
def seaweed(scratch: Path) -> Iterator[Seaweed]:
    services = ["master", "volume", "filer", "s3"]
    names = [f"{service}.port{kind}" for service in services for kind in ["", ".grpc"]]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    server = Seaweed(f"http://{HOST}:{ports['s3.port']}", f"http://{HOST}:{ports['filer.port']}")
    keys = [{"accessKey": server.key, "secretKey": server.secret}]
    identities = [
        {"name": "tests", "credentials": keys, "actions": ["Admin", "Read", "Write", "List"]},
        {"name": "anonymous", "actions": ["Read:public", "List:public"]},
    ]
    (scratch / "s3.json").write_text(json.dumps({"identities": identities}))
    flags = ports | {
        "dir": scratch,
        "ip": HOST,
        "master.telemetry": "false",
        "master.volumeSizeLimitMB": 256,
        "volume.max": 100,
        "volume.minFreeSpace": 0,
        "filer.localSocket": scratch / "filer",
        "s3": "true",
        "s3.config": scratch / "s3.json",
        "s3.localSocket": scratch / "s3",
        "s3.port.iceberg": 0,
    }

    def probe() -> None:
        socket.create_connection((HOST, ports["s3.port"])).close()
        # After its first write a new server warms up for 20 s, in which a large one can fail.
        for bucket in ["public", "private"]:
            server.put(f"{bucket}/ready", bytes(1 << 16))

    command = [find_seaweed(), "server", *(f"-{name}={value}" for name, value in flags.items())]
    try:
        with running(command, scratch / "out", probe):
            yield server
    finally:
        # No flag moves these.
        for service in services:
            port = ports[f"{service}.port.grpc"]
            Path(f"/tmp/seaweedfs-{service}-grpc-{port}.sock").unlink(missing_ok=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path)
    parser.add_argument("--delay", type=float, default=0, help="seconds added to each request")
    parser.add_argument("--rate", type=float, help="bytes a second for each connection")
    with Server(**vars(parser.parse_args())) as served:
        print(served.url, flush=True)
        served.closing.wait()
