"""One answer, then the same answer as a stream."""

from polyrail import Engine, SamplingParams

question = [{"role": "user", "content": "Why is the sky blue?"}]
params = SamplingParams(max_tokens=64)

with Engine("HuggingFaceTB/SmolLM2-135M-Instruct") as engine:
    print(engine.chat(question, params)[0].outputs[0].text, end="\n\n")
    for delta in engine.stream(question, params):
        print(delta.text, end="", flush=True)
    print()
