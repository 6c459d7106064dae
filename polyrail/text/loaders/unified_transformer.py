"""PLATO and UNIMO-text. A prompt is [CLS], texts that each end with [SEP], and another [CLS]."""

from collections.abc import Mapping
from pathlib import Path

from polyrail.errors import RequestError, suggest
from polyrail.text.builtin_chat import TextMessage, text_messages
from polyrail.text.files import read_optional
from polyrail.text.messages import Message
from polyrail.text.spec import ChatOptions, Encoded, TokenizerSpec, Vocabulary
from polyrail.text.vocabularies.added import WithAddedTokens
from polyrail.text.vocabularies.sentencepiece import SentencePieceVocabulary
from polyrail.text.vocabularies.vocab_txt import PlatoVocabulary, VocabTxt, WordPieceVocabulary

NEEDED = ("[CLS]", "[SEP]", "[UNK]")
TASKS = {"chitchat": "[CHAT]", "knowledge": "[KNOW]", "recommend": "[RECO]"}
MAX_KNOWLEDGE_TOKENS = 127
"""The longest knowledge text or title that the models were trained with."""


def load_plato(path: Path) -> TokenizerSpec:
    folder = path.parent
    tokens = VocabTxt(path, NEEDED)
    lower_case = read_optional(folder / "tokenizer_config.json").get("do_lower_case", False)
    base = PlatoVocabulary(SentencePieceVocabulary(folder / "spm.model"), tokens, bool(lower_case))
    return _spec(base, tokens.special, "[SEP]", folder)


def load_unimo(path: Path) -> TokenizerSpec:
    tokens = VocabTxt(path, (*NEEDED, "[MASK]"))
    lower_case = read_optional(path.parent / "tokenizer_config.json").get("do_lower_case", True)
    base = WordPieceVocabulary(tokens, bool(lower_case))
    return _spec(base, tokens.special, "[MASK]", path.parent)


def _spec(base: Vocabulary, special: Mapping[str, int], end: str, folder: Path) -> TokenizerSpec:
    return TokenizerSpec(
        WithAddedTokens(base, special, folder),
        prefix_ids=[special["[CLS]"]],
        suffix_ids=[special["[SEP]"], special["[CLS]"]],
        eos_token_id=special[end],
        chat_format=PlatoChatFormat(base, special),
        special_tokens_map={"cls_token": "[CLS]", "sep_token": "[SEP]", "eos_token": end},
        joins_words=True,
    )


class PlatoChatFormat:
    """System messages are PLATO's knowledge or UNIMO's title, and may name a task as metadata."""

    def __init__(self, base: Vocabulary, special: Mapping[str, int]) -> None:
        self._encode, self._cls, self._sep = base.encode, special["[CLS]"], special["[SEP]"]
        self._tasks = {task: special[token] for task, token in TASKS.items() if token in special}

    def __call__(self, messages: list[Message], options: ChatOptions) -> Encoded:
        turns = text_messages(messages, options)
        continued = turns.pop().text if options.continues else ""
        reply = [self._cls, *self._encode(continued)]
        system = [turn for turn in turns if turn.role == "system"]
        ids = [self._cls, *self._task(system, options)]
        if knowledge := self._encode(" ".join(turn.text for turn in system)):
            ids += [*knowledge[:MAX_KNOWLEDGE_TOKENS], self._sep]
        roles = [0] * len(ids)
        for role, text, _ in turns:
            if role != "system":
                ids += [*self._encode(text), self._sep]
                roles += [int(role == "user")] * (len(ids) - len(roles))
        roles += [0] * len(reply)
        return Encoded(ids + reply, len(knowledge) > MAX_KNOWLEDGE_TOKENS, {"roles": roles})

    def _task(self, system: list[TextMessage], options: ChatOptions) -> list[int]:
        named = [options.variables.get("task_type"), *(turn.metadata for turn in system)]
        if not (task := str(next(filter(None, named), ""))):
            return []
        if task not in self._tasks:
            advice = suggest(task, self._tasks) if self._tasks else "It has none, so leave it out."
            raise RequestError(f"This model has no token for the task {task!r}. {advice}")
        return [self._tasks[task]]
