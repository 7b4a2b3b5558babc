"""A small skill whose answers a program can check: writing a date in ISO form.

    python examples/dates.py write dates.jsonl
    python examples/dates.py check HuggingFaceTB/SmolLM2-135M-Instruct RUN/final

`write` makes pairs to train on. `check` asks each model about other dates, with plain transformers, and counts the
answers that are exactly right.
"""

import json
import random
import sys
from datetime import date, timedelta
from pathlib import Path

PAIRS = 240
CHECKED = 100
FORMS = ("{day} {month} {year}", "{month} {day}, {year}")


def dates() -> list[date]:
    """Return distinct dates: first those of the pairs, and then those of the check."""
    days = random.Random(0).sample(range(30_000), PAIRS + CHECKED)
    return [date(1950, 1, 1) + timedelta(days=count) for count in days]


def question(day: date) -> list[dict[str, str]]:
    """Return the conversation that asks for a date's ISO form."""
    written = FORMS[day.toordinal() % 2].format(day=day.day, month=f"{day:%B}", year=day.year)
    return [{"role": "user", "content": f"ISO date: {written}"}]


def write(path: Path) -> None:
    """Write pairs whose rejected answer has its parts in the wrong order, or a wrong month."""
    rng = random.Random(0)
    lines = []
    for day in dates()[:PAIRS]:
        wrong_month = f"{day:%Y}-{(day.month + rng.randrange(11)) % 12 + 1:02}-{day:%d}"
        wrong = rng.choice([f"{day:%d-%m-%Y}", wrong_month])
        chosen = [{"role": "assistant", "content": day.isoformat()}]
        rejected = [{"role": "assistant", "content": wrong}]
        lines.append(json.dumps({"prompt": question(day), "chosen": chosen, "rejected": rejected}) + "\n")
    path.write_text("".join(lines))


def check(name: str) -> None:
    """Print how many of the unseen dates this model writes exactly right."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    days = dates()[PAIRS:]
    chats = [question(day) for day in days]
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    output = model.generate(**inputs, max_new_tokens=16, do_sample=False)
    answers = tokenizer.batch_decode(output[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    right = sum(answer.strip() == day.isoformat() for answer, day in zip(answers, days, strict=True))
    print(f"{name}: {right} of {len(days)} right. {chats[0][0]['content']!r} -> {answers[0]!r}")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["write", file]:
            write(Path(file))
        case ["check", *names] if names:
            for name in names:
                check(name)
        case _:
            sys.exit(__doc__)
