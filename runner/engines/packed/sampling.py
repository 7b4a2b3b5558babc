"""Makes the generator that samples from the policy: in the training processes, or on a vLLM server."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import TypeVar

import torch
from torch.distributed.tensor import DTensor

from runner.core.errors import Refusal
from runner.core.files import remove_folder
from runner.core.network import LOOPBACK
from runner.core.pack import build_pack
from runner.core.prompt import Prompt
from runner.core.row import Branch, Row
from runner.core.signals import stop
from runner.engines.job import Job
from runner.engines.packed.strategies import FsdpStrategy, Strategy
from runner.engines.parallel.deepspeed import gather_zero_tensor
from runner.engines.parallel.state import gather_fsdp_tensor
from runner.rollout.generator import Generator, GeneratorFailed
from runner.rollout.native.fallback import verified_generator
from runner.rollout.native.generator import NativeGenerator
from runner.rollout.vllm.adapter import AdapterWriter
from runner.rollout.vllm.adapter_check import check_adapter_is_applied
from runner.rollout.vllm.client import Client
from runner.rollout.vllm.full_weights import FullWeightSender
from runner.rollout.vllm.generator import TEST_PROMPT, VLLMGenerator, complete, complete_test_prompt
from runner.rollout.vllm.server import Server, server_arguments, server_environment, split_credentials
from runner.rollout.vllm.weights import AdapterSender
from runner.scoring.scorer import evaluating, scores_by_role
from runner.specs.rollout import VllmSpec

log = logging.getLogger(__name__)

T = TypeVar("T")

# Mean differences in log-prob. Rounding stays well below the first, and a 4-bit base below the second.
WARNING_GAP = 0.1
REFUSED_GAP = 1.5
COMPARED_TOKENS = 32


def make_policy_generator(job: Job, strategy: Strategy, pack_tokens: int) -> Generator:
    """Create the generator for the run's rollouts: on vLLM if that is configured, and otherwise the native one."""
    if job.run.rollout.vllm is not None:
        return make_vllm_generator(job, strategy, job.run.rollout.vllm)
    return make_native_generator(job, strategy, pack_tokens)


def make_native_generator(job: Job, strategy: Strategy, pack_tokens: int) -> Generator:
    """Return a generator that samples in the training processes."""
    # With sharded weights, the processes must make their forward passes together. ZeRO-2 does not shard weights.
    gather = None
    if isinstance(strategy, FsdpStrategy) or strategy.per_module_weights:
        gather = job.world.gather
    spec = job.run.rollout.native
    return verified_generator(NativeGenerator(strategy.scorer, pack_tokens, gather, spec.cache_gib, spec.memory_gib))


def make_vllm_generator(job: Job, strategy: Strategy, spec: VllmSpec) -> Generator:
    """Return a generator that samples on vLLM: at `rollout.url`, or on a server started on each machine.

    Refuse a run that trains what vLLM cannot load, and a server that has another model or ignores part of the adapter.
    """
    if job.start.token_rows is not None:
        raise Refusal(
            "This run changes the embeddings of single tokens, which vLLM cannot load. Export a run that has trained "
            "them and give that as model.path, or set model.auto_tokens=false or rollout.backend=native."
        )
    with ExitStack() as resources:
        connection = _VllmConnection(job, strategy, spec, resources)
        generator = VLLMGenerator(connection.client, connection.send_weights, resources)
        generator.context = connection.context
        connection.check_adapter()
        generator.update_weights()
        connection.check_same_model(generator.model)
        generator.resources = resources.pop_all()
    return generator


class _VllmConnection:
    """A run's connection to a vLLM server, through which it sends the policy's weights.

    Every process makes each call. The leader, which is the first of those that share a server, speaks to it, and all
    learn the outcome.
    """

    def __init__(self, job: Job, strategy: Strategy, spec: VllmSpec, resources: ExitStack) -> None:
        self.job = job
        self.strategy = strategy
        self.resources = resources
        self.spec = spec
        scorer = strategy.scorer
        self.writer: AdapterWriter | None = None  # None: all weights are sent
        if spec.server.lora_rank is not None:
            self.writer = AdapterWriter(scorer.model, scorer.dtype)
        rank = job.world.rank
        self.leader = 0
        address = None
        if not spec.url:  # each machine has its own server
            address = LOOPBACK
            self.leader = rank - rank % job.run.hardware.processes

        _, credentials = split_credentials(spec.server)
        key = credentials.get("VLLM_API_KEY")
        self.client = Client(spec.url or "", spec.timeout, spec.retries, key=key)
        self.client.url, self.base, self.context = self._run_on_leader(self._connect)
        self.full_weights = FullWeightSender(self.client, scorer.model, job.world.device, scorer.dtype, address)
        self.adapters = AdapterSender(self.client, job.folder.path / "rollout")
        if job.world.is_first:
            resources.callback(remove_folder, self.adapters.folder)
        if rank == self.leader and self.writer is None:
            resources.callback(self.full_weights.close)
        elif rank == self.leader:
            resources.callback(self.adapters.close)

    def _run_on_leader(self, work: Callable[[], T], leader: int | None = None) -> T:
        """Run `work` on the leader alone, and return its result or raise its error on every process."""
        world = self.job.world
        if leader is None:
            leader = self.leader

        result = None
        failure: tuple[type[Exception], str] | None = None
        try:
            if world.rank == leader:
                result = work()
        except Refusal as error:
            failure = (Refusal, str(error))
        except (GeneratorFailed, OSError) as error:
            failure = (GeneratorFailed, str(error))

        outcomes = world.gather((result, failure))
        for _, failed in outcomes:
            if failed:
                error_class, message = failed
                raise error_class(message)
        return outcomes[leader][0]  # type: ignore[return-value]

    def _connect(self) -> tuple[str, str, int]:
        """Start the server if need be, and return its URL, its model's name and its context length.

        Refuse a server whose context is too short, or whose log-probs ignore the run's temperature.
        """
        spec = self.spec
        client = self.client
        if not spec.url:
            machine = self.leader // self.job.run.hardware.processes
            log_file = self.job.folder.path / "vllm.log"
            if machine:
                log_file = self.job.folder.path / f"vllm-{machine}.log"
            lora = self.writer.needs if self.writer else None
            start = self.job.start
            on_gpu = self.job.world.device.type == "cuda"
            arguments = server_arguments(spec.server, start.path, start.revision, lora, on_gpu=on_gpu)
            server = Server(spec.server.command, arguments, server_environment(spec.server), log_file)
            self.resources.callback(server.stop)
            client.url = server.url
            client.exit_message = server.exit_message
        client.wait_until_up(spec.start_timeout, lambda: bool(stop.received))

        base = client.models()[0]
        wanted = spec.server.max_length
        context = base.get("max_model_len") or wanted
        if context < wanted:
            raise Refusal(
                f"The vLLM server at {client.url} reads {context} tokens, and data.max_length is {wanted}. "
                f"Set data.max_length={context}, or start the server with --max-model-len {wanted}."
            )
        # Where only one token is allowed, its log-prob is 0 after processing and not before.
        ((_, logp),) = complete(client, base["id"], [0], max_tokens=1, temperature=1.0, allowed_token_ids=[0])
        if logp and self.strategy.scorer.temperature != 1:
            raise Refusal(
                f"The vLLM server at {client.url} gives log-probs from before the temperature. Start it with "
                "--logprobs-mode processed_logprobs, or set rl_method.temperature=1."
            )
        return client.url, base["id"], context

    def check_adapter(self) -> None:
        """Refuse a server that would ignore part of the adapter, and settle the form in which its experts are sent."""
        writer = self.writer
        if writer is None:
            return
        if replaced := getattr(writer.base, "replaced_weights", None):
            log.warning(
                "The adapter of init_from also holds %d of the base's weights, such as %s. vLLM samples with the "
                "base's own. If they differ, export that adapter and give the result as model.path.",
                len(replaced),
                next(iter(replaced)),
            )

        def check() -> bool:
            """Probe the first machine's server, since the others are alike, and return whether experts are fused."""
            check_adapter_is_applied(writer, self.adapters, self.context)
            return writer.fuses_experts

        writer.fuses_experts = self._run_on_leader(check, leader=0)

    def send_weights(self) -> str:
        """Send the policy's weights or its adapter, and return the model name under which vLLM serves them."""
        writer = self.writer
        if writer is None:
            self._run_on_leader(partial(self.full_weights.send, self._gather_state()))
            return self.base

        weights = self.strategy.gather_weights()
        if weights is None:
            weights = dict(self.strategy.scorer.model.named_parameters(remove_duplicate=False))
        name = self._run_on_leader(partial(self.adapters.write, partial(writer.write, weights)), leader=0)
        self._run_on_leader(partial(self.adapters.load, name, writer.needs, has_fused_experts=writer.fuses_experts))
        return name

    def _gather_state(self) -> dict[str, torch.Tensor]:
        """Return every parameter and stored buffer in full on the leader, and nothing elsewhere.

        All are gathered before any is sent, so that a failure to send leaves no process waiting for another.
        """
        world = self.job.world
        weights = {}
        seen = set()  # a tied weight goes under its first name, as in a checkpoint
        for name, tensor in self.strategy.scorer.model.state_dict(keep_vars=True).items():
            if id(tensor) in seen:
                continue
            seen.add(id(tensor))
            if self.strategy.per_module_weights and isinstance(tensor, torch.nn.Parameter):
                tensor = gather_zero_tensor(tensor)
            elif isinstance(tensor, DTensor):
                tensor = gather_fsdp_tensor(tensor, world.device)
            if world.rank == self.leader:
                weights[name] = tensor
        return weights

    def check_same_model(self, model: str) -> None:
        """Compare the server's log-probs on a short sample with the policy's. Refuse a large gap; warn of a small one.

        A server that has another model would otherwise answer without any error.
        """
        scorer = self.strategy.scorer
        sample = partial(complete_test_prompt, self.client, model, COMPARED_TOKENS, self.context, scorer.temperature)
        turn = self._run_on_leader(sample, leader=0)
        ids, server_logps = (list(part) for part in zip(*turn, strict=True))

        gap = torch.inf
        if max(ids) < scorer.plain_model.config.get_text_config().vocab_size:
            pack = build_pack([Row(Prompt(TEST_PROMPT), [Branch("sampled", ids)])], shared=scorer.layout.shared)
            with torch.no_grad(), evaluating(scorer):
                policy_logps = scores_by_role(pack, scorer(pack)[0])["sampled"].logps.cpu()
            gap = float((policy_logps - torch.tensor(server_logps)).abs().mean())

        found = f"The log-probs of the vLLM server at {self.client.url} are {gap:.2g} from the policy's on average."
        if max(self.job.world.gather(gap)) > REFUSED_GAP:
            raise Refusal(f"{found} It serves {self.base}. Start it on {self.job.start.path}.")
        if gap > WARNING_GAP:
            log.warning("%s Check that it serves %s, quantized as here.", found, self.job.start.path)
