"""The peers' folder: their environment, llama.cpp's build, converted models and logs.

Each thing is made when it is first needed, and kept.
"""

import json
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
import tarfile
from collections.abc import Callable
from functools import cache, cached_property
from pathlib import Path

from polyrail.models.loading.hub import fetch

HERE = Path(__file__).parent
LLAMA_VERSION = "0.3.38"
"""Of llama-cpp-python, whose source package holds llama.cpp's tree and bindings that match it."""
LLAMA_PARTS_LEFT_OUT = ("APP", "COMMON", "EXAMPLES", "SERVER", "TESTS", "TOOLS")
GGUF_KINDS = {16: "F16", 8: "Q8_0", 4: "Q4_0"}


class BenchError(Exception):
    pass


class Home:
    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()
        for part in ("logs", "models"):
            (self.folder / part).mkdir(parents=True, exist_ok=True)

    def launcher(self, engine: str) -> tuple[Path, dict[str, str]]:
        """The interpreter and the environment variables that an engine runs with."""
        variables = {**os.environ, "PYTHONPATH": str(HERE.parent)}
        if engine in ("polyrail", "transformers"):
            return Path(sys.executable), variables
        if engine == "llamacpp":
            variables["PYTHONPATH"] += os.pathsep + str(self._llama_source)
            variables["LLAMA_CPP_LIB_PATH"] = str(self._llama_libraries)
        return self._python, variables

    def weights(self, engine: str, model: str, bits: int) -> Path:
        """The model in the engine's own format."""
        if engine == "ctranslate2":
            return self._ctranslate2(model)
        if engine in ("llamacpp", "openvino"):
            # On x86, llama.cpp's bfloat16 is its faster 16-bit type, even on AVX2.
            bfloat16 = (engine, bits, platform.machine()) == ("llamacpp", 16, "x86_64")
            return self._gguf(model, "BF16" if bfloat16 else GGUF_KINDS[bits])
        return checkpoint(model)

    def probe(self, threads: int) -> dict[str, float]:
        """The bytes a second that memory gives, and the operations a second in each type."""
        readings: dict[str, float] = json.loads(
            subprocess.check_output([self._probe, str(threads)])
        )
        return readings

    @cached_property
    def _probe(self) -> Path:
        program, compiler = self.folder / "probe", os.environ.get("CXX", "c++")
        source = HERE / "probe.cpp"
        if not program.exists() or program.stat().st_mtime < source.stat().st_mtime:
            flags = ("-O3", "-march=native", "-ffp-contract=fast", "-std=c++17", "-pthread")
            self._run("Compiling the probe", compiler, *flags, source, "-o", program)
        return program

    @cached_property
    def _python(self) -> Path:
        environment = self.folder / "venv"
        python = environment / "bin/python"
        wanted, installed = HERE / "requirements.txt", environment / "requirements.txt"
        if not installed.exists() or installed.read_text() != wanted.read_text():
            self._run("Making the peers' environment", sys.executable, "-m", "venv", environment)
            install = ("-m", "pip", "install", "--no-deps", "-r", wanted)
            self._run("Installing the peers", python, *install)
            shutil.copy(wanted, installed)
        return python

    @cached_property
    def _llama_source(self) -> Path:
        name = f"llama_cpp_python-{LLAMA_VERSION}"

        def unpack(draft: Path) -> None:
            download = ("-m", "pip", "download", "--no-deps", "--no-binary", "llama-cpp-python")
            package = f"llama-cpp-python=={LLAMA_VERSION}"
            self._run("Fetching llama.cpp", self._python, *download, package, "-d", draft.parent)
            with tarfile.open(draft.parent / f"{name}.tar.gz") as archive:
                archive.extractall(draft.parent, filter="data")

        return self._kept(self.folder / name, unpack)

    @cached_property
    def _llama_libraries(self) -> Path:
        build = self.folder / f"llama-build-{LLAMA_VERSION}"
        if not (build / "done").exists():
            cmake = shutil.which("cmake", path=sysconfig.get_path("scripts")) or "cmake"
            options = ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON", "-DBUILD_SHARED_LIBS=ON"]
            options += [f"-DLLAMA_BUILD_{part}=OFF" for part in LLAMA_PARTS_LEFT_OUT]
            tree = self._llama_source / "vendor/llama.cpp"
            self._run("Configuring llama.cpp", cmake, "-S", tree, "-B", build, *options)
            target = ("--target", "llama", "--parallel", str(os.cpu_count()))
            self._run("Building llama.cpp, which takes minutes", cmake, "--build", build, *target)
            (build / "done").touch()
        return build / "bin"

    def _gguf(self, model: str, kind: str) -> Path:
        def convert(draft: Path) -> None:
            script = self._llama_source / "vendor/llama.cpp/convert_hf_to_gguf.py"
            self._convert(draft, script, checkpoint(model), "--outtype", "f16", "--outfile", draft)

        def quantize(draft: Path) -> None:
            python, variables = self.launcher("llamacpp")
            command = ("-m", "peers.engines.llamacpp", self._gguf(model, "F16"), draft, kind)
            self._run(f"Writing {draft.name}", python, *command, variables=variables)

        path = self.folder / "models" / f"{Path(model).name}-{kind}.gguf"
        return self._kept(path, convert if kind == "F16" else quantize)

    def _ctranslate2(self, model: str) -> Path:
        def convert(draft: Path) -> None:
            script = self._python.with_name("ct2-transformers-converter")
            options = ("--quantization", "int8", "--output_dir", draft)
            self._convert(draft, script, "--model", checkpoint(model), *options)

        return self._kept(self.folder / "models" / f"{Path(model).name}-ctranslate2", convert)

    def _convert(self, draft: Path, *command: str | Path) -> None:
        # A converter borrows this environment's torch and transformers, which saves gigabytes.
        variables = {**os.environ, "PYTHONPATH": os.pathsep.join(site_folders())}
        self._run(f"Writing {draft.name}", self._python, *command, variables=variables)

    def _kept(self, path: Path, make: Callable[[Path], None]) -> Path:
        """Makes `path` elsewhere and moves it in, so that an interruption leaves no half of it."""
        if not path.exists():
            drafts = self.folder / "drafts" / path.name
            shutil.rmtree(drafts, ignore_errors=True)
            drafts.mkdir(parents=True)
            make(drafts / path.name)
            (drafts / path.name).rename(path)
            shutil.rmtree(drafts)
        return path

    def _run(
        self, doing: str, *command: str | Path, variables: dict[str, str] | None = None
    ) -> None:
        print(f"{doing}...", file=sys.stderr)
        log = self.folder / "logs/setup.log"
        with log.open("w") as output:
            if subprocess.run(command, stdout=output, stderr=output, env=variables).returncode:
                raise BenchError(f"{doing} failed. {log} says why.")


def site_folders() -> list[str]:
    return [folder for folder in sys.path if Path(folder).name == "site-packages"]


@cache
def checkpoint(model: str) -> Path:
    return fetch(model, "huggingface", weights=True)
