"""A model that was trained on images answers about one in plain transformers as it does here."""

import json
import shutil
from unittest import mock

import pytest
import torch
import transformers
from PIL import ExifTags, Image
from transformers.utils import is_torchvision_available

import runner
from runner.core.errors import RunFailed
from runner.core.image_files import open_image, read_image
from runner.inference.prompting import Prompter, open_prompter
from runner.models.base.loading import CPU
from runner.models.trained import TrainedModel
from runner.models.vision.encoder import ImageEncoder
from runner.publishing.export_images import pixel_inputs
from runner.publishing.gguf.modelfile import modelfile
from runner.publishing.gguf.projector import image_size_flags
from runner.publishing.gguf.write import find_gguf
from runner.rendering.processor_files import ProcessorFiles
from tests.rendering.test_images import renderer_of
from tests.scoring.other_vlms import other_vlm
from tests.support.cards import run_card
from tests.support.families import store_in_bf16
from tests.support.images import picture_file, plain_processor, turn
from tests.support.tiny import write_jsonl

SFT, REWARD, VISION = "rl_method=sft", "rl_method=reward", "adapter.vision=true"
FULL, BROAD = [pytest.mark.full], [pytest.mark.full, pytest.mark.broad]
# By name: the model, the overrides, and the marks.
KINDS = {
    "trained-tower": ("smolvlm", [SFT, VISION, "data.max_pixels=256"], []),
    "frozen-tower": ("qwen3_vl", ["data.max_pixels=256", "data.system=wac"], FULL),
    "whole-projector": ("gemma3", [SFT, VISION, "data.system=wac", "data.fold_system=true"], FULL),
    "full": ("mistral3", [SFT, VISION, "adapter=none", "data.max_pixels=256"], FULL),
    "reward": ("smolvlm", [REWARD], FULL),
    "qlora": ("gemma4", [SFT, VISION, "adapter=qlora"], BROAD),
    "only-the-tower": ("qwen3_5", [SFT, VISION, "adapter.targets=[qkv]"], BROAD),
    "full-frozen-tower": ("gemma4_bidirectional", [SFT, "adapter=none"], BROAD),
    "reward-trained-tower": ("gemma3", [REWARD, VISION], BROAD),
    "dora": ("qwen3_vl", [SFT, VISION, "adapter=dora"], BROAD),
}


def train(tiny, folder, name, *overrides):
    rows = [
        {"images": [picture_file(folder, seed, (40, 24)).name], "prompt": [{"role": "user", "content": "waa"}]}
        | {side: [{"role": "assistant", "content": text}] for side, text in (("chosen", "wba"), ("rejected", "wca"))}
        for seed in range(3)
    ]
    data = write_jsonl(folder / "rows.jsonl", rows)
    common = ("train.lr=0.02", "train.warmup=0", "train.batch_size=3")
    return tiny.train(f"model.path={tiny.vlm(name)}", f"data.path={data}", *common, *overrides)


def run_image_card(folder):
    """Most of transformers' processors need torchvision for their video parts, which `plain_processor` leaves out."""
    if is_torchvision_available() or ProcessorFiles(str(folder)).image_settings().get("max_image_size"):  # SmolVLM
        return run_card(folder)
    with mock.patch.object(transformers.AutoProcessor, "from_pretrained", plain_processor):
        return run_card(folder)


@torch.no_grad()
def last_logits(model, ids):
    with ImageEncoder(model, CPU).real_towers():
        return model(**pixel_inputs(model, ids), use_cache=False).logits[0, -1]


@pytest.mark.parametrize("kind", [pytest.param(kind, marks=marks) for kind, (*_, marks) in KINDS.items()])
def test_the_card_asks_about_a_picture_and_gets_the_trained_models_answer(tiny, tmp_path, kind):
    name, overrides, _ = KINDS[kind]
    run = train(tiny, tmp_path, name, *overrides)
    formats = ["hf"] if "adapter=none" in overrides else ["hf", "adapter"]
    for format in formats:
        runner.export(run.path, tmp_path / format, format=format)

    trained = TrainedModel.open(run.path, trust_code=False)
    prompter = Prompter(trained)
    cards = {folder: run_image_card(folder) for folder in (run.final, *(tmp_path / format for format in formats))}
    cards[run.final]["image"].save(tmp_path / "shown.png")
    prompt = [turn("user", tmp_path / "shown.png", "Describe this picture.")]
    if prompter.system:
        prompt.insert(0, {"role": "system", "content": prompter.system})
    if REWARD in overrides:
        ids = prompter.renderer.answered_ids(prompt, [{"role": "assistant", "content": "Hi."}])
    else:
        ids = prompter.renderer.render_prompt(prompt).ids
    expected = last_logits(trained.load(), ids)
    assert (expected - last_logits(trained.load_start(), ids)).abs().max() > 0.01

    for folder, card in cards.items():
        with torch.no_grad():
            logits = card["model"](**card["inputs"], use_cache=False).logits[0, -1]
        torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0, msg=folder.name)
        text = (folder / "README.md").read_text()
        assert str(tmp_path) not in text and "picture-" not in text and not list(folder.glob("*.png"))
        assert ("2 of the run's rows with images" in text) == (folder != run.final)


@pytest.mark.full
def test_the_cards_way_to_open_a_file_turns_a_photo_as_training_does(tiny, tmp_path):
    run = train(tiny, tmp_path, "smolvlm", SFT)
    photo, exif = tmp_path / "phone.jpg", Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # a quarter turn
    with Image.open(picture_file(tmp_path, 0, (40, 24))) as picture:
        picture.save(photo, exif=exif)

    (line,) = (line for line in (run.final / "README.md").read_text().splitlines() if line.startswith("image = "))
    opened = eval(line.partition("# or ")[2], run_image_card(run.final) | {"path": str(photo)})
    assert opened.size == (24, 40)
    assert opened.tobytes() == open_image(read_image(str(photo), tmp_path)).tobytes()


@pytest.mark.full
def test_the_check_sees_a_processor_that_lost_its_limit_and_needs_no_data(tiny, tmp_path):
    (tmp_path / "data").mkdir()
    run = train(tiny, tmp_path / "data", "smolvlm", SFT, "data.max_pixels=256")
    shutil.rmtree(tmp_path / "data")
    runner.export(run.path, tmp_path / "merged")
    assert "a built-in picture" in (tmp_path / "merged" / "README.md").read_text()
    # Away from its run, the export still keeps to the limit.
    chat = [turn("user", picture_file(tmp_path), "waa")]
    ours, theirs = (open_prompter(path, trust_code=False).renderer for path in (run.path, tmp_path / "merged"))
    assert ours.render_prompt(chat).ids == theirs.render_prompt(chat).ids

    ProcessorFiles(str(run.final)).write(run.final, ProcessorFiles(str(tiny.vlm("smolvlm"))).image_settings())
    with pytest.raises(RunFailed, match="makes other pixels"):
        runner.export(run.path, tmp_path / "adapter", format="adapter")


@pytest.mark.full
def test_a_tower_in_16_bits_is_exported_from_a_checkpoint_with_its_training(tiny, tmp_path):
    base = shutil.copytree(tiny.vlm("qwen3_vl"), tmp_path / "base")
    store_in_bf16(base)
    run = train(
        tiny, tmp_path, "qwen3_vl", f"model.path={base}", SFT, VISION, "data.max_pixels=256", "train.save_every=1"
    )
    runner.export(next(run.path.rglob("step-*")), tmp_path / "merged")
    text = (tmp_path / "merged" / "README.md").read_text()
    assert "Weights: bf16" in text and "Its processor makes the same tokens and pixels" in text
    assert run_image_card(tmp_path / "merged")["inputs"]["pixel_values"].shape[0] <= 256 // 16


def test_a_projector_is_in_the_modelfile_and_is_not_taken_for_the_model(tiny, tmp_path):
    prompter = open_prompter(tiny.vlm("smolvlm"), trust_code=False)
    lines = modelfile(prompter, "model-F32.gguf", [], "mmproj-F32.gguf").splitlines()
    assert lines[:2] == ["FROM ./model-F32.gguf", "FROM ./mmproj-F32.gguf"] and lines[2].startswith("TEMPLATE")
    for name in ("model-F32.gguf", "mmproj-F32.gguf"):
        (tmp_path / name).touch()
    assert find_gguf(tmp_path).name == "model-F32.gguf"


@pytest.mark.parametrize(
    ("name", "max_pixels", "flags"),
    [
        ("gemma4", None, "--image-min-tokens 70 --image-max-tokens 70"),
        ("qwen3_5", None, "--image-min-tokens 1 --image-max-tokens 16"),
        ("qwen3_5", 256, "--image-min-tokens 1 --image-max-tokens 4"),
        ("smolvlm", None, ""),
    ],
)
def test_llama_cpp_is_told_the_processors_sizes_with_and_without_a_limit(tiny, name, max_pixels, flags):
    assert " ".join(image_size_flags(renderer_of(tiny.vlm(name), max_pixels=max_pixels))) == flags


@pytest.mark.full
@pytest.mark.parametrize("overrides", [[], pytest.param([VISION], marks=BROAD)])
def test_gemma_4_12b_trains_on_images_and_is_exported(tiny, tmp_path, overrides):
    run = train(tiny, tmp_path, "gemma4", f"model.path={other_vlm(tiny, 'gemma4_unified')}", SFT, *overrides)
    runner.export(run.path, tmp_path / "merged")
    assert "2 of the run's rows with images" in (tmp_path / "merged" / "README.md").read_text()
    saved = ProcessorFiles(str(tmp_path / "merged")).image_settings()
    assert saved["image_processor_type"] == "Gemma4UnifiedImageProcessor"


@pytest.mark.full
def test_a_template_inside_the_processors_settings_does_not_win_over_the_runs(tiny, tmp_path):
    base = shutil.copytree(tiny.vlm("smolvlm"), tmp_path / "base")
    settings = ProcessorFiles(str(base)).read("processor_config.json")
    (base / "processor_config.json").write_text(json.dumps(settings | {"chat_template": "the base's"}))
    template = "waa" + (base / "chat_template.jinja").read_text()
    (tmp_path / "own.jinja").write_text(template)
    run = train(tiny, tmp_path, "smolvlm", f"model.path={base}", SFT, f"model.chat_template={tmp_path / 'own.jinja'}")
    assert transformers.AutoProcessor.from_pretrained(run.final).chat_template == template
