"""The documented routes, fields and metrics. tests/server checks what the fields do."""

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.released.support import STORED, assert_has_keys
from tests.server.servers import HELLO, KEY, NAME, error_of, events_of, in_a_process

SHARED_FIELDS = """
    model max_tokens temperature top_p n stop seed presence_penalty frequency_penalty logit_bias
    response_format stream stream_options logprobs
    min_tokens top_k min_p stop_token_ids ignore_eos repetition_penalty no_repeat_ngram_size
    json_schema num_beams num_beam_groups diversity_rate length_penalty length_penalty_form
    early_stopping forced_bos_token_id forced_eos_token_id forced_prefix source_language
    target_language truncate
"""
CHAT_FIELDS = """
    messages max_completion_tokens top_logprobs tools tool_choice parallel_tool_calls
    chat_template_kwargs
"""
FIELDS = {
    "/v1/chat/completions": SHARED_FIELDS + CHAT_FIELDS,
    "/v1/completions": SHARED_FIELDS + "prompt echo",
    "/tokenize": "prompt add_special_tokens messages tools chat_template_kwargs",
    "/detokenize": "tokens",
}
METRICS = {
    "gauge": "requests_running requests_waiting kv_cache_blocks kv_cache_free_blocks "
    "kv_cache_usage_ratio",
    "counter": "prompt_tokens prefix_hit_tokens generated_tokens preemptions drafted_tokens "
    "accepted_tokens http_requests",
    "histogram": "time_to_first_token_seconds inter_token_latency_seconds",
}
USAGE = "prompt_tokens completion_tokens total_tokens"


@pytest.fixture(scope="module")
def served():
    with in_a_process(STORED / "base", "--api-key", KEY) as served:
        yield served


def post(served, route, **body):
    response = served.http.post(route, json=body)
    assert response.status_code == 200, response.text
    return response


def test_the_schema_has_every_field(served):
    schema = served.http.get("/openapi.json").json()
    for route, fields in FIELDS.items():
        body = schema["paths"][route]["post"]["requestBody"]["content"]["application/json"]
        name = body["schema"]["$ref"].rpartition("/")[2]
        assert_has_keys(schema["components"]["schemas"][name]["properties"], fields)


def test_chat_completions(served):
    body = {"messages": HELLO, "max_tokens": 2, "logprobs": True, "top_logprobs": 1}
    reply = post(served, "/v1/chat/completions", **body).json()
    assert_has_keys(reply, "id object created model choices usage")
    assert_has_keys(reply["usage"], USAGE)
    [choice] = reply["choices"]
    assert_has_keys(choice, "index message logprobs finish_reason")
    assert_has_keys(choice["message"], "role content")
    assert_has_keys(choice["logprobs"]["content"][0], "token logprob bytes top_logprobs")

    body |= {"stream": True, "stream_options": {"include_usage": True}}
    first, *_, last, done = events_of(post(served, "/v1/chat/completions", **body))
    assert (first["object"], done) == ("chat.completion.chunk", "[DONE]")
    assert_has_keys(first["choices"][0], "index delta finish_reason")
    assert_has_keys(last["usage"], USAGE)


def test_completions(served):
    body = {"prompt": "Hi", "max_tokens": 2, "logprobs": 1, "num_beams": 2}
    reply = post(served, "/v1/completions", **body).json()
    assert_has_keys(reply, "id object created model choices usage")
    [choice] = reply["choices"]
    assert_has_keys(choice, "index text logprobs finish_reason score")
    assert_has_keys(choice["logprobs"], "tokens token_logprobs top_logprobs text_offset")


def test_the_other_routes(served):
    [model] = served.http.get("/v1/models").json()["data"]
    assert (model["id"], model["max_model_len"]) == (NAME, 512)
    assert served.http.get(f"/v1/models/{NAME}").json() == model
    tokenized = post(served, "/tokenize", prompt="Hi").json()
    assert [tokenized[key] for key in ("tokens", "count", "max_model_len")] == [[72, 105], 2, 512]
    assert post(served, "/detokenize", tokens=[72, 105]).json()["prompt"] == "Hi"
    assert served.http.get("/health").status_code == 200
    too_long = served.http.post("/v1/completions", json={"prompt": "a" * 600})
    assert error_of(too_long, 400)["code"] == "context_length_exceeded"


def test_metrics(served):
    post(served, "/tokenize", prompt="Hi")
    text = served.http.get("/metrics").text
    families = {family.name: family for family in text_string_to_metric_families(text)}
    for kind, names in METRICS.items():
        assert {families[f"polyrail_{name}"].type for name in names.split()} == {kind}
    labels = [sample.labels for sample in families["polyrail_http_requests"].samples]
    assert {"route": "/tokenize", "status": "200"} in labels


def test_the_keys_of_a_benchmark_over_http(served, polyrail):
    load = "--num-requests", 2, "--input-len", 2, "--output-len", 4
    [record] = polyrail("bench", "--url", served.url, "--api-key", KEY, *load, "--json").records
    assert_has_keys(record, "model failed requests_per_s output_tokens_per_s")
    for key in ("ttft_ms", "itl_ms", "tpot_ms", "latency_ms"):
        assert_has_keys(record[key], "mean p50 p90 p99")
