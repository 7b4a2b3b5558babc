"""Picks the generator for a model here: the native one, once it has shown that it decodes what the model computes."""

import logging
from concurrent.futures import Future

import torch

from runner.core.pack import build_pack
from runner.core.prompt import Prompt
from runner.core.row import Branch, Row
from runner.rollout.generator import Callbacks, Episode, Generator, Request, Sampling
from runner.rollout.native.generator import FEWEST_TOKENS_TO_PREPARE, NativeGenerator
from runner.rollout.native.lockstep import alone
from runner.rollout.native.plain import PlainGenerator
from runner.scoring.probe import MODEL_ERRORS, forget_broken_pass
from runner.scoring.scorer import evaluating, scores_by_role

log = logging.getLogger(__name__)


def verified_generator(native: NativeGenerator) -> Generator:
    """Every process of a sharded model calls it."""
    scorer = native.scorer
    if scorer.layout.shared:
        try:
            problem = _problem(native)
        except torch.OutOfMemoryError:
            raise
        except MODEL_ERRORS as error:
            log.debug("The check of decoding failed.", exc_info=True)
            problem = f"{type(error).__name__}: {error}"
            forget_broken_pass(scorer)
        if (problem := next(filter(None, (native.gather or alone)(problem)), None)) is None:
            native.tokens_computed = 0
            return native
        log.warning("This model samples one prompt at a time, which is slower. Its check of decoding: %s.", problem)
    return PlainGenerator(scorer.model, scorer, native.gather)


def _problem(native: NativeGenerator) -> str | None:
    """Two groups are admitted, step, pause for given tokens, and step again."""
    scorer, stops = native.scorer, set[int]()

    def on_token(episode: Episode) -> None:
        stops.clear()
        stops.update(episode.ids[-1:] if len(episode.ids) in (2, 6) else [])

    given: Future[list[int] | None] = Future()
    given.set_result([5, 6])
    requests = [Request(Prompt([3, 4, 5, 6, 7]), 2), Request(Prompt([7, 6, 5]))]
    callbacks = Callbacks(on_token, lambda episode: given if len(episode.ids) == 2 else None)
    groups = native.generate(requests, Sampling(stops, FEWEST_TOKENS_TO_PREPARE, scorer.temperature), callbacks)
    episodes = [episode for group in groups for episode in group]
    pack = build_pack([Row(requests[one.request].prompt, [Branch("sampled", one.ids)]) for one in episodes])
    with torch.no_grad(), evaluating(scorer):
        scored = scores_by_role(pack, scorer(pack)[0])["sampled"].logps.cpu()
    mask = torch.tensor([episode.mask for episode in episodes]).flatten()
    sampled, scored = torch.tensor([episode.logps for episode in episodes]).flatten()[mask], scored[mask]
    error = float((sampled - scored).abs().mean() / scored.abs().mean().clamp(min=1))
    if error > scorer.rounding_tolerance("logprobs"):
        return f"log-probs differ by {error:.2%}"
    return None
