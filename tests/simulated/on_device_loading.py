"""Loading a quantized base on the simulated device: where the work is done, what it holds, and what `plan` expects."""

import ctypes
from functools import cache, partial

import numpy
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import runner
from runner.check.memory.loading import loading_peak
from runner.check.resolve import resolve
from runner.core.machine import GIB
from runner.engines.job import open_job
from runner.engines.packed import setup
from runner.engines.packed.strategies import DdpStrategy, FsdpStrategy
from runner.engines.parallel.state import OptimizerState, gather_fsdp_tensor, gather_state_dict
from runner.engines.parallel.world import World
from runner.engines.trl import train as trl_engine
from runner.engines.trl.strategies import TrlFsdpStrategy
from runner.models.experts.stacks import dense_stack
from runner.models.saving.writing import save_model
from runner.models.trained import TrainedModel
from runner.runs.checkpoints import write_checkpoint
from runner.runs.folder import RunFolder
from tests.simulated.device import operations
from tests.simulated.host_memory import measure_peaks, measure_resident
from tests.simulated.on_device import GPU
from tests.support.stored_formats import as_bf16, as_fp8, as_mxfp4, assert_same_bytes, store_with_twin

DEVICE = torch.device("cuda", 0)
MB = 10**6
# So large that the weights outweigh Python's own objects, and so deep that the model outweighs two of its tensors.
DEEP = {"hidden_size": 256, "num_hidden_layers": 4}
MODELS = {
    "mxfp4": ("gpt_oss", as_mxfp4),
    "bf16": ("gpt_oss", as_bf16),
    "fp8 by expert": ("qwen3_moe", as_fp8),
    "bf16 dense": ("llama", as_bf16),
}
SIZES = {
    "gpt_oss": DEEP | {"intermediate_size": 256, "num_local_experts": 8, "layer_types": 4 * ["full_attention"]},
    "qwen3_moe": DEEP | {"moe_intermediate_size": 512, "num_experts": 8},
}


@cache
def stored(tiny, name, is_large=True):
    """The model's folder, and that of a twin with the same values in bf16."""
    family, store = MODELS[name]
    source = tiny.family(family, **(SIZES[family] if is_large else {}))
    return store_with_twin(source, tiny.root / f"{name}-{is_large}".replace(" ", "-"), store, torch.bfloat16)


def job_of(tiny, path, *overrides):
    run = tiny.resolved(*GPU, "rl_method=sft", f"model.path={path}", *overrides)
    folder = RunFolder(run.output_dir)
    folder.path.mkdir()
    return open_job(run, folder, World(DEVICE))


def load(job, strategy):
    """The policy as the first process has it before anything is sharded."""
    if strategy == "fsdp on trl":
        return trl_engine.load_model(job, TrlFsdpStrategy(job.run.strategy, job.world).load_device)
    strategies = {"ddp": DdpStrategy, "fsdp": FsdpStrategy}
    return setup.load_model(job, strategies[strategy](job.run.strategy, job.world), trainable=True)


@cache
def warm_up(tiny, name):
    """Imports and caches fill once."""
    load(job_of(tiny, stored(tiny, name, False)[0], "adapter=qlora"), "fsdp")


def measured_load(tiny, name, strategy, *overrides):
    warm_up(tiny, name)
    job = job_of(tiny, stored(tiny, name)[0], *overrides)
    with measure_peaks() as peaks:
        model = load(job, strategy)
    return model, peaks


def size_of(model):
    return sum(tensor.nbytes for tensor in model.state_dict().values())


def largest_in_bf16(tiny, name):
    plain = AutoModelForCausalLM.from_pretrained(stored(tiny, name)[1], use_kernels=False)
    return 2 * max(weight.numel() for weight in plain.parameters())


def quantizations():
    return sum(count for (_, name), count in operations.items() if name in ("quantize_4bit", "int8_vectorwise_quant"))


@pytest.mark.parametrize(
    ("name", "strategy"),
    [("mxfp4", "ddp"), ("mxfp4", "fsdp"), ("bf16", "ddp"), ("bf16", "fsdp"), ("fp8 by expert", "fsdp")],
)
def test_loading_holds_the_quantized_model_and_two_tensors_at_most(tiny, name, strategy):
    model, peaks = measured_load(tiny, name, strategy, "adapter=qlora", "adapter.r=1")
    largest = largest_in_bf16(tiny, name)
    assert peaks.host + peaks.device < size_of(model) + 2 * largest + 2 * MB * (name == "fp8 by expert")
    if strategy == "fsdp":  # the GPU sees one piece at a time
        assert 0 < peaks.device < largest / 2
    else:  # and the host holds no tensor
        assert peaks.host < largest

    eight_gpus = ["hardware=8xa100", f"hardware.strategy={strategy}", "adapter=qlora", "adapter.r=1"]
    assert_planned(tiny, name, eight_gpus, peaks)


@pytest.mark.parametrize(
    ("family", "store", "sizes"),
    [
        (
            "gpt_oss",
            as_mxfp4,
            {"intermediate_size": 1024, "num_local_experts": 4, "layer_types": 2 * ["full_attention"]},
        ),
        ("llama", as_bf16, {"intermediate_size": 8192}),
    ],
    ids=["mxfp4", "bf16"],
)
def test_the_process_holds_no_more_either(tiny, tmp_path, family, store, sizes):
    """Its resident memory has the temporary tensors inside operators too, and the holes in the heap."""
    largest = 2 * 512 * 8192
    source = tiny.family(family, hidden_size=512, num_hidden_layers=2, **sizes)
    path = store_with_twin(source, tmp_path, store, torch.bfloat16)[0]
    warm_up(tiny, "mxfp4")
    for strategy in ("ddp", "fsdp"):
        job = job_of(tiny, path, "adapter=qlora", "adapter.r=1")
        with measure_resident() as samples:
            size = size_of(load(job, strategy))
        assert size / 2 < max(samples) < size + 2 * largest


@pytest.mark.parametrize(("name", "strategy", "adapter"), [("mxfp4", "fsdp", "lora"), ("bf16", "fsdp", "none")])
def test_plan_knows_what_an_unquantized_model_needs_to_load(tiny, name, strategy, adapter):
    settings = [f"adapter={adapter}"]
    _, peaks = measured_load(tiny, name, strategy, *settings)
    assert_planned(tiny, name, ["hardware=8xa100", f"hardware.strategy={strategy}", *settings], peaks)


def assert_planned(tiny, name, overrides, peaks):
    """The estimates are 1 to 1.4 times the peaks, give or take Python's objects, which the runtime covers."""
    config = tiny.config("rl_method=sft", f"model.path={stored(tiny, name)[0]}", "train.batch_size=8", *overrides)
    resolution = resolve(config, launching=False)
    planned = loading_peak(resolution.config, resolution.memory.shape)
    on_host = resolution.memory.host.parts["loading"]
    assert peaks.host - 2 * MB <= on_host <= 1.4 * peaks.host
    assert peaks.device <= planned.device_model + planned.device_passing <= 1.4 * peaks.device + MB


@pytest.mark.parametrize(
    "allocate",
    [bytes, lambda size: numpy.ones(size, "uint8"), lambda size: torch.ones(size, dtype=torch.uint8), "malloc"],
)
def test_the_measure_sees_all_host_memory_but_mapped_files(tmp_path, allocate):
    (tmp_path / "file").write_bytes(bytes(8 * MB))
    with measure_peaks() as unseen:
        mapped = torch.from_file(str(tmp_path / "file"), size=8 * MB, dtype=torch.uint8)
        kept = torch.nn.Parameter(mapped.to(DEVICE), requires_grad=False)
    assert unseen.host < MB and unseen.device == kept.nbytes

    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    with measure_peaks() as peaks:
        if allocate == "malloc":  # as a library in C or Rust does, while a weight is loaded
            block = ctypes.c_void_p(libc.malloc(8 * MB))
            torch.nn.Linear(1, 1)
            libc.free(block)
        else:
            allocate(8 * MB)
    assert peaks.host == pytest.approx(8 * MB, rel=0.1)


@pytest.mark.parametrize(
    ("name", "strategy", "settings"),
    [
        ("mxfp4", "fsdp", "adapter=qlora"),
        ("fp8 by expert", "fsdp on trl", "adapter=qlora engine=trl"),
        ("bf16 dense", "fsdp", "adapter=qlora adapter.quantization=fp4 adapter.double_quant=true"),
        ("mxfp4", "ddp", "adapter=lora8bit"),
    ],
)
def test_every_weight_is_quantized_on_the_device_to_the_bytes_of_its_twin(tiny, name, strategy, settings):
    packed, twin = stored(tiny, name, False)
    operations.clear()
    expected = load(job_of(tiny, twin, *settings.split()), "ddp")
    on_one_gpu = quantizations()
    operations.clear()
    model = load(job_of(tiny, packed, *settings.split()), strategy)
    assert quantizations() == on_one_gpu > 0
    assert_same_bytes(model, expected)
    if strategy != "ddp":
        assert {tensor.device.type for tensor in model.state_dict().values()} == {"cpu"}


def test_the_bytes_are_those_of_plain_transformers(tiny):
    packed, twin = store_with_twin(tiny.family("llama"), tiny.root / "dense-fp8", as_fp8, torch.bfloat16)
    settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    expected = AutoModelForCausalLM.from_pretrained(
        twin, quantization_config=settings, device_map={"": DEVICE}, use_kernels=False
    )
    assert_same_bytes(
        load(job_of(tiny, packed, "adapter=qlora", "adapter.double_quant=true"), "fsdp").unload(), expected
    )


def test_a_merged_export_quantizes_on_the_device_that_training_did(tiny, tmp_path):
    run = tiny.train(*GPU, "adapter=qlora", f"model.path={stored(tiny, 'mxfp4', False)[0]}", "rl_method=sft")
    operations.clear()
    trained = TrainedModel.open(run.path, trust_code=False).load()
    in_one_load = quantizations()
    operations.clear()
    runner.export(run.path, tmp_path / "out", dtype="fp32")
    assert quantizations() == 3 * in_one_load > 0  # to merge, and for the check of the trained model and of its start

    experts = trained.get_base_model().model.layers[0].mlp.experts.get_base_layer()
    exported = load_file(tmp_path / "out" / "model.safetensors")["model.layers.0.mlp.experts.down_proj"]
    torch.testing.assert_close(exported, dense_stack(experts, "down_proj").cpu().float(), atol=0.02, rtol=0)


@pytest.mark.parametrize(("free_gib", "total_gib"), [(39, 80), (1.5, 2)])
def test_a_merged_export_leaves_a_gpu_without_room_alone(tiny, tmp_path, monkeypatch, free_gib, total_gib):
    run = tiny.train(*GPU, "adapter=qlora", "rl_method=sft")
    runner.export(run.path, tmp_path / "idle", dtype="fp32")

    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device=None: (free_gib * GIB, total_gib * GIB))
    operations.clear()
    runner.export(run.path, tmp_path / "busy", dtype="fp32")
    assert quantizations() == 0
    idle, busy = (load_file(tmp_path / name / "model.safetensors") for name in ("idle", "busy"))
    torch.testing.assert_close(busy, idle)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_plan_knows_what_saving_needs(tiny, tmp_path, strategy):
    settings = [
        "rl_method=sft",
        "adapter=none",
        f"model.path={stored(tiny, 'fp8 by expert')[1]}",
        "train.optimizer=sgd",
    ]
    config = tiny.config(*settings, "hardware=8xa100", f"hardware.strategy={strategy}", "train.batch_size=8")
    planned = resolve(config, launching=False).memory.host.parts
    job = job_of(tiny, stored(tiny, "fp8 by expert")[1], *settings)
    model = load(job, "ddp")

    with measure_peaks() as final:
        gathered = None
        if strategy == "fsdp":
            gathered = gather_state_dict(model, partial(gather_fsdp_tensor, device=DEVICE), keep=True)
        save_model(tmp_path, model, job.tokenizer, job.run.policy, gathered)
    assert planned["final weights"] == pytest.approx(final.host, rel=0.1)

    if strategy == "ddp":
        weights = dict(model.named_parameters())
        state = OptimizerState(weights, torch.optim.SGD(weights.values()), job.world)
        with measure_peaks() as checkpoint:
            write_checkpoint(job.folder, 1, state.export(), {})
        assert planned["checkpoint"] == pytest.approx(checkpoint.host, rel=0.1)


def test_the_gpu_checks_at_small_sizes(tmp_path):
    from scripts.gpu import loading
    from scripts.gpu.check import Setting

    for check in loading.checks(Setting(DEVICE, torch.bfloat16, True, tmp_path)):
        if "FSDP" not in check.name:  # the simulation has no NCCL
            passed, figures = check.run()
            assert passed, (check.name, figures)
