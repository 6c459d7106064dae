# ruff: noqa: RUF001 (Chinese has its own punctuation)
"""What differs between the benchmarks: where they are published, and the words of their prompts."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from polyrail.errors import OptionError, suggest
from polyrail.evaluate.ceval_subjects import CHINESE_NAMES

SPLITS = {"dev": "dev", "val": "val", "valid": "val", "validation": "val", "test": "test"}
"""Maps each spelling of a split, in flags and in file names, to its standard name."""


@dataclass(frozen=True, kw_only=True)
class Benchmark:
    name: str
    title: str
    repository: str
    subject_count: int
    default_split: str
    has_numeric_answers: bool
    """Whether answers are published as 0 to 3. If not, a number is refused as ambiguous."""
    legacy_encoding: str
    """The non-Unicode encoding that spreadsheets in the benchmark's language use for CSV."""

    heading: str
    """The first line of a plain prompt, with a placeholder for the subject."""
    answer_prefix: str
    """The text that ends a plain prompt, just before the answer's letter."""
    letter_separator: str
    """The text before the letter. It is no part of the prompt, as it shares the letter's token."""
    instruction: str
    """A chat's system message."""
    reply_prefix: str
    """The start of the assistant's reply, which the model continues."""
    subject_names: Mapping[str, str] = field(default_factory=dict)

    def topic(self, subject: str) -> str:
        return self.subject_names.get(subject, subject.replace("_", " "))

    def splits(self, spelling: str | None) -> tuple[str, ...]:
        word = self.default_split if spelling is None else spelling.strip().lower()
        if word == "all":
            return ("val", "test")
        if word not in SPLITS:
            raise OptionError(f"Unknown split {spelling!r}. {suggest(word, [*SPLITS, 'all'])}")
        return (SPLITS[word],)


MMLU = Benchmark(
    name="mmlu",
    title="MMLU",
    repository="cais/mmlu",
    subject_count=57,
    default_split="test",
    has_numeric_answers=True,
    legacy_encoding="cp1252",
    heading="The following are multiple choice questions (with answers) about {}.",
    answer_prefix="Answer:",
    letter_separator=" ",
    instruction="Answer each multiple-choice question with one letter: A, B, C or D.",
    reply_prefix="The answer is:",
)
CEVAL = Benchmark(
    name="ceval",
    title="C-Eval",
    repository="ceval/ceval-exam",
    subject_count=len(CHINESE_NAMES),
    default_split="val",
    has_numeric_answers=False,
    legacy_encoding="gb18030",
    heading="以下是中国关于{}考试的单项选择题，请选出其中的正确答案。",
    answer_prefix="答案：",
    letter_separator="",
    instruction="请回答单项选择题，只写出正确选项的字母：A、B、C或D。",
    reply_prefix="正确答案是",
    subject_names=CHINESE_NAMES,
)
BENCHMARKS = {benchmark.name: benchmark for benchmark in (MMLU, CEVAL)}


def benchmark_named(name: str) -> Benchmark:
    word = name.strip().lower().replace("-", "").replace("_", "")
    if word not in BENCHMARKS:
        raise OptionError(f"Unknown benchmark {name!r}. {suggest(word, BENCHMARKS)}")
    return BENCHMARKS[word]
