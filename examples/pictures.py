"""A task that only the picture can solve: the bin in which a part belongs, by a rule that the model is never told.

    python examples/pictures.py write outputs/pictures
    espalier experiment=pictures output_dir=outputs/pictures/run
    python examples/pictures.py check HuggingFaceTB/SmolVLM-256M-Instruct outputs/pictures/run/final

Every row asks the same question. A bin's letter comes from the part's shape, and its number from the part's colour.
`check` uses plain transformers, on pictures that `write` does not draw.
"""

import json
import random
import sys
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

QUESTION = "Which bin does this part go in?"
LETTERS = {"circle": "A", "square": "B", "triangle": "C"}
NUMBERS = {"red": 1, "green": 2, "blue": 3, "yellow": 4}
COLOURS = {"red": (210, 40, 40), "green": (40, 160, 60), "blue": (40, 70, 210), "yellow": (235, 205, 30)}
KINDS = [(shape, colour) for shape in LETTERS for colour in NUMBERS]
SIDE = 256
TRAINING_SEEDS = range(120)
CHECKING_SEEDS = range(1200, 1260)


def draw_part(seed: int) -> tuple[Image.Image, str]:
    """Return a picture of one part, with a random size, place, turn, shade and background, and the right answer."""
    rng = random.Random(seed)
    shape, colour = KINDS[seed % len(KINDS)]
    picture = Image.new("RGB", (SIDE, SIDE), tuple(rng.randint(205, 255) for _ in range(3)))
    radius = rng.randint(35, 80)
    centre = (rng.randint(radius, SIDE - radius), rng.randint(radius, SIDE - radius))
    shade = tuple(value + rng.randint(-20, 20) for value in COLOURS[colour])

    pen = ImageDraw.Draw(picture)
    if shape == "circle":
        pen.circle(centre, radius, fill=shade)
    else:
        corners = 4 if shape == "square" else 3
        pen.regular_polygon((centre, radius), corners, rotation=rng.randint(-15, 15), fill=shade)
    return picture, f"A {colour} {shape}: bin {LETTERS[shape]}{NUMBERS[colour]}."


def write(folder: Path) -> None:
    """Write the training pictures, and `parts.jsonl` beside them."""
    (folder / "images").mkdir(parents=True, exist_ok=True)
    with (folder / "parts.jsonl").open("w", encoding="utf-8") as file:
        for seed in TRAINING_SEEDS:
            picture, answer = draw_part(seed)
            name = f"images/{seed}.png"
            picture.save(folder / name)
            file.write(json.dumps({"image": name, "prompt": QUESTION, "completion": answer}) + "\n")


def answer_pictures(path: str, pictures: list[Image.Image]) -> list[str]:
    """Return the greedy answer to the question about each picture, from a model or an adapter."""
    import torch
    from transformers import AutoModelForImageTextToText, AutoProcessor

    model: Any = AutoModelForImageTextToText.from_pretrained(path, dtype=torch.float32)
    # One tile, as in training. A run's own processor is saved that way, and the start's has to be told.
    processor = AutoProcessor.from_pretrained(path, do_image_splitting=False)
    answers = []
    for picture in pictures:
        content = [{"type": "image", "image": picture}, {"type": "text", "text": QUESTION}]
        inputs = processor.apply_chat_template(
            [{"role": "user", "content": content}],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )
        ids = model.generate(**inputs, max_new_tokens=16, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        answers.append(processor.decode(ids, skip_special_tokens=True).strip())
    return answers


def check(paths: list[str]) -> None:
    """Print how many new pictures each model answers exactly, and how many if each row is shown another's picture."""
    pictures, truths = map(list, zip(*map(draw_part, CHECKING_SEEDS), strict=True))
    shuffled = random.Random(0).sample(range(len(pictures)), len(pictures))
    for path in paths:
        answers = answer_pictures(path, pictures)
        right = sum(answer == truth for answer, truth in zip(answers, truths, strict=True))
        # All rows have one question, so a row that is shown another's picture gets that row's answer.
        by_chance = sum(answers[other] == truth for other, truth in zip(shuffled, truths, strict=True))
        print(f"{path}: {right} of {len(truths)} right, {by_chance} with shuffled pictures. It says: {answers[0]!r}")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["write", folder]:
            write(Path(folder))
        case ["check", *paths] if paths:
            check(paths)
        case _:
            sys.exit(__doc__)
