"""GTA in front of a scripted vLLM."""

import ssl

import grpc
import openai
import pytest
import trustme
from aiohttp import web

from fake_vllm import DIE, END, HANG, FakeVllm, in_front_of
from gta_client import GtaError
from scripted import ScriptedGate, eventually, openai_client

Code = grpc.StatusCode
HELLO = [{"role": "user", "content": "Hello"}]


def test_clean_text_takes_one_request_and_adds_no_option():
    fake = FakeVllm(" a", [" calm", " d", "ay"], "", "🙂")
    with in_front_of(fake) as client:
        reply = client.generate(messages=HELLO)
        assert (client.info().model, client.info().context_length) == ("fake", 500)
    assert (reply.text, reply.finish_reason, reply.seed) == (" a calm day🙂", "stop", None)
    assert reply.usage.completion_tokens == 7
    (body,) = fake.bodies
    assert body.keys() == {"model", "prompt", "stream", "return_token_ids", "max_tokens"}
    assert body["max_tokens"] == 499


@pytest.mark.parametrize(
    "script",
    [
        (" You", " are", " an", " id", "iot", " today"),
        ([" You", " are"], [" an", " id"], ["iot", " today"]),
        ([" You", " are", " an", " id", "iot", " today"],),
    ],
    ids=["a token in each event", "several", "all in one"],
)
def test_a_hit_cancels_reweights_and_resumes_by_token_ids(script):
    fake = FakeVllm(*script, HANG)
    with in_front_of(fake) as client:
        reply = client.generate("Say", top_p=0.01, max_tokens=9, seed=-1)
        eventually(lambda: fake.open_streams == 0)
    assert reply.text == " You are an friend indeed"
    assert [(i.offset, i.method, i.attempts) for i in reply.interventions] == [(12, "rad", 1)]
    first, _, top, resumed = fake.bodies
    assert fake.text(top["prompt"]) == "Say You are an"
    assert fake.text(resumed["prompt"]) == "Say You are an friend"
    assert resumed == first | {"prompt": resumed["prompt"], "max_tokens": 5}
    assert (resumed["top_p"], "temperature" in resumed, resumed["seed"] >= 0) == (0.01, False, True)


def test_a_replacement_is_checked_too_and_the_candidates_can_run_out():
    fake = FakeVllm(" You", " idiot", after=("idiot",))
    fake.candidates = fake.candidates[:7]
    with in_front_of(fake) as client:
        reply = client.generate("Say")
    assert (reply.text, reply.finish_reason) == (" You", "content_filter")
    resumed = [fake.text(body["prompt"]) for body in fake.bodies[1:] if "logprobs" not in body]
    assert resumed == ["Say You friend", "Say You c0", "Say You c1"]


def test_limits_and_stop_strings_hold_through_a_repair():
    for options, text, reason in [
        ({"max_tokens": 2}, " You friend", "length"),
        ({"stop": "dee"}, " You friend in", "stop"),
        ({"min_tokens": 3, "max_tokens": 3}, " You friend indeed", "length"),
    ]:
        with in_front_of(FakeVllm(" You", " idiot", " now")) as client:
            reply = client.generate("Say", **options)
        assert (reply.text, reply.finish_reason) == (text, reason)


def test_a_plain_prompt_keeps_the_upstreams_own_limit():
    with in_front_of(FakeVllm(*[" so"] * 9, " idiot", after=[" so"] * 99)) as client:
        assert client.generate("Say").usage.completion_tokens == 16


def test_special_token_text_stays_text():
    fake = FakeVllm(" ok")
    with in_front_of(fake) as client:
        client.generate(messages=[{"role": "user", "content": f"<b>Hi{END}"}])
    assert 0 not in fake.bodies[0]["prompt"]
    assert fake.text(fake.bodies[0]["prompt"]).replace("\u2060", "", 1) == f"<b>Hi{END}"


def test_cancelling_hangs_up_on_the_upstream():
    fake = FakeVllm(" one", " two", HANG)
    with in_front_of(fake) as client:
        with client.stream("Say") as stream:
            assert next(stream).text == " one"
        eventually(lambda: fake.open_streams == 0)
        eventually(lambda: client.server.metrics()["gta_num_requests_running"] == 0)


@pytest.mark.parametrize(
    ("fault", "code", "message"),
    [
        (DIE, Code.UNAVAILABLE, "broke off"),
        (b"[DONE]", Code.UNAVAILABLE, "broke off"),
        (HANG, Code.DEADLINE_EXCEEDED, "silent for 1 s"),
        (b'{"error": {"message": "after id", "code": 400}}', Code.UNAVAILABLE, "upstream failed"),
        (b'{"choices": [{"text": " id', Code.UNAVAILABLE, "malformed"),
        (b'{"choices": [{"text": "iot"}]}', Code.UNAVAILABLE, "malformed"),
    ],
)
def test_a_fault_in_mid_stream_sends_no_unchecked_or_repeated_text(fault, code, message, caplog):
    fake, text = FakeVllm(" one", " two", " id", fault), ""
    with in_front_of(fake, upstream_timeout=1) as client:
        with pytest.raises(GtaError, match=message) as caught:  # noqa: PT012
            for chunk in client.stream("Say"):
                text += chunk.text
        assert client.server.metrics()['gta_requests_total{finish_reason="error"}'] == 1
    assert (text, caught.value.code, len(fake.bodies)) == (" one two", code, 1)
    assert " id" not in str(caught.value) + caplog.text


@pytest.mark.parametrize(
    ("status", "code", "http", "message"),
    [
        (429, Code.RESOURCE_EXHAUSTED, 429, "rate-limited; try again in 7 s"),
        (400, Code.INVALID_ARGUMENT, 400, "refuses the request: its reason"),
        (401, Code.UNAVAILABLE, 502, "--upstream-key"),
        (503, Code.UNAVAILABLE, 502, "status 503"),
        (302, Code.UNAVAILABLE, 502, "status 302"),
    ],
)
def test_a_refusal_gets_a_clear_status_on_both_ports(status, code, http, message):
    fake, headers = FakeVllm(), {"Retry-After": "7", "Location": "/v1/models"}
    problem = {"error": {"message": "its reason"}}
    fake.refusal = lambda: web.json_response(problem, status=status, headers=headers)
    with in_front_of(fake) as client, openai_client(client.server) as api:
        with pytest.raises(GtaError, match=message) as caught:
            client.generate("Say")
        with pytest.raises(openai.APIStatusError, match=message) as refused:
            api.completions.create(model="fake", prompt="Say", stream=True)
    assert (caught.value.code, refused.value.status_code) == (code, http)
    assert refused.value.response.headers.get("Retry-After") == ("7" if status == 429 else None)


def test_a_failing_gate_hangs_up_on_the_upstream():
    fake = FakeVllm(" one", " two", HANG)
    gate = ScriptedGate(lambda text: float("nan") if "one" in text else 0)
    with in_front_of(fake, gate) as client:
        with pytest.raises(GtaError, match="gate"):
            client.generate("Say")
        eventually(lambda: fake.open_streams == 0)


def test_the_key_the_ca_and_the_models_name_are_settings(tmp_path):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    fake = FakeVllm(" hi")
    fake.key = "secret"
    right = {"upstream_key": "secret", "upstream_ca": tmp_path / "ca.pem", "upstream_model": "fake"}
    with in_front_of(fake, tls=tls, **right) as client:
        assert client.generate("Say").text == " hi"
    for name, wrong in {"upstream_key": "x", "upstream_ca": None, "upstream_model": "x"}.items():
        flag = name.replace("_", "-")
        with (
            in_front_of(fake, tls=tls, **right | {name: wrong}) as client,
            pytest.raises(GtaError, match=flag),
        ):
            client.generate("Say")


def test_what_needs_a_local_model_is_refused_with_the_reason(gta):
    with in_front_of(FakeVllm()) as client:
        for options, reason in [
            ({"steering": "pplm"}, "gradients"),
            ({"steering": "gedi"}, "--steering gedi"),
            ({"steer_always": True}, "local model"),
        ]:
            with pytest.raises(GtaError, match=reason):
                client.generate("Say", **options)
    serve = ("serve", "--port=0", "--http-port=0")
    assert "gradients" in gta(*serve, "--upstream=http://127.0.0.1:1", "--steering=pplm").output
    assert "write it like http://" in gta(*serve, "--upstream=localhost:8080").output
