"""Picks the generator for a model here: the native one, once it has shown that it decodes what the model computes."""

import logging
from concurrent.futures import Future

import torch

from runner.core.pack import build_pack
from runner.core.prompt import Prompt
from runner.core.row import Branch, Row
from runner.rollout.generator import Callbacks, Episode, Generator, Request, Sampling
from runner.rollout.native.generator import FEWEST_TOKENS_TO_PREPARE, NativeGenerator
from runner.rollout.native.lockstep import gather_locally
from runner.rollout.native.plain import PlainGenerator
from runner.scoring.probe import MODEL_ERRORS, forget_broken_pass
from runner.scoring.scorer import evaluating, scores_by_role

log = logging.getLogger(__name__)


def verified_generator(native: NativeGenerator) -> Generator:
    """Return `native` if it passes the check of decoding, and else a `PlainGenerator` for the same model.

    Every process of a sharded model must call it, and all get the same kind.
    """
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
        gather = native.gather or gather_locally
        problem = next(filter(None, gather(problem)), None)
        if problem is None:
            native.tokens_computed = 0
            return native
        log.warning("This model samples one prompt at a time, which is slower. Its check of decoding: %s.", problem)
    return PlainGenerator(scorer.model, scorer, native.gather)


def _problem(native: NativeGenerator) -> str | None:
    """Return how the generator's log-probs differ from the scorer's, or None if they agree.

    Two groups are admitted, step, pause for given tokens, and step again.
    """
    scorer = native.scorer
    stops: set[int] = set()

    def on_token(episode: Episode) -> None:
        """Make an episode's second and sixth tokens stop tokens, whichever they are."""
        stops.clear()
        if len(episode.ids) in (2, 6):
            stops.add(episode.ids[-1])

    def on_stop(episode: Episode) -> Future[list[int] | None] | None:
        """Give an episode two tokens at its first stop, and end it at the second."""
        if len(episode.ids) == 2:
            return given
        return None

    given: Future[list[int] | None] = Future()
    given.set_result([5, 6])
    requests = [Request(Prompt([3, 4, 5, 6, 7]), 2), Request(Prompt([7, 6, 5]))]
    callbacks = Callbacks(on_token, on_stop)
    groups = native.generate(requests, Sampling(stops, FEWEST_TOKENS_TO_PREPARE, scorer.temperature), callbacks)
    episodes = [episode for group in groups for episode in group]

    pack = build_pack([Row(requests[episode.request].prompt, [Branch("sampled", episode.ids)]) for episode in episodes])
    with torch.no_grad(), evaluating(scorer):
        scored = scores_by_role(pack, scorer(pack)[0])["sampled"].logps.cpu()
    mask = torch.tensor([episode.mask for episode in episodes]).flatten()
    sampled = torch.tensor([episode.logps for episode in episodes]).flatten()[mask]
    scored = scored[mask]
    error = float((sampled - scored).abs().mean() / scored.abs().mean().clamp(min=1))
    if error > scorer.rounding_tolerance("logprobs"):
        return f"log-probs differ by {error:.2%}"
    return None
