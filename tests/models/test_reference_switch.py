"""The quick switch to the reference gives what peft's own switches do, and leaves the policy as it was."""

import pytest
import torch
from peft import LoraConfig, get_peft_model

from runner.models.adapters.reference import ReferenceSwitch, add_reference_adapter
from runner.models.fusion.linear import fuse_lora
from tests.support.tiny import make_model


def adapted_model():
    """The embedding's adapter is not fused, so peft's switch and the quick one work together."""
    return get_peft_model(
        make_model(), LoraConfig(target_modules=["q_proj", "v_proj", "embed_tokens"], init_lora_weights=False)
    )


@pytest.mark.parametrize("tokens", [3, 20])  # so few rows go to peft's own forward
@pytest.mark.parametrize("is_continued", [False, True])
@torch.no_grad()
def test_the_reference_is_the_start_and_the_policy_returns(tokens, is_continued):
    ids, model, start = torch.arange(6, 6 + tokens)[None], adapted_model(), make_model()
    if is_continued:
        start = adapted_model()
        add_reference_adapter(model)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    for parameter in trained:
        parameter.add_(0.05)
    policy = model(ids).logits
    fuse_lora(model)

    with pytest.raises(KeyboardInterrupt), ReferenceSwitch(model, model, under_fsdp=False)():
        reference = model(ids).logits
        raise KeyboardInterrupt
    torch.testing.assert_close(reference, start(ids).logits, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(model(ids).logits, policy, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(policy, reference, atol=0.01) and all(parameter.requires_grad for parameter in trained)
