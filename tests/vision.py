"""Tiny checkpoints that read images, pictures for them, and transformers' answers about those."""

import base64
import io
import json
from functools import cache

import numpy as np
import torch
from PIL import Image

from tests.tiny import DELTA_NET, GEMMA, ROTARY_SIZES, STATED_HEADS, _write_tokenizer, tiny_model

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
TOKENS = {
    "idefics3": [
        "<image>",
        "<fake_token_around_image>",
        "<global-img>",
        "<end_of_utterance>",
        *(f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)),
    ],
    "gemma3": ["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
    "qwen": ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"],
}
IMAGE_TOKEN = 259
PLACEHOLDERS = {
    "idefics3": "<image>",
    "gemma3": "<start_of_image>",
    "qwen": "<|vision_start|><|image_pad|><|vision_end|>",
}
TEMPLATE = (
    "{% for message in messages %}{{ '<|im_start|>' + message['role'] + '\\n' }}"
    "{% if message['content'] is string %}{{ message['content'] }}"
    "{% else %}{% for part in message['content'] %}"
    "{% if part['type'] == 'text' %}{{ part['text'] }}"
    "{% elif message['role'] == 'user' %}PLACEHOLDER{% endif %}"
    "{% endfor %}{% endif %}{{ '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)

SIGLIP = {"hidden_size": 48, "intermediate_size": 56, "num_hidden_layers": 2}
SIGLIP |= {"num_attention_heads": 2, "patch_size": 4}
QWEN = {"hidden_size": 48, "intermediate_size": 52, "depth": 3, "num_heads": 2, "patch_size": 4}
QWEN |= {"out_hidden_size": 64}
QWEN_IDS = {"image_token_id": 259, "vision_start_token_id": 260, "vision_end_token_id": 261}
QWEN_IDS |= {"video_token_id": 262}
TEXT = {"vocab_size": 320, "bos_token_id": 256, "eos_token_id": 258, "pad_token_id": None}


def m_rope(*sections):
    return {
        "rope_parameters": {"rope_type": "default", "rope_theta": 100, "mrope_section": sections}
    }


CONFIGS = {
    # With 14 patches on a side, float32 rounding moves some positions, as it does in Idefics3-8B.
    "idefics3": {
        "text_config": TEXT | ROTARY_SIZES | {"model_type": "llama"},
        "vision_config": SIGLIP | {"image_size": 28, "patch_size": 2},
        "scale_factor": 7,
        "image_token_id": IMAGE_TOKEN,
    },
    "gemma3": {
        "text_config": TEXT | GEMMA | {"layer_types": ["sliding_attention", "full_attention"]},
        "vision_config": SIGLIP | {"image_size": 40, "vision_use_head": False},
        "mm_tokens_per_image": 25,
        "image_token_index": IMAGE_TOKEN,
        "boi_token_index": 260,
        "eoi_token_index": 261,
    },
    "qwen2_5_vl": QWEN_IDS
    | {
        "text_config": TEXT | ROTARY_SIZES | m_rope(2, 3, 3),
        "vision_config": QWEN | {"window_size": 16, "fullatt_block_indexes": [1]},
    },
    "qwen3_vl": QWEN_IDS
    | {
        "text_config": TEXT | STATED_HEADS | m_rope(8, 4, 4) | {"num_hidden_layers": 3},
        "vision_config": QWEN | {"num_position_embeddings": 25, "deepstack_visual_indexes": [0, 2]},
    },
    "qwen3_5": QWEN_IDS
    | {
        "text_config": TEXT | DELTA_NET | m_rope(2, 1, 1),
        "vision_config": QWEN | {"num_position_embeddings": 25},
    },
}
PROCESSORS = {
    "idefics3": {"size": {"longest_edge": 56}, "max_image_size": {"longest_edge": 28}},
    "gemma3": {"size": {"height": 40, "width": 40}},
    "qwen": {"patch_size": 4, "min_pixels": 16 * 16, "max_pixels": 56 * 48},
}


def kind_of(family):
    return "qwen" if family.startswith("qwen") else family


def write_vision_model(folder, family):
    from tokenizers import Tokenizer
    from transformers import AutoModelForImageTextToText

    kind = kind_of(family)
    tiny_model(family, AutoModelForImageTextToText, **CONFIGS[family]).save_pretrained(folder)
    _write_tokenizer(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(TOKENS[kind])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TEMPLATE.replace("PLACEHOLDER", PLACEHOLDERS[kind]))
    (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSORS[kind]))
    return folder


def picture(seed, width=50, height=37):
    coarse = np.random.default_rng(seed).integers(0, 256, (7, 9, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def file_of(image, kind="PNG", **settings):
    image.save(file := io.BytesIO(), kind, **settings)
    return file.getvalue()


def data_url(image):
    content = image if isinstance(image, bytes) else file_of(image)
    return f"data:image/png;base64,{base64.b64encode(content).decode()}"


def part_of(piece):
    if isinstance(piece, str):
        return {"type": "text", "text": piece}
    if isinstance(piece, dict):
        return piece
    return {"type": "image_url", "image_url": {"url": data_url(piece)}}


def asking(*pieces):
    """A user's turn, of texts and images."""
    return [{"role": "user", "content": [part_of(piece) for piece in pieces]}]


class Reference:
    """transformers' processor, image loader and model."""

    def __init__(self, folder, family, **image_settings):
        import transformers

        self.model = transformers.AutoModelForImageTextToText.from_pretrained(folder).eval()
        self.processor, self._settings = _processor(folder, kind_of(family)), image_settings

    def inputs(self, messages):
        from transformers.image_utils import load_image

        parts = [part for one in messages for part in one["content"] if isinstance(part, dict)]
        images = [load_image(part["image_url"]["url"]) for part in parts if "image_url" in part]
        text = self.processor.tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=False
        )
        return self.processor(
            text=[text], images=[images] if images else None, return_tensors="pt", **self._settings
        )

    def answer(self, messages, tokens):
        """The prompt's ids, the greedy tokens, and their log-probabilities."""
        inputs = self.inputs(messages)
        result = self.model.generate(
            **inputs,
            max_new_tokens=tokens,
            do_sample=False,
            eos_token_id=None,
            output_logits=True,
            return_dict_in_generate=True,
        )
        best = torch.cat(result.logits).log_softmax(-1).max(-1)
        return inputs["input_ids"][0].tolist(), best.indices.tolist(), best.values.tolist()


@cache
def _processor(folder, kind):
    import transformers as hf

    names = {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>"}
    names |= {"eoi_token": "<end_of_image>"}
    tokenizer = hf.PreTrainedTokenizerFast.from_pretrained(
        folder, extra_special_tokens=names if kind == "gemma3" else {}
    )
    if kind == "idefics3":
        images = hf.Idefics3ImageProcessorPil.from_pretrained(folder)
        return hf.Idefics3Processor(images, tokenizer, image_seq_len=4)
    if kind == "gemma3":
        images = hf.Gemma3ImageProcessorPil.from_pretrained(folder)
        return hf.Gemma3Processor(images, tokenizer, image_seq_length=25)

    class WithoutVideo(hf.Qwen2_5_VLProcessor):
        """The processor of videos would need torchvision."""

        def check_argument_for_proper_class(self, name, argument):
            return type(argument)

    return WithoutVideo(hf.Qwen2VLImageProcessorPil.from_pretrained(folder), tokenizer, None)
