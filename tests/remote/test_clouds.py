"""S3 against SeaweedFS, and credentials against stand-ins."""

import itertools
import json

import pytest
from servers import Reply, Server


@pytest.fixture
def sums(server, write_model, environment):
    environment(AWS_ENDPOINT_URL=server.url)
    return write_model(server.root / "bucket")


URL = "s3://bucket/model.safetensors"


def signers(server):
    """The key and the region of each request, or None where it was unsigned."""
    headers = (request.headers["Authorization"] for request in server.requests)
    return {text and tuple(text.split("=")[1].split("/")[0:3:2]) for text in headers}


def test_seaweed_serves_a_file_an_index_and_a_prefix(
    seaweed, write_model, fetch, environment, tmp_path
):
    sums = write_model(tmp_path / "model", shards=2)
    seaweed.upload(tmp_path / "model", "models/a b+c")
    environment(**seaweed.s3_environment())
    for name in ["", "/", "/model.safetensors.index.json"]:
        assert fetch(f"s3://models/a b+c{name}", *sums) == sums
    assert fetch.error("s3://models/absent").endswith("(FileNotFound)")
    seaweed.put("models/empty.npy", b"")
    assert "416" not in fetch.error("s3://models/empty.npy")


def test_seaweed_checks_signatures(seaweed, write_model, fetch, environment, tmp_path):
    sums = write_model(tmp_path / "model")
    for bucket in ["public", "private"]:
        seaweed.upload(tmp_path / "model", f"{bucket}/model")
    environment(AWS_ENDPOINT_URL=seaweed.url)
    assert fetch("s3://public/model/", *sums) == sums
    message = fetch.error("s3://private/model/")
    assert "403" in message and "AWS_ACCESS_KEY_ID" in message
    keys = {"access_key_id": seaweed.key, "secret_access_key": seaweed.secret}
    assert fetch("s3://private/model/", *sums, **keys) == sums
    message = fetch.error("s3://private/model/", **keys | {"secret_access_key": "not-the-secret"})
    assert "SignatureDoesNotMatch" in message and "not-the-secret" not in message


def test_options_override_variables_which_override_profiles(
    server, sums, fetch, environment, tmp_path
):
    def signer(**options):
        server.reset()
        fetch(URL, **options)
        (found,) = signers(server)
        return found

    assert signer() is None
    (aws := tmp_path / "home/.aws").mkdir(parents=True)
    section = "[{0}]\naws_access_key_id = {0}\naws_secret_access_key = s\n"
    (aws / "credentials").write_text(section.format("default") + section.format("work"))
    (aws / "config").write_text("[profile work]\nregion = eu-west-1\n")
    assert signer() == ("default", "us-east-1")
    environment(AWS_PROFILE="work")
    assert signer() == ("work", "eu-west-1")
    environment(AWS_ACCESS_KEY_ID="variable", AWS_SECRET_ACCESS_KEY="s", AWS_SESSION_TOKEN="t")
    environment(AWS_DEFAULT_REGION="eu-north-1")
    assert signer() == ("variable", "eu-north-1")
    assert signer(access_key_id="option", secret_access_key="s", region="x") == ("option", "x")
    assert "x-amz-security-token" not in server.requests[0].headers
    assert signer(skip_signature=True) is None
    assert "no AWS profile" in fetch.error(URL, profile="absent")


def test_the_region_is_found(server, sums, fetch, environment):
    def redirect(request, reply):
        if "/eu-west-3/" not in request.headers["Authorization"]:
            return Reply(301, {"x-amz-bucket-region": "eu-west-3"})

    server.fault = redirect
    environment(**server.s3_environment())
    assert fetch("s3://bucket", *sums) == sums


def test_a_bucket_that_may_not_be_listed_is_probed(server, sums, fetch):
    server.fault = lambda request, _: Reply(403) if "list-type" in request.query else None
    assert fetch("s3://bucket", *sums) == sums


def test_keys_for_one_prefix_are_enough(server, sums, write_model, fetch):
    def restrict(request, reply):
        asked = request.query.get("prefix", request.path.removeprefix("/bucket/"))
        return None if asked.startswith("v1.5/") and reply.status != 404 else Reply(403)

    sums, server.fault = write_model(server.root / "bucket/v1.5", shards=2), restrict
    assert fetch("s3://bucket/v1.5", *sums) == sums
    server.reset()
    assert "403" in fetch.error(URL) and len(server.requests) == 1


def test_s3_has_the_same_retries_and_checks(server, sums, fetch):
    count = itertools.count()

    def fail_some(request, reply):
        reply.cut_after = 300_000
        return Reply(503) if next(count) in (0, 2) else None

    server.fault = fail_some
    assert fetch(URL, *sums) == sums
    server.fault = lambda *_: (server.root / "bucket/model.safetensors").touch()
    assert fetch.error(URL, *sums, cache="off").endswith("(Conflict)")
    server.fault, server.serves_ranges = lambda *_: None, False
    assert fetch(URL, *sums) == sums


def test_a_session_token_is_neither_repeated_nor_redirected(server, sums, fetch, environment):
    environment(**server.s3_environment(), AWS_SESSION_TOKEN="my-session")
    with Server(server.root) as other:
        server.fault = lambda request, _: Reply(307, {"Location": other.url + request.path})
        fetch(URL)
    assert "my-session" in str(server.requests[0].headers)
    assert "my-session" not in str(other.requests[0].headers) and signers(other) == {None}
    server.fault = lambda request, _: Reply(400, body=b"my-session has expired")
    assert "*** has expired" in fetch.error(URL)


@pytest.mark.parametrize("scheme", ["s3", "gs", "az"])
def test_the_metadata_service_is_asked_only_on_request(server, sums, fetch, environment, scheme):
    answer = {"AccessKeyId": "role", "SecretAccessKey": "s", "Token": "t"}
    answer |= {"Expiration": "2100-01-01T00:00:00Z", "access_token": "role"}
    answer |= {"expires_in": 3600, "expires_on": "4102444800"}

    def serve(request, reply):
        is_text = request.path.endswith(("api/token", "security-credentials/"))
        return Reply(200, body=b"name" if is_text else json.dumps(answer).encode())

    with Server(server.root) as metadata:
        metadata.fault, address = serve, metadata.url.removeprefix("http://")
        environment(AWS_METADATA_ENDPOINT=metadata.url, AZURE_MSI_ENDPOINT=metadata.url)
        environment(GCE_METADATA_HOST=address, GCE_METADATA_IP=address, GOOGLE_BASE_URL=server.url)
        environment(AZURE_STORAGE_ENDPOINT=server.url, AZURE_STORAGE_ACCOUNT="account")
        url = f"{scheme}://bucket/model.safetensors"
        assert fetch(url, *sums, skip_signature=False) == sums
        assert not metadata.requests and signers(server) == {None}

        server.fault = lambda request, _: None if request.headers["Authorization"] else Reply(403)
        assert "TENSORFILE_INSTANCE_CREDENTIALS" in fetch.error(url)
        assert not metadata.requests

        environment(TENSORFILE_INSTANCE_CREDENTIALS=1)
        assert fetch(url, *sums) == sums
        assert "role" in server.requests[-1].headers["Authorization"]

        metadata.fault = lambda *_: Reply(404)
        assert "cannot get credentials" in fetch.error(url)


def test_an_azure_signature_may_be_the_query(server, sums, fetch, environment):
    environment(AZURE_STORAGE_CONNECTION_STRING=f"AccountName=me;BlobEndpoint={server.url}")
    server.fault = lambda request, _: Reply(403, body=str(request.query).encode())
    message = fetch.error("az://bucket/model.safetensors?sv=1&sig=my-signature")
    assert server.requests[0].query["sig"] == "my-signature" and "my-signature" not in message


def test_bad_settings_are_errors(fetch):
    assert "must be a URL" in fetch.error(URL, endpoint="127.0.0.1:9")
    assert "must be a region" in fetch.error(URL, region="a b")
    assert "one line" in fetch.error(URL, access_key_id="a\n", secret_access_key="b")
    assert "plain HTTP" in fetch.error(URL, allow_http=False)
