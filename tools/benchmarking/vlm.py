"""A small vision-language model that writes one sentence about a photo."""

from pathlib import Path

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from benchmarking.meter import Job
from benchmarking.workload import Case
from relgraph.devices import choose_dtype
from relgraph.io.photos import find_photos
from relgraph.regions.pretrained import load_pretrained

NAME = "HuggingFaceTB/SmolVLM-256M-Instruct"
REQUEST = [
    {"type": "image"},
    {"type": "text", "text": "Describe this photo in one short sentence."},
]
MOST_TOKENS = 30


def photo(case: Case) -> Job:
    """Greedy search, without image splitting, and no further than the first full stop."""
    paths, device = list(find_photos([str(case.photos)]).values()), torch.device(case.device)
    model, processor = load_pretrained(AutoModelForImageTextToText, NAME, reader=AutoProcessor)
    processor.image_processor.do_image_splitting = False
    model.to(device, choose_dtype("auto", device))
    chat = [{"role": "user", "content": REQUEST}]
    prompt = processor.apply_chat_template(chat, add_generation_prompt=True)
    ends = [*processor.tokenizer.convert_tokens_to_ids([".", "<end_of_utterance>"])]

    def run(path: Path) -> str:
        image = Image.open(path).convert("RGB")
        inputs = processor(text=prompt, images=[image], return_tensors="pt").to(device, model.dtype)
        tokens = model.generate(**inputs, max_new_tokens=MOST_TOKENS, eos_token_id=ends)
        return processor.decode(tokens[0, inputs["input_ids"].size(1) :], skip_special_tokens=True)

    return Job(lambda turn: paths[turn % len(paths)], run)


JOBS = {"photo": photo}
