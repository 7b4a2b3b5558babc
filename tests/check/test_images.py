"""The plan of a run on images, against counted FLOPs and the tensors that autograd keeps, and its refusals."""

import re
import shutil

import pytest
from transformers import AutoConfig, AutoModelForImageTextToText

from runner.check.resolve import resolve
from runner.check.step_time import step_time
from runner.check.validate import findings
from runner.config.composition.compose import compose
from runner.config.rule import Facts
from runner.core.errors import Refusal
from runner.models.vision.cache import FOLDER
from runner.models.vision.features import compute_features
from runner.rendering.images import load_image_processor
from runner.sweep.jobs import compose_jobs
from runner.sweep.setup import prepare_sweep, read_grid
from scripts.benchmark.flops import count_flops
from tests.support.commands import command
from tests.support.images import image_file, picture_file
from tests.support.kept import keeping
from tests.support.tiny import final_weights, write_jsonl

BROAD = [pytest.mark.full, pytest.mark.broad]
FAMILIES = ["smolvlm", *(pytest.param(name, marks=pytest.mark.full) for name in ("qwen3_vl", "gemma4"))]
FAMILIES += [pytest.param(name, marks=BROAD) for name in ("gemma3", "qwen3_5", "mistral3")]


def pairs(folder, pictures):
    rows = [
        {
            "prompt": f"waa {n}",
            "chosen": "wab",
            "rejected": "wac",
            "image": str(picture_file(folder, n % pictures, (32, 32))),
        }
        for n in range(6)
    ]
    return write_jsonl(folder / "pairs.jsonl", rows)


@pytest.fixture
def on_images(tiny, tmp_path):
    """Overrides for six pairs on three pictures, with a cache of their own."""

    def overrides(*more, name="smolvlm", pictures=3):
        paths = [
            f"model.path={tiny.vlm(name)}",
            f"data.path={pairs(tmp_path, pictures)}",
            f"cache_dir={tmp_path / 'cache'}",
        ]
        return [*paths, *more]

    return overrides


def planned(tiny, overrides):
    return resolve(tiny.config(*overrides), launching=False)


def with_larger_tower(source, folder):
    """A copy of a tiny model whose tower has a real one's proportions, so that its layers are most of its work."""
    config = AutoConfig.from_pretrained(source)
    sizes = {"hidden_size": 64, "intermediate_size": 256, "depth": 4, "num_hidden_layers": 4, "head_dim": 32}
    sizes |= dict.fromkeys(["num_heads", "num_attention_heads", "num_key_value_heads"], 2)
    for key, value in sizes.items():
        if hasattr(config.vision_config, key):
            setattr(config.vision_config, key, value)
    model = AutoModelForImageTextToText.from_config(config)
    model.save_pretrained(shutil.copytree(source, folder))
    return model


@pytest.mark.parametrize("name", FAMILIES)
def test_a_towers_figures_match_its_real_pass(tiny, tmp_path, on_images, name):
    folder = tmp_path / "model"
    model = with_larger_tower(tiny.vlm(name), folder)
    processor = load_image_processor(str(folder))
    image = processor.tokenize(image_file(tmp_path, size=(32, 32)))
    with count_flops() as counted, keeping() as kept:
        features = compute_features(model, processor.model_inputs(image))

    resolution = planned(tiny, on_images(f"model.path={folder}", "adapter=none", "adapter.vision=true"))
    images = resolution.memory.images
    tower = images.tower
    assert tower.forward_flops(images.largest) == pytest.approx(counted.total, rel=0.1)
    assert 0.85 <= images.kept_bytes(resolution.config, len(image.ids)) / kept.peak <= 1.3
    assert images.largest.features * tower.feature_values * 4 == features.nbytes
    without_audio = sum(weight.numel() for key, weight in model.named_parameters() if "audio" not in key)
    assert resolution.memory.shape.parameters + tower.parameters == without_audio


@pytest.mark.full
@pytest.mark.parametrize(
    ("overrides", "forward_passes"),
    [
        ([], 3),
        (["rl_method=sft", "adapter=none", "adapter.vision=true"], None),
        pytest.param(["engine=trl"], 48, marks=BROAD),
    ],
    ids=["frozen", "trained", "TRL"],
)
def test_the_towers_work_in_a_run_is_as_counted(tiny, tmp_path, on_images, overrides, forward_passes):
    """Two epochs. Only the tower differs between the two models, so the rest drops out of the difference."""
    with_larger_tower(tiny.vlm(), tmp_path / "model")
    counted, estimated = [], []
    for model in (tiny.vlm(), tmp_path / "model"):
        # A trained tower would also share a picture between the rows of a pack, which the estimate does not foresee.
        settings = on_images(f"model.path={model}", *overrides, pictures=3 if forward_passes else 6)
        resolution = planned(tiny, settings)
        images = resolution.memory.images
        estimated.append(images.run_flops(resolution.config, 12))
        with count_flops() as flops:
            run = tiny.train(*settings)
        counted.append(flops.total)
    assert estimated[1] - estimated[0] == pytest.approx(counted[1] - counted[0], rel=0.15)

    if forward_passes:
        assert estimated[1] == forward_passes * images.tower.forward_flops(images.mean)
    else:
        trained = sum(weight.numel() for weight in final_weights(run).values())
        assert resolution.memory.estimate.parts["optimizer"] == 8 * trained
    if not overrides:  # each file has a small header, and both towers' features are there
        on_disk = sum(file.stat().st_size for file in (tmp_path / "cache" / FOLDER).rglob("*.safetensors"))
        assert images.feature_bytes(resolution.config) == pytest.approx(on_disk / 2, rel=0.15)


def test_a_frozen_tower_is_whole_and_unquantized_on_every_process(tiny, on_images):
    overrides = on_images("adapter=qlora", "hardware=8xa100", "hardware.strategy=fsdp", "train.batch_size=8")
    memory = planned(tiny, overrides).memory
    assert memory.estimate.parts["vision tower"] == 2 * 5344
    assert "tower activations" not in memory.estimate.parts
    # Each of the 8 processes may hold 3 pictures of 20 features, which are 32 wide.
    assert memory.host.parts["image features"] == 8 * 3 * 20 * 32 * 2


def test_a_run_on_text_counts_no_tower(tiny):
    memory = planned(tiny, [f"model.path={tiny.vlm()}"]).memory
    assert memory.tower is None and not [name for name in memory.estimate.parts if re.search("tower|image", name)]


def test_the_tower_lengthens_a_step_less_the_more_epochs_share_its_features(tiny, on_images):
    def added_seconds(steps):
        resolution = planned(tiny, on_images("hardware=1xa100", f"train.max_steps={steps}"))
        arguments = (resolution.config, resolution.memory.shape, resolution.data)
        with_tower = step_time(*arguments, images=resolution.memory.images)
        return with_tower.device_seconds - step_time(*arguments).device_seconds

    assert added_seconds(1) == pytest.approx(4 * added_seconds(4)) and added_seconds(1) > 0


def test_plan_shows_the_images_and_the_tower(tiny, on_images, capsys):
    status, out, _ = command(capsys, "plan", *tiny.overrides(*on_images()))
    assert status == 0 and "Images: 3, of 33 tokens" in out and "5,344 in the vision tower" in out


def test_a_run_that_does_not_fit_is_told_a_limit_on_pixels_with_which_it_does(tiny, on_images):
    overrides = on_images("rl_method=sft", "adapter=qlora", "train.gradient_checkpointing=true", "hardware=1xa100")
    overrides += ["train.recomputed_layers=auto", "hardware.cpu_offload=false"]

    def memory(gib, *more):
        return planned(tiny, [*overrides, f"hardware.memory_gib={gib}", "skip_memory_check=true", *more]).memory

    too_little = (memory(1).estimate.total - 1024) / 2**30
    fix = memory(too_little).fix
    assert re.fullmatch(r"data.max_pixels=\d+", fix)
    fixed = memory(too_little, fix)
    assert fixed.estimate.total <= fixed.available and fixed.images.largest.tokens < 33


@pytest.mark.parametrize(
    ("name", "overrides", "rule"),
    [
        ("gemma3", ["data.max_pixels=64"], "max-pixels-of-a-fixed-size"),
        ("smolvlm", ["engine=trl", "rl_method=reward"], "images-on-trl"),
    ],
)
def test_a_run_on_images_is_refused_by_what_its_files_show(tiny, on_images, name, overrides, rule):
    with pytest.raises(Refusal, match=rule):
        planned(tiny, on_images(*overrides, name=name))


def test_a_key_for_images_is_refused_on_text_and_warned_of_on_a_stream(tiny):
    overrides = [f"model.path={tiny.vlm()}", "data.max_pixels=256"]
    with pytest.raises(Refusal, match="image-key-without-images"):
        planned(tiny, overrides)
    assert "stream-starts-without-images" in planned(tiny, [*overrides, "data.streaming=true"]).warnings[0]


@pytest.mark.full
def test_a_sweep_leaves_a_key_for_images_out_of_the_jobs_that_cannot_read_it(tiny, tmp_path, on_images):
    def checked(*overrides):
        given = tiny.overrides(*on_images("data.eval_fraction=0.4", f"output_dir={tmp_path / 'sweep'}", *overrides))
        grid, _ = read_grid(given)
        jobs = prepare_sweep(grid, compose_jobs(grid, False)).jobs
        return [(job.config.data.max_pixels, job.config.adapter.vision) for job in jobs]

    models = f"model.path={tiny.vlm()},{tiny.vlm('gemma3')}"
    keys = ["data.max_pixels=256", "adapter.vision=true"]
    assert checked(models, *keys) == [(256, True), (None, True)]
    assert checked(f"data.path={pairs(tmp_path, 3)},{tiny.pairs}", *keys) == [(256, True), (None, False)]
    with pytest.raises(Refusal, match=r"2 of 4 jobs[\s\S]*max-pixels-of-a-fixed-size"):
        checked(models, "data.max_pixels=256,1024")
    with pytest.raises(Refusal, match=r"2 of 2 jobs[\s\S]*image-key-without-images"):
        checked(f"data.path={tiny.pairs}", "train.seed=1,2", *keys)


def test_a_text_model_beside_a_processors_files_is_refused(tiny, tmp_path, on_images):
    folder = shutil.copytree(tiny.vlm(), tmp_path / "text-only")
    AutoConfig.from_pretrained(folder).text_config.save_pretrained(folder)
    with pytest.raises(Refusal, match="model-without-vision"):
        planned(tiny, on_images(f"model.path={folder}"))


ON_TRL = ["engine=trl", "hardware=8xa100"]
TRL_VLLM = ["rl_method=grpo", "rl_method.rewards=[length:9]", *ON_TRL, "engine.vllm.mode=server"]
REENTRANT = ["train.gradient_checkpointing=true", "train.use_reentrant=true", "hardware=8xa100"]


@pytest.mark.parametrize(
    ("overrides", "trips", "passes", "rule"),
    [
        ([*ON_TRL, "hardware.strategy=zero3"], {}, {"has_images_in_every_row": True}, "images-on-trl"),
        ([*ON_TRL, "model.attention=flash"], {"model": {"model_type": "gemma3_text"}}, {}, "images-on-trl"),
        (TRL_VLLM, {}, {"has_images": None}, "images-with-vllm"),
        ([*REENTRANT, "adapter.vision=true"], {}, None, "trained-tower-across-processes"),
        (
            [*ON_TRL, "adapter=prompt_tuning", "adapter.vision=true"],
            {"has_images": None},
            None,
            "images-with-prompt-tuning",
        ),
    ],
)
def test_other_ways_to_trip_a_rule_on_images(overrides, trips, passes, rule):
    def tripped(facts):
        return {each.name for each, _ in findings(compose(overrides), Facts(**{"has_images": True} | facts))}

    assert rule in tripped(trips)
    assert passes is None or rule not in tripped(passes)


@pytest.mark.full
def test_a_run_that_continues_another_keeps_its_limit_on_pixels(tiny, on_images):
    earlier = tiny.train(*on_images("data.max_pixels=256", "train.max_steps=1"))
    later = planned(tiny, on_images(f"init_from={earlier.path}"))
    assert later.config.data.max_pixels == 256 and later.memory.images.largest.tokens == 7
    assert planned(tiny, [f"model.path={tiny.vlm()}", f"init_from={earlier.path}"]).memory.images is None


@pytest.mark.full
@pytest.mark.parametrize(("preset", "published"), [("smolvlm-256m", 256_484_928), ("smolvlm-2b", 2_246_272_880)])
def test_a_preset_is_planned_with_its_tower_without_its_files(preset, published):
    overrides = [f"model={preset}", "rl_method=sft", "adapter=none", "adapter.vision=true", "hardware=1xa100"]
    resolution = resolve(compose(overrides), launching=False)
    memory = resolution.memory
    assert memory.shape.parameters + memory.tower.parameters == published
    assert memory.estimate.parts["optimizer"] == 8 * published and "No image is counted" in resolution.warnings[-1]
