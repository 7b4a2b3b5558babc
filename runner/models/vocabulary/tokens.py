"""Decides which tokens get their own rows trained, and where those rows start.

Tokens that never occurred in pretraining end up with nearly identical rows. So a token counts as unlearned if its row
is within `UNLEARNED_DISTANCE` of another. An instruct model relies on its own control tokens, so those are trained
only if the data uses them and they are within `UNTOUCHED_DISTANCE`.
"""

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
from runner.rendering.probes import control_ids, leading_ids, render_plain_chats, template_text, turn_end_ids
from runner.rendering.renderer import Renderer
from runner.rendering.tokenizer import stored_tokenizer
from runner.runs.folder import RunFolder
from runner.runs.opening import ADAPTER_FILE, open_model
from runner.specs.model import PolicySpec
from runner.specs.rendering import TokenizerSpec

log = logging.getLogger(__name__)

SAMPLED_ROWS = 1000  # of the data, in which the tokens in use are looked for
SHOWN_TOKENS = 12
# A row's distance from the nearest other, over the typical distance from the mean. In SmolLM2-135M that is 0.001 for
# unused tokens, under 0.03 for the base's ChatML tokens, 0.17 for those of the instruct model and over 0.6 for words.
UNLEARNED_DISTANCE = 0.05
UNTOUCHED_DISTANCE = 0.005
CHUNK_ROWS = 4096


def with_token_rows(
    start: BaseModelSpec, policy: PolicySpec, tokenizer: Any, data: PreparedData, folder: RunFolder, *, writes: bool
) -> BaseModelSpec:
    """Return `start` with the run's token rows, which are computed for a new run and read back for a resumed one.

    With `writes`, a new run's `folder.start` is rewritten or removed. The run's folder keeps its tokenizer and its rows
    where they are not the base's.
    """
    if folder.has_trained and folder.start.is_dir():
        return replace(start, token_rows=folder.read_token_rows())
    rows = choose_token_rows(policy, start, tokenizer, _sample_groups(policy, data))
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


def choose_token_rows(
    policy: PolicySpec, start: BaseModelSpec, tokenizer: Any, sample: Iterable[Group]
) -> TokenRows | None:
    """Return the rows that the run trains, with their starting values, or None if it needs none."""
    spec = policy.vocabulary.tokenizer
    trains_unlearned = policy.vocabulary.trains_unlearned_tokens
    stored = tokenizer  # as the model's files have it, before this run's changes
    if _changes_tokenizer(spec):
        stored = stored_tokenizer(spec)
    named = tokenizer.convert_tokens_to_ids(list(spec.new_tokens))
    if not (trains_unlearned or named or len(stored) < len(tokenizer) or start.adapter):
        return None

    # Read the embedding and the head, as the starting adapter leaves them.
    tables = model_tables(start.path, start.revision)
    if not tables:
        if named or len(stored) < len(tokenizer):
            raise Refusal(f"The embedding of {start.path} is not among its files, so no token can be added to it.")
        log.info("No embedding was found in the files of %s, so unlearned tokens are not looked for.", start.path)
        return None
    base_size = len(tables[EMBEDDING])
    tables, inherited = _tables_after_adapter(tables, start)
    table_size = len(tables[EMBEDDING])
    trained: set[int] = set()
    for rows in inherited.values():
        trained.update(rows)
    size = max([table_size, *(token + 1 for token in trained)])

    # Find the tokens that are new, and those that the model has but never learned.
    new = {*range(len(stored), len(tokenizer)), *(token for token in named if token >= size)}
    new |= set(range(size, max(new, default=0)))  # the embedding cannot have gaps
    used: set[int] = set()
    candidates = set(named)
    if trains_unlearned:
        for group in sample:
            used |= _token_ids(group)
        candidates |= _control_tokens_in_use(tokenizer, used)
    candidates = {token for token in candidates - new - trained if token < table_size}
    unlearned = _find_unlearned(candidates, used, tables, stored)

    # The fresh tokens get new starting values. A continued policy has come to rely on its rows as they are.
    fresh = set(new)
    if not _continues_under_same_template(policy):
        fresh |= unlearned

    if policy.adapter.trains_base:  # every row is trained, so only those with new values are listed
        ids = sorted(fresh)
    else:
        ids = sorted(new | unlearned | trained | set(named))
    size = max([size, *(token + 1 for token in new)])
    if policy.adapter.tunes_prompt and not (new or named):
        if ids:
            log.warning(
                "The model never learned %s, and prompt tuning cannot. Set adapter=lora.",
                _format_tokens(tokenizer, ids),
            )
        return None
    if not ids and size == base_size:
        return None
    _check_trainable(policy, _format_tokens(tokenizer, ids))
    for tokens, label in ((new, "New tokens"), (unlearned, "Tokens that the model never learned")):
        if tokens:
            shown = _format_tokens(tokenizer, tokens)
            log.info("%s: %s. Their own rows of the embedding and the head are trained.", label, shown)

    similar = {token: _similar_tokens(token, tokenizer, stored, fresh, table_size) for token in fresh}
    values = {}
    for role, table in tables.items():
        replaced = inherited.get(role, {}) | _starting_rows(table, similar, tokenizer)
        values[role] = _gather_rows(table, replaced, ids)
    return TokenRows(size, ids, values)


def _gather_rows(table: Tensor, replaced: dict[int, Tensor], ids: list[int]) -> Tensor:
    """Return [len(ids), hidden] in fp32: each token's row from `replaced`, or else from `table`."""
    if not ids:
        return torch.empty(0, table.shape[1])
    rows = []
    for token in ids:
        if token in replaced:
            rows.append(replaced[token].float())
        else:
            rows.append(table[token].float())
    return torch.stack(rows)


def _continues_under_same_template(policy: PolicySpec) -> bool:
    """True if the run continues an earlier one, and chooses no other chat template than that did."""
    if policy.source.init_from is None:
        return False
    earlier = open_model(policy.source.init_from, "init_from").policy
    return policy.vocabulary.tokenizer.chat_template in (None, earlier.vocabulary.tokenizer.chat_template)


def _format_tokens(tokenizer: Any, ids: Collection[int]) -> str:
    """Return the first few of these tokens as text for a message."""
    tokens = tokenizer.convert_ids_to_tokens(sorted(ids)[:SHOWN_TOKENS])
    text = " ".join(token for token in tokens if token)  # an embedding's spare rows have no token
    if len(ids) > SHOWN_TOKENS:
        text += " ..."
    return text


def _check_trainable(policy: PolicySpec, tokens: str) -> None:
    """Refuse a run that cannot train token rows. `tokens` lists them for the message."""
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


def _sample_groups(policy: PolicySpec, data: PreparedData) -> Iterator[Group]:
    """Yield the data's first groups, at most `SAMPLED_ROWS`. The data is not opened until the first is asked for."""
    count = SAMPLED_ROWS
    if policy.vocabulary.data_is_streamed:  # a stream is slow to read
        count //= 20
    yield from islice(data.rows(), count)


def _token_ids(group: Group) -> set[int]:
    """Return the ids that occur in the group's prompt or completions."""
    return set(group.prompt.ids).union(*(completion.ids for completion in group.completions))


def check_token_ids(
    policy: PolicySpec, start: BaseModelSpec, tokenizer: Any, data: PreparedData, size: int | None
) -> None:
    """Refuse data with a token id beyond the base embedding's `size` rows and those that the run adds.

    No base weights are read.
    """
    if size is None or len(tokenizer) <= size:
        return

    # The run itself gives some tokens rows beyond the base's.
    spec = policy.vocabulary.tokenizer
    given = tokenizer.convert_tokens_to_ids(list(spec.new_tokens))
    if _changes_tokenizer(spec):
        given += range(len(stored_tokenizer(spec)), len(tokenizer))
    if start.token_rows:
        given.append(TokenRows.from_bytes(start.token_rows).size - 1)
    if start.adapter:
        for rows in adapter_rows(start.adapter).values():
            given += list(rows)
        given += [len(table) - 1 for table in adapter_tables(start.adapter).values()]
    size = max([size, *(token + 1 for token in given)])
    if len(tokenizer) <= size:
        return

    groups: Iterable[Group]
    if policy.vocabulary.data_is_streamed:
        groups = _sample_groups(policy, data)
    else:
        groups = data.rows()
    for group in groups:
        token = max(_token_ids(group) | {tokenizer.eos_token_id})
        if token >= size:
            text = tokenizer.convert_ids_to_tokens(token)
            raise Refusal(
                f"The data has the token {text}, with id {token}, and the model's embedding has {size} rows. "
                "List it in model.new_tokens to give it one, or check that the tokenizer is this model's."
            )


def _changes_tokenizer(spec: TokenizerSpec) -> bool:
    """True if the run's tokenizer may differ from the stored one."""
    return any((spec.chat_template, spec.new_tokens, spec.eos_token, spec.pad_token))


def _tables_after_adapter(tables: Tables, start: BaseModelSpec) -> tuple[Tables, dict[str, dict[int, Tensor]]]:
    """Return the tables as the starting adapter leaves them, and the rows that the new adapter inherits from it."""
    if start.adapter is None:
        return tables, {}
    inherited = adapter_rows(start.adapter)
    tables = dict(tables)
    settings = read_json(start.adapter / ADAPTER_FILE)
    fully_trained = {table_role(f"{name}.weight") for name in settings.get("modules_to_save") or []} - {None}
    if fully_trained and settings.get("ensure_weight_tying") and HEAD not in tables:  # one copy serves as both
        fully_trained = {EMBEDDING, HEAD}
    base = dict(tables)
    for role, table in adapter_tables(start.adapter).items():
        if role not in fully_trained:  # frozen, and saved for the sake of its new rows
            changed = _changed_rows(base.get(role, base[EMBEDDING]), table)
            inherited[role] = {token: table[token] for token in changed} | inherited.get(role, {})
        if role in base or role in fully_trained:
            tables[role] = table
    return tables, inherited


def _changed_rows(base: Tensor, table: Tensor) -> list[int]:
    """Return the indices of the rows of `table` that `base` lacks, or that differ by more than 16-bit rounding."""
    shared = min(len(base), len(table))
    pairs = zip(base[:shared].split(CHUNK_ROWS), table[:shared].split(CHUNK_ROWS), strict=True)
    differs = [(old.float() - new.float()).norm(dim=1) > 0.01 * old.float().norm(dim=1) + 1e-5 for old, new in pairs]
    return [*torch.cat(differs).nonzero()[:, 0].tolist(), *range(shared, len(table))]


def _control_tokens_in_use(tokenizer: Any, used: set[int]) -> set[int]:
    """Return the ids of EOS and the control tokens in `used`, and for chat data of all that the template writes."""
    found = (used | {tokenizer.eos_token_id}) & set(control_ids(tokenizer))
    framing = set(control_ids(tokenizer, render_plain_chats(tokenizer))) - {
        tokenizer.eos_token_id,
        *leading_ids(tokenizer),
    }
    if framing & used:
        found |= set(control_ids(tokenizer, template_text(tokenizer)))
    return found


def _find_unlearned(candidates: set[int], used: set[int], tables: Tables, stored: Any) -> set[int]:
    """Return the `candidates` that the model never learned, which are those whose row nearly equals another row.

    Tokens that pretraining never met all get the same updates, so their rows end up nearly the same.
    """
    turn_end = [token for token in turn_end_ids(stored)[:1] if token < len(tables[EMBEDDING])]
    ids = sorted({*candidates, *turn_end})
    if not ids:
        return set()
    distances = {role: dict(zip(ids, _nearest_distances(table, ids), strict=True)) for role, table in tables.items()}

    # A model that can end a turn was tuned on its template, and relies on those tokens however little they moved.
    relied_on = set()
    head_distances = distances.get(HEAD, distances[EMBEDDING])
    if turn_end and head_distances[turn_end[0]] >= UNLEARNED_DISTANCE:
        relied_on = set(control_ids(stored, template_text(stored)))
    never_predicted = leading_ids(stored)

    unlearned = set()
    for token in candidates:
        by_role = {role: distances[role][token] for role in distances}
        if token in relied_on:
            is_unlearned = token in used and all(distance < UNTOUCHED_DISTANCE for distance in by_role.values())
        else:
            if token in never_predicted:  # its row of the head had nothing to learn
                by_role.pop(HEAD, None)
            is_unlearned = any(distance < UNLEARNED_DISTANCE for distance in by_role.values())
        if is_unlearned:
            unlearned.add(token)
    return unlearned


def _mean_and_spread(table: Tensor) -> tuple[Tensor, float]:
    """Return the mean row and the typical distance from it, estimated on evenly spaced rows."""
    sample = table[:: max(len(table) // CHUNK_ROWS, 1)].double()
    return sample.mean(0), float((sample - sample.mean(0)).norm(dim=1).quantile(0.75))


def _nearest_distances(table: Tensor, ids: list[int]) -> list[float]:
    """Return the distance from each of these rows to the nearest other row, relative to the table's spread."""
    rows = table[ids].float()
    nearest = torch.full((len(ids), 2), torch.inf)  # the two smallest distances, of which the first is to itself
    for chunk in table.split(CHUNK_ROWS):
        nearest = torch.cat([nearest, torch.cdist(rows, chunk.float())], 1).topk(2, largest=False).values
    return (nearest[:, 1] / _mean_and_spread(table)[1]).tolist()


def _similar_tokens(token: int, tokenizer: Any, stored: Any, fresh: set[int], size: int) -> list[int]:
    """Return the ids of known tokens to initialize `token` from, or [] if there are none.

    A stop token gets the old EOS, and any other the tokens of the words in its name.
    """
    words = re.sub(r"[\W_]+", " ", tokenizer.convert_ids_to_tokens(token)).strip()
    choices = []
    if token in Renderer(tokenizer).stop_ids():
        choices.append([stored.eos_token_id])
    choices.append(stored(words, add_special_tokens=False)["input_ids"])
    for ids in choices:
        known = [other for other in ids if other is not None and other < size and other not in fresh]
        if known:
            return known
    return []


def _starting_rows(table: Tensor, similar: dict[int, list[int]], tokenizer: Any) -> dict[int, Tensor]:
    """Return an initial row for each token in `similar`, at the typical distance from the table's mean row.

    It points partly towards the similar tokens and partly in a random direction, because a row that is an average of
    others could never have the largest logit, whatever the layers below it learn.
    """
    mean, spread = _mean_and_spread(table)
    rows = {}
    for token, others in similar.items():
        seed = xxhash.xxh32_intdigest(tokenizer.convert_ids_to_tokens(token).encode())
        noise = torch.randn(len(mean), generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
        towards_similar = torch.zeros_like(mean)
        if others:
            towards_similar = table[others].double().mean(0) - mean
        direction = 0.8 * F.normalize(towards_similar, dim=0) + 0.6 * F.normalize(noise, dim=0)
        rows[token] = (mean + spread * F.normalize(direction, dim=0)).to(table.dtype)
    return rows
