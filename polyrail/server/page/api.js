// Talks to the server. Paths are relative, so that the page also works behind a proxy's prefix.

export class ApiError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

async function request(path, key, options = {}) {
  const headers = { "Content-Type": "application/json" };
  if (key) headers.Authorization = `Bearer ${key}`;
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new ApiError(
    body?.error?.message ?? `The server answered ${response.status}.`,
    response.status,
  );
}

export async function chatModel(key) {
  const response = await request("v1/models", key);
  const models = (await response.json()).data;
  return models.find((model) => model.tasks.includes("generate")) ?? models[0];
}

/** Yields the chunks of a chat completion. The last one has the usage. */
export async function* streamChat(fields, key, signal) {
  const body = JSON.stringify({ ...fields, stream: true, stream_options: { include_usage: true } });
  const response = await request("v1/chat/completions", key, { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let piece = await reader.read(); !piece.done; piece = await reader.read()) {
    const events = (unfinished + piece.value).split("\n\n");
    unfinished = events.pop();
    for (const event of events) {
      const data = event.slice("data: ".length);
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new ApiError(chunk.error.message);
      yield chunk;
    }
  }
  throw new ApiError("The connection closed before the answer was complete.");
}
