"""Every way of writing a row with images gives the same turns, and a faulty one is malformed with its place."""

import base64
import csv
import io
import json
import random
from pathlib import Path

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from runner.core.errors import Refusal
from runner.core.image_files import open_image
from runner.data.records import Tally
from runner.data.retain import check_retain_file
from runner.data.show import show
from runner.data.sources import Source
from runner.rendering.messages import ImagePart, Parts, as_messages
from runner.specs.data import SourceSpec
from runner.specs.from_config import data_spec, retain_spec, tokenizer_spec
from runner.specs.frozen import FrozenMap
from tests.data.tiny import assistant, config, jsonl, load, tokenizer, user
from tests.support.image_server import serving

COLOURS = {"red": (255, 0, 0), "blue": (0, 0, 255)}


def png(colour, size=(6, 4)):
    file = io.BytesIO()
    Image.new("RGB", size, colour).save(file, "PNG")
    return file.getvalue()


RED, BLUE = png("red"), png("blue")
RED_64 = base64.b64encode(RED).decode()
RED_URI = f"data:image/png;base64,{RED_64}"
SLOT = {"type": "image"}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "red.png").write_bytes(RED)
    (tmp_path / "blue.png").write_bytes(BLUE)
    return tmp_path


def text(words):
    return {"type": "text", "text": words}


def told(turns):
    """Turns as text, with each image as the colour of its pixels."""
    if isinstance(turns, str):
        return f"plain: {turns}"
    names = {value: name for name, value in COLOURS.items()}
    lines = []
    for turn in turns:
        content = turn.text
        if isinstance(turn.content, Parts):
            content = "".join(
                f"[{names[open_image(part.image).getpixel((0, 0))]}]" if isinstance(part, ImagePart) else part.text
                for part in turn.content.items
            )
        lines.append(f"{turn.role}: {content}")
    return " | ".join(lines)


def examples(path, kind=None, tally=None, columns=(), **settings):
    spec = SourceSpec(path=str(path), columns=FrozenMap(dict(columns)), **settings)
    return [example for _, example in Source(spec, kind).examples(True, tally or Tally())]


def read(path, kind=None, **settings):
    return [(told(each.prompt), *map(told, each.answers)) for each in examples(path, kind, **settings)]


def read_rows(folder, *rows, **settings):
    return read(jsonl(folder / "rows.jsonl", rows), **settings)


def chat(*parts, **columns):
    return {"messages": [user(list(parts)), assistant("A")], **columns}


QA = {"prompt": "Q", "completion": "A"}
ONE = ("user: [red]Q", "assistant: A")
DIALECTS = {
    "TRL, strings in turns": {"messages": [user("Q"), assistant("A")], "images": ["red.png"]},
    "TRL, one image": {"prompt": [user("Q")], "completion": [assistant("A")], "image": "red.png"},
    "TRL, bare part": chat(SLOT, text("Q"), images=["red.png"]),
    "Arrow's nulls": chat(SLOT | {"text": None, "index": 0}, text("Q") | {"index": None}, images=["red.png"]),
    "blanks": chat(SLOT | {"text": "", "image": ""}, text("Q") | {"image": ""}, images=["red.png", None]),
    "strings": QA | {"Image": "red.png"},
    "both columns": QA | {"image": "red.png", "images": ["./red.png"]},
    "Alpaca": {"instruction": "<image>Q", "input": "", "output": "A", "images": ["red.png"]},
    "ShareGPT": {
        "conversations": [{"from": "human", "value": "<image>Q"}, {"from": "gpt", "value": "A"}],
        "image": "red.png",
    },
    **{f"Axolotl, {key}": chat(SLOT | {key: "red.png"}, text("Q")) for key in ("image", "path", "url")},
    "Axolotl, base64": chat(SLOT | {"base64": RED_64}, text("Q")),
    "part and column": chat(SLOT | {"image": "red.png"}, text("Q"), images=["red.png"]),
    "Qwen": chat({"image": "red.png"}, {"text": "Q"}),
    "Ollama": {"messages": [user("Q") | {"images": [RED_64]}, assistant("A")]},
    "OpenAI": chat({"type": "image_url", "image_url": {"url": RED_URI, "detail": "low"}}, text("Q")),
    "Responses": {
        "input": [user([{"type": "input_image", "image_url": RED_URI}, {"type": "input_text", "text": "Q"}])],
        "output": [{"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "A"}]}],
    },
    "Anthropic": chat(SLOT | {"source": {"type": "base64", "media_type": "image/png", "data": RED_64}}, text("Q")),
    "Bedrock": chat({"image": {"format": "png", "source": {"bytes": RED_64}}}, {"text": "Q"}, {"cachePoint": {}}),
    "Gemini": {
        "contents": [
            {"parts": [{"inlineData": {"mimeType": "image/png", "data": RED_64}}, {"text": "Q"}]},
            {"role": "model", "parts": [{"text": "A"}]},
        ]
    },
}


@pytest.mark.parametrize("name", DIALECTS)
def test_every_dialect_gives_the_same_turns_and_keeps_no_bytes(folder, name):
    path = jsonl(folder / "rows.jsonl", [DIALECTS[name]])
    (example,) = examples(path)
    assert (told(example.prompt), *map(told, example.answers)) == ONE
    assert RED_64 not in example.extras.decode()
    assert as_messages(json.loads(example.extras)["prompt"]) == example.prompt
    assert example.prompt[0].content.notes == ()
    assert read(path, "prompts") == [ONE[:1]]


@pytest.mark.full
def test_without_places_images_go_where_trl_puts_them(folder):
    from trl.data_utils import prepare_multimodal_messages

    turns = [{"role": "system", "content": "S"}, user("Q"), assistant("A"), user("R"), assistant("B")]
    paths = [str(folder / "red.png"), str(folder / "blue.png")]
    (example,) = examples(jsonl(folder / "rows.jsonl", [{"messages": turns, "images": paths}]))
    assert example.prompt + example.answers[0] == as_messages(prepare_multimodal_messages(turns, paths))


BOTH = {"images": ["red.png", "blue.png"]}
ASKED = [user("Q<image>\n"), assistant("A"), user("<image>R")]
SHARED = "user: Q[red]\n | assistant: A | user: [blue]R"
KINDS = {
    "conversation": (
        {"messages": [*ASKED, assistant("<image>")]},
        ("user: Q[red]\n", "assistant: A | user: [blue]R | assistant: <image>"),
    ),
    "pair": (
        {"prompt": ASKED, "chosen": "B", "rejected": "C"},
        (SHARED, "assistant: B", "assistant: C"),
    ),
    "transcripts": (
        {"chosen": [*ASKED, assistant("B")], "rejected": [*ASKED, assistant("C")]},
        (SHARED, "assistant: B", "assistant: C"),
    ),
    "transcripts that part early": (
        {"chosen": [*ASKED, assistant("B")], "rejected": [ASKED[0], assistant("C"), ASKED[2], assistant("D")]},
        (
            "user: Q[red]\n",
            "assistant: A | user: [blue]R | assistant: B",
            "assistant: C | user: [blue]R | assistant: D",
        ),
    ),
    "label": ({"messages": [*ASKED, assistant("B")], "label": False}, (SHARED, "assistant: B")),
    "list": (
        {"prompt": "Q", "answers": [{"completion": "B", "score": 1}, {"completion": "C", "score": 0}]},
        ("user: [red][blue]Q", "assistant: B", "assistant: C"),
    ),
    "prompt": ({"question": "<image> or <image>?"}, ("user: [red] or [blue]?",)),
    "history": (
        {"history": [["Q<image>\n", "A"]], "instruction": "<image>R", "output": "B"},
        (SHARED, "assistant: B"),
    ),
    "indices": (
        chat(SLOT | {"index": 1}, text("<image>"), SLOT | {"index": 0}),
        ("user: [blue]<image>[red]", "assistant: A"),
    ),
    "no text": ({"prompt": "", "completion": "A"}, ("user: [red][blue]", "assistant: A")),
}


@pytest.mark.parametrize("name", KINDS)
def test_every_kind_of_row_has_its_images_in_order(folder, name):
    row, expected = KINDS[name]
    assert read_rows(folder, row | BOTH) == [expected]


def test_a_tool_may_return_an_image(folder):
    call = {"type": "tool_use", "id": "1", "name": "look", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [text("Seen"), SLOT | {"source": {"data": RED_64}}]}
    row = {"messages": [user("Q"), assistant([call]), user([result]), assistant("A")]}
    assert read_rows(folder, row) == [("user: Q", "assistant:  | tool: Seen[red] | assistant: A")]


def test_rows_of_text_stand_between_rows_with_images_as_chats(folder):
    blank = [QA | {"images": cell} for cell in (None, [], "", "[]", [None], {"bytes": None, "path": None})]
    rows = [*blank * 7, QA, QA | {"images": ["red.png"]}]
    assert read_rows(folder, *rows) == [("user: Q", "assistant: A")] * 43 + [ONE]


def test_equal_text_under_different_images_is_another_prompt(folder):
    (folder / "copy.png").write_bytes(RED)
    path = jsonl(folder / "rows.jsonl", [QA | {"image": name} for name in ("red.png", "blue.png", "copy.png")])
    red, blue, copy = examples(path)
    assert red.key == copy.key != blue.key
    assert json.loads(blue.extras)["image"] == str(folder / "blue.png")


def test_a_reference_answer_that_names_the_image_stays_as_it_is(folder):
    row = {"prompt": "Q", "image": "red.png", "gold": {"path": "red.png"}, "name": "red.png"}
    (example,) = examples(jsonl(folder / "rows.jsonl", [row]))
    assert json.loads(example.extras).items() >= {"gold": {"path": "red.png"}, "name": "red.png"}.items()


def test_a_mark_is_text_only_in_a_file_without_images(folder):
    marked = {"prompt": "<image>?", "completion": "A"}
    for row in (marked, marked | {"images": []}):
        assert read_rows(folder, row) == [("plain: <image>?", "plain: A")]
    with pytest.raises(Refusal, match="line 1: it has 1 <image> mark, but 0 images"):
        read_rows(folder, marked, *[QA] * 40, QA | {"image": "red.png"})


def test_a_column_may_be_named_nested_or_left_unread(folder):
    row = QA | {"meta": {"photo": "red.png"}, "photo": RED_URI, "image": "blue.png"}
    for column in ("photo", "meta.photo"):
        assert read_rows(folder, row, columns={"images": column}) == [ONE]
    assert read_rows(folder, row, columns={"images": None}) == [("plain: Q", "plain: A")]

    tally = Tally()
    read_rows(folder, QA | {"img": "red.png", "note": "It is saved as red.png"}, tally=tally)
    assert tally.warnings == [
        "the column 'img' holds images, which the model is not shown. To show them, set data.columns.images=img."
    ]
    with pytest.raises(Refusal, match=r"line 1: it has an <image> mark, and the column 'img' holds images"):
        read_rows(folder, {"prompt": "<image>Q", "completion": "A", "img": "red.png"}, skip_bad_rows=True)


def test_the_column_of_images_is_not_offered_as_the_prompt(folder):
    with pytest.raises(Refusal, match="question:frage,completion:answer"):
        read_rows(folder, {"image": "red.png", "frage": "Q", "answer": "A"})


def test_captions_are_not_trained_blind(folder):
    row = {"image": "red.png", "text": "A"}
    with pytest.raises(Refusal, match=r"set data.columns.completion=text data.columns.prompt=null"):
        read_rows(folder, row)
    with pytest.raises(Refusal, match="line 41: it has an image beside raw text"):
        read_rows(folder, *[{"text": "A"}] * 40, row, skip_bad_rows=True)
    assert read_rows(folder, row, columns={"completion": "text", "prompt": None}) == [("user: [red]", "assistant: A")]
    assert read_rows(folder, row, columns={"images": None}) == [("plain: ", "plain: A")]


def test_a_column_of_containers_holds_no_images(folder):
    rows = [QA | {"image": name} for name in ("python:3.11", "ubuntu", "ghcr.io/a/b@sha256:0f", "host:5000/a:v1")]
    tally = Tally()
    assert read_rows(folder, *rows, tally=tally) == [("plain: Q", "plain: A")] * 4
    assert "The column 'image' names containers, so it is not read as images." in tally.remarks
    with pytest.raises(Refusal, match="line 41: it has an image in 'image', where the first rows name containers"):
        read_rows(folder, *rows * 10, QA | {"image": "red.png"}, skip_bad_rows=True)


MALFORMED = {
    r"the image gone.png does not exist \(looked for": QA | {"image": "gone.png"},
    "the image 000123 does not exist.* set data.columns.images=null": QA | {"image": "000123"},
    "it has 2 <image> marks, but 1 image": {"prompt": "<image><image>", "completion": "A", "image": "red.png"},
    "it has 1 image part, but 2 images": chat(SLOT, text("Q")) | BOTH,
    "it has 1 image part, but 0 images": chat(SLOT, text("Q")),
    "its turns name other images": chat(SLOT | {"image": "red.png"}, image="blue.png"),
    "other images in 'image' than in 'images'": QA | BOTH | {"image": "red.png"},
    "more than 256 images": QA | {"images": ["red.png"] * 257},
    "mark is in an answer": {"prompt": "Draw", "completion": "<image>", "image": "red.png"},
    "turn 2 of messages has an image, and a model cannot write one": {"messages": [user("Q"), assistant([SLOT])]},
    "provider's file id": chat({"type": "input_image", "file_id": "file-1"}),
    "differ in a turn that is not the assistant's": {
        name: [user([SLOT | {"path": f"{colour}.png"}]), assistant(name)]
        for name, colour in (("chosen", "red"), ("rejected", "blue"))
    },
    "it has rejected_images": {"prompt": "Q", "chosen": "A", "rejected": "B", "rejected_images": ["red.png"]},
    "it has videos. Only text and images": QA | BOTH | {"videos": ["a.mp4"]},
    "type 'input_audio'. Only text and images": chat({"type": "input_audio", "input_audio": {"data": "AAAA"}}),
    "type 'inline_data'": {"contents": [{"parts": [{"inline_data": {"mime_type": "video/mp4", "data": RED_64}}]}]},
}


@pytest.mark.parametrize("cause", MALFORMED)
def test_a_malformed_row_is_refused_with_its_line_or_skipped(folder, cause):
    with pytest.raises(Refusal, match=f"rows.jsonl, line 1: .*{cause}"):
        read_rows(folder, MALFORMED[cause])
    tally = Tally()
    kept = read_rows(folder, MALFORMED[cause], skip_bad_rows=True, tally=tally)
    assert kept in ([], [("plain: ",)]) and tally.events["Skipped {rows} as malformed"][0] == 1


def test_plain_text_cannot_be_asked_for(folder):
    with pytest.raises(Refusal, match=r"Remove data\.as_chat=false"):
        read_rows(folder, QA | BOTH, as_chat=False, skip_bad_rows=True)


def test_a_stored_run_reads_its_rows_as_it_did(folder):
    rows = [QA | {"image": "red.png"}, QA]
    assert read_rows(folder, *rows, reads_images=False) == [("plain: Q", "plain: A")] * 2
    assert read_rows(folder, *rows, reads_images=False, skip_bad_rows=True) == [("plain: Q", "plain: A")]
    assert read_rows(folder, {"image": "red.png", "text": "A"}, reads_images=False) == [("plain: ", "plain: A")]


def test_the_frames_that_are_left_out_are_counted(folder):
    Image.new("RGB", (2, 2), "red").save(folder / "a.gif", append_images=[Image.new("RGB", (2, 2), "blue")])
    tally = Tally()
    assert read_rows(folder, QA | {"image": "a.gif"}, tally=tally) == [ONE]
    assert list(tally.events) == ["Used only the first frame or page of an image in {rows}"]


# With a model


def test_a_model_without_vision_refuses_images_even_if_bad_rows_are_skipped(folder):
    path = jsonl(folder / "rows.jsonl", [*[QA] * 40, QA | {"image": "red.png"}])
    with pytest.raises(Refusal, match=r"data\.columns\.images=null"):
        load(path, "completions", skip_bad_rows=True)


def test_prompts_for_forgetting_may_not_have_images(folder):
    settings = config(folder / "rows.jsonl", "completions")
    settings.retain.path = str(jsonl(folder / "kept.jsonl", [{"prompt": "Q"}, {"prompt": "R", "image": "red.png"}]))
    with pytest.raises(Refusal, match="line 2 has an image, but forgetting is measured and prevented on text alone"):
        check_retain_file(retain_spec(settings), tokenizer())


@pytest.mark.full
def test_data_shows_images_with_the_processors_own_tokens(folder, capsys, tiny):
    from tests.support.images import plain_inputs, turn

    model = tiny.vlm("gemma3")
    rows = [{"messages": [*ASKED, assistant("B")]} | BOTH, {"messages": [user("Q"), assistant("A")]}]
    settings = config(jsonl(folder / "rows.jsonl", rows), "completions", shuffle=False, batch_size=1)
    settings.model.path = str(model)
    specs = (data_spec(settings), tokenizer_spec(settings.model, settings.compat))

    capsys.readouterr()  # what making the model printed
    show(*specs, as_json=True)
    first, second = map(json.loads, capsys.readouterr().out.splitlines())
    ids = plain_inputs(model, [turn("user", "Q", folder / "red.png", "\n")], to_answer=True)["input_ids"][0].tolist()
    assert first["prompt_ids"] == ids and "images" not in second
    ((red,), (blue,)) = first["images"], first["completions"][0]["images"]
    assert (red["name"], red["width"], red["height"], blue["path"]) == ("red.png", 6, 4, str(folder / "blue.png"))
    assert first["completions"][0]["ids"][blue["start"] :][: blue["tokens"]] == ids[red["start"] :][: red["tokens"]]

    show(*specs, as_json=False)
    report = capsys.readouterr().out
    assert "Images: 2 in 1 row, 2 of them different, and at most 2 in a row." in report
    assert f"They take {2 * red['tokens']} of the tokens" in report
    assert f"[image blue.png, 6 x 4, {red['tokens']} tokens]" in report


# Formats

TWO = ("user: [red][blue]Q", "assistant: A")
NONE = ("user: Q", "assistant: A")
CELLS = {
    "": NONE,
    "red.png": ONE,
    RED_URI: ONE,
    str({"bytes": RED, "path": None}): ONE,
    **dict.fromkeys(['["red.png", "blue.png"]', "['red.png' 'blue.png']", "red.png, blue.png"], TWO),
    **dict.fromkeys(["red.png;blue.png", "red.png\nblue.png", "red.png | blue.png"], TWO),
}


def test_cells_of_tables(folder):
    import openpyxl
    from openpyxl.drawing.image import Image as Pasted

    table = [["prompt", "completion", "images"], *(["Q", "A", cell] for cell in CELLS)]
    with (folder / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows(table)
    workbook = openpyxl.Workbook()
    for row in table:
        workbook.active.append(row)
    workbook.active.add_image(Pasted(folder / "red.png"), "C2")
    workbook.save(folder / "rows.xlsx")
    assert read(folder / "rows.csv") == read(folder / "rows.xlsx") == list(CELLS.values())

    workbook = openpyxl.load_workbook(folder / "rows.xlsx")
    workbook.active.delete_rows(3, len(CELLS))
    workbook.save(folder / "rows.xlsx")
    with pytest.raises(Refusal, match="has pictures pasted into it"):
        read(folder / "rows.xlsx")


def embedding_dataset(*cells):
    import datasets

    rows = datasets.Dataset.from_list([QA | {"images": cell} for cell in cells])
    return rows.cast_column("images", datasets.List(datasets.Image()))


EMBEDDED = ([{"bytes": RED, "path": "red.png"}, {"bytes": BLUE, "path": None}], [])


def test_images_of_datasets_keep_their_bytes(tmp_path):
    dataset = embedding_dataset(*EMBEDDED)
    dataset.to_parquet(tmp_path / "rows.parquet")
    dataset.save_to_disk(tmp_path / "saved")
    for name in ("rows.parquet", "saved"):
        assert read(tmp_path / name, cache_dir=tmp_path / "cache") == [TWO, NONE]
        first, _ = examples(tmp_path / name, cache_dir=tmp_path / "cache")
        assert [Path(path).read_bytes() for path in json.loads(first.extras)["images"]] == [RED, BLUE]
        assert all(Path(image.path).is_relative_to(tmp_path / "cache") for image in first.images)


def test_embedded_images_may_be_larger_than_a_row_of_text_and_end_a_chunk(tmp_path):
    large = [RED + random.Random(seed).randbytes(9 * 2**20) for seed in range(2)]
    pq.write_table(pa.Table.from_pylist([QA | {"image": content} for content in large]), tmp_path / "rows.parquet")
    assert read(tmp_path / "rows.parquet", cache_dir=tmp_path) == [ONE, ONE]
    chunks = Source(SourceSpec(path=str(tmp_path / "rows.parquet")), None).chunks(True, Tally())
    assert [len(chunk.records) for chunk in chunks] == [1, 1]
    assert all(len(each.extras) < 200 for each in examples(tmp_path / "rows.parquet", columns={"images": None}))


def test_a_transform_may_return_images(folder):
    (folder / "draw.py").write_text(
        "from pathlib import Path\nfrom PIL import Image\n\n"
        "def draw(row):\n"
        "    return row | {'images': [Image.new('RGB', (3, 3), 'red'), Path('blue.png')]}\n"
    )
    assert read_rows(folder, QA, transform=f"{folder}/draw.py:draw") == [TWO]


# Data that is not on this machine


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The folder of the data set someone/pictures in the hub client's cache, which `datasets` reads."""
    import datasets
    from huggingface_hub import constants

    repository = tmp_path / "hub/datasets--someone--pictures/snapshots" / ("a" * 40)
    repository.mkdir(parents=True)
    real = datasets.load_dataset

    def from_copy(path, *arguments, revision, **options):
        return real(str(repository), *arguments, cache_dir=str(tmp_path / "datasets"), **options)

    monkeypatch.setattr(datasets, "load_dataset", from_copy)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return repository


@pytest.mark.parametrize("streaming", [False, True])
def test_a_hub_data_set_gives_its_own_images_and_no_others(folder, hub, streaming):
    (hub / "red.png").write_bytes(RED)
    with serving({"/red.png": RED}) as server:
        own = ["red.png", str(hub / "red.png")]
        foreign = [str(folder / "red.png"), f"{hub}/../../../../red.png", "../../../../red.png", "~/red.png"]
        foreign += [(folder / "red.png").as_uri(), f"{server.url}/red.png"]
        dataset = embedding_dataset(*EMBEDDED, *([{"bytes": None, "path": path}] for path in own + foreign))
        pq.write_table(dataset.data.table, hub / "train.parquet")
        tally = Tally()
        found = read("someone/pictures", revision=hub.name, streaming=streaming, skip_bad_rows=True, tally=tally)
    assert found == [TWO, NONE, ONE, ONE] and server.requests == []
    count, _, cause = tally.events["Skipped {rows} as malformed"]
    assert count == len(foreign) and "lies outside of the data set" in cause


@pytest.mark.full
@pytest.mark.parametrize("streaming", [False, True])
def test_a_hub_data_set_may_be_a_folder_of_images(hub, streaming):
    (hub / "red.png").write_bytes(RED)
    jsonl(hub / "metadata.jsonl", [QA | {"file_name": "red.png"}])
    for number in range(3):  # `datasets` tells a folder of images by what most of its files are
        (hub / f"{number}.png").write_bytes(BLUE)
    assert read("someone/pictures", streaming=streaming) == [ONE]


def test_a_remote_file_names_images_beside_itself(folder):
    rows = jsonl(folder / "rows.jsonl", [QA | {"image": "a b/red.png"}, QA | {"image": str(folder / "red.png")}])
    memory = fsspec.filesystem("memory")
    memory.pipe({f"{folder}/set/rows.jsonl": rows.read_bytes(), f"{folder}/set/a b/red.png": RED})
    memory.pipe(f"{folder}/red.png", RED)
    assert read(f"memory://{folder}/set/rows.jsonl", skip_bad_rows=True) == [ONE]
    memory.rm(str(folder), recursive=True)
    with serving({"/set/rows.jsonl": rows.read_bytes(), "/set/a%20b/red.png": RED}) as server:
        assert read(f"{server.url}/set/rows.jsonl", skip_bad_rows=True, cache_dir=folder) == [ONE]


def test_each_url_is_fetched_once(tmp_path):
    with serving({f"/{number}": RED for number in range(12)}) as server:
        rows = [chat(SLOT | {"url": f"{server.url}/{number % 12}"}, text("Q")) for number in range(20)]
        for _ in range(2):
            assert read_rows(tmp_path, *rows, cache_dir=tmp_path) == [ONE] * 20
    assert len(server.requests) == 12
