"""Each method's loss from the papers and TRL's conventions, one unpacked sequence at a time, in plain transformers."""

import torch
import torch.nn.functional as F


def token_logps(model, ids, temperature=1.0):
    """The log-prob of every token but the first."""
    ids = torch.tensor([ids])
    logps = (model(input_ids=ids).logits[0, :-1].float() / temperature).log_softmax(-1)
    return logps.gather(-1, ids[0, 1:, None])[:, 0]


def answer_logps(model, prompt, answer, temperature=1.0):
    return token_logps(model, prompt + answer, temperature)[len(prompt) - 1 :]


def smoothed(margin, smoothing):
    return -(1 - smoothing) * F.logsigmoid(margin) - smoothing * F.logsigmoid(-margin)


def plain_loss(method, policy, reference, groups, max_length=2048):
    def scored(model, side):
        return [answer_logps(model, group.prompt_ids, group.completions[side].ids) for group in groups]

    def sums(parts):
        return torch.stack([part.sum() for part in parts])

    def means(parts):
        return torch.stack([part.mean() for part in parts])

    if method.name == "reward":
        chosen, rejected = (
            torch.cat(
                [policy(input_ids=torch.tensor([g.prompt_ids + g.completions[side].ids])).logits[0] for g in groups]
            )
            for side in (0, 1)
        )
        margins = torch.tensor([method.margin + group.extras.get("margin", 0) for group in groups])
        centring = method.center_rewards_coefficient * ((chosen + rejected) ** 2).mean()
        return -F.logsigmoid(chosen - rejected - margins).mean() + centring
    if method.name == "pretrain":
        logps = [
            token_logps(policy, window.ids)[torch.tensor(window.trained or [True] * len(window.ids))[1:]]
            for group in groups
            for window in group.completions
        ]
        return -torch.cat(logps).mean()

    chosen = scored(policy, 0)
    nll = -torch.cat(chosen).mean()
    if method.name == "sft":
        return nll
    if method.name == "kto":
        return _kto(method, policy, reference, groups, sums(chosen) - sums(scored(reference, 0)).detach(), max_length)

    rejected = scored(policy, 1)
    if method.name in ("dpo", "ipo"):
        reduce = sums if method.name == "dpo" else means
        gap = reduce(chosen) - reduce(rejected) - (reduce(scored(reference, 0)) - reduce(scored(reference, 1))).detach()
        if method.name == "ipo":
            return ((gap - 1 / (2 * method.beta)) ** 2).mean()
        return smoothed(method.beta * gap, method.label_smoothing).mean() + method.rpo_alpha * nll
    if method.name == "cpo":
        margin = method.beta * (sums(chosen) - sums(rejected))
        return smoothed(margin, method.label_smoothing).mean() + method.cpo_alpha * nll
    if method.name == "simpo":
        margin = method.beta * (means(chosen) - means(rejected)) - method.gamma
        return smoothed(margin, method.label_smoothing).mean() + method.cpo_alpha * nll
    assert method.name == "orpo"
    chosen_odds, rejected_odds = (p / (1 - p) for p in (means(chosen).exp(), means(rejected).exp()))
    whole = torch.cat([token_logps(policy, group.prompt_ids + group.completions[0].ids) for group in groups])
    return -whole.mean() - method.beta * F.logsigmoid((chosen_odds / rejected_odds).log()).mean()


def plain_kl(policy, reference, groups, max_length=2048):
    """KTO's estimate before it is clamped at 0."""
    gaps = []
    for group, previous in zip(groups, groups[-1:] + groups[:-1], strict=True):
        pair = group.prompt_ids, previous.completions[0].ids[: max_length - len(group.prompt_ids)]
        gaps.append((answer_logps(policy, *pair).sum() - answer_logps(reference, *pair).sum()).item())
    return sum(gaps) / len(gaps)


def _kto(method, policy, reference, groups, log_ratios, max_length):
    kl = max(plain_kl(policy, reference, groups, max_length), 0) if len(groups) > 1 else 0
    losses = [
        method.desirable_weight * (1 - torch.sigmoid(method.beta * (ratio - kl)))
        if group.completions[0].label
        else method.undesirable_weight * (1 - torch.sigmoid(method.beta * (kl - ratio)))
        for group, ratio in zip(groups, log_ratios, strict=True)
    ]
    return torch.stack(losses).mean()
