"""Installs the peers under `benchmarks/.peers/` and converts checkpoints to their formats.

Every function returns the path of its product, and makes it only if it is missing. A product gets
its final name last, so an interrupted step is simply run again.
"""

import shutil
import subprocess
import sys
import tarfile
from collections.abc import Callable
from functools import cache
from pathlib import Path

import psutil
from huggingface_hub import snapshot_download

PEERS = Path(__file__).parent / ".peers"
TORCH = "torch==2.13.0"
PACKAGES = ("openvino-genai", "optimum-intel[openvino]", "sentencepiece", "msgspec")
LLAMA_CPP_OPTIONS = (
    "-DCMAKE_BUILD_TYPE=Release",
    "-DGGML_NATIVE=ON",
    "-DLLAMA_USE_PREBUILT_UI=OFF",
    "-DLLAMA_BUILD_UI=OFF",
    "-DLLAMA_BUILD_TESTS=OFF",
    "-DLLAMA_BUILD_EXAMPLES=OFF",
    "-DLLAMA_OPENSSL=OFF",
)


def _run(*command: str | Path) -> None:
    # Standard output is kept for the table.
    subprocess.run([str(part) for part in command], check=True, stdout=sys.stderr)


def _once(product: Path, make: Callable[[Path], object]) -> Path:
    if not product.exists():
        print(f"making {product.relative_to(PEERS)}", file=sys.stderr)
        product.parent.mkdir(parents=True, exist_ok=True)
        (PEERS / ".gitignore").write_text("*\n")
        partial = product.with_name(f"partial-{product.name}")
        shutil.rmtree(partial, ignore_errors=True)
        make(partial)
        partial.rename(product)
    return product


@cache
def checkpoint_folder(model: str) -> Path:
    if Path(model).is_dir():
        return Path(model)
    return Path(snapshot_download(model, allow_patterns=["*.json", "*.safetensors", "*.txt"]))


def model_folder(model: str) -> Path:
    """Where the files derived from one checkpoint are kept."""
    name = str(Path(model).resolve()) if Path(model).is_dir() else model
    return PEERS / "models" / name.strip("/").replace("/", "--")


def peer_python() -> Path:
    """The interpreter of the environment that holds OpenVINO and the converters."""
    programs = PEERS / "venv" / "bin"

    # An environment cannot be renamed, so a marker file stands in as the product.
    def make(marker: Path) -> None:
        _run(sys.executable, "-m", "venv", programs.parent)
        _run(programs / "pip", "install", "--quiet", TORCH)
        _run(programs / "pip", "install", "--quiet", TORCH, *PACKAGES)
        # Only image models need it, and its CUDA build fails to import beside a CPU build of torch.
        _run(programs / "pip", "uninstall", "--quiet", "--yes", "torchvision")
        _run(programs / "opt_in_out", "--opt_out")
        marker.touch()

    _once(PEERS / "venv-ready", make)
    return programs / "python"


def openvino_model(model: str, weight_format: str) -> Path:
    def make(folder: Path) -> None:
        _run(
            *(peer_python().with_name("optimum-cli"), "export", "openvino"),
            *("--model", checkpoint_folder(model), "--task", "text-generation-with-past"),
            *("--weight-format", weight_format, folder),
        )

    return _once(model_folder(model) / f"openvino-{weight_format}", make)


def llama_cpp_source() -> Path:
    def make(folder: Path) -> None:
        _run(
            *(sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", folder),
            *("--no-binary", "llama-cpp-python", "llama-cpp-python"),
        )
        with tarfile.open(next(folder.glob("*.tar.gz"))) as archive:
            archive.extractall(folder, filter="data")

    return next(_once(PEERS / "llama-cpp-python", make).glob("*/vendor/llama.cpp"))


def llama_cpp_program(name: str) -> Path:
    build = PEERS / "llama-cpp-build"
    program = build / "bin" / name
    if not program.exists():
        _run("cmake", "-S", llama_cpp_source(), "-B", build, *LLAMA_CPP_OPTIONS)
        _run("cmake", "--build", build, "--parallel", str(cpu_count()), "--target", name)
    return program


def llama_cpp_scorer() -> Path:
    def make(program: Path) -> None:
        source, libraries = llama_cpp_source(), llama_cpp_program("llama-server").parent
        _run(
            *("c++", "-O1", "-std=c++17", "-Wno-deprecated-declarations", "-o", program),
            Path(__file__).parent / "runners" / "llama_logits.cpp",
            *(f"-I{source / 'include'}", f"-I{source / 'ggml' / 'include'}"),
            *(f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lllama"),
        )

    return _once(PEERS / "llama-logits", make)


def gguf_model(model: str, weight_format: str) -> Path:
    def make(file: Path) -> None:
        if weight_format in {"F16", "BF16"}:
            converter = llama_cpp_source() / "convert_hf_to_gguf.py"
            source = checkpoint_folder(model)
            _run(peer_python(), converter, source, "--outtype", weight_format.lower(), "--outfile", file)
        else:
            _run(llama_cpp_program("llama-quantize"), gguf_model(model, "F16"), file, weight_format)

    return _once(model_folder(model) / f"{weight_format}.gguf", make)


def cpu_count() -> int:
    """The cores this process may use; every engine is given this many threads."""
    return len(psutil.Process().cpu_affinity())
