"""Calibrates a model on text, writes an AWQ checkpoint, and compares it with the original."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from polyrail import EngineOptions
from polyrail.devices import open_device
from polyrail.errors import DeviceError, ModelError, first_line
from polyrail.evaluate.divergence import Divergence, compare, predict
from polyrail.export.folder import check_vacant, staged_folder
from polyrail.export.tensors import Tensors
from polyrail.models.files import config_path, read_json
from polyrail.models.layers.blocks import Block
from polyrail.models.loading.loader import ModelSource
from polyrail.quantize import plan
from polyrail.quantize.block import fold_scales, round_readers
from polyrail.quantize.export import Exporter
from polyrail.quantize.layerwise import LayerwiseRunner, WindowState
from polyrail.quantize.scale_groups import collecting_statistics
from polyrail.quantize.windows import Document, Windows, split_into_windows
from polyrail.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

Progress = Callable[[str, int], AbstractContextManager[Callable[[], None]]]
"""Opens a progress bar with a title and a total, and yields the function that advances it."""


@dataclass(frozen=True)
class Report:
    group_size: int
    calibration_tokens: int
    original_bytes: int
    quantized_bytes: int
    divergence: Divergence | None
    """On the held-out text. None if the new model does not fit the device."""


class Job:
    """The constructor checks everything that can be checked before the weights are downloaded."""

    def __init__(
        self, model: str, target: Path, options: EngineOptions, group_size: int | None = None
    ) -> None:
        check_vacant(target)
        self._target, self._options = target, options
        self._source = ModelSource(model, options.hub, revision=options.revision)
        self._model = plan.suitable_model(self._source)
        self._group_size = plan.chosen_group_size(self._model, group_size)

    def windows(self, documents: Iterable[Document], count: int, length: int) -> Windows:
        if (tokenizer := Tokenizer.load(self._source.folder)) is None:
            raise ModelError(f"{self._source.name} has no tokenizer files, so it cannot read text.")
        length = min(length, self._model.context_length)
        return split_into_windows(documents, tokenizer, count, length)

    @torch.inference_mode()
    def run(
        self, windows: Windows, progress: Progress = lambda *_: nullcontext(lambda: None)
    ) -> Report:
        source, model, options = self._source, self._model, self._options
        with (
            closing(open_device(options.device, options.threads)) as device,
            staged_folder(self._target, plan.expected_bytes(model, self._group_size)) as staged,
        ):
            device.activate()
            weights, _ = source.stored_weights()
            checkpoint = weights.checkpoint
            runner = LayerwiseRunner(model, weights, device.torch_device)
            exporter = Exporter(model, checkpoint)
            try:
                calibration = runner.start(windows.calibration)
                held_out = runner.start(windows.held_out)
                with progress("Blocks", len(model.blocks)) as advance:
                    for index in range(len(model.blocks)):
                        staged.add(self._quantized(index, runner, exporter, calibration, held_out))
                        advance()
                original = runner.finish(held_out)
                self._check_finite("The output head", original)
            except torch.OutOfMemoryError as error:
                raise DeviceError(
                    f"{device.name} has too little memory to calibrate a block "
                    f"({first_line(error)}). Use fewer or shorter samples, or the CPU."
                ) from None
            del calibration, held_out
            staged.add(exporter.remaining_tensors())
            config = read_json(config_path(source.folder))
            staged.describe(source.folder, exporter.config(config, self._group_size))
        return Report(
            group_size=self._group_size,
            calibration_tokens=sum(map(len, windows.calibration)),
            original_bytes=sum(map(math.prod, checkpoint.shapes.values()))
            * checkpoint.dtype.itemsize,
            quantized_bytes=staged.bytes,
            divergence=self._divergence(original, windows.held_out, progress),
        )

    def _quantized(
        self,
        index: int,
        runner: LayerwiseRunner,
        exporter: Exporter,
        calibration: list[WindowState],
        held_out: list[WindowState],
    ) -> Tensors:
        """Yields a block's quantised tensors. The windows pass through its original weights."""
        path = f"blocks.{index}"
        with runner.loaded(path) as block:
            assert isinstance(block, Block)
            runner.run_block(index, held_out)
            with collecting_statistics(block) as scale_groups, _fast_matmuls():
                runner.run_block(index, calibration)
            self._check_finite(f"Block {index}", (window.hidden for window in calibration))
            inputs = fold_scales(
                scale_groups,
                self._group_size,
                lambda name, values: exporter.storable(f"{path}.{name}", values),
            )
            rounded = round_readers(scale_groups, inputs, self._group_size)
            for name, values in block.named_parameters():
                if name in rounded:
                    yield from exporter.integers(f"{path}.{name}", rounded[name])
                else:
                    yield from exporter.floats(f"{path}.{name}", values)

    def _check_finite(self, part: str, outputs: Iterable[Tensor]) -> None:
        if not all(output.isfinite().all() for output in outputs):
            raise ModelError(
                f"{part} of {self._source.name} gives values that are not finite. "
                "Its weights may be damaged: download them again."
            )

    def _divergence(
        self, original: list[Tensor], windows: list[list[int]], progress: Progress
    ) -> Divergence | None:
        try:
            with progress("Held-out text", len(windows)) as advance:
                quantized = predict(str(self._target), self._options, windows, advance)
        except DeviceError as error:
            logger.warning("The checkpoint is written, but could not be measured. %s", error)
            return None
        return compare(original, quantized, windows)


@contextmanager
def _fast_matmuls() -> Iterator[None]:
    """Lets torch multiply in 16 bits where the hardware can. Statistics need no more."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)
