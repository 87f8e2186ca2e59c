"""Convert text to token sequences: markers, query expansion, the skip list and windows."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from tokenizers import Encoding, Tokenizer

from colbert_pyserini.encoder.checkpoint.settings import CheckpointSettings, Template
from colbert_pyserini.encoder.sequences import SequenceLayout, TokenBatch, build_sequences
from colbert_pyserini.encoder.windows import split_into_windows
from colbert_pyserini.errors import InputError
from colbert_pyserini.utils.limits import MAX_PASSAGE_CHARACTERS, MAX_QUERY_CHARACTERS

type TextType = Literal["query", "passage"]
type TokenSpan = tuple[str, int, int]
"""A token, and its start and end as character offsets."""

# `tokenizers` allocates over 100 bytes per character, so long texts are passed in pieces, and many texts in groups.
_PIECE_CHARACTERS = 8_192
_MAX_TEXTS_PER_CALL = 256


class TokenizedTexts(NamedTuple):
    """The model inputs for a list of texts."""

    windows: TokenBatch
    window_counts: NDArray[np.int32]
    """For each text, the number of its windows."""
    is_cut: NDArray[np.bool_]
    """For each text, whether it was truncated."""


@dataclass(slots=True)
class _WindowedText:
    """The tokens of a prompt and a text. With several windows, the prompt's tokens precede each."""

    ids: NDArray[np.int32]
    character_spans: NDArray[np.int32]
    """Each token's start and end as character offsets in the user's text."""
    windows: list[range]
    is_cut: bool = False
    prompt_length: int = 0

    def get_window(self, values: np.ndarray, window: range) -> list:
        """Return the per-token `values` of the prompt and `window`."""
        return values[: self.prompt_length].tolist() + values[window.start : window.stop].tolist()


class ColBERTTokenizer:
    """Applies a checkpoint's templates to texts. The two lengths are as in `ColBERTEncoder`."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        settings: CheckpointSettings,
        query_length: int | str | None,
        passage_length: int | None,
    ) -> None:
        tokenizer.encode_special_tokens = True  # A special token that a user spells out is ordinary text.
        self._tokenizer, self._settings = tokenizer, settings
        self.query_length = self.resolve_query_length(query_length)
        self.passage_length = settings.passage_length if passage_length is None else passage_length
        self._check_length("passage", self.passage_length, settings.passage)
        if isinstance(self.query_length, str):
            padded_length, self._query_limit = settings.query_length, settings.query_limit
        else:
            padded_length, self._query_limit = self.query_length or settings.query_length, self.query_length
        self._passage_layout = self._create_layout(settings.passage, self.passage_length)
        self._query_layout = self._create_layout(settings.query, self._query_limit or settings.position_limit)
        if settings.expansion_id is not None:
            self._query_layout = self._query_layout._replace(
                padded_length=int(padded_length),
                padding_id=settings.expansion_id,
                attend_to_padding=settings.attend_to_expansion,
            )

    def _create_layout(self, template: Template, length: int) -> SequenceLayout:
        vocabulary_mask = np.ones(self._tokenizer.get_vocab_size(), bool)
        vocabulary_mask[list(template.skip_ids)] = False
        opening, closing = np.array(template.opening, np.int32), np.array(template.closing, np.int32)
        return SequenceLayout(opening, closing, vocabulary_mask, int(length) - len(opening) - len(closing))

    def resolve_query_length(self, requested: int | str | None) -> int | str | None:
        """Validate a query length. "checkpoint" becomes a number, unless the padded length and the limit differ."""
        settings = self._settings
        if isinstance(requested, str) and requested == "checkpoint":
            has_one_length = settings.expansion_id is None or settings.query_limit in (None, settings.query_length)
            return settings.query_limit if has_one_length else requested
        if requested is not None:
            self._check_length("query", requested, settings.query)
        return requested

    def tokenize_queries(self, texts: Sequence[str]) -> TokenizedTexts:
        """Return one window for each query, or several for one that is longer than the model's limit."""
        _check_texts(texts, "query", MAX_QUERY_CHARACTERS)
        layout = self._query_layout
        tokenized, long_texts = self._tokenize(texts, self._settings.query, layout, split=not self._query_limit)
        for index, text in long_texts.items():
            # A score is a sum over the query's tokens, so those that a last window repeats for context must not count.
            if len(text.windows) > 1 and (overlap := text.windows[-2].stop - text.windows[-1].start) > 0:
                last_window = tokenized.window_counts[: index + 1].sum() - 1
                first = tokenized.windows.starts[last_window] + len(layout.opening) + text.prompt_length
                tokenized.windows.token_mask[first : first + overlap] = False
        return tokenized

    def tokenize_passages(self, texts: Sequence[str], long_passages: str) -> TokenizedTexts:
        """Return the passages' windows. `long_passages` is "split" or "cut"."""
        _check_long_passages(long_passages)
        _check_texts(texts, "passage", MAX_PASSAGE_CHARACTERS)
        return self._tokenize(texts, self._settings.passage, self._passage_layout, split=long_passages == "split")[0]

    def get_query_tokens(self, text: str) -> list[str]:
        """Return the token of each of a query's vectors."""
        windows = self.tokenize_queries([text]).windows
        return [str(self._tokenizer.id_to_token(token)) for token in windows.ids[windows.token_mask].tolist()]

    def get_passage_tokens(self, text: str, long_passages: str) -> list[list[TokenSpan]]:
        """Return, for each window of a passage, the token and character offsets of each vector."""
        _check_long_passages(long_passages)
        _check_texts([text], "passage", MAX_PASSAGE_CHARACTERS)
        layout, windows, split = self._passage_layout, [], long_passages == "split"
        (windowed,) = self._tokenize_with_offsets([text], self._settings.passage, layout.capacity, split=split)
        window_ids = [windowed.get_window(windowed.ids, window) for window in windowed.windows]
        batch = _create_batch(window_ids, np.array([len(window_ids)], np.int32), layout)
        token_texts = {token: str(self._tokenizer.id_to_token(token)) for token in np.unique(batch.ids).tolist()}
        for window, sequence in zip(windowed.windows, batch.to_sequences(), strict=True):
            text_spans = windowed.get_window(windowed.character_spans, window)
            offsets = itertools.chain([(0, 0)] * len(layout.opening), text_spans, itertools.repeat((0, 0)))
            pairs = zip(sequence.ids.tolist(), offsets, strict=False)
            tokens = ((token_texts[token], start, end) for token, (start, end) in pairs)
            windows.append(list(itertools.compress(tokens, sequence.token_mask)))
        return windows

    def _tokenize(
        self, texts: Sequence[str], template: Template, layout: SequenceLayout, *, split: bool
    ) -> tuple[TokenizedTexts, dict[int, _WindowedText]]:
        """Return the windows, and the long texts by index. Only long texts cost an iteration of a Python loop."""
        prompted, window_ids = _add_prompt(texts, template), list[list[int]]()
        is_long = list(map(_PIECE_CHARACTERS.__lt__, map(len, prompted)))
        for index in itertools.compress(itertools.count(), is_long):
            prompted[index] = ""
        for group in itertools.batched(prompted, _MAX_TEXTS_PER_CALL):
            window_ids += map(attrgetter("ids"), self._encode(group, with_offsets=False))
        is_cut = np.fromiter(map(len, window_ids), np.int64, len(texts)) > layout.capacity
        window_counts, long_texts = np.ones(len(texts), np.int32), {}
        if indexes := ((is_cut & split) | np.array(is_long, bool)).nonzero()[0].tolist():
            selected = [texts[index] for index in indexes]
            windowed = self._tokenize_with_offsets(selected, template, layout.capacity, split=split)
            long_texts = dict(zip(indexes, windowed, strict=True))
            by_text = [[ids] for ids in window_ids]
            for index, text in long_texts.items():
                by_text[index] = [text.get_window(text.ids, window) for window in text.windows]
                window_counts[index], is_cut[index] = len(text.windows), text.is_cut
            window_ids = list(itertools.chain.from_iterable(by_text))
        return TokenizedTexts(_create_batch(window_ids, window_counts, layout), window_counts, is_cut), long_texts

    def _tokenize_with_offsets(
        self, texts: Sequence[str], template: Template, capacity: int, *, split: bool
    ) -> Iterator[_WindowedText]:
        """Tokenize texts of any length, with the offsets and word boundaries that windows need."""
        for group in itertools.batched(texts, _MAX_TEXTS_PER_CALL):
            prompted = _add_prompt(group, template)
            encodings = self._encode([text[: _find_piece_end(text, 0)] for text in prompted])
            for user_text, text, encoding in zip(group, prompted, encodings, strict=True):
                text_offset = len(template.prompt)
                if template.strip:
                    unstripped = template.prompt + user_text
                    text_offset -= len(unstripped) - len(unstripped.lstrip())
                yield self._tokenize_pieces(text, encoding, text_offset, capacity, split=split)

    def _tokenize_pieces(
        self, text: str, encoding: Encoding, text_offset: int, capacity: int, *, split: bool
    ) -> _WindowedText:
        """Finish tokenizing `text`, whose first piece is `encoding`. The user's text starts at `text_offset`."""
        pieces, start, count = [], 0, 0
        while True:
            word_ids = np.array(encoding.word_ids, np.int32) + count
            offsets = np.array(encoding.offsets, np.int32).reshape(-1, 2) + start - text_offset
            pieces.append((np.array(encoding.ids, np.int32), word_ids, offsets))
            start, count = _find_piece_end(text, start), count + len(encoding)
            if start == len(text) or (count > capacity and not split):
                break
            (encoding,) = self._encode([text[start : _find_piece_end(text, start)]])
        ids, word_ids, offsets = map(np.concatenate, zip(*pieces, strict=True))
        character_spans = np.maximum(offsets, 0)
        if count <= capacity or not split:
            return _WindowedText(ids, character_spans, [range(min(count, capacity))], is_cut=count > capacity)
        prompt_length = min(int(np.argmax(offsets[:, 1] > 0)), capacity - 1)
        windows = split_into_windows(word_ids[prompt_length:], capacity - prompt_length)
        windows = [range(prompt_length + window.start, prompt_length + window.stop) for window in windows]
        return _WindowedText(ids, character_spans, windows, prompt_length=prompt_length)

    def _encode(self, texts: Sequence[str], *, with_offsets: bool = True) -> list[Encoding]:
        try:
            if len(texts) == 1:  # The batch call starts a thread pool, which only slows a single query.
                return [self._tokenizer.encode(texts[0], add_special_tokens=False)]
            encode = self._tokenizer.encode_batch if with_offsets else self._tokenizer.encode_batch_fast
            return encode(texts, add_special_tokens=False)
        except (TypeError, UnicodeError) as error:
            raise InputError("A text is not valid Unicode (it contains a lone surrogate). Read it as UTF-8.") from error

    def _check_length(self, text_type: TextType, length: object, template: Template) -> None:
        min_length = len(template.opening) + len(self._encode([template.prompt])[0]) + len(template.closing) + 1
        max_length = self._settings.position_limit
        if not (isinstance(length, int | np.integer) and min_length <= length <= max_length):
            alternative = ', or "checkpoint"' if text_type == "query" else ""
            raise InputError(
                f"{text_type}_length is {length!r}. "
                f"This model accepts {min_length} to {max_length:,} tokens{alternative}."
            )


def _find_piece_end(text: str, start: int) -> int:
    """Return an offset before the whitespace that precedes a word, if possible: every tokenizer splits there."""
    min_end, max_end = start + _PIECE_CHARACTERS // 2, start + _PIECE_CHARACTERS
    if max_end >= len(text):
        return len(text)
    space = text.rfind(" ", min_end, max_end)
    if space < 0:
        space = text.rfind("\n", min_end, max_end)
    return max_end if space < 0 else min_end + len(text[min_end:space].rstrip())


def _add_prompt(texts: Sequence[str], template: Template) -> list[str]:
    prompted = map(template.prompt.__add__, texts)
    return list(map(str.strip, prompted) if template.strip else prompted)


def _create_batch(window_ids: list[list[int]], window_counts: NDArray[np.int32], layout: SequenceLayout) -> TokenBatch:
    lengths = np.fromiter(map(len, window_ids), np.int64, len(window_ids))
    ids = np.fromiter(itertools.chain.from_iterable(window_ids), np.int32, sum(map(len, window_ids)))
    return TokenBatch(*build_sequences(ids, lengths, window_counts, *layout))


def _check_long_passages(long_passages: str) -> None:
    if not isinstance(long_passages, str) or long_passages not in ("split", "cut"):
        raise InputError(f"long_passages is {long_passages!r}. Use split or cut.")


def _check_texts(texts: Sequence[str], text_type: TextType, limit: int) -> None:
    if set(map(type, texts)) == {str} and max(map(len, texts)) <= limit:
        return
    for text in texts:
        if not isinstance(text, str):
            raise InputError(f"A {text_type} must be a string, not {type(text).__name__}.")
        if len(text) > limit:
            raise InputError(f"A {text_type} has {len(text):,} characters, and the limit is {limit:,}. Shorten it.")
