"""Decides which tokens get their own rows trained, and where those rows start."""

import logging
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

import torch
import torch.nn.functional as F
import xxhash
from torch import Tensor

from runner.core.errors import Refusal
from runner.core.files import atomic_folder, read_json, remove_folder
from runner.core.group import Group
from runner.data.base import PreparedData
from runner.models.base.spec import BaseModelSpec
from runner.models.vocabulary.embeddings import (
    EMBEDDING,
    HEAD,
    Tables,
    adapter_rows,
    adapter_tables,
    model_tables,
    table_role,
)
from runner.models.vocabulary.token_rows import TokenRows
from runner.rendering.probes import control_ids, leading_ids, plain_chats, template_text, turn_end_ids
from runner.rendering.renderer import Renderer
from runner.rendering.tokenizer import stored_tokenizer
from runner.runs.folder import RunFolder
from runner.runs.opening import ADAPTER_FILE, open_model
from runner.specs.model import PolicySpec
from runner.specs.rendering import TokenizerSpec

log = logging.getLogger(__name__)

SAMPLED_ROWS = 1000
# A row's distance from the nearest other, over the typical distance from the mean. In SmolLM2-135M that is 0.001 for
# unused tokens, under 0.03 for the base's ChatML tokens, 0.17 for those of the instruct model and over 0.6 for words.
UNLEARNED, UNTOUCHED = 0.05, 0.005
CHUNK = 4096


def with_token_rows(
    start: BaseModelSpec, policy: PolicySpec, tokenizer: Any, data: PreparedData, folder: RunFolder, *, writes: bool
) -> BaseModelSpec:
    """Return `start` with the token rows of a run that begins or resumes.

    The run's folder keeps its tokenizer and its rows where they are not the base's.
    """
    if folder.has_trained and folder.start.is_dir():
        return replace(start, token_rows=folder.read_token_rows())
    rows = find_rows(policy, start, tokenizer, _sample(policy, data))
    if rows:
        start = replace(start, token_rows=rows.to_bytes())
    if writes and (rows or policy.vocabulary.tokenizer.chat_template):
        with atomic_folder(folder.start) as kept:
            tokenizer.save_pretrained(kept)
            if start.token_rows:
                (kept / folder.token_rows_file.name).write_bytes(start.token_rows)
    elif writes:
        remove_folder(folder.start)
    return start


def find_rows(policy: PolicySpec, start: BaseModelSpec, tokenizer: Any, sample: Iterable[Group]) -> TokenRows | None:
    """Return the rows that the run trains, with their starting values, or None if it needs none."""
    model = policy.vocabulary.tokenizer
    trains_unlearned = policy.vocabulary.trains_unlearned_tokens
    stored = stored_tokenizer(model) if _changes_tokenizer(model) else tokenizer
    named = tokenizer.convert_tokens_to_ids(list(model.new_tokens))
    if not (trains_unlearned or named or len(stored) < len(tokenizer) or start.adapter):
        return None
    tables = model_tables(start.path, start.revision)
    if not tables:
        if named or len(stored) < len(tokenizer):
            raise Refusal(f"The embedding of {start.path} is not among its files, so no token can be added to it.")
        log.info("No embedding was found in the files of %s, so unlearned tokens are not looked for.", start.path)
        return None
    base_size = len(tables[EMBEDDING])
    tables, inherited = _after_adapter(tables, start)
    trained = {token for rows in inherited.values() for token in rows}
    size = max([len(tables[EMBEDDING]), *(token + 1 for token in trained)])

    new = {*range(len(stored), len(tokenizer)), *(token for token in named if token >= size)}
    new |= set(range(size, max(new, default=0)))  # the embedding cannot have gaps
    used = {token for group in sample for token in _token_ids(group)} if trains_unlearned else set()
    candidates = (_in_use(tokenizer, used) if trains_unlearned else set()) | set(named)
    unlearned = _unlearned({t for t in candidates - new - trained if t < len(tables[EMBEDDING])}, used, tables, stored)
    # A policy that is continued has come to rely on its tokens' rows as they are.
    fresh = set(new)
    if not _continues_under_same_template(policy):
        fresh |= unlearned

    ids = sorted(fresh if policy.adapter.trains_base else new | unlearned | trained | set(named))
    size = max([size, *(token + 1 for token in new)])
    if policy.adapter.tunes_prompt and not (new or named):
        if ids:
            log.warning(
                "The model never learned %s, and prompt tuning cannot. Set adapter=lora.", _shown(tokenizer, ids)
            )
        return None
    if not ids and size == base_size:
        return None
    _check_trainable(policy, _shown(tokenizer, ids))
    for some, what in ((new, "New tokens"), (unlearned, "Tokens that the model never learned")):
        if some:
            log.info("%s: %s. Their own rows of the embedding and the head are trained.", what, _shown(tokenizer, some))

    like = {token: _like(token, tokenizer, stored, fresh, len(tables[EMBEDDING])) for token in fresh}
    values = {}
    for role, table in tables.items():
        own = inherited.get(role, {}) | _starting_rows(table, like, tokenizer)
        rows = [(own[token] if token in own else table[token]).float() for token in ids]
        values[role] = torch.stack(rows) if rows else torch.empty(0, table.shape[1])
    return TokenRows(size, ids, values)


def _continues_under_same_template(policy: PolicySpec) -> bool:
    """True if the run continues an earlier one, and chooses no other chat template than that did."""
    if policy.source.init_from is None:
        return False
    earlier = open_model(policy.source.init_from, "init_from").policy
    return policy.vocabulary.tokenizer.chat_template in (None, earlier.vocabulary.tokenizer.chat_template)


def _shown(tokenizer: Any, ids: Collection[int]) -> str:
    """An embedding's spare rows have no token."""
    return " ".join(filter(None, tokenizer.convert_ids_to_tokens(sorted(ids)[:12]))) + " ..." * (len(ids) > 12)


def _check_trainable(policy: PolicySpec, tokens: str) -> None:
    if policy.adapter.tunes_prompt:
        raise Refusal(
            f"Prompt tuning cannot train the rows of {tokens}. Set adapter=lora, or do without new tokens "
            "(model.auto_tokens=false leaves out a template's)."
        )
    if policy.vocabulary.vllm_loads_base:
        raise Refusal(
            f"vLLM loads the base, which lacks this run's rows of {tokens}. Set engine.vllm.mode=none, or export a "
            "run that has trained them and give that as model.path."
        )
    if tokens and policy.adapter.is_lora and policy.vocabulary.peft_gets_sharded_rows:
        raise Refusal(
            f"peft cannot train the rows of {tokens} in matrices that ZeRO-3 has sharded. "
            "Set engine=packed, or hardware.strategy=fsdp."
        )


def _sample(policy: PolicySpec, data: PreparedData) -> Iterator[Group]:
    """The first rows. A stream is not opened until they are asked for, and is slow to read."""
    yield from islice(data.rows(), SAMPLED_ROWS // 20 if policy.vocabulary.data_is_streamed else SAMPLED_ROWS)


def _token_ids(group: Group) -> set[int]:
    return set(group.prompt.ids).union(*(completion.ids for completion in group.completions))


def check_token_ids(
    policy: PolicySpec, start: BaseModelSpec, tokenizer: Any, data: PreparedData, size: int | None
) -> None:
    """Refuses data with a token that would have no row in an embedding of `size`. Needs none of the base's weights."""
    if size is None or len(tokenizer) <= size:
        return
    model = policy.vocabulary.tokenizer
    given = tokenizer.convert_tokens_to_ids(list(model.new_tokens))
    if _changes_tokenizer(model):
        given += range(len(stored_tokenizer(model)), len(tokenizer))
    if start.token_rows:
        given.append(TokenRows.from_bytes(start.token_rows).size - 1)
    if adapter := start.adapter:
        given += [token for rows in adapter_rows(adapter).values() for token in rows]
        given += [len(table) - 1 for table in adapter_tables(adapter).values()]
    size = max([size, *(token + 1 for token in given)])
    if len(tokenizer) <= size:
        return
    for group in _sample(policy, data) if policy.vocabulary.data_is_streamed else data.rows():
        if (token := max(_token_ids(group) | {tokenizer.eos_token_id})) >= size:
            text = tokenizer.convert_ids_to_tokens(token)
            raise Refusal(
                f"The data has the token {text}, with id {token}, and the model's embedding has {size} rows. "
                "List it in model.new_tokens to give it one, or check that the tokenizer is this model's."
            )


def _changes_tokenizer(model: TokenizerSpec) -> bool:
    return any((model.chat_template, model.new_tokens, model.eos_token, model.pad_token))


def _after_adapter(tables: Tables, start: BaseModelSpec) -> tuple[Tables, dict[str, dict[int, Tensor]]]:
    """The tables under the adapter that is continued, and the rows of them that it holds and has to go on holding."""
    if start.adapter is None:
        return tables, {}
    inherited, tables = adapter_rows(start.adapter), dict(tables)
    settings = read_json(start.adapter / ADAPTER_FILE)
    whole = {table_role(f"{name}.weight") for name in settings.get("modules_to_save") or []} - {None}
    if whole and settings.get("ensure_weight_tying") and HEAD not in tables:  # one copy serves as both
        whole = {EMBEDDING, HEAD}
    base = dict(tables)
    for role, table in adapter_tables(start.adapter).items():
        if role not in whole:  # frozen, and saved for the sake of its new rows
            changed = _changed_rows(base.get(role, base[EMBEDDING]), table)
            inherited[role] = {token: table[token] for token in changed} | inherited.get(role, {})
        if role in base or role in whole:
            tables[role] = table
    return tables, inherited


def _changed_rows(base: Tensor, table: Tensor) -> list[int]:
    """By more than saving in 16 bits would."""
    shared = min(len(base), len(table))
    pairs = zip(base[:shared].split(CHUNK), table[:shared].split(CHUNK), strict=True)
    differs = [(old.float() - new.float()).norm(dim=1) > 0.01 * old.float().norm(dim=1) + 1e-5 for old, new in pairs]
    return [*torch.cat(differs).nonzero()[:, 0].tolist(), *range(shared, len(table))]


def _in_use(tokenizer: Any, used: set[int]) -> set[int]:
    """The control tokens in the sample. If that holds chats, also the others that the template writes."""
    found = (used | {tokenizer.eos_token_id}) & set(control_ids(tokenizer))
    framing = set(control_ids(tokenizer, plain_chats(tokenizer))) - {tokenizer.eos_token_id, *leading_ids(tokenizer)}
    return found | set(control_ids(tokenizer, template_text(tokenizer)) if framing & used else ())


def _unlearned(candidates: set[int], used: set[int], tables: Tables, stored: Any) -> set[int]:
    """Tokens that pretraining never met get the same updates, so their rows end up nearly the same."""
    end = [token for token in turn_end_ids(stored)[:1] if token < len(tables[EMBEDDING])]
    ids = sorted({*candidates, *end})
    if not ids:
        return set()
    apart = {role: dict(zip(ids, _distances(table, ids), strict=True)) for role, table in tables.items()}
    # A model that can end a turn was tuned on its template, and relies on those tokens however little they moved.
    is_tuned = bool(end) and apart.get(HEAD, apart[EMBEDDING])[end[0]] >= UNLEARNED
    relied_on = set(control_ids(stored, template_text(stored))) if is_tuned else set()
    never_predicted = leading_ids(stored)

    def is_unlearned(token: int) -> bool:
        if token in relied_on:
            return token in used and all(each[token] < UNTOUCHED for each in apart.values())
        return any(
            each[token] < UNLEARNED for role, each in apart.items() if role != HEAD or token not in never_predicted
        )

    return set(filter(is_unlearned, candidates))


def _centre(table: Tensor) -> tuple[Tensor, float]:
    """The mean row, and the typical distance from it."""
    some = table[:: max(len(table) // CHUNK, 1)].double()
    return some.mean(0), float((some - some.mean(0)).norm(dim=1).quantile(0.75))


def _distances(table: Tensor, ids: list[int]) -> list[float]:
    """From each of these rows to the nearest other."""
    rows, nearest = table[ids].float(), torch.full((len(ids), 2), torch.inf)
    for chunk in table.split(CHUNK):
        nearest = torch.cat([nearest, torch.cdist(rows, chunk.float())], 1).topk(2, largest=False).values
    return (nearest[:, 1] / _centre(table)[1]).tolist()


def _like(token: int, tokenizer: Any, stored: Any, fresh: set[int], size: int) -> list[int]:
    """The known tokens that it starts near: the model's old EOS for a stop, and else the pieces of its spelling."""
    words = re.sub(r"[\W_]+", " ", tokenizer.convert_ids_to_tokens(token)).strip()
    choices = [[stored.eos_token_id]] if token in Renderer(tokenizer).stop_ids() else []
    choices.append(stored(words, add_special_tokens=False)["input_ids"])
    known = ([other for other in ids if other is not None and other < size and other not in fresh] for ids in choices)
    return next(filter(None, known), [])


def _starting_rows(table: Tensor, like: dict[int, list[int]], tokenizer: Any) -> dict[int, Tensor]:
    """As far from the mean as other rows, partly in a direction of their own.

    A row that is an average of others could never have the largest logit, whatever the layers below it learn.
    """
    mean, spread = _centre(table)
    rows = {}
    for token, others in like.items():
        seed = xxhash.xxh32_intdigest(tokenizer.convert_ids_to_tokens(token).encode())
        own = torch.randn(len(mean), generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
        near = table[others].double().mean(0) - mean if others else torch.zeros_like(mean)
        direction = 0.8 * F.normalize(near, dim=0) + 0.6 * F.normalize(own, dim=0)
        rows[token] = (mean + spread * F.normalize(direction, dim=0)).to(table.dtype)
    return rows
