"""HTTP, against nginx and against a server that misbehaves."""

import base64
import itertools
import os

import numpy as np
import pytest
from servers import Reply, Server

SIZE = 3 << 20


@pytest.fixture
def sums(server, write_model):
    return write_model(server.root)


@pytest.fixture
def url(server, sums):
    return f"{server.url}/model.safetensors"


def test_nginx_serves_a_file_an_index_and_a_folder(nginx, write_model, fetch):
    sums = write_model(nginx.root / "two shards", shards=2)
    for name in ["", "/", "/model.safetensors.index.json"]:
        assert fetch(f"{nginx.url}/two%20shards{name}", *sums) == sums
    sums = write_model(nginx.root / "one")
    assert fetch(f"{nginx.url}/one/model.safetensors", *sums) == sums
    assert fetch.error(f"{nginx.url}/one/other.safetensors").endswith("(FileNotFound)")


def test_https_needs_a_trusted_certificate(nginx, write_model, fetch, environment):
    sums = write_model(nginx.root / "tls")
    assert "certificate" in fetch.error(f"{nginx.tls_url}/tls/")
    environment(SSL_CERT_FILE=nginx.certificate)
    assert fetch(f"{nginx.tls_url}/tls/", *sums) == sums


def test_short_and_empty_files_take_one_request(server, fetch):
    np.save(server.root / "short.npy", np.arange(5))
    assert fetch(f"{server.url}/short.npy", "data") == {"data": 10}
    assert len(server.requests) == 1
    (server.root / "empty.npy").touch()
    assert "416" not in fetch.error(f"{server.url}/empty.npy")
    assert len(server.requests) == 2


def test_listing_takes_one_request_and_reading_many_connections(server, url, sums, fetch):
    fetch(url)
    assert len(server.requests) == 1 and server.sent <= 256 << 10
    server.reset()
    server.delay = 0.3
    assert fetch(url, "w0") == sums
    assert len({request.port for request in server.requests}) >= 3
    assert server.sent < 1.1 * SIZE


@pytest.mark.parametrize("status", [408, 429, 500, 503])
def test_a_passing_failure_is_retried(server, url, sums, fetch, status):
    count = itertools.count()
    server.fault = lambda *_: Reply(status) if next(count) in (0, 1, 3) else None
    assert fetch(url, "w0") == sums


def test_a_lasting_failure_gives_its_status_and_cause(server, url, fetch):
    server.fault = lambda *_: Reply(503, body=b"the disks are full")
    message = fetch.error(url, retries=2)
    assert "503" in message and "the disks are full" in message and url in message
    assert len(server.requests) == 3


def test_retry_after_is_obeyed_within_reason(server, url, fetch):
    server.fault = lambda *_: Reply(429, {"Retry-After": "1"}) if not server.requests[1:] else None
    fetch(url)
    assert server.requests[1].time - server.requests[0].time >= 1
    server.fault = lambda *_: Reply(429, {"Retry-After": "3600"})
    assert "3600 s" in fetch.error(url)


@pytest.mark.parametrize("has_length", [True, False])
def test_a_broken_body_resumes(server, url, sums, fetch, has_length):
    def cut(request, reply):
        reply.cut_after, reply.has_length = 200_000, has_length

    server.fault = cut
    assert fetch(url, "w0", retries=1) == sums
    assert server.sent < 1.1 * SIZE


def test_a_body_that_never_gets_far_is_given_up(server, url, fetch):
    server.fault = lambda request, reply: setattr(reply, "cut_after", 9 if request.start else None)
    assert "tried 3 times" in fetch.error(url, "w0", retries=2)


@pytest.mark.parametrize("after", [None, 1000])
def test_a_stall_times_out(server, url, fetch, after):
    def stall(request, reply):
        reply.stalls, reply.cut_after = True, after

    server.fault = stall
    assert "timed out" in fetch.error(url, timeout=0.2)


def test_a_slow_transfer_does_not_time_out(server, fetch):
    np.save(server.root / "slow.npy", np.ones(2000))
    server.rate = 8000
    assert fetch(f"{server.url}/slow.npy", "data", timeout=1, retries=0) == {"data": 2000}


@pytest.mark.parametrize("has_length", [True, False])
def test_a_server_that_ignores_ranges_is_downloaded_once(server, url, sums, fetch, has_length):
    server.serves_ranges = False
    server.fault = lambda request, reply: setattr(reply, "has_length", has_length)
    assert fetch(url, "w0", "w0") == sums
    assert len(server.requests) == 1


def test_a_broken_download_starts_again(server, url, sums, fetch):
    server.serves_ranges = False
    cuts = iter([1_000_000, 500_000])
    server.fault = lambda request, reply: setattr(reply, "cut_after", next(cuts, None))
    assert fetch(url, "w0") == sums


def test_a_server_may_stop_serving_ranges(server, url, sums, fetch):
    server.fault = lambda *_: setattr(server, "serves_ranges", False)
    assert fetch(url, "w0") == sums


def test_a_server_may_send_less_than_was_asked(server, url, sums, fetch):
    def cap(request, reply):
        path, start, length = reply.body
        reply.body = path, start, (length := min(length, 100_000))
        reply.headers["Content-Range"] = f"bytes {start}-{start + length - 1}/{path.stat().st_size}"

    server.fault = cap
    assert fetch(url, "w0") == sums


@pytest.mark.parametrize("validator", ["strong", "weak", "date", "length", "removed"])
def test_a_changed_file_is_a_conflict(server, url, sums, fetch, validator):
    def describe(request, reply):
        if validator == "weak":
            assert "If-Match" not in request.headers
            reply.headers["ETag"] = "W/" + reply.headers["ETag"]
        for name in {"date": ["ETag"], "length": ["ETag", "Last-Modified"]}.get(validator, []):
            del reply.headers[name]

    server.fault = describe
    assert fetch(url, "w0") == sums

    path = server.root / "model.safetensors"
    first = server.root / "first"
    first.write_bytes(path.read_bytes())

    def change(request, reply):
        if request.start == 0:
            reply.body = first, *reply.body[1:]
            os.truncate(path, path.stat().st_size + (validator == "length"))
            os.utime(path, (1, 1))
            if validator == "removed":
                path.unlink()
        describe(request, reply)

    server.fault = change
    assert fetch.error(url, "w0").endswith("(Conflict)")


@pytest.mark.parametrize("fault", ["shifted", "missing", "garbled", "long"])
def test_a_wrong_reply_is_refused(server, url, fetch, fault):
    def spoil(request, reply):
        path, start, length = reply.body
        if start == 0:
            return
        if fault == "long":
            reply.body, reply.has_length = bytes(length + 1), False
        elif fault == "missing":
            del reply.headers["Content-Range"]
        else:
            shifted = f"bytes {start - 1}-{start + length - 2}/{path.stat().st_size}"
            reply.headers["Content-Range"] = shifted if fault == "shifted" else "bytes 9-1/x"

    server.fault = spoil
    assert "reply is wrong" in fetch.error(url, "w0")


def test_a_signed_query_reaches_every_shard(server, write_model, fetch):
    sums = write_model(server.root, shards=2)
    server.fault = lambda request, _: None if request.query == {"sig": "a/b"} else Reply(403)
    assert fetch(f"{server.url}/model.safetensors.index.json?sig=a%2Fb", *sums) == sums


def test_errors_repeat_no_secret(server, url, fetch):
    server.fault = lambda request, _: Reply(403, body=f"{request.query} {request.headers}".encode())
    signed = url.replace("//", "//me:hunter22@") + "?X-Amz-Signature=0pen%2Fsesame"
    basic = base64.b64encode(b"me:hunter22").decode()
    messages = fetch.error(signed), fetch.error(signed, token="t0ken-of-mine")
    assert all("403" in message for message in messages)
    sent = [request.headers["Authorization"] for request in server.requests]
    assert sent == [f"Basic {basic}", "Bearer t0ken-of-mine"]
    server.__exit__()
    text = str(
        [messages, fetch.error(signed, retries=0), fetch.error(signed.replace(".1:", ".1:x"))]
    )
    assert not any(secret in text for secret in ["hunter22", basic, "sesame", "t0ken"]), text


def test_a_refusal_says_how_to_give_credentials(server, url, fetch):
    server.fault = lambda *_: Reply(401)
    assert "option token" in fetch.error(url)


def test_a_token_stays_on_its_own_host_and_port(server, url, sums, fetch):
    with Server(server.root) as other:
        hops = {"/a/model.safetensors": "/b", "/b": f"{other.url}/model.safetensors"}
        server.fault = lambda request, _: Reply(302, {"Location": hops[request.path]})
        assert fetch(f"{server.url}/a/model.safetensors", "w0", token="mine") == sums
    assert [request.headers["Authorization"] for request in server.requests] == ["Bearer mine"] * 2
    assert not any("Authorization" in request.headers for request in other.requests)


def test_a_redirect_that_expires_is_followed_again(server, url, sums, fetch):
    def redirect(request, reply):
        hops = sum(not seen.query for seen in server.requests)
        if not request.query:
            return Reply(302, {"Location": f"?hop={hops}"})
        return Reply(403) if request.query == {"hop": "1"} and request.start else None

    server.fault = redirect
    assert fetch(url, "w0") == sums


def test_endless_redirects_end(server, url, fetch):
    server.fault = lambda *_: Reply(302, {"Location": "/again"})
    assert "redirects" in fetch.error(url)


def test_only_a_chosen_proxy_is_used_for_this_machine(server, url, sums, fetch, environment):
    with Server(server.root) as proxy:
        environment(HTTP_PROXY=proxy.url)
        fetch(url)
        assert (len(server.requests), len(proxy.requests)) == (1, 0)
        fetch(url, proxy_url=proxy.url)
        assert (len(server.requests), len(proxy.requests)) == (1, 1)
