"""Finds the rows that are related, and joins them into clusters.

Two rows are related if they have the same `group`, the same prompt, the same start of a chat, or a request that is the
same or nearly so. What is common relates nothing: a greeting, a follow-up such as "go on", or the one fixed request of
rows whose task is in their system text. A text shows itself to be common by the many different texts found next to it,
and never by its number of rows, so a question may be repeated any number of times.

A text of fewer than five words without a number is common next to more than 8 different texts. Any other text must
have more than 32 such neighbors, and more than 2% of the prompts. The limits are lower in small files, and lowest for a
text that opens no chat.

Rows that share an image are related too, unless it is common. An image is common if more than 32 different sets of
images have it, and more sets than 2% of the prompts, with the same allowance for small files. It is also common if more
than half of all prompts have it, and at least 80% of those with images.

A question of 8 to 15 words is related to one with a replaced word only if the data has at most three such versions.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from runner.data.similarity.clusters import Clusters
from runner.data.similarity.comparison import Tolerance
from runner.data.similarity.minhash import combine_hashes, near_duplicate_clusters
from runner.data.split.prompts import (
    CONTEXT,
    GROUP,
    IS_DOCUMENT,
    IS_SUBSTANTIAL,
    NO_GROUP,
    PREFIX,
    PROMPT,
    TEXT,
    PromptTable,
)

# How near a near-duplicate must be, by a row's IS_DOCUMENT.
TOLERANCES: tuple[Tolerance, Tolerance] = ("wording", "documents")

# A text with no more different neighbors than this is never common.
_FEW_NEIGHBORS = 3
# A smaller cluster is never broken up.
_MIN_BROKEN_PROMPTS = 10
# An image in this share of the prompts that have any is what the data is about, or an example that all of them show.
_PERVASIVE_SHARE = 0.8


@dataclass(frozen=True)
class _Links:
    """One kind of relation. `rows[i]` has `values[i]`, and rows that have a value in common are related."""

    rows: np.ndarray
    values: np.ndarray

    def pairs(self) -> Iterator[tuple[int, int]]:
        """Yield enough pairs of rows to connect all that are related, those of the rarest values first."""
        _, firsts, value_of, counts = np.unique(self.values, return_index=True, return_inverse=True, return_counts=True)
        order = np.lexsort((self.rows, self.values, counts[value_of]))
        order = order[counts[value_of[order]] > 1]
        for part in np.array_split(order, len(order) // 2**16 + 1):
            yield from zip(self.rows[firsts[value_of[part]]].tolist(), self.rows[part].tolist(), strict=True)


class Relations:
    """The relations among the rows of a table. None of them depends on the order of the rows."""

    def __init__(self, table: PromptTable) -> None:
        self.table = table
        prompts, self.prompt_of_row = np.unique(table.rows[:, PROMPT], return_inverse=True)
        self.prompt_count = len(prompts)

        rows = table.row_of_request
        texts = table.requests[:, TEXT]
        following = _following_texts(texts, rows, np.full(len(texts), True))
        is_substantial = table.requests[:, IS_SUBSTANTIAL] == 1
        limit = max(min(max(32, self.prompt_count // 50), self.prompt_count // 4), _FEW_NEIGHBORS)
        small_talk_limit = max(min(8, self.prompt_count // 10), _FEW_NEIGHBORS)
        limits = np.where(is_substantial, limit, small_talk_limit)

        # The assistant may word each greeting anew, so common openings are told from the user's turns alone.
        earlier = _earlier_texts(texts, rows)
        branches = _most_branches_ahead(combine_hashes(earlier, texts), following, rows)
        past_opening = _following_texts(texts, rows, branches <= limits)

        # For each request, whether the chat up to its end relates rows, and whether its text does.
        prefixes = table.requests[:, PREFIX]
        followers = np.maximum(_count_distinct(prefixes, following), _count_distinct(prefixes, past_opening))
        self.prefix_relates = followers <= limits
        neighbors = np.maximum(_count_distinct(texts, combine_hashes(earlier, following)), _largest(texts, branches))
        is_specific = (neighbors <= limits) & ~self._is_fixed_request(limit)
        # A text that opens no chat, greetings aside, is a follow-up. It means little without what came before it.
        _, openings = np.unique(rows[is_specific], return_index=True)
        is_opening = np.isin(texts, texts[is_specific][openings])
        self.text_relates = is_specific & (is_opening | (is_substantial & (neighbors <= _FEW_NEIGHBORS)))

        # For each image of each row, whether it relates rows.
        self.image_relates = ~self._is_common_image(limit)
        self._images = _Links(table.row_of_image[self.image_relates], table.images[self.image_relates])

        grouped = np.flatnonzero(table.rows[:, GROUP] != NO_GROUP)
        self._groups = _Links(grouped, table.rows[grouped, GROUP])
        self._prefixes = _Links(rows[self.prefix_relates], table.requests[self.prefix_relates, PREFIX])
        self._texts = _Links(rows[self.text_relates], texts[self.text_relates])
        self.template_blanks: set[int] = set()  # see `NearDuplicates`
        self._near_texts = [self._near_duplicate_links(is_document) for is_document in (False, True)]

    def requests_that_relate(self, is_document: bool) -> np.ndarray:
        """Return the indices of the requests whose text relates rows, either of raw text or of the other rows."""
        is_of_kind = self.table.rows[self.table.row_of_request, IS_DOCUMENT] == is_document
        return np.flatnonzero(self.text_relates & is_of_kind)

    def is_common_opening(self) -> np.ndarray:
        """Return for each row whether its whole prompt is a common start of chats, such as a greeting alone."""
        return np.isin(self.table.rows[:, PROMPT], self.table.requests[~self.prefix_relates, PREFIX])

    def is_related_to(self, is_other: np.ndarray) -> np.ndarray:
        """Return for each row whether it is directly related to one of the rows that `is_other` marks."""
        table = self.table
        prompts = table.rows[:, PROMPT]
        is_related = np.isin(prompts, prompts[is_other])
        is_related |= np.isin(prompts, table.requests[is_other[table.row_of_request], PREFIX])
        for links in (self._groups, self._images, self._prefixes, self._texts, *self._near_texts):
            is_shared = np.isin(links.values, links.values[is_other[links.rows]])
            is_related[links.rows[is_shared]] = True
        return is_related

    def clusters(self, wanted_prompts: int) -> tuple[np.ndarray, int]:
        """Return a label for each row that chains of related rows share, and how many rows had to be parted.

        Chats that are put together from one pool of questions can form a single chain. If a cluster leaves fewer than
        `wanted_prompts` outside it, it is broken into small ones at its most widely shared texts.
        """
        labels = self._joined_prompts(np.full(self.prompt_count, self.prompt_count))
        sizes = np.bincount(labels, minlength=1)
        if sizes.max() < _MIN_BROKEN_PROMPTS or self.prompt_count - sizes.max() >= wanted_prompts:
            return labels[self.prompt_of_row], 0

        is_in_largest = labels == sizes.argmax()
        labels = self._joined_prompts(np.where(is_in_largest, max(wanted_prompts // 4, 1), self.prompt_count))
        parted_rows = 0
        if len(np.unique(labels[is_in_largest])) > 1:  # a `group` is never parted
            parted_rows = int(is_in_largest[self.prompt_of_row].sum())
        return labels[self.prompt_of_row], parted_rows

    def _joined_prompts(self, max_sizes: np.ndarray) -> np.ndarray:
        """Return a cluster's label for each distinct prompt. Only a `group` takes a cluster past its `max_sizes`."""
        clusters = Clusters(self.prompt_count)
        for first, second in self._between_prompts(self._groups).pairs():
            clusters.join(first, second)
        for links in (self._images, self._prefixes, self._texts, *self._near_texts):
            for first, second in self._between_prompts(links).pairs():
                clusters.join(first, second, max_sizes.item(first))
        return clusters.labels()

    def _between_prompts(self, links: _Links) -> _Links:
        """Return the links with distinct prompts in place of rows, without repeats and in an order of their own."""
        prompts = self.prompt_of_row[links.rows]
        _, kept = np.unique(combine_hashes(links.values, prompts), return_index=True)
        return _Links(prompts[kept], links.values[kept])

    def _is_common_image(self, limit: int) -> np.ndarray:
        """Return for each image of each row whether it is common, so that keeping its rows together would keep all.

        It is if more than `limit` different sets of images have it, as they do a worked example or a legend. It also is
        if most prompts have it and few have another image instead. Many questions about it do not make it common.
        """
        images = self.table.images
        rows = self.table.row_of_image
        set_of_row = np.zeros(len(self.table.rows), np.int64)
        np.add.at(set_of_row, rows, images)  # the sums wrap around, which suits a hash
        is_in_many_sets = _count_distinct(images, set_of_row[rows]) > limit

        prompts = _count_distinct(images, self.prompt_of_row[rows])
        with_images = len(np.unique(self.prompt_of_row[rows]))
        is_in_most = prompts > max(self.prompt_count / 2, _FEW_NEIGHBORS)
        return is_in_many_sets | (is_in_most & (prompts >= _PERVASIVE_SHARE * with_images))

    def _is_fixed_request(self, limit: int) -> np.ndarray:
        """Return for each request whether its text is put to more than `limit` contexts that hold the real task.

        A few system texts that are each tried on many questions do not make those questions fixed.
        """
        texts = self.table.requests[:, TEXT]
        contexts = self.table.requests[:, CONTEXT]
        contexts_of_text = _count_distinct(texts, contexts)
        holds_task = contexts_of_text > 10 * _count_distinct(contexts, texts)
        holds_task |= contexts_of_text > self.prompt_count / 3
        tasks = _count_distinct(texts[holds_task], contexts[holds_task])
        return np.isin(texts, texts[holds_task][tasks > limit])

    def _near_duplicate_links(self, is_document: bool) -> _Links:
        """Return the links between near-duplicate requests, of raw text or of the other rows, and note templates."""
        table = self.table
        requests = self.requests_that_relate(is_document)
        labels, template_blanks = near_duplicate_clusters(
            table.requests[requests, TEXT], lambda index: table.text(requests.item(index)), TOLERANCES[is_document]
        )
        self.template_blanks.update(template_blanks)
        return _Links(table.row_of_request[requests], labels)


def _following_texts(texts: np.ndarray, rows: np.ndarray, is_wanted: np.ndarray) -> np.ndarray:
    """Return for each request the text of the next one in its row that `is_wanted` marks, or 0 if there is none."""
    positions = np.searchsorted(np.flatnonzero(is_wanted), np.arange(len(texts)), side="right")
    is_in_row = np.append(rows[is_wanted], -1)[positions] == rows
    return np.where(is_in_row, np.append(texts[is_wanted], 0)[positions], 0)


def _earlier_texts(texts: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return for each request a hash of all texts before it in its row.

    The last of them would not do, since the second of two fixed follow-ups always comes after the first.
    """
    sums = np.cumsum(texts) - texts  # they wrap around, which suits a hash
    return sums - sums[np.searchsorted(rows, rows)]


def _most_branches_ahead(chats: np.ndarray, following: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return for each request the most different texts that follow its chat, at once or at any one point further on.

    `chats` has a hash of the chat up to each request. An opening of several fixed turns, such as worked examples,
    branches only after the last of them.
    """
    branches = _count_distinct(chats, following)
    # Lowering each row below the one before it makes a running maximum from the end start anew in each row.
    offsets = rows * (len(rows) + 1)
    ahead = np.maximum.accumulate((branches - offsets)[::-1])[::-1] + offsets
    return _largest(chats, ahead)


def _largest(keys: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return for each entry the largest of the counts that the entries with its key have."""
    distinct, key_of = np.unique(keys, return_inverse=True)
    largest = np.zeros(len(distinct), np.int64)
    np.maximum.at(largest, key_of, counts)
    return largest[key_of]


def _count_distinct(keys: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return for each entry how many different values the entries with its key have."""
    _, key_of = np.unique(keys, return_inverse=True)
    _, distinct = np.unique(combine_hashes(keys, values), return_index=True)
    return np.bincount(key_of[distinct])[key_of]
