"""One short file for each family: wiring over shared layers, and the names of its weights."""

from polyrail.models.decoder import Decoder, Encoder
from polyrail.models.families.baichuan import Baichuan
from polyrail.models.families.bart import Bart, MBart
from polyrail.models.families.bert import Bert, Roberta
from polyrail.models.families.bloom import Bloom
from polyrail.models.families.chatglm import ChatGlm
from polyrail.models.families.deepseek import DeepseekV2, DeepseekV3, Glm4Moe, Glm4MoeLite
from polyrail.models.families.ernie import Ernie, ErnieMoe
from polyrail.models.families.gemma import Gemma, Gemma2
from polyrail.models.families.gemma3 import Gemma3, Gemma3WithoutVision
from polyrail.models.families.gemma4 import Gemma4
from polyrail.models.families.glm import Glm, Glm4
from polyrail.models.families.gpt2 import Gpt2
from polyrail.models.families.gpt_oss import GptOss
from polyrail.models.families.gptj import CodeGen, GptJ
from polyrail.models.families.granite import GraniteMoeHybrid, MiniCpm
from polyrail.models.families.internlm import InternLm2, InternLm3
from polyrail.models.families.lfm2 import Lfm2
from polyrail.models.families.llama import Llama
from polyrail.models.families.mamba2 import Mamba2
from polyrail.models.families.ministral3 import Ministral3
from polyrail.models.families.mistral import Mistral, Mixtral
from polyrail.models.families.nemotron_h import NemotronH
from polyrail.models.families.opt import Opt
from polyrail.models.families.phi3 import Phi3
from polyrail.models.families.qwen import Qwen
from polyrail.models.families.qwen2 import Qwen2
from polyrail.models.families.qwen2_moe import Qwen2Moe
from polyrail.models.families.qwen3 import Qwen3, Qwen3Moe
from polyrail.models.families.qwen3_5 import Qwen3Next, Qwen35, Qwen35Moe
from polyrail.models.families.smollm3 import SmolLm3
from polyrail.models.families.t5 import T5
from polyrail.models.families.unified_transformer import UnifiedTransformer, Unimo

FAMILIES: dict[str, type[Decoder]] = {
    "baichuan": Baichuan,
    "bart": Bart,
    "bloom": Bloom,
    "chatglm": ChatGlm,
    "codegen": CodeGen,
    "deepseek_v2": DeepseekV2,
    "deepseek_v3": DeepseekV3,
    "ernie4_5": Ernie,
    "ernie4_5_moe": ErnieMoe,
    "gemma": Gemma,
    "gemma2": Gemma2,
    "gemma3": Gemma3WithoutVision,
    "gemma3_text": Gemma3,
    "gemma4_text": Gemma4,
    "glm": Glm,
    "glm4": Glm4,
    "glm4_moe": Glm4Moe,
    "glm4_moe_lite": Glm4MoeLite,
    "gpt2": Gpt2,
    "gpt_oss": GptOss,
    "gptj": GptJ,
    "granitemoehybrid": GraniteMoeHybrid,
    "internlm2": InternLm2,
    "internlm3": InternLm3,
    "lfm2": Lfm2,
    "llama": Llama,
    "mamba2": Mamba2,
    "mbart": MBart,
    "minicpm": MiniCpm,
    "ministral3": Ministral3,
    "mistral": Mistral,
    "mixtral": Mixtral,
    "nemotron_h": NemotronH,
    "opt": Opt,
    "phi3": Phi3,
    "qwen": Qwen,
    "qwen2": Qwen2,
    "qwen2_moe": Qwen2Moe,
    "qwen3": Qwen3,
    "qwen3_5_moe_text": Qwen35Moe,
    "qwen3_5_text": Qwen35,
    "qwen3_moe": Qwen3Moe,
    "qwen3_next": Qwen3Next,
    "smollm3": SmolLm3,
    "t5": T5,
    "unified_transformer": UnifiedTransformer,
    "unimo": Unimo,
}

ENCODERS: dict[str, type[Encoder]] = {"bert": Bert, "roberta": Roberta, "xlm-roberta": Roberta}
"""These embed or rerank, and so cannot be trained or calibrated."""
