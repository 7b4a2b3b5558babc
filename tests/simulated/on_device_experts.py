"""A mixture's experts on the simulated device: what they launch, where the host waits, and what they compute."""

from dataclasses import dataclass

import pytest
import torch

import runner
from runner.config.sections.hardware import KERNELS
from runner.models.base.loading import load_base, training_options
from runner.models.start import find_start
from runner.specs.from_config import policy_spec
from runner_kernels import grouped as stacks
from runner_kernels.grouped_products import grouped_matmul, grouped_outer_product
from runner_kernels.triton_ops import grouped
from scripts.gpu import runs
from scripts.gpu.check import Setting
from tests.simulated import counters
from tests.simulated.device import compute_capability, launches, on_host, triton_kernels, waits
from tests.simulated.on_device import GPU
from tests.support.families import FAMILIES
from tests.support.tiny import column

CUDA = torch.device("cuda", 0)
FEW, MANY = 4, 16
COUNT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts")
# Only the experts' kernel is left on, so that no other is counted or interpreted.
SHORT = ("train.batch_size=2", "train.lr=0.0005", *(f"kernels.{kernel}=off" for kernel in KERNELS))
SAMPLING = "rl_method.max_completion_length=3"
noted = []


@dataclass
class StepCounter(runner.Plugin):
    def step_finished(self, line):
        noted.append((launches.copy(), waits.copy()))
        launches.clear()
        waits.clear()


@pytest.fixture
def quick_triton(monkeypatch):
    """Triton's launches are counted, but PyTorch fills their outputs, since the interpreter would take minutes."""

    def fill_with(owner, name, plain):
        launch = getattr(owner, name)

        def filled(*arguments):
            out = launch(*arguments)
            with counters.one_operation("stand-in", launched=0):  # on the host, where no operator is simulated
                hosted = [on_host(given.detach()) if torch.is_tensor(given) else given for given in arguments]
                on_host(out).copy_(plain(*hosted))
            return out

        monkeypatch.setattr(owner, name, filled)

    fill_with(grouped, "product", grouped_matmul)
    fill_with(grouped, "outer_product", grouped_outer_product)
    fill_with(stacks.StackQuantization, "dequantize_routed", lambda how, stored, ends: how.dequantize(stored))
    monkeypatch.setattr("runner_kernels.logprob.runs_triton", lambda _: False)  # a teacher has it whatever the switches
    with triton_kernels(compute=False):
        yield


def mixture(tiny, family, experts):
    key = next(key for key in COUNT_KEYS if key in FAMILIES[family].text)
    return tiny.family(family, **{key: experts})


def second_step(tiny, family, experts, settings):
    """Return the launches and the waits of a whole step."""
    model = mixture(tiny, family, experts)
    words = settings.format(model=model).split()
    tiny.train(*GPU, *SHORT, f"model.path={model}", f"plugins=[{__name__}.StepCounter]", *words)
    return noted[-1]


def operators(launched):
    return {name for _, name in launched}


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_moe", "rl_method=sft adapter.r=3 model.router_aux_loss_coef=0.01"),
        ("qwen3_moe", "rl_method=sft adapter.experts=false"),
        ("gpt_oss", "rl_method=kto adapter=qlora train.gradient_checkpointing=true"),
        ("qwen3_moe", "rl_method=dpo adapter=none engine=trl"),  # with a copy as its reference
        ("qwen3_moe", f"rl_method=distill rl_method.teacher={{model}} {SAMPLING} hardware.dtype=fp32"),
    ],
)
def test_launches_and_waits_do_not_grow_with_the_experts(tiny, quick_triton, monkeypatch, family, settings):
    monkeypatch.setattr(stacks, "MAX_WEIGHTS_PER_CALL", 1)  # as at real sizes, bitsandbytes would need several calls
    few, many = (second_step(tiny, family, experts, settings) for experts in (FEW, MANY))
    assert few == many
    launched, waited = many
    assert "triton product_kernel" in operators(launched) and "_grouped_mm" not in operators(launched)
    assert not [line for line in waited if "grouped" in line or "experts" in line]


def loaded_model(tiny, family, experts, *settings):
    """Return the model on the device, loaded as a run loads it."""
    spec = policy_spec(tiny.config(f"model.path={mixture(tiny, family, experts)}", "hardware.dtype=bf16", *settings))
    return load_base(find_start(spec), training_options(spec), CUDA)


def counts_of_a_pass(model):
    ids = torch.arange(5, 17, device=CUDA)[None]
    for _ in range(2):  # the first has the self-check
        launches.clear()
        waits.clear()
        with torch.autocast("cuda", torch.bfloat16):
            model(input_ids=ids, use_cache=False).logits.sum().backward()
    return launches.copy()


@pytest.mark.parametrize("family", ["qwen3_5_moe", "granite4_h", "gpt_oss", "nemotron_h", "deepseek_v3", "llama4"])
def test_other_routers_and_experts_have_no_launch_for_each_expert(tiny, quick_triton, family):
    few, many = (counts_of_a_pass(loaded_model(tiny, family, experts, "adapter=none")) for experts in (FEW, MANY))
    assert few == many


def test_the_device_differentiates_the_complex_product_of_llama_4s_rotary_embedding():
    x = torch.tensor([1 + 2j], device=CUDA, requires_grad=True)
    torch.view_as_real(x * torch.tensor([3 + 4j], device=CUDA))[:, 0].sum().backward()
    assert x.grad.tolist() == [3 - 4j]


def test_full_tuning_on_hopper_takes_pytorchs_kernel(tiny):
    with compute_capability(9, 0), triton_kernels():
        few, many = (counts_of_a_pass(loaded_model(tiny, "gpt_oss", count, "adapter=none")) for count in (FEW, MANY))
    assert few == many and "_grouped_mm" in operators(many) and "triton product_kernel" not in operators(many)


def test_without_triton_the_launches_grow_with_the_experts(tiny):
    few, many = (second_step(tiny, "qwen3_moe", experts, "rl_method=sft") for experts in (FEW, MANY))
    products = sum(count for line, count in many[1].items() if "grouped_products.py" in line)
    assert products >= 24 and many[0].total() - few[0].total() == products * (MANY - FEW)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gpt_oss", "adapter=none hardware.dtype=fp32"),
        ("qwen3_moe", "adapter=qlora adapter.r=3 hardware.dtype=fp32 train.gradient_checkpointing=true"),
    ],
)
def test_a_run_on_triton_equals_one_on_pytorch(tiny, family, settings):
    overrides = (
        *GPU,
        *SHORT,
        f"model.path={tiny.family(family)}",
        "rl_method=sft",
        "train.warmup=0",
        *settings.split(),
    )
    plain = tiny.train(*overrides)
    with triton_kernels():
        ours = tiny.train(*overrides)
    assert "Triton is not installed" in plain.log_file.read_text() and "kernel is off" not in ours.log_file.read_text()
    for key in ("loss", "grad_norm"):
        assert column(ours, key) == pytest.approx(column(plain, key), rel=1e-4)


@pytest.mark.parametrize(
    ("capability", "fault", "reason"),
    [((8, 9), lambda *_: 1 / 0, "raised ZeroDivisionError"), ((7, 5), None, "only on Ampere")],
)
def test_a_kernel_that_cannot_run_steps_aside(tiny, monkeypatch, caplog, capability, fault, reason):
    monkeypatch.setattr(grouped, "product", fault)
    model = loaded_model(tiny, "qwen3_moe", FEW, "adapter=none")
    with compute_capability(*capability), triton_kernels():
        launched = counts_of_a_pass(model)
    assert caplog.text.count(reason) == 1 and not [name for name in operators(launched) if "triton" in name]
    assert all(weight.grad.isfinite().all() for weight in model.parameters())


def test_the_gpu_check_expects_the_slower_path_only_before_ampere(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_80"])
    setting = Setting(CUDA, torch.float32, is_small=True, scratch=tmp_path)
    overrides = (*SHORT, "rl_method=sft", "train.max_steps=1", "model.attention=sdpa")
    with compute_capability(7, 5), triton_kernels():
        passed, figures = runs.check_against_cpu(setting, "qwen3_moe", *overrides)
    assert passed and "only on Ampere" in str(figures["warnings"])
    passed, figures = runs.check_against_cpu(setting, "qwen3_moe", *overrides)
    assert not passed and "Triton is not installed" in str(figures["warnings"])


@pytest.mark.parametrize("settings", ["rl_method=sft adapter=qlora", "rl_method=dpo adapter=none engine=trl"])
def test_switching_all_kernels_off_includes_this_one(tiny, settings):
    model = f"model.path={tiny.family('qwen3_moe')}"
    launches.clear()
    with triton_kernels(compute=False):
        run = tiny.train(*GPU, model, "train.batch_size=2", "train.max_steps=1", "kernels.all=off", *settings.split())
    assert "_grouped_mm" in operators(launches) and not [name for name in operators(launches) if "triton" in name]
    assert "kernel is off" not in run.log_file.read_text()


def test_the_self_check_works_within_inference_mode(tiny, quick_triton, caplog):
    model = loaded_model(tiny, "qwen3_moe", FEW)
    launches.clear()
    with torch.inference_mode():
        model.model.layers[0].mlp(torch.ones(1, 3, model.config.hidden_size, device=CUDA, dtype=torch.bfloat16))
    assert "kernel is off" not in caplog.text and "triton outer_product_kernel" in operators(launches)
