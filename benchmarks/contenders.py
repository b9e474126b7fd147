"""Who runs, and the fastest settings found for each. README.md lists the others that were tried."""

import json
import math
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from benchmarks import install
from benchmarks.trial import Setup, Workload

BITS = {"stored": 16, "q8": 8, "q4": 4}
OPENVINO_BITS = {"fp16": 16, "int8": 8, "int4": 4}
GGUF_BITS = {"F16": 16, "BF16": 16, "Q8_0": 8, "Q4_0": 4}

OPENVINO_STEP_TOKENS = 1024
OPENVINO_LARGEST_ACTIVATION_GROUP = {"fp16": 320, "int8": 320, "int4": 128}
OPENVINO_GROUP_STEP = 64
OPENVINO_DEFAULT_GROUP = 32
OPENVINO_LOOKUP = {"num_assistant_tokens": 16, "max_ngram_size": 4}
LLAMA_CPP_LOOKUP = shlex.split(
    "--spec-type ngram-mod --spec-ngram-mod-n-match 4 --spec-ngram-mod-n-min 1 --spec-ngram-mod-n-max 16"
)
FEW_SLOTS = 4


class Contender(Struct, frozen=True, kw_only=True):
    engine: str
    weights: str
    bits: int
    runner: str
    setup: Setup
    scored: Setup | None  # the part of the setup that decides the logits, if they can be had
    python: Path = Path(sys.executable)

    @property
    def arithmetic(self) -> bytes:
        """Equal for contenders that give the same logits, so that each is scored once."""
        return msgspec.json.encode(self.scored)


def _setup(model: str | Path, **settings: Any) -> Setup:
    return Setup(str(model), install.cpu_count(), settings)


def _has_bf16() -> bool:
    return "avx512_bf16" in Path("/proc/cpuinfo").read_text()


def _formats(bits_of: dict[str, int], least_bits: int) -> list[tuple[str, int]]:
    return [
        (name, bits)
        for name, bits in bits_of.items()
        if bits >= least_bits and (name != "BF16" or _has_bf16())
    ]


def treadle(model: str, workload: Workload, formats: list[str], kv: str | None) -> Iterator[Contender]:
    for weights in formats:
        for draft in ("off", "auto") if workload.natural else ("off",):
            yield Contender(
                engine="Treadle, drafting" if draft == "auto" else "Treadle",
                weights=weights,
                bits=BITS[weights],
                runner="treadle",
                setup=_setup(model, weights=weights, kv=kv, draft=draft),
                scored=_setup(model, weights=weights, kv=kv),
            )


def _activation_group(model: str, weights: str) -> int:
    """Larger groups of quantised activations are faster up to a point, if they divide every layer's width."""
    config = json.loads((install.checkpoint_folder(model) / "config.json").read_text())
    common = math.gcd(config["hidden_size"], config["intermediate_size"])
    sizes = range(OPENVINO_GROUP_STEP, OPENVINO_LARGEST_ACTIVATION_GROUP[weights] + 1, OPENVINO_GROUP_STEP)
    return max((size for size in sizes if common % size == 0), default=OPENVINO_DEFAULT_GROUP)


def openvino(model: str, workload: Workload, least_bits: int) -> Iterator[Contender]:
    scheduler = {"enable_prefix_caching": True, "max_num_batched_tokens": OPENVINO_STEP_TOKENS}
    for weights, bits in _formats(OPENVINO_BITS, least_bits):
        folder = install.openvino_model(model, weights)
        properties = {
            "INFERENCE_PRECISION_HINT": "bf16" if _has_bf16() else "f32",
            "KV_CACHE_PRECISION": "bf16" if _has_bf16() else "f16",
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": _activation_group(model, weights),
        }
        for lookup in ({}, OPENVINO_LOOKUP) if workload.natural else ({},):
            yield Contender(
                engine="OpenVINO, drafting" if lookup else "OpenVINO",
                weights=weights,
                bits=bits,
                runner="openvino",
                python=install.peer_python(),
                setup=_setup(folder, properties=properties, scheduler=scheduler, lookup=lookup),
                scored=_setup(folder, properties=properties),
            )


def llama_cpp(model: str, workload: Workload, least_bits: int) -> Iterator[Contender]:
    program = str(install.llama_cpp_program("llama-server"))
    for weights, bits in _formats(GGUF_BITS, least_bits):
        file = install.gguf_model(model, weights)
        for lookup in ([], LLAMA_CPP_LOOKUP) if workload.natural else ([],):
            yield Contender(
                engine="llama.cpp, drafting" if lookup else "llama.cpp",
                weights=weights,
                bits=bits,
                runner="llama_cpp",
                setup=_setup(file, program=program, arguments=["-fa", "on", "-kvu", "-cram", "0", *lookup]),
                scored=_setup(file, scorer=str(install.llama_cpp_scorer())),
            )


def other_llama_server(model: str, workload: Workload, least_bits: int, command: str) -> Iterator[Contender]:
    """Some forks are faster with a few slots than with one a job, so both are run."""
    program, *arguments = shlex.split(command)
    for weights, bits in _formats(GGUF_BITS, least_bits):
        file = install.gguf_model(model, weights)
        for slots in sorted({workload.at_once, min(workload.at_once, FEW_SLOTS)}):
            yield Contender(
                engine=f"other llama-server, -np {slots}",
                weights=weights,
                bits=bits,
                runner="llama_cpp",
                setup=_setup(file, program=str(Path(program).absolute()), arguments=arguments, slots=slots),
                scored=None,
            )


PEERS = {"openvino": openvino, "llama.cpp": llama_cpp}
