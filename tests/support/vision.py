"""Tiny random vision-language models, and a task with pictures."""

import json

import numpy as np
import torch
import transformers
from PIL import Image

from tests.support.tiny import EOS, SHAPE, make_config, make_tokenizer, merged

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role[0] }}]{% for part in m.content %}"
    "{% if part.type == 'image' %}IMAGE{% else %}{{ part.text }}{% endif %}{% endfor %}{% endfor %}"
    "{% if add_generation_prompt %}[a]{% endif %}"
)
SIZES = [(56, 84), (112, 56), (60, 60)]
ROWS = [["0.png"], ["1.png", "2.png"], [], ["2.png"]]


def _qwen(tokenizer, text):
    names = {"image": "image_pad", "video": "video_pad", "vision_start": "vision_start", "vision_end": "vision_end"}
    tokenizer.add_tokens([f"<|{name}|>" for name in names.values()], special_tokens=True)
    text = text | {"vocab_size": len(tokenizer), "rope_parameters": {"rope_theta": 100.0, "mrope_section": [4, 6, 6]}}
    config = transformers.Qwen2VLConfig(
        text_config=text,
        vision_config={"depth": 1, "embed_dim": 64, "hidden_size": 64, "num_heads": 2, "initializer_range": 0.08},
        **{f"{key}_token_id": tokenizer.convert_tokens_to_ids(f"<|{name}|>") for key, name in names.items()},
    )
    pixels = transformers.Qwen2VLImageProcessor(min_pixels=28 * 28, max_pixels=112 * 112)
    template = TEMPLATE.replace("IMAGE", "<|vision_start|><|image_pad|><|vision_end|>")
    return config, transformers.Qwen2VLProcessor(pixels, tokenizer, transformers.Qwen2VLVideoProcessor(), template)


def _smol(tokenizer, text):
    pixels = transformers.Idefics3ImageProcessor(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
    tokenizer.add_tokens(["<global-img>", *(f"<row_{r}_col_{c}>" for r in (1, 2) for c in (1, 2))], special_tokens=True)
    processor = transformers.Idefics3Processor(pixels, tokenizer, 4, TEMPLATE.replace("IMAGE", "<image>"))
    tower = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Idefics3Config(
        text_config=text | {"model_type": "llama", "vocab_size": len(tokenizer)},
        vision_config=tower | {"image_size": 32, "patch_size": 8},
        image_token_id=processor.image_token_id,
        pad_token_id=0,
    )
    return config, processor


def make_vision_task(folder, family="qwen"):
    """Returns a function that makes the task's config. The generation config is Qwen2-VL's, which is all but greedy."""
    config, processor = {"qwen": _qwen, "smol": _smol}[family](make_tokenizer(chat_template=None), SHAPE)
    torch.manual_seed(0)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    processor.save_pretrained(folder)
    generation = {"do_sample": True, "temperature": 0.01, "top_k": 1, "top_p": 0.001, "eos_token_id": EOS}
    (folder / "generation_config.json").write_text(json.dumps(generation))
    for index, size in enumerate(SIZES):
        Image.fromarray(np.random.default_rng(index).integers(256, size=(*size, 3), dtype=np.uint8)).save(
            folder / f"{index}.png"
        )
    (folder / "data.jsonl").write_text("".join(json.dumps({"prompt": "What?", "image": row}) + "\n" for row in ROWS))
    data = {"train": str(folder / "data.jsonl"), "image_column": "image"}
    base = {"data": data, "rewards": ["soft_overlong"], "sampling": {"max_new_tokens": 12}}
    return lambda **sections: make_config(str(folder), **merged(base, sections))


def prompts(config):
    from groupwise.services.planning.preflight import prepare

    task = prepare(config)
    return [task.prompt(task.train[0].examples, row) for row in range(len(task.train[0].examples))]
