"""Connects a run's processes to vLLM: to the server at `rollout.url`, or to one that it starts on each machine."""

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
from runner.engines.packed.strategies.base import Strategy
from runner.engines.parallel.deepspeed import gathered
from runner.engines.parallel.state import whole
from runner.models.adapters.attaching import TRAINED
from runner.rollout.generator import Generator, GeneratorFailed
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
from runner.rollout.vllm.weights import Adapters, FullWeights
from runner.scoring.scorer import evaluating, scores_by_role
from runner.specs.rollout import VllmSpec

log = logging.getLogger(__name__)

T = TypeVar("T")

# Mean differences in log-prob. Rounding stays well below the first, and a 4-bit base below the second.
WARNING_GAP, REFUSED_GAP = 0.1, 1.5


def vllm_generator(job: Job, strategy: Strategy, spec: VllmSpec) -> Generator:
    if job.start.token_rows is not None:
        raise Refusal(
            "This run changes the embeddings of single tokens, which vLLM cannot load. Export a run that has trained "
            "them and give that as model.path, or set model.auto_tokens=false or rollout.backend=native."
        )
    with ExitStack() as resources:
        link = _Link(job, strategy, spec, resources)
        generator = VLLMGenerator(link.client, link.send_weights, resources)
        generator.context = link.context
        generator.update_weights()
        link.compare(generator.model)
        generator.resources = resources.pop_all()
    return generator


class _Link:
    """Every process makes each call. The first of those that share a server speaks to it, and all learn the outcome."""

    def __init__(self, job: Job, strategy: Strategy, spec: VllmSpec, resources: ExitStack) -> None:
        self.job, self.strategy, self.resources = job, strategy, resources
        self.spec = spec
        self.sends_all_weights = spec.server.lora_rank is None
        rank = job.world.rank
        self.leader = 0
        if not spec.url:  # each machine has its own server
            self.leader = rank - rank % job.run.hardware.processes
        _, credentials = split_credentials(spec.server)
        key = credentials.get("VLLM_API_KEY")
        self.client = Client(spec.url or "", spec.timeout, spec.retries, key=key)
        self.client.url, self.base, self.context = self._led(self._connect)
        self.full = FullWeights(self.client, job.world.device, strategy.scorer.dtype, free_port())
        self.adapters = Adapters(self.client, job.folder.path / "rollout")
        if job.world.is_first:
            resources.callback(remove_folder, self.adapters.folder)
        if rank == self.leader:
            resources.callback((self.full if self.sends_all_weights else self.adapters).close)

    def _led(self, work: Callable[[], T], leader: int | None = None) -> T:
        world, leader = self.job.world, self.leader if leader is None else leader
        result, failure = None, None
        try:
            result = work() if world.rank == leader else None
        except (GeneratorFailed, Refusal, OSError) as error:
            failure = (Refusal if isinstance(error, Refusal) else GeneratorFailed, str(error))
        outcomes = world.gather((result, failure))
        for kind, message in filter(None, (failure for _, failure in outcomes)):
            raise kind(message)
        return outcomes[leader][0]  # type: ignore[return-value]

    def _connect(self) -> tuple[str, str, int]:
        spec, client = self.spec, self.client
        if not spec.url:
            machine = self.leader // self.job.run.hardware.processes
            log_file = self.job.folder.path / (f"vllm-{machine}.log" if machine else "vllm.log")
            arguments = server_arguments(spec.server, self.job.start.path, self.job.start.revision)
            server = Server(spec.server.command, arguments, server_environment(spec.server), log_file)
            self.resources.callback(server.stop)
            client.url, client.death = server.url, server.death
            os.environ.setdefault("VLLM_HOST_IP", LOOPBACK)  # where TRL's client waits for the server's workers
        client.wait_until_up(spec.start_timeout, lambda: bool(stop.received))
        base, wanted = client.models()[0], spec.server.max_length
        if (context := base.get("max_model_len") or wanted) < wanted:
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
        model = self.strategy.scorer.model
        if self.sends_all_weights:
            weights = self._whole_parameters()
            self._led(lambda: self.full.send(weights))
            return self.base
        state_dict = self.strategy.final_weights()

        def save(folder: Path) -> None:
            model.save_pretrained(
                folder, state_dict=state_dict, selected_adapters=[TRAINED], save_embedding_layers=False
            )

        name = self._led(lambda: self.adapters.write(save), leader=0)
        self._led(lambda: self.adapters.load(name))
        return name

    def _whole_parameters(self) -> dict[str, torch.Tensor]:
        """Gathered before any is sent, so that a failure to send leaves no process waiting for another."""
        world, weights = self.job.world, {}
        for name, parameter in self.strategy.scorer.model.named_parameters():
            tensor: torch.Tensor = parameter
            if self.strategy.per_module_weights:
                tensor = gathered(parameter)
            elif isinstance(parameter, DTensor):
                tensor = whole(parameter, world.device)
            if world.rank == self.leader:
                weights[name] = tensor
        return weights

    def compare(self, model: str) -> None:
        """A server of another model would answer just as readily."""
        scorer, prompt = self.strategy.scorer, list(range(10, 18))
        settings = {"temperature": scorer.temperature, "top_p": 1.0, "seed": 0}
        settings["max_tokens"] = max(min(32, self.context - len(prompt)), 1)
        turn = self._led(lambda: complete(self.client, model, prompt, **settings), leader=0)
        ids, theirs = (list(part) for part in zip(*turn, strict=True))
        gap = torch.inf
        if max(ids) < scorer.plain_model.config.get_text_config().vocab_size:
            pack = build_pack([Row(Prompt(prompt), [Branch("sampled", ids)])], shared=scorer.layout.shared)
            with torch.no_grad(), evaluating(scorer):
                ours = scores_by_role(pack, scorer(pack)[0])["sampled"].logps.cpu()
            gap = float((ours - torch.tensor(theirs)).abs().mean())
        found = f"The log-probs of the vLLM server at {self.client.url} are {gap:.2g} from the policy's on average."
        if max(self.job.world.gather(gap)) > REFUSED_GAP:
            raise Refusal(f"{found} It serves {self.base}. Start it on {self.job.start.path}.")
        if gap > WARNING_GAP:
            log.warning("%s Check that it serves %s, quantized as here.", found, self.job.start.path)
