"""The peers' folder: their environment, llama.cpp's build, converted models and logs.

Each thing is made when it is first needed, and kept.
"""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
from collections.abc import Callable
from functools import cache, cached_property
from pathlib import Path

from polyrail.models.loading.hub import fetch

HERE = Path(__file__).resolve().parent
LLAMA_VERSION = "0.3.38"
"""Of llama-cpp-python, whose source package holds llama.cpp's tree and bindings that match it."""
LLAMA_PARTS_LEFT_OUT = ("APP", "COMMON", "EXAMPLES", "SERVER", "TESTS", "TOOLS")
NO_TELEMETRY = {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


class BenchError(Exception):
    pass


class Home:
    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()
        for part in ("logs", "models"):
            (self.folder / part).mkdir(parents=True, exist_ok=True)

    def launcher(self, module: str) -> tuple[Path, dict[str, str]]:
        """The interpreter and the environment variables that a module of `engines` runs with."""
        variables = {**os.environ, **NO_TELEMETRY, "PYTHONPATH": str(HERE.parent)}
        if module in ("polyrail", "transformers"):
            return Path(sys.executable), variables
        if module == "llamacpp":
            variables["PYTHONPATH"] += os.pathsep + str(self.llama_source)
            variables["LLAMA_CPP_LIB_PATH"] = str(self._llama_libraries)
        return self.python, variables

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
            self.run("Compiling the probe", compiler, *flags, source, "-o", program)
        return program

    @cached_property
    def python(self) -> Path:
        environment = self.folder / "venv"
        python = environment / "bin/python"
        wanted, installed = HERE / "requirements.txt", environment / "requirements.txt"
        if not installed.exists() or installed.read_text() != wanted.read_text():
            self.run("Making the peers' environment", sys.executable, "-m", "venv", environment)
            install = ("-m", "pip", "install", "--no-deps", "-r", wanted)
            self.run("Installing the peers", python, *install)
            shutil.copy(wanted, installed)
        return python

    @cached_property
    def llama_source(self) -> Path:
        name = f"llama_cpp_python-{LLAMA_VERSION}"

        def unpack(draft: Path) -> None:
            download = ("-m", "pip", "download", "--no-deps", "--no-binary", "llama-cpp-python")
            package = f"llama-cpp-python=={LLAMA_VERSION}"
            self.run("Fetching llama.cpp", self.python, *download, package, "-d", draft.parent)
            with tarfile.open(draft.parent / f"{name}.tar.gz") as archive:
                archive.extractall(draft.parent, filter="data")

        return self.kept(self.folder / name, unpack)

    @cached_property
    def _llama_libraries(self) -> Path:
        build = self.folder / f"llama-build-{LLAMA_VERSION}"
        if not (build / "done").exists():
            cmake = shutil.which("cmake", path=sysconfig.get_path("scripts")) or "cmake"
            options = ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON", "-DBUILD_SHARED_LIBS=ON"]
            options += [f"-DLLAMA_BUILD_{part}=OFF" for part in LLAMA_PARTS_LEFT_OUT]
            tree = self.llama_source / "vendor/llama.cpp"
            self.run("Configuring llama.cpp", cmake, "-S", tree, "-B", build, *options)
            target = ("--target", "llama", "--parallel", str(os.cpu_count()))
            self.run("Building llama.cpp, which takes minutes", cmake, "--build", build, *target)
            (build / "done").touch()
        return build / "bin"

    def kept(self, path: Path, make: Callable[[Path], None]) -> Path:
        """Makes `path` elsewhere and moves it in, so that an interruption leaves no half of it."""
        if not path.exists():
            drafts = self.folder / "drafts" / path.name
            shutil.rmtree(drafts, ignore_errors=True)
            drafts.mkdir(parents=True)
            make(drafts / path.name)
            (drafts / path.name).rename(path)
            shutil.rmtree(drafts)
        return path

    def run(
        self, doing: str, *command: str | Path, variables: dict[str, str] | None = None
    ) -> None:
        print(f"{doing}...", file=sys.stderr)
        log = self.folder / "logs/setup.log"
        with log.open("w") as output:
            # Away from the working folder, whose packages `-m` would put first.
            done = subprocess.run(
                command, stdout=output, stderr=output, env=variables, cwd=log.parent
            )
            if done.returncode:
                raise BenchError(f"{doing} failed. {log} says why.")


@cache
def checkpoint(model: str) -> Path:
    return fetch(model, "huggingface", weights=True)
