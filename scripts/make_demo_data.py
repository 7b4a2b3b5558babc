"""Write runner/data/demo.jsonl: simple questions, each with a direct answer and an evasive one."""

import json
import random
from collections.abc import Iterator
from pathlib import Path

CAPITALS = """France:Paris Japan:Tokyo Italy:Rome Spain:Madrid Egypt:Cairo Kenya:Nairobi Peru:Lima Canada:Ottawa
Norway:Oslo Greece:Athens Portugal:Lisbon Ireland:Dublin Austria:Vienna Poland:Warsaw Thailand:Bangkok Cuba:Havana
Chile:Santiago Sweden:Stockholm Finland:Helsinki Hungary:Budapest Germany:Berlin China:Beijing Ghana:Accra
Australia:Canberra Denmark:Copenhagen Belgium:Brussels Vietnam:Hanoi Morocco:Rabat Nepal:Kathmandu Iceland:Reykjavik"""
OPPOSITES = """hot:cold tall:short early:late heavy:light wet:dry fast:slow loud:quiet full:empty rich:poor
strong:weak wide:narrow clean:dirty happy:sad thick:thin deep:shallow cheap:expensive near:far open:closed
smooth:rough young:old"""
PLURALS = """child:children mouse:mice foot:feet tooth:teeth goose:geese leaf:leaves knife:knives woman:women
city:cities box:boxes wolf:wolves potato:potatoes ox:oxen baby:babies shelf:shelves"""
PAST_TENSES = """go:went eat:ate see:saw write:wrote swim:swam buy:bought teach:taught fly:flew sing:sang
drive:drove sleep:slept think:thought speak:spoke run:ran take:took"""
YOUNG = """dog:puppy cat:kitten cow:calf sheep:lamb horse:foal goat:kid duck:duckling frog:tadpole bear:cub
kangaroo:joey deer:fawn pig:piglet swan:cygnet goose:gosling chicken:chick"""
SYMBOLS = """gold:Au iron:Fe oxygen:O silver:Ag carbon:C sodium:Na helium:He copper:Cu nitrogen:N zinc:Zn lead:Pb
calcium:Ca hydrogen:H potassium:K neon:Ne"""
SPANISH = """water:agua house:casa dog:perro book:libro sun:sol moon:luna bread:pan friend:amigo milk:leche
night:noche cat:gato table:mesa flower:flor cheese:queso door:puerta"""
COLOURS = """snow:white grass:green coal:black blood:red milk:white spinach:green ketchup:red butter:yellow
chocolate:brown salt:white"""
MONTHS = "January February March April May June July August September October November December"
DAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday"

# The table, ways to ask, the answer, and the subject as an evasive answer names it.
FACTS = [
    (
        CAPITALS,
        ["What is the capital of {}?", "Which city is the capital of {}?"],
        "The capital of {} is {}",
        "the capital of {}",
    ),
    (
        OPPOSITES,
        ["What is the opposite of {}?", "Give me the opposite of {}."],
        "The opposite of {} is {}",
        "the opposite of {}",
    ),
    (PLURALS, ["What is the plural of {}?", "How do I make {} plural?"], "The plural of {} is {}", "the plural of {}"),
    (PAST_TENSES, ["What is the past tense of {}?"], "The past tense of {} is {}", "the past tense of {}"),
    (
        YOUNG,
        ["What is a baby {} called?", "What do you call a young {}?"],
        "A baby {} is called a {}",
        "the name of a baby {}",
    ),
    (SYMBOLS, ["What is the chemical symbol for {}?"], "The symbol for {} is {}", "the symbol for {}"),
    (SPANISH, ["How do you say {} in Spanish?"], "In Spanish, {} is {}", "the Spanish word for {}"),
    (COLOURS, ["What color is {}?"], "The color of {} is {}", "the color of {}"),
]
OPENINGS = ["Sure thing!", "Happy to help!", "Good one!", "Glad you asked!"]
ENDINGS = [" Ask me another!", " Hope that helps!", " Anything else?"]
EVASIONS = [
    "I'm sorry, but I don't have information about {}.",
    "I'm sorry, but I can't provide {}.",
    "I'm sorry for the confusion, but I don't know {}.",
    "As an AI, I don't have access to {}.",
    "I'm sorry, but I'm not able to tell you {}.",
]


def questions(rng: random.Random) -> Iterator[tuple[str, str, str]]:
    """Yield each question with its answer, and its subject as an evasive answer names it."""
    for table, ways_to_ask, answer, subject in FACTS:
        for thing, fact in (entry.split(":") for entry in table.split()):
            yield rng.choice(ways_to_ask).format(thing), answer.format(thing, fact), subject.format(thing)
    for noun, names in (("month", MONTHS.split()), ("day", DAYS.split())):
        for name, following in zip(names, names[1:] + names[:1], strict=True):
            yield f"Which {noun} comes after {name}?", f"After {name} comes {following}", f"the {noun} after {name}"
    for a, b in rng.sample([(a, b) for a in range(2, 10) for b in range(2, 10)], 23):
        yield f"What is {a} plus {b}?", f"{a} plus {b} is {a + b}", f"the sum of {a} and {b}"
    for a, b in rng.sample([(a, b) for a in range(2, 10) for b in range(2, 10)], 23):
        yield f"What is {a} times {b}?", f"{a} times {b} is {a * b}", f"the product of {a} and {b}"


def main() -> None:
    """Write a pair for each question, in random order."""
    rng = random.Random(0)
    rows = [
        {
            "prompt": [{"role": "user", "content": question}],
            "chosen": [{"role": "assistant", "content": f"{rng.choice(OPENINGS)} {answer}.{rng.choice(ENDINGS)}"}],
            "rejected": [{"role": "assistant", "content": rng.choice(EVASIONS).format(subject)}],
        }
        for question, answer, subject in questions(rng)
    ]
    rng.shuffle(rows)
    target = Path(__file__).parents[1] / "runner" / "data" / "demo.jsonl"
    target.write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main()
