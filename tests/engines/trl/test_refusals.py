"""What the TRL engine cannot honour is refused by `plan`, before any weights load."""

import pytest

from runner.check.resolve import resolve
from runner.core.errors import Refusal
from runner.engines.trl.arguments import run_arguments
from runner.engines.trl.choice import choose_trainer
from runner.specs.from_config import trl_spec
from tests.engines.trl.support import CUSTOM, ONLINE

GRPO = " ".join(["rl_method=grpo", *ONLINE])
VLLM = f"{GRPO} hardware=8xa100 train.batch_size=8 engine.vllm.mode="


def planned(tiny, settings):
    return resolve(tiny.config("engine=trl", *settings.split()), launching=False).config


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("engine.args.ld_alpa=1", "Did you mean ld_alpha"),
        ("engine.args.beta=0.2", "set rl_method.beta instead"),
        ("rl_method=simpo engine.args.simpo_gamma=1", "set rl_method.gamma instead"),
        ("rl_method.rpo_alpha=1 engine.args.loss_type=hinge", "is set by rl_method=dpo"),
        ("engine.args.learning_rate=0.1", "use train.lr instead"),
        ("engine.args.per_device_train_batch_size=2", "use engine.micro_batch instead"),
        ("engine.args.padding_free=true", "SFTTrainer only"),
        ("engine.args.dataloader_num_workers=2", "cannot be honoured"),
        ("engine.args.ld_alpha=half", "TRL expects"),
        ("engine.args.loss_type=hinje", "Did you mean hinge"),
        ("engine.args.loss_weights=[1,2]", "DPOConfig refuses"),
        ("engine.trainer_cls=no_such_package.Trainer", "Cannot load the trainer class"),
        ("engine.trainer_cls=trl.DPOTrainr", "Did you mean DPOTrainer"),
        ("engine.trainer_cls=math.pi", "is not a class"),
        (f"engine.trainer_cls='{CUSTOM}:OwnRows'", "get_train_dataloader would never run"),
        ("rl_method=kto engine.micro_batch=1", "engine.micro_batch=2"),
        ("hardware=2xcpu hardware.context_parallel=2", "engine=packed"),
        ("adapter.targets=[q_proj,lm_head]", "remove lm_head"),
        ("adapter=prompt_tuning hardware=2xcpu hardware.strategy=fsdp", "peft saves a tuned prompt"),
        ("engine=packed adapter=prompt_tuning", "engine=trl"),
        ("engine.vllm.mode=server", "samples nothing"),
        (f"{GRPO} engine.args.vllm_model_impl=transformers", "engine.vllm.mode is none"),
        (f"{VLLM}server engine.vllm.sleep_mode=true", "no effect with engine.vllm.mode=server"),
        (f"{VLLM}server rl_method.top_p=0.9", "GRPOConfig refuses"),
    ],
)
def test_refused(tiny, settings, message):
    with pytest.raises(Refusal, match=message):
        planned(tiny, settings)


def test_sdpa_is_refused_where_it_would_drop_soft_capping(tiny):
    with pytest.raises(Refusal, match="soft-capping"):
        planned(tiny, f"model.path={tiny.model('gemma2')} model.attention=sdpa")


@pytest.mark.parametrize("method", ["grpo", "rloo"])
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (
            "server engine.vllm.server_url=http://127.0.0.1:9 engine.vllm.server_timeout=5 engine.vllm.group_port=7",
            {"mode": "server", "server_base_url": "http://127.0.0.1:9", "server_timeout": 5, "group_port": 7},
        ),
        (
            "colocate engine.vllm.gpu_memory_utilization=0.5 engine.vllm.tensor_parallel_size=2 "
            "engine.vllm.sleep_mode=true data.max_length=200",
            {
                "mode": "colocate",
                "gpu_memory_utilization": 0.5,
                "tensor_parallel_size": 2,
                "enable_sleep_mode": True,
                "max_model_length": 200,
            },
        ),
    ],
)
def test_vllm_settings_reach_trl(tiny, method, settings, expected):
    config = planned(tiny, f"{VLLM}{settings} rl_method={method}")
    choice = choose_trainer(config.rl_method, config.engine.trainer_cls, None)
    arguments = run_arguments(trl_spec(config), config.rl_method, choice, total_steps=1, micro_batch=1)
    assert arguments["use_vllm"] and arguments.keys() <= choice.fields.keys()
    if method == "grpo":
        expected = expected | {"importance_sampling_mode": "token_truncate"}
    assert {name.removeprefix("vllm_"): v for name, v in arguments.items() if name.startswith("vllm_")} == expected
