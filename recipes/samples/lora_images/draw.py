"""Draws pictures of a few shapes, and writes a question about each with its answer.

python samples/lora_images/draw.py
"""

import json
import random
from pathlib import Path

from PIL import Image, ImageDraw

ROWS = {"train": 640, "test": 64}
COLOURS = ("red", "green", "blue", "orange", "purple", "black")
SHAPES = ("circle", "square", "triangle")
QUESTION = "<image>Name the left shape, then the right one."


def draw_shape(canvas: ImageDraw.ImageDraw, left: int, chance: random.Random) -> str:
    colour, shape, radius = chance.choice(COLOURS), chance.choice(SHAPES), chance.randint(36, 56)
    x, y = left + chance.randint(radius, 128 - radius), chance.randint(radius, 256 - radius)
    box = (x - radius, y - radius, x + radius, y + radius)
    if shape == "circle":
        canvas.ellipse(box, colour)
    elif shape == "square":
        canvas.rectangle(box, colour)
    else:
        canvas.polygon([(x, box[1]), (box[0], box[3]), (box[2], box[3])], colour)
    return f"{colour} {shape}"


def write_rows(path: Path, images: list[str], answers: list[str]) -> None:
    with path.open("w", encoding="utf-8") as file:
        for image, answer in zip(images, answers, strict=True):
            messages = [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": answer}]
            print(json.dumps({"messages": messages, "images": [image]}), file=file)


def main() -> None:
    folder, chance = Path(__file__).parent, random.Random(0)
    (folder / "pictures").mkdir(exist_ok=True)
    for split, count in ROWS.items():
        images, answers = [f"pictures/{split}-{number}.png" for number in range(count)], []
        for image in images:
            picture = Image.new("RGB", (256, 256), "white")
            answers.append(", ".join(draw_shape(ImageDraw.Draw(picture), left, chance) for left in (0, 128)))
            picture.save(folder / image)
        write_rows(folder / f"{split}.jsonl", images, answers)
    write_rows(folder / "shuffled.jsonl", chance.sample(images, len(images)), answers)  # the test rows, as a control


if __name__ == "__main__":
    main()
