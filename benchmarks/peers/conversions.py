"""Each peer's copy of a model, written by that peer's own converter."""

import os
import platform
import sys
import sysconfig
from pathlib import Path

from peers.home import NO_TELEMETRY, Home, checkpoint

GGUF_KINDS = {16: "F16", 8: "Q8_0", 4: "Q4_0"}
OPENVINO_FORMATS = {
    16: ("fp16",),
    8: ("int8",),
    # Its usual group of 128 does not divide a width of 960. Every layer gets 4 bits, as ours do.
    4: ("int4", "--group-size", "64", "--ratio", "1.0", "--sym"),
}
ONNX_OPTIONS = (
    "accuracy_level=4",  # Activations are quantised to int8, which is its fastest arithmetic.
    "prune_lm_head=true",  # Otherwise it computes logits for every token of a prompt.
    "hf_token=false",
)


def converted(home: Home, engine: str, model: str, bits: int) -> Path:
    """Returns the model in the engine's own format, which is written on first use."""
    match engine:
        case "ctranslate2":
            return _ctranslate2(home, model)
        case "llamacpp":
            # On x86, llama.cpp's bfloat16 is its faster 16-bit type, even on AVX2.
            bfloat16 = (bits, platform.machine()) == (16, "x86_64")
            return gguf_file(home, model, "BF16" if bfloat16 else GGUF_KINDS[bits])
        case "llamacpp_q4_k_m":
            return gguf_file(home, model, "Q4_K_M")
        case "onnxruntime":
            return _onnx(home, model, bits)
        case "openvino":
            return _openvino(home, model, bits)
        case "openvino_gguf":
            return gguf_file(home, model, GGUF_KINDS[bits])
    return checkpoint(model)


def gguf_file(home: Home, model: str, kind: str) -> Path:
    def convert(draft: Path) -> None:
        script = home.llama_source / "vendor/llama.cpp/convert_hf_to_gguf.py"
        run_converter(
            home, draft, script, checkpoint(model), "--outtype", "f16", "--outfile", draft
        )

    def quantize(draft: Path) -> None:
        python, variables = home.launcher("llamacpp")
        command = ("-m", "peers.engines.llamacpp", gguf_file(home, model, "F16"), draft, kind)
        home.run(f"Writing {draft.name}", python, *command, variables=variables)

    return home.kept(_path(home, model, f"{kind}.gguf"), convert if kind == "F16" else quantize)


def _ctranslate2(home: Home, model: str) -> Path:
    def convert(draft: Path) -> None:
        script = home.python.with_name("ct2-transformers-converter")
        options = ("--quantization", "int8", "--output_dir", draft)
        run_converter(home, draft, script, "--model", checkpoint(model), *options)

    return home.kept(_path(home, model, "ctranslate2"), convert)


def _onnx(home: Home, model: str, bits: int) -> Path:
    def convert(draft: Path) -> None:
        builder = ("-m", "onnxruntime_genai.models.builder")
        folders = ("-i", checkpoint(model), "-o", draft, "-c", draft.with_name("cache"))
        options = ("-p", f"int{bits}", "-e", "cpu", "--extra_options", *ONNX_OPTIONS)
        run_converter(home, draft, *builder, *folders, *options)

    return home.kept(_path(home, model, f"onnx-{bits}"), convert)


def _openvino(home: Home, model: str, bits: int) -> Path:
    def convert(draft: Path) -> None:
        exporter = (home.python.with_name("optimum-cli"), "export", "openvino")
        options = ("--task", "text-generation-with-past", "--weight-format")
        source = ("--model", checkpoint(model))
        run_converter(home, draft, *exporter, *source, *options, *OPENVINO_FORMATS[bits], draft)

    return home.kept(_path(home, model, f"openvino-{bits}"), convert)


def _path(home: Home, model: str, form: str) -> Path:
    return home.folder / "models" / f"{Path(model).name}-{form}"


def run_converter(home: Home, draft: Path, *command: str | Path) -> None:
    # A converter borrows this environment's torch, which saves gigabytes. The peers' own packages
    # come first, since their versions differ from ours.
    own = sysconfig.get_path("purelib", "venv", {"base": str(home.python.parents[1])})
    borrowed = [folder for folder in sys.path if Path(folder).name == "site-packages"]
    variables = {**os.environ, **NO_TELEMETRY, "PYTHONPATH": os.pathsep.join([own, *borrowed])}
    home.run(f"Writing {draft.name}", home.python, *command, variables=variables)
