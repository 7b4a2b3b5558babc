"""Checks that a server applies every part of the run's adapter.

vLLM accepts factors for a layer that it has no LoRA on, or knows by another name, and samples without them. A new
adapter changes nothing, so comparing log-probs before training would not show that.
"""

import logging
from functools import partial

from runner.core.errors import Refusal
from runner.rollout.generator import GeneratorFailed
from runner.rollout.vllm.adapter import EXPERTS, AdapterWriter
from runner.rollout.vllm.generator import Turn, complete_test_prompt
from runner.rollout.vllm.weights import AdapterSender

log = logging.getLogger(__name__)

PROBE_TOKENS = 8


def check_adapter_is_applied(writer: AdapterWriter, sender: AdapterSender, context: int) -> None:
    """Refuse a server that ignores the adapter on some kind of layer. `context` is how many tokens it reads.

    If it does not take the experts' fused form, the writer is switched to a pair of tensors for each expert.
    """
    ignored = []
    for kind in writer.kinds:
        if kind == EXPERTS and writer.needs.mixed_expert_formats:
            if _takes_fused_experts(writer, sender, context):
                continue
            writer.fuses_experts = False
            log.info("The experts' adapters are sent one by one. --enable-mixed-moe-lora-format would make it faster.")
        if not _is_applied(kind, writer, sender, context):
            ignored.append(kind)
    if ignored:
        raise Refusal(
            f"The vLLM server at {sender.client.address} ignores the adapter on {', '.join(ignored)}, so it would not "
            f"sample from the policy. It needs {' '.join(writer.needs.arguments)}, and no --lora-target-modules. If it "
            "was started so, vLLM has no LoRA on those layers: name the others in adapter.targets, or set "
            "rollout.backend=native."
        )


def _takes_fused_experts(writer: AdapterWriter, sender: AdapterSender, context: int) -> bool:
    """True if the server loads and applies an adapter in which all experts share their tensors."""
    try:
        return _is_applied(EXPERTS, writer, sender, context)
    except GeneratorFailed as error:  # with any other cause, the next probe fails too
        log.debug("The server did not take fused experts: %s", error)
        return False


def _is_applied(kind: str, writer: AdapterWriter, sender: AdapterSender, context: int) -> bool:
    """True if two opposite adapters on the layers of this kind make the server answer differently."""
    turns: list[Turn] = []
    for sign in (1, -1):
        name = sender.write(partial(writer.write_probe, kind, sign))
        try:
            sender.load(name, writer.needs, has_fused_experts=writer.fuses_experts)
        except GeneratorFailed as error:
            raise GeneratorFailed(
                f"{error}\nThat was for the adapter on {kind}. If vLLM has no LoRA on those layers, name the others in "
                "adapter.targets, or set rollout.backend=native."
            ) from error
        turns.append(complete_test_prompt(sender.client, name, PROBE_TOKENS, context, temperature=1.0))
    return turns[0] != turns[1]
