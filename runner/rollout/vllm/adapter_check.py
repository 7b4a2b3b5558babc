"""Checks that a server applies every part of the run's adapter.

vLLM accepts factors for a layer that it has no LoRA on, or knows by another name, and samples without them. A new
adapter changes nothing, so comparing log-probs before training would not show that.

So a random adapter is tried on each kind of layer that the run trains, and the server's answers must change.
"""

import logging
from functools import partial

from runner.core.errors import Refusal
from runner.rollout.generator import GeneratorFailed
from runner.rollout.vllm.adapter import EXPERTS, JOINT_PROJECTIONS, AdapterWriter
from runner.rollout.vllm.generator import Turn, complete_test_prompt
from runner.rollout.vllm.weights import AdapterSender

log = logging.getLogger(__name__)

PROBE_TOKENS = 8
PROBE_TEMPERATURE = 2.0  # the highest that vLLM takes. At 1, a model that is sure has log-probs of 0 with any adapter
# Of a probe's output to its input. The first is far from overflowing. The second is for a layer on which the first is
# lost in rounding to 16 bits.
PROBE_SCALES = (0.25, 8.0)


def check_adapter_is_applied(writer: AdapterWriter, sender: AdapterSender, context: int) -> None:
    """Refuse a server that ignores the adapter on some kind of layer. `context` is how many tokens it reads.

    If it does not take the experts' fused form, or joint projections in parts, the writer switches to the other form.
    """
    ignored = []
    for kind in writer.kinds:
        if kind == EXPERTS and writer.needs.mixed_expert_formats:
            if _takes_current_form(kind, writer, sender, context):
                continue
            writer.fuses_experts = False
            log.info("The experts' adapters are sent one by one. --enable-mixed-moe-lora-format would make it faster.")
        elif kind in JOINT_PROJECTIONS and writer.splits_projections:
            if _takes_current_form(kind, writer, sender, context):
                continue
            writer.splits_projections = False  # older releases of vLLM take Phi-3's whole
        if not _is_applied(kind, writer, sender, context):
            ignored.append(kind)
    if ignored:
        raise Refusal(
            f"The vLLM server at {sender.client.address} ignores the adapter on {', '.join(ignored)}, so it would not "
            f"sample from the policy. It needs {writer.needs}, and no --lora-target-modules. If it was started so, "
            "vLLM has no LoRA on those layers: name the others in adapter.targets, or set rollout.backend=native."
        )


def _takes_current_form(kind: str, writer: AdapterWriter, sender: AdapterSender, context: int) -> bool:
    """True if the server loads and applies the adapter on this kind of layer, in the form that is now written."""
    try:
        return _is_applied(kind, writer, sender, context)
    except GeneratorFailed as error:  # with any other cause, the next probe fails too
        log.debug("The server did not take this form of the adapter on %s: %s", kind, error)
        return False


def _is_applied(kind: str, writer: AdapterWriter, sender: AdapterSender, context: int) -> bool:
    """True if two opposite adapters on the layers of this kind make the server answer differently."""
    answer = partial(_answer_with_probe, kind, writer, sender, context)
    return any(answer(scale) != answer(-scale) for scale in PROBE_SCALES)


def _answer_with_probe(kind: str, writer: AdapterWriter, sender: AdapterSender, context: int, scale: float) -> Turn:
    """Load a random adapter of this scale on one kind of layer, and return what the server samples with it."""
    name = sender.write(partial(writer.write_probe, kind, scale))
    try:
        sender.load(name, writer.needs, has_fused_experts=writer.fuses_experts)
    except GeneratorFailed as error:
        raise GeneratorFailed(
            f"{error}\nThat was for the adapter on {kind}. If vLLM has no LoRA on those layers, name the others in "
            "adapter.targets, or set rollout.backend=native."
        ) from error
    return complete_test_prompt(sender.client, name, PROBE_TOKENS, context, PROBE_TEMPERATURE)
