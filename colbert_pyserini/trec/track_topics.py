"""Topics in the formats of particular tracks, with the ids that their judgments use."""

import logging
import re
from collections.abc import Iterator
from typing import Any

from colbert_pyserini.errors import ColBERTError, InputError, SetupError
from colbert_pyserini.readers.formats import JSON_SUFFIXES, TABLE_SUFFIXES
from colbert_pyserini.readers.text import Records, format_location, get_suffix
from colbert_pyserini.text import fields
from colbert_pyserini.trec.topic_markup import TopicRecords, normalize_qid, parse_markup_topics
from colbert_pyserini.utils.files import PathLike

COLON_TOPIC = re.compile(r"(\d+):([^\t\r\n]*)(?:[\r\n]|\Z)")
# A pattern that occurs once per topic, by the name of Anserini's reader.
_TOPIC_MARKERS = {"Cacm": r"<DOC>", "Qa": r"<QApairs\b", "Ntcir": r"<query>\s*<qid>"}
_QUESTION_AND_ANSWERS = re.compile(r"""[^\t]+\t"?\[(['"].*)?\]"?""")
_CAR_HEADING_PATH = re.compile(r"[^\s,;{\[<]\S*")
log = logging.getLogger(__name__)


def parse_track_topics(path: PathLike, text: str) -> TopicRecords | None:
    """Return the topics in `text`, the content of `path`, or None if it is not in a track's text format."""
    numbered = [(number, line.strip()) for number, line in enumerate(re.split(r"\r\n?|\n", text), 1) if line.strip()]
    lines = [line for _, line in numbered]
    if not lines or get_suffix(path) in JSON_SUFFIXES:
        return None
    # A first column without any space contains ids, not questions.
    if all(map(_QUESTION_AND_ANSWERS.fullmatch, lines)) and any(" " in line.partition("\t")[0] for line in lines):
        return _parse_with_anserini(path, "DprNq", lines, len(lines))
    if get_suffix(path) in TABLE_SUFFIXES:
        return None
    if lines[0].startswith("<"):
        for reader, marker in _TOPIC_MARKERS.items():
            if topic_count := len(re.findall(marker, text)):
                return _parse_with_anserini(path, reader, lines, topic_count)
        return parse_markup_topics(path, text)
    if COLON_TOPIC.fullmatch(lines[0]) and not any("\t" in line for line in lines[:2]):
        return _parse_colon_topics(path, numbered)
    if all(map(_CAR_HEADING_PATH.fullmatch, lines)) and all(re.search("/|%20|^enwiki:", line) for line in lines[1:2]):
        is_table = all(re.match(r"[\w.-]+[,;|]", line) for line in lines)
        if not is_table and re.search("/|%20|enwiki:", text):
            return _parse_with_anserini(path, "Car", lines, len(set(lines)))
    return None


def normalize_records(path: PathLike, records: Records) -> TopicRecords:
    """Convert the JSON formats of particular tracks to one record per query. Other records pass through unchanged."""
    is_dpr = None
    for position, (line_number, record, _) in enumerate(records):
        location = format_location(path, line_number)
        if is_dpr is None:  # DPR's questions have no ids, and are numbered by position.
            has_answers = "question" in record and not record.keys().isdisjoint(("answer", "answers"))
            is_dpr = has_answers and not any(
                fields.normalize_field_name(name) in sum(fields.QUERY_ID, ()) for name in record
            )
        if isinstance(turns := record.get("turn", record.get("turns")), list):
            yield from ((location, turn) for turn in _parse_turns(location, record, turns))
        elif "topic_id" in record and isinstance(record.get("topics"), list):  # NeuCLIR and HC4
            yield location, {"qid": record["topic_id"], "query": _get_original_title(location, record["topics"])}
        elif record.keys() >= {"question_id", "question", "query", "background"}:  # Epidemic QA
            yield location, {"qid": normalize_qid(str(record["question_id"])), "query": record["query"]}
        else:
            yield location, {"qid": position, **record} if is_dpr else record


def _parse_with_anserini(path: PathLike, reader: str, lines: list[str], expected_count: int) -> TopicRecords:
    """Yield the topics that Anserini's `reader` finds. It silently skips unexpected lines, so the count is checked."""
    from colbert_pyserini.lucene.topics import parse_anserini_topics

    message = f"{path} looks like topics for Anserini's {reader}TopicReader, which"
    try:
        topics = parse_anserini_topics(reader, "\n".join(lines), path)
    except SetupError:
        raise
    except ColBERTError as error:
        raise InputError(f"{message} cannot read it. {error}") from None
    if (count := sum(query is not None for _, query in topics)) != expected_count:
        raise InputError(
            f"{message} finds {count:,} of its {expected_count:,} topics. "
            "Each topic needs a unique id, and each tag a separate line."
        )
    for qid, query in topics:
        yield f"{path}, topic {qid}", {"qid": qid, "query": " ".join(str(query).split())}


def _parse_colon_topics(path: PathLike, lines: list[tuple[int, str]]) -> TopicRecords:
    """Parse `number:query` or `number:priority:query`. Anserini's readers would truncate a query at a colon."""
    has_priority = all(re.match(r"\d+:\d:", line) for _, line in lines)
    for line_number, line in lines:
        location = format_location(path, line_number)
        qid, colon, query = line.partition(":")
        if not (colon and qid.isdecimal()):
            raise InputError(f"{location}: expected a number, a colon and a query, as on the first line.")
        if "\ufffd" in query:
            log.warning("%s: bytes that are not UTF-8 were replaced, as Anserini does.", location)
        yield location, {"qid": normalize_qid(qid), "query": query[2:] if has_priority else query}


def _get_original_title(location: str, versions: list[Any]) -> Any:
    """Return the title that the topic was written with. The other `versions` are translations."""
    for version in versions:
        match version:
            case {"source": "original", "topic_title": title}:
                return title
    raise InputError(f'{location}: no entry of "topics" has "source": "original" and a "topic_title".')


def _parse_turns(location: str, conversation: dict[str, Any], turns: list[Any]) -> Iterator[dict[str, Any]]:
    """Yield the user's raw utterance in each turn of TREC CAsT or iKAT. A rewritten one would leak the context."""
    for turn in turns:
        match conversation.get("number"), turn:
            case _, {"participant": "System"}:
                pass
            case ((int() | str() as topic), ({"number": number} | {"turn_id": number})) if (
                utterance := turn.get("raw_utterance", turn.get("utterance"))
            ) is not None:
                yield {"qid": f"{topic}_{number}", "query": utterance}
            case _:
                raise InputError(f"{location}: a conversation needs a number, and each turn a number and an utterance.")
