"""Tiny random vision-language checkpoints as `transformers` saves them, and pictures to show them."""

import base64
import io
import json
import zlib
from importlib import resources

import matplotlib.cbook
import numpy as np
import torch
import transformers
from PIL import Image, ImageDraw
from tokenizers import Tokenizer

from tests.support.families import keys_of
from tests.support.tiny_model import CONFIG, FAMILIES, NUM_TOKENS, noise, write_tokenizer

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
NEAR_TIE = 0.15  # in log-probability; about one step of a bf16 logit
_SIGLIP = {
    "hidden_size": 40,
    "intermediate_size": 53,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "patch_size": 4,
}
_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{% if part.type == 'image' %}PLACEHOLDER{% else %}{{ part.text | trim }}{% endif %}"
    "{% endfor %}{% endif %}<|end|>\n{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
_QWEN_TOKENS = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"]
_QWEN_ROPE = {"rope_type": "default", "rope_theta": 90.0, "partial_rotary_factor": 0.75, "mrope_section": [4, 3, 2]}
_NORMALIZED = {"image_mean": [0.48, 0.45, 0.4], "image_std": [0.27, 0.26, 0.28]}


def _qwen(name, architecture):
    return {
        "architecture": f"{architecture}ForConditionalGeneration",
        "keys": {
            "model_type": name,
            "text_config": keys_of(name, rope_parameters=_QWEN_ROPE, rope_theta=None),
            "vision_config": {"depth": 3, "hidden_size": 48, "intermediate_size": 53, "num_heads": 2, "patch_size": 4}
            | {"out_hidden_size": CONFIG["hidden_size"], "num_position_embeddings": 49},
            **{
                f"{key}_token_id": NUM_TOKENS + at
                for at, key in enumerate(["image", "vision_start", "vision_end", "video"])
            },
        },
        "tokens": _QWEN_TOKENS,
        "placeholder": "<|vision_start|><|image_pad|><|vision_end|>",
        "processor": ("Qwen2VL", {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 64 * 90}}),
    }


def _idefics(name, architecture):
    return {
        "architecture": f"{architecture}ForConditionalGeneration",
        "keys": {
            "model_type": name,
            "text_config": CONFIG | {"pad_token_id": 0},
            "vision_config": _SIGLIP | {"image_size": 34},  # with a margin that no patch covers
            "scale_factor": 2,
            "image_token_id": NUM_TOKENS,
            "pad_token_id": 0,
        },
        "tokens": ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
        + [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)],
        "placeholder": "<image>",
        "processor": ("Idefics3", {"size": {"longest_edge": 90}, "max_image_size": {"longest_edge": 34}}),
    }


MODELS = {
    "idefics3": _idefics("idefics3", "Idefics3"),
    "smolvlm": _idefics("smolvlm", "SmolVLM"),
    "gemma3": {
        "architecture": "Gemma3ForConditionalGeneration",
        "keys": {
            "model_type": "gemma3",
            "text_config": CONFIG | FAMILIES["gemma3"],  # whose window is shorter than an image
            "vision_config": _SIGLIP | {"image_size": 48, "vision_use_head": False},
            "mm_tokens_per_image": 36,
            **{f"{key}_token_index": NUM_TOKENS + at for at, key in enumerate(["image", "boi", "eoi"])},
        },
        "tokens": ["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
        "placeholder": "<start_of_image>",
        "processor": ("Gemma3", {"size": {"height": 48, "width": 48}}),
    },
    "qwen3_5": _qwen("qwen3_5", "Qwen3_5"),
    "qwen3_5_moe": _qwen("qwen3_5_moe", "Qwen3_5Moe"),
}
TOWERS = ["idefics3", "gemma3", "qwen3_5"]  # one of each kind


def write_vision_model(folder, name, seed=0, dtype="bfloat16", **text_keys):
    spec = MODELS[name]
    keys = spec["keys"] | {"text_config": spec["keys"]["text_config"] | text_keys}
    config = transformers.AutoConfig.for_model(**json.loads(json.dumps(keys)))
    model = getattr(transformers, spec["architecture"])(config)
    for tensor_name, tensor in model.state_dict().items():
        is_gain = "norm" in tensor_name and tensor_name.endswith("weight")
        lies_around_0 = "gemma" in name or ("qwen" in name and "linear_attn" not in tensor_name)
        is_gain &= "vis" in tensor_name or not lies_around_0
        tensor.copy_(noise(*tensor.shape, seed=seed + zlib.crc32(tensor_name.encode())).bfloat16() / 4 + is_gain)
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    write_tokenizer(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(spec["tokens"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(_TEMPLATE.replace("PLACEHOLDER", spec["placeholder"]))
    kind, keys = spec["processor"]
    getattr(transformers, f"{kind}ImageProcessorPil")(**keys, **_NORMALIZED).save_pretrained(folder)
    return folder


def their_inputs(folder, name, messages):
    """Returns the inputs that the `transformers` processor makes of a chat whose parts hold Pillow images."""
    kind, images = MODELS[name]["processor"][0], images_in(messages)
    specials = {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(
        folder, extra_special_tokens=specials if name == "gemma3" else {}
    )
    text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    cutter = getattr(transformers, f"{kind}ImageProcessorPil").from_pretrained(folder)
    if kind == "Qwen2VL":  # its processor cannot be made without one for videos, which needs torchvision
        inputs = dict(cutter(images, return_tensors="pt"))
        first, *others = text.split("<|image_pad|>")
        counts = (inputs["image_grid_thw"].prod(1) // cutter.merge_size**2).tolist()
        text = first + "".join("<|image_pad|>" * count + rest for count, rest in zip(counts, others, strict=True))
        ids = tokenizer(text, return_tensors="pt").input_ids
        return inputs | {"input_ids": ids, "mm_token_type_ids": (ids == NUM_TOKENS).int()}
    processor = getattr(transformers, f"{kind}Processor")
    tokens_each = {"image_seq_length": 36} if name == "gemma3" else {"image_seq_len": 16}
    return dict(processor(cutter, tokenizer, **tokens_each)(text=text, images=[images], return_tensors="pt"))


def images_in(messages):
    parts = (part for each in messages if isinstance(each["content"], list) for part in each["content"])
    return [part["image"] for part in parts if part["type"] == "image"]


def shortfalls(model, processor, chat, result, **processor_keys):
    """Returns how far below their likeliest token each of a greedy `Result`'s tokens is, in log-probability."""
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    inputs = processor(text=text, images=images_in(chat), return_tensors="pt", **processor_keys)
    assert inputs["input_ids"][0].tolist() == result.prompt_token_ids
    tokens = result.outputs[0].token_ids
    whole = {"input_ids": torch.tensor([result.prompt_token_ids + tokens[:-1]]), "attention_mask": None}
    with torch.no_grad():
        logits = model(**{**inputs, **whole}).logits[0, -len(tokens) :].float()
    return (logits.max(1).values - logits[range(len(tokens)), tokens]).tolist()


def picture(width=70, height=50, seed=0):
    """Returns blotches of colour, the same on every machine."""
    cells = (np.random.PCG64(seed).random_raw(5 * 7 * 3) % 256).astype(np.uint8).reshape(5, 7, 3)
    return Image.fromarray(cells).resize((width, height), Image.Resampling.BILINEAR)


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_url(image):
    return "data:image/png;base64," + base64.b64encode(image if isinstance(image, bytes) else saved(image)).decode()


def question(*parts, role="user"):
    """Returns a message as `transformers` and the Python API take it. A part is a text or an image."""
    typed = [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": p} for p in parts]
    return {"role": role, "content": typed}


def http_question(*parts, role="user"):
    """Returns the same as OpenAI's chats take it."""
    typed = [
        {"type": "text", "text": p} if isinstance(p, str) else {"type": "image_url", "image_url": {"url": data_url(p)}}
        for p in parts
    ]
    return {"role": role, "content": typed}


def real_pictures():
    """Returns pictures by name, each with a question. The photographs are samples of scikit-learn and Matplotlib."""
    samples = resources.files("sklearn.datasets.images")
    shapes, sign, chart = (Image.new("RGB", size, "white") for size in [(400, 400), (900, 200), (500, 300)])
    ImageDraw.Draw(shapes).ellipse((40, 60, 200, 220), "red")
    ImageDraw.Draw(shapes).rectangle((230, 220, 370, 360), "blue")
    ImageDraw.Draw(sign).text((60, 40), "BATON 2718", "black", font_size=110)
    for at, (height, colour) in enumerate([(90, "green"), (240, "orange"), (150, "purple")]):
        ImageDraw.Draw(chart).rectangle((60 + 140 * at, 280 - height, 150 + 140 * at, 280), colour)
    return {
        "sign": (sign, "What does the sign say?"),
        "flower": (Image.open(samples / "flower.jpg"), "What colour is the flower?"),
        "shapes": (shapes, "Which shapes do you see?"),
        "chart": (chart, "What colour is the tallest bar?"),
        "pagoda": (Image.open(samples / "china.jpg"), "Describe this photograph."),
        "portrait": (Image.open(matplotlib.cbook.get_sample_data("grace_hopper.jpg")), "What is this person wearing?"),
    }
