"""sentence-transformers in a process of its own, for embeddings.py to time.

Its ONNX and OpenVINO backends need an older transformers than Polyrail does.
"""

import json
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import sentence_transformers as peer


def in_int8(name: str, backend: str, texts: list[str], folder: Path) -> Any:
    """Quantises a model as sentence-transformers' guide to efficiency does."""
    model = peer.SentenceTransformer(name, device="cpu", backend=backend)
    model.save(str(folder))
    if backend == "onnx":
        has_vnni = "avx512_vnni" in Path("/proc/cpuinfo").read_text()
        kind = "avx512_vnni" if has_vnni else "avx2"
        peer.export_dynamic_quantized_onnx_model(model, kind, str(folder), file_suffix="int8")
        file = "onnx/model_int8.onnx"
    else:
        (calibration := folder / "calibration").mkdir()
        rows = (json.dumps({"text": text}) for text in texts)
        (calibration / "train.jsonl").write_text("\n".join(rows))
        data = str(calibration), "default", "train", "text"
        peer.export_static_quantized_openvino_model(model, None, str(folder), *data)
        file = "openvino/openvino_model_qint8_quantized.xml"
    return peer.SentenceTransformer(
        str(folder), device="cpu", backend=backend, model_kwargs={"file_name": file}
    )


def main(name: str, backend: str) -> None:
    """The first line of the input has the texts. Each further one asks for a timing."""
    replies, sys.stdout = sys.stdout, sys.stderr
    texts = json.loads(input())
    with TemporaryDirectory() as folder:
        if backend == "torch":
            model = peer.SentenceTransformer(name, device="cpu")
        else:
            model = in_int8(name, backend, texts[:32], Path(folder))
        for _ in sys.stdin:
            start = time.perf_counter()
            model.encode(texts, batch_size=32)
            print(f"seconds {time.perf_counter() - start}", file=replies, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
