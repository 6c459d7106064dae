"""The fields that other servers know. Each is translated or refused, and never ignored."""

from collections.abc import Mapping
from typing import Any

from polyrail.server.errors import ApiError

LEAVE_OUT = "Leave it out."
SYNONYMS = {
    "guided_json": "json_schema",
    "guided_regex": "regex",
    "guided_choice": "choices",
    "guided_grammar": "grammar",
    "structured_outputs.json": "json_schema",
    "structured_outputs.regex": "regex",
    "structured_outputs.choice": "choices",
    "structured_outputs.grammar": "grammar",
    "n_predict": "max_tokens",
    "n_cmpl": "n",
    "repeat_penalty": "repetition_penalty",
    "thinking_token_budget": "reasoning_budget",
    "thinking_budget_tokens": "reasoning_budget",
}
"""vLLM's and llama.cpp's names for fields of ours."""
UNSET_BY_MINUS_ONE = ("n_predict", "thinking_budget_tokens")

REFUSED: dict[str, tuple[tuple[object, ...], str]] = {
    # OpenAI
    "suffix": ((), LEAVE_OUT),
    "audio": ((), LEAVE_OUT),
    "modalities": ((["text"],), LEAVE_OUT),
    "functions": ((), "Use tools."),
    "function_call": ((), "Use tool_choice."),
    "web_search_options": ((), LEAVE_OUT),
    "moderation": ((), LEAVE_OUT),
    "verbosity": (("medium",), "Say in the prompt how long an answer should be."),
    "background": ((), LEAVE_OUT),
    "conversation": ((), "Use previous_response_id."),
    "context_management": ((), "Use truncate."),
    # Anthropic
    "container": ((), LEAVE_OUT),
    "mcp_servers": ((), "Run the tools in the client."),
    # vLLM
    "use_beam_search": ((), "Use num_beams."),
    "prompt_logprobs": ((), "Use echo and logprobs, on /v1/completions."),
    "echo": ((), "Use /v1/completions."),
    "chat_template": ((), "Start the server with --chat-template."),
    "truncate_prompt_tokens": ((-1,), "Give -1, or use truncate."),
    "truncation_side": (("left",), "Use truncate."),
    "add_special_tokens": ((), "The chat template adds them."),
    "skip_special_tokens": ((True,), "Ask for logprobs, which lists every token."),
    "return_token_ids": ((), LEAVE_OUT),
    "return_tokens_as_token_ids": ((), LEAVE_OUT),
    "logprob_token_ids": ((), LEAVE_OUT),
    "prompt_embeds": ((), LEAVE_OUT),
    "logits_processors": ((), LEAVE_OUT),
    "repetition_detection": ((), LEAVE_OUT),
    "mm_processor_kwargs": ((), LEAVE_OUT),
    "kv_transfer_params": ((), LEAVE_OUT),
    "vllm_xargs": ((), LEAVE_OUT),
    "cache_salt": ((), "Start the server with --no-prefix-caching to keep clients apart."),
    "guided_whitespace_pattern": ((), LEAVE_OUT),
    "structured_outputs.whitespace_pattern": ((), LEAVE_OUT),
    "structured_outputs.structural_tag": ((), "Use strict tools."),
    "structured_outputs.disable_additional_properties": ((), "Use a strict response_format."),
    # llama.cpp
    "n_probs": ((), "Use logprobs."),
    "typical_p": ((1,), LEAVE_OUT),
    "tfs_z": ((1,), LEAVE_OUT),
    "top_a": ((), LEAVE_OUT),
    "top_n_sigma": ((-1,), LEAVE_OUT),
    "mirostat": ((), LEAVE_OUT),
    "dry_multiplier": ((), LEAVE_OUT),
    "xtc_probability": ((), LEAVE_OUT),
    "dynatemp_range": ((), LEAVE_OUT),
    "repeat_last_n": ((-1,), "Give -1: a penalty considers the whole context."),
    "samplers": ((), "The order is temperature, top_k, top_p, min_p."),
    "n_indent": ((), LEAVE_OUT),
    "t_max_predict_ms": ((-1,), "Use max_tokens."),
    "grammar_lazy": ((), "Use strict tools."),
    "reasoning_format": (("auto", "deepseek"), "Start the server with --reasoning false."),
    "lora": ((), "Give the name of an adapter as model."),
}
"""Each with the values that ask for nothing, besides null and an empty one, and with advice."""
MEANINGFUL_WHEN_EMPTY = ("skip_special_tokens", "web_search_options", "typical_p", "repeat_last_n")


def with_our_names(given: Mapping[str, Any], own_fields: Mapping[str, object]) -> dict[str, Any]:
    """Return a body whose foreign fields have our names. A route's `own_fields` are left alone."""
    body = {name: value for name, value in given.items() if value is not None}
    if (nested := body.pop("structured_outputs", None)) is not None:
        if not isinstance(nested, dict):
            raise ApiError(400, "structured_outputs must be an object.", "structured_outputs")
        if nested.get("json_object"):
            nested = {"json": {"type": "object"}} | nested
        body |= {f"structured_outputs.{key}": one for key, one in nested.items() if one is not None}
    for name in REFUSED.keys() & body.keys() - own_fields.keys():
        neutral, advice = REFUSED[name]
        if body[name] not in neutral and (body[name] or name in MEANINGFUL_WHEN_EMPTY):
            raise ApiError(400, f"{name} is not supported. {advice}", name)
    if body.get("grammar") == "":  # llama.cpp's clients send it for a blank field.
        del body["grammar"]
    if body.get("truncate_prompt_tokens"):
        body.setdefault("truncate", "left")
    for name in sorted(SYNONYMS.keys() & body.keys()):
        if name in UNSET_BY_MINUS_ONE and body[name] == -1:
            continue
        if body.setdefault(ours := SYNONYMS[name], body[name]) != body[name]:
            raise ApiError(400, f"{name} and {ours} mean the same, and differ. Give one.", name)
    return body
