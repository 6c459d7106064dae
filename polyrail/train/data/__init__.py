"""Reads and checks all of a run's data before it starts."""

from datetime import datetime
from pathlib import Path

from polyrail.core.requests.defaults import GenerationDefaults
from polyrail.errors import ModelError, OptionError
from polyrail.models.decoder import Decoder
from polyrail.models.loading.loader import ModelSource
from polyrail.text.tokenizer import Tokenizer
from polyrail.train.data import megatron
from polyrail.train.data.answers import Encoder, read_answers
from polyrail.train.data.corpus import Corpus, read_texts
from polyrail.train.data.examples import Dataset
from polyrail.train.data.prompts import read_prompts
from polyrail.train.data.turns import BareTurns, ChatTurns
from polyrail.train.settings import Kind, Settings

DEFAULT_MAX_LENGTH = 2048
SUFFIXES = (".jsonl", ".json", ".txt", ".idx", ".csv", ".tsv", ".parquet")


def open_data(
    kind: Kind, settings: Settings, source: ModelSource, now: datetime
) -> tuple[Dataset, Dataset | None]:
    """Returns the training data, and the evaluation data if there is any."""
    model = source.model
    tokenizer = Tokenizer.load(source.folder, parse_control_tokens=settings.parse_control_tokens)
    length = max_length(settings, model)

    def read(path: Path) -> Dataset:
        if settings.engine.ranks > 1 and path.exists() and not path.is_file():
            raise OptionError(f"Several ranks cannot all read the stream {path}. Give a file.")
        if megatron.is_indexed(path):
            if kind != "pretrain":
                raise OptionError(f"{path} holds token ids, which only pretrain reads.")
            return Corpus(path, *megatron.read(path), length, model.vocab_size)
        if tokenizer is None or (eos := tokenizer.eos_token_id) is None:
            raise ModelError(f"{source.name} needs a tokenizer with an end token to train on text.")
        if kind == "pretrain":
            return Corpus(
                path, *read_texts(path, tokenizer, settings.columns), length, model.vocab_size
            )
        turns: BareTurns | ChatTurns = BareTurns(tokenizer, eos)
        if settings.chat_template and tokenizer.has_chat_template:
            defaults = GenerationDefaults(
                source.folder, source.config.values, tokenizer.stop_token_ids
            )
            turns = ChatTurns(tokenizer, eos, defaults.eos_token_ids, now)
        if kind == "grpo":
            if (room := length - settings.max_tokens) < 2:
                raise OptionError(
                    f"max_tokens leaves no room for a prompt within the {length} tokens of "
                    "max_length. Lower it, or raise that."
                )
            return read_prompts(path, turns, room, model.vocab_size, settings.columns)
        return read_answers(path, Encoder(turns, length), kind, model.vocab_size, settings.columns)

    training, held_out = _paths(settings)
    return read(training), read(held_out) if held_out else None


def max_length(settings: Settings, model: Decoder) -> int:
    length = settings.max_length or min(DEFAULT_MAX_LENGTH, model.context_length)
    if length > model.context_length and not model.extrapolates:
        raise OptionError(
            f"max_length is {length}, but the model's context is {model.context_length} tokens. "
            "Lower it."
        )
    return length


def _paths(settings: Settings) -> tuple[Path, Path | None]:
    data = Path(settings.data)
    held_out = Path(settings.eval_data) if settings.eval_data else None
    if not data.is_dir():
        return data, held_out

    def first(stem: str) -> Path | None:
        return next(filter(Path.exists, (data / f"{stem}{end}" for end in SUFFIXES)), None)

    if (training := first("train")) is None:
        raise OptionError(f"The folder {data} has no train.jsonl. Give the data's file.")
    return training, held_out or first("dev")
