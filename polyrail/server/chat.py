"""`/v1/chat/completions`."""

from polyrail import Delta
from polyrail.server.answer import Answer, Json
from polyrail.server.bodies import ChatBody, Messages, WithTools
from polyrail.server.errors import ApiError
from polyrail.server.logprobs import chat_logprobs
from polyrail.server.replies import Reply, ReplyParser
from polyrail.server.service import Service
from polyrail.text.chat import Chat


def as_chat(service: Service, body: WithTools, messages: Messages) -> Chat:
    reasoning = service.options.reasoning
    return Chat(
        [message.plain() for message in messages],
        tools=body.tools,
        tool_choice=body.tool_choice,
        parallel_tool_calls=body.parallel_tool_calls is not False,
        template_kwargs=body.chat_template_kwargs,
        tool_format=service.options.tool_format,
        reasoning=service.tokenizer.thinks if reasoning is None else reasoning,
    )


class ChatCompletion(Answer):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, service: Service, body: ChatBody) -> None:
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        params = body.params(
            max_tokens=body.max_completion_tokens or body.max_tokens,
            logprobs=(body.top_logprobs or 0) if body.logprobs else None,
        )
        self._chat = as_chat(service, body, body.messages)
        super().__init__(body, service.model, service.prepare([self._chat], params))
        self._tokenizer, self._logprobs = service.tokenizer, body.logprobs
        self._parsers: dict[int, ReplyParser] = {}

    def choice(self, index: int, prompt_index: int, delta: Delta) -> Json:
        self.completion_tokens += len(delta.token_ids)
        message: Json = {}
        if (parser := self._parsers.get(index)) is None:
            prompt = self.requests[prompt_index].prompt_token_ids
            parser = self._parsers[index] = ReplyParser(self._tokenizer, self._chat, prompt)
            message = {"role": "assistant", "content": ""}
        message |= self._parts(parser.push(delta.text, final=delta.finish_reason is not None))
        return {
            "delta" if self.streamed else "message": message,
            "logprobs": chat_logprobs(self._tokenizer, delta) if self._logprobs else None,
            "finish_reason": delta.finish_reason and parser.finish_reason(delta.finish_reason),
        }

    def _parts(self, reply: Reply) -> Json:
        parts: Json = {}
        if reply.content or reply.tool_calls:
            parts["content"] = reply.content or None
        if reply.reasoning:
            parts["reasoning_content"] = reply.reasoning
        if reply.tool_calls:
            parts["tool_calls"] = [
                call.as_openai() | ({"index": call.index} if self.streamed else {})
                for call in reply.tool_calls
            ]
        return parts
