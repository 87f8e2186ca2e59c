"""Read how a checkpoint's library prepares a text: its markers, prompts and skip list.

colbert-ai and PyLate insert one marker by its id, and PyLate strips whitespace. sentence-transformers prepends a
prompt, which may spell out special tokens. Those are converted to ids here, so that no text has to be searched for
special tokens later, and a `[SEP]` in a user's text stays text.
"""

import json
import re
from typing import Literal, NamedTuple

from sentence_transformers import MultiVectorEncoder
from tokenizers import Regex, Tokenizer, pre_tokenizers

from colbert_pyserini.encoder.checkpoint.settings import Template
from colbert_pyserini.errors import SetupError


class Markers(NamedTuple):
    """The query and document markers of a library that inserts them by token id."""

    library: Literal["colbert-ai", "PyLate"]
    query: str
    document: str


def read_templates(
    name: str, modules: MultiVectorEncoder, markers: Markers | None
) -> tuple[Tokenizer, Template, Template]:
    """Return the tokenizer for users' texts, the query template and the passage template."""
    tokenizer = Tokenizer.from_str(modules.tokenizer.backend_tokenizer.to_str())
    tokenizer.no_padding()
    tokenizer.no_truncation()
    probe = tokenizer.encode("a")
    text_positions = [position for position, sequence in enumerate(probe.sequence_ids) if sequence is not None]
    leading_ids, trailing_ids = probe.ids[: text_positions[0]], probe.ids[text_positions[-1] + 1 :]

    def read_template(task: str) -> Template:
        prompt = modules.prompts.get(task) or ""
        if markers is None:
            marker_ids, prompt = _split_prompt(tokenizer, prompt)
        else:
            marker = getattr(markers, task)
            marker_ids, prompt = _get_marker_ids(name, modules, markers.library, marker), prompt.removeprefix(marker)
        masks = [module for module in modules if task in getattr(module, "skiplist_tasks", ())]
        skip_ids = {tokenizer.token_to_id(word) for mask in masks for word in mask.skiplist_words}
        return Template(
            opening=(*leading_ids, *marker_ids),
            prompt=prompt,
            closing=tuple(trailing_ids),
            strip=markers is not None and markers.library == "PyLate",
            skip_ids=tuple(sorted(token_id for token_id in skip_ids if token_id is not None)),
        )

    query, passage = read_template("query"), read_template("document")
    config = json.loads(tokenizer.to_str())
    for token in config["added_tokens"]:
        token["special"] |= token["id"] in query.opening + passage.opening and not token["content"].isspace()
    if markers is None and min(len(query.opening), len(passage.opening)) > len(leading_ids):
        # Some tokenizers prepend a space to the first word of the input. After a marker, the user's word is not first.
        pre_tokenizer = json.dumps(config["pre_tokenizer"])
        config["pre_tokenizer"] = json.loads(pre_tokenizer.replace('_scheme": "first"', '_scheme": "never"'))
    return _disable_special_tokens(Tokenizer.from_str(json.dumps(config))), query, passage


def _get_marker_ids(name: str, modules: MultiVectorEncoder, library: str, marker: str) -> list[int]:
    vocabulary, unknown_id = modules.tokenizer.get_vocab(), modules.tokenizer.unk_token_id
    for spelling in [marker.strip()] if library == "colbert-ai" else [marker, marker.strip()]:
        if spelling in vocabulary:
            return [vocabulary[spelling]]
    if not marker:
        return []
    if library == "colbert-ai" and unknown_id is not None:  # It does not check its lookup, so it trained with this id.
        return [unknown_id]
    raise SetupError(
        f"The vocabulary of the checkpoint {name} is missing its marker {marker.strip()}. Copy its tokenizer again."
    )


def _split_prompt(tokenizer: Tokenizer, prompt: str) -> tuple[list[int], str]:
    """Return the prompt's ids through its last added token, and the text after that token."""
    added_tokens = tokenizer.get_added_tokens_decoder()
    added_ids = {token_id for token_id, token in added_tokens.items() if token.content.strip() in prompt}
    encoding = tokenizer.encode(prompt, add_special_tokens=False)
    for position, token_id in reversed(list(enumerate(encoding.ids))):
        if token_id in added_ids and encoding.tokens[position].strip():
            marker = added_tokens[token_id]
            remainder = prompt.rpartition(marker.content)[2]
            return encoding.ids[: position + 1], remainder.lstrip() if marker.rstrip else remainder
    return [], prompt


def _disable_special_tokens(tokenizer: Tokenizer) -> Tokenizer:
    """Make `tokenizer` read spelled-out special tokens as text.

    A SentencePiece vocabulary also contains `</s>` and the like as ordinary pieces, so those are split up first.
    """
    tokenizer.encode_special_tokens = True
    reachable_tokens = sorted(
        token.content
        for token_id, token in tokenizer.get_added_tokens_decoder().items()
        if token.special and token_id in tokenizer.encode(token.content, add_special_tokens=False).ids
    )
    if reachable_tokens:
        pattern = "|".join(f"{re.escape(text[0])}(?={re.escape(text[1:])})" for text in reachable_tokens)
        steps = [tokenizer.pre_tokenizer, pre_tokenizers.Split(Regex(pattern), "merged_with_previous")]
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([step for step in steps if step is not None])
    return tokenizer
