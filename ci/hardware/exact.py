"""Real shapes beside transformers, on the same random weights: eager, replayed and mixed steps."""

import sys
from tempfile import mkdtemp

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from ci.hardware.shared import DEVICE, IS_TINY, config_of, random_ids
from polyrail import Engine, SamplingParams
from polyrail.devices import open_device

MAX_LAYERS = {"qwen": 24, "llama": 4}
ALLOWED = 3
"""Our mean error against float32, over that of transformers itself in the same 16-bit type."""

device, config = open_device(DEVICE), config_of(sys.argv[1])
config["num_hidden_layers"] = min(config["num_hidden_layers"], MAX_LAYERS[sys.argv[1]])
torch.manual_seed(0)
with device.torch_device:
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config)).eval()
# Only the weights are rounded: RoPE's frequencies must stay in float32.
for weight in model.parameters():
    weight.data = weight.data.to(device.dtypes[0])
model.save_pretrained(folder := mkdtemp())


@torch.inference_mode()
def scores(sequences: list[tuple[list[int], list[int]]], dtype: torch.dtype) -> torch.Tensor:
    """transformers' log-probability of each output token."""
    for weight in model.parameters():
        weight.data = weight.data.to(dtype)
    found = []
    for prompt, output in sequences:
        ids = torch.tensor([prompt + output], device=device.torch_device)
        logits = model(ids[:, :-1], logits_to_keep=len(output)).logits[0].float()
        found.append(logits.log_softmax(-1).gather(1, ids[0, len(prompt) :, None])[:, 0].cpu())
    return torch.cat(found)


lengths = (3, 40, 70) if IS_TINY else (3, 40, 300, 1500, 17, 130)
prompts = [random_ids(length) for length in lengths]
params = SamplingParams(max_tokens=12, ignore_eos=True, logprobs=0, temperature=1, seed=0)
# With 64 tokens a step, the long prompts share their steps with sequences that already decode.
RUNS = {"eager": (False, 2048), "replayed": (True, 2048), "mixed": (True, 64)}
failed = False
for label, (graphs, tokens) in RUNS.items():
    # Other stages share the card now, so nothing is tuned.
    with Engine(
        folder,
        device=DEVICE,
        graphs=graphs,
        max_batch_tokens=tokens,
        max_batch_size=8,
        max_model_len=2048,
        num_blocks=4096 // device.block_size,
        tune_kernels=False,
        warm_up=False,
    ) as engine:
        outputs = [result.outputs[0] for result in engine.generate(prompts, params)]
    ours = torch.tensor([value for output in outputs for value in output.token_logprobs or ()])
    sequences = [(ids, output.token_ids) for ids, output in zip(prompts, outputs, strict=True)]
    exact = scores(sequences, torch.float32)
    error, theirs = (
        float((x - exact).abs().mean()) for x in (ours, scores(sequences, device.dtypes[0]))
    )
    passed = error <= ALLOWED * theirs
    failed |= not passed
    print(
        "ok  " if passed else "FAIL", f"{label}: mean error {error:.2g}, transformers' {theirs:.2g}"
    )
sys.exit(failed)
