"""`polyrail quantize`."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from polyrail import EngineOptions
from polyrail.cli.flags import DEFAULT_ENGINE, INTEGER, ColumnNames, Model, Switch, require_positive
from polyrail.cli.terminal import progress, show, show_json
from polyrail.errors import OptionError

if TYPE_CHECKING:
    from polyrail.quantize.job import Report


def quantize(
    *,
    model: Model,
    data: Annotated[Path, Parameter(metavar="FILE")],
    output_dir: Path,
    columns: ColumnNames = None,
    group_size: Annotated[int | None, INTEGER] = None,
    num_samples: Annotated[int, INTEGER] = 32,
    sample_length: Annotated[int, INTEGER] = 512,
    device: str = DEFAULT_ENGINE.device,
    threads: Annotated[int | None, INTEGER] = None,
    hub: Annotated[str, Parameter(metavar="huggingface|modelscope")] = DEFAULT_ENGINE.hub,
    json: Switch = False,
) -> None:
    """Make a 4-bit AWQ checkpoint, calibrated on your text, and measure its quality loss.

    Args:
        data: Calibration text that resembles the model's real input. Give plain text, or JSON
            Lines with a text or messages field.
        output_dir: Where to write the checkpoint. The folder must be new or empty.
        group_size: How many weights share one scale: 32, 64 or 128. The default is the largest
            that suits the model's layer sizes.
        num_samples: How many samples to calibrate on. Four more are held out to measure quality.
        sample_length: The number of tokens in each sample.
        device: Where to run: auto, or a name that `polyrail devices` lists.
        threads: The number of CPU threads. By default, as many as affinity and cgroup quota allow.
        hub: The hub to download from, if the model is not a local folder.
        json: Print the result as one line of JSON.
    """
    from polyrail.cli.documents import sample_documents
    from polyrail.quantize.job import Job
    from polyrail.quantize.windows import HELD_OUT, SHORTEST

    require_positive("--num-samples", num_samples)
    if sample_length < SHORTEST:
        raise OptionError(f"--sample-length must be at least {SHORTEST}, not {sample_length}.")
    options = EngineOptions.named({"device": device, "threads": threads, "hub": hub})
    output_dir = output_dir.expanduser()
    job = Job(model, output_dir.absolute(), options, group_size)
    # Each document has at least one token, so the token count bounds the documents needed.
    documents = sample_documents(
        data.expanduser(), (num_samples + HELD_OUT) * sample_length, columns
    )
    report = job.run(job.windows(documents, num_samples, sample_length), progress)
    if json:
        show_json({"model": model, "output_dir": str(output_dir)} | asdict(report))
    else:
        _show(output_dir, report)


def _show(folder: Path, report: "Report") -> None:
    before, after = report.original_bytes, report.quantized_bytes
    show(
        f"Wrote {folder}: 4-bit AWQ in groups of {report.group_size}, "
        f"calibrated on {report.calibration_tokens:,} tokens."
    )
    show(f"Size: {after / 1e6:,.1f} MB, {after / before:.0%} of {before / 1e6:,.1f} MB.")
    if found := report.divergence:
        show(
            f"On {found.tokens:,} held-out tokens: mean KL divergence {found.mean_kl:.4f}, "
            f"perplexity x{found.perplexity_ratio:.3f}, same best token {found.same_best:.1%}."
        )
