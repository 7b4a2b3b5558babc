"""Makes the generator that samples from the policy: in the training processes, or on a vLLM server."""

import logging
import os
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import TypeVar

import torch
from torch.distributed.tensor import DTensor

from runner.core.errors import Refusal
from runner.core.files import remove_folder
from runner.core.pack import build_pack
from runner.core.prompt import Prompt
from runner.core.row import Branch, Row
from runner.core.signals import stop
from runner.engines.job import Job
from runner.engines.packed.strategies import FsdpStrategy, Strategy
from runner.engines.parallel.deepspeed import gather_zero_tensor
from runner.engines.parallel.state import gather_fsdp_tensor
from runner.models.adapters.attaching import TRAINED
from runner.rollout.generator import Generator, GeneratorFailed
from runner.rollout.native.fallback import verified_generator
from runner.rollout.native.generator import NativeGenerator
from runner.rollout.vllm.client import Client
from runner.rollout.vllm.generator import VLLMGenerator, complete
from runner.rollout.vllm.server import (
    LOOPBACK,
    Server,
    free_port,
    server_arguments,
    server_environment,
    split_credentials,
)
from runner.rollout.vllm.weights import AdapterSender, FullWeightSender
from runner.scoring.scorer import evaluating, scores_by_role
from runner.specs.rollout import VllmSpec

log = logging.getLogger(__name__)

T = TypeVar("T")

# Mean differences in log-prob. Rounding stays well below the first, and a 4-bit base below the second.
WARNING_GAP = 0.1
REFUSED_GAP = 1.5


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

    Refuse a run that trains token rows, and a server that has another model.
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
        self.sends_all_weights = spec.server.lora_rank is None
        rank = job.world.rank
        self.leader = 0
        if not spec.url:  # each machine has its own server
            self.leader = rank - rank % job.run.hardware.processes

        _, credentials = split_credentials(spec.server)
        key = credentials.get("VLLM_API_KEY")
        self.client = Client(spec.url or "", spec.timeout, spec.retries, key=key)
        self.client.url, self.base, self.context = self._run_on_leader(self._connect)
        self.full_weights = FullWeightSender(self.client, job.world.device, strategy.scorer.dtype, free_port())
        self.adapters = AdapterSender(self.client, job.folder.path / "rollout")
        if job.world.is_first:
            resources.callback(remove_folder, self.adapters.folder)
        if rank == self.leader and self.sends_all_weights:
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
            arguments = server_arguments(spec.server, self.job.start.path, self.job.start.revision)
            server = Server(spec.server.command, arguments, server_environment(spec.server), log_file)
            self.resources.callback(server.stop)
            client.url = server.url
            client.exit_message = server.exit_message
            os.environ.setdefault("VLLM_HOST_IP", LOOPBACK)  # where TRL's client waits for the server's workers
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

    def send_weights(self) -> str:
        """Send the policy's weights or its adapter, and return the model name under which vLLM serves them."""
        model = self.strategy.scorer.model
        if self.sends_all_weights:
            weights = self._gather_parameters()
            self._run_on_leader(lambda: self.full_weights.send(weights))
            return self.base
        state_dict = self.strategy.gather_weights()

        def save(folder: Path) -> None:
            """Write the trained adapter to `folder`."""
            model.save_pretrained(
                folder, state_dict=state_dict, selected_adapters=[TRAINED], save_embedding_layers=False
            )

        name = self._run_on_leader(lambda: self.adapters.write(save), leader=0)
        self._run_on_leader(lambda: self.adapters.load(name))
        return name

    def _gather_parameters(self) -> dict[str, torch.Tensor]:
        """Return every parameter in full on the leader, and nothing elsewhere.

        All are gathered before any is sent, so that a failure to send leaves no process waiting for another.
        """
        world = self.job.world
        weights = {}
        for name, parameter in self.strategy.scorer.model.named_parameters():
            tensor: torch.Tensor = parameter
            if self.strategy.per_module_weights:
                tensor = gather_zero_tensor(parameter)
            elif isinstance(parameter, DTensor):
                tensor = gather_fsdp_tensor(parameter, world.device)
            if world.rank == self.leader:
                weights[name] = tensor
        return weights

    def check_same_model(self, model: str) -> None:
        """Compare the server's log-probs on a short sample with the policy's. Refuse a large gap; warn of a small one.

        A server that has another model would otherwise answer without any error.
        """
        scorer = self.strategy.scorer
        prompt = list(range(10, 18))
        settings = {"temperature": scorer.temperature, "top_p": 1.0, "seed": 0}
        settings["max_tokens"] = max(min(32, self.context - len(prompt)), 1)
        turn = self._run_on_leader(lambda: complete(self.client, model, prompt, **settings), leader=0)
        ids, server_logps = (list(part) for part in zip(*turn, strict=True))

        gap = torch.inf
        if max(ids) < scorer.plain_model.config.get_text_config().vocab_size:
            pack = build_pack([Row(Prompt(prompt), [Branch("sampled", ids)])], shared=scorer.layout.shared)
            with torch.no_grad(), evaluating(scorer):
                policy_logps = scores_by_role(pack, scorer(pack)[0])["sampled"].logps.cpu()
            gap = float((policy_logps - torch.tensor(server_logps)).abs().mean())

        found = f"The log-probs of the vLLM server at {self.client.url} are {gap:.2g} from the policy's on average."
        if max(self.job.world.gather(gap)) > REFUSED_GAP:
            raise Refusal(f"{found} It serves {self.base}. Start it on {self.job.start.path}.")
        if gap > WARNING_GAP:
            log.warning("%s Check that it serves %s, quantized as here.", found, self.job.start.path)
