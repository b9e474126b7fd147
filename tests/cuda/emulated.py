"""Puts the emulation in the place of the GPUs. All else, from the kernels to the Engine, is the product's."""

import ctypes
import gc
import importlib.util
import math
import subprocess
import sys
import weakref
from functools import cache
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

import numpy as np
import pybind11
import torch

import treadle

SOURCE = Path(__file__).parent / "emulation"
BUILD = Path(__file__).parents[2] / "build" / "emulation"


class State(ctypes.Structure):
    """`emulated` in emulation/runtime.cpp."""

    _fields_ = tuple(
        (name, ctypes.c_int)
        for name in ("devices", "multiprocessors", "architecture", "kernels", "captures", "replays")
    )


@cache
def load():
    settings = [f"-DPython_EXECUTABLE={sys.executable}", f"-Dpybind11_DIR={pybind11.get_cmake_dir()}"]
    subprocess.run(["cmake", "-G", "Ninja", "-S", SOURCE, "-B", BUILD, *settings], check=True)
    subprocess.run(["cmake", "--build", BUILD, "--parallel", "2"], check=True)
    path = BUILD / f"_cuda{EXTENSION_SUFFIXES[0]}"
    spec = importlib.util.spec_from_file_location("emulated._cuda", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    library = ctypes.CDLL(str(path))
    library.emulated_allocate.argtypes = ctypes.c_int, ctypes.c_size_t
    library.emulated_allocate.restype = ctypes.c_void_p
    library.emulated_free.argtypes = (ctypes.c_void_p,)
    library.emulated_used_bytes.restype = ctypes.c_size_t
    return module, library


def install(patch, *memory_bytes):
    """One GPU for each size. Returns the emulation's settings and counts."""
    module, library = load()
    patch.setitem(sys.modules, "treadle._cuda", module)
    patch.setattr(treadle, "_cuda", module, raising=False)
    from treadle.backends.cuda import card, detection

    if any(map(library.emulated_used_bytes, range(len(memory_bytes)))):
        gc.collect()
    earlier = [library.emulated_used_bytes(index) for index in range(len(memory_bytes))]  # other tests'

    class Card(card.Card):
        instruction_set = "emulated"

        def __init__(self, index):
            self.index, self.device, self.name = index, torch.device("cpu"), f"Emulated {index}"

        def stream(self):
            return 0

        def memory(self):
            return memory_bytes[self.index] - self.held_bytes(), memory_bytes[self.index]

        def held_bytes(self):
            return library.emulated_used_bytes(self.index) - earlier[self.index]

        def empty(self, shape, dtype):
            size = math.prod(shape) * dtype.itemsize
            if size > self.memory()[0]:
                raise torch.OutOfMemoryError
            address = library.emulated_allocate(self.index, size)
            memory = (ctypes.c_uint8 * size).from_address(address)
            weakref.finalize(memory, library.emulated_free, address).atexit = False
            return torch.from_numpy(np.frombuffer(memory, np.uint8)).view(dtype).view(shape)

        def synchronise(self):
            pass

    patch.setattr(card, "cards", lambda: [Card(index) for index in range(len(memory_bytes))])
    patch.setattr(detection, "_torch_obstacle", lambda: None)
    state = State.in_dll(library, "emulated")
    state.__init__(len(memory_bytes), 4, 90, 0, 0, 0)
    return state
