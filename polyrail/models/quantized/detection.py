"""Detects a checkpoint's quantisation format from its config files."""

from pathlib import Path

from polyrail.errors import OptionError
from polyrail.models.config import Config
from polyrail.models.files import MODELOPT_CONFIG, QUANTIZATION_CONFIGS, list_folder, read_json
from polyrail.models.quantized.awq import Awq
from polyrail.models.quantized.compressed_tensors import CompressedTensors
from polyrail.models.quantized.format import Format, supported
from polyrail.models.quantized.fp8 import Fp8, ModelOpt
from polyrail.models.quantized.gptq import Gptq
from polyrail.models.quantized.mxfp4 import Mxfp4

FORMATS: dict[str, type[Format]] = {
    one.name: one for one in (Awq, Gptq, CompressedTensors, Fp8, ModelOpt, Mxfp4)
}


def detect(folder: Path, config: Config, expected: str = "auto") -> Format | None:
    """None if the weights are not quantised. `expected` is the option `model_format`."""
    settings = _settings(folder, config)
    method = supported(settings, "quant_method", FORMATS) if settings.values else None
    if expected not in ("auto", method):
        found = f"names {method}" if method else "names no quantisation"
        advice = (
            "" if method else " To round its weights at load, set quantization to int4 or int8."
        )
        raise OptionError(
            f"model_format is {expected}, but {settings.source} {found}. Leave it unset.{advice}"
        )
    return FORMATS[method](settings) if method else None


def _settings(folder: Path, config: Config) -> Config:
    """AutoAWQ and AutoGPTQ also write a file of their own, which config.json overrules."""
    older = "compression_config" in config.values and "quantization_config" not in config.values
    section = config.section("compression_config" if older else "quantization_config")
    if not section.values:  # A multimodal model may describe only its language model as quantised.
        section = config.section("text_config").section("quantization_config")
    names = list_folder(folder)
    if MODELOPT_CONFIG in names and section.values.get("quant_method", "modelopt") == "modelopt":
        stored = Config(read_json(folder / MODELOPT_CONFIG), str(folder / MODELOPT_CONFIG))
        settings = stored.section("quantization")
        return (settings if settings.values else stored).changed(quant_method="modelopt")
    path = next((folder / name for name in QUANTIZATION_CONFIGS if name in names), None)
    if path is None:
        return section if section.values else Config({}, config.source)
    own = Config(read_json(path)).values
    implied = {"quant_method": "awq" if "w_bit" in own else "gptq"}
    source = f"{section.source} or {path.name}" if section.values else str(path)
    return Config(implied | own | section.values, source)
