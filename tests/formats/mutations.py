"""Seeded damage to one file of a checkpoint or an adapter."""

import json
import math
import struct

import numpy as np

NUMBERS = [0, 1, -1, 2, 3, 7, 255, 4096, 2**16, 2**31 - 1, 2**31, 2**32 - 1, 2**63 - 1, 2**64 - 1]
FLOATS = [0.0, -0.5, 0.5, 1e-45, 1e-300, 3e38, 1e300, math.inf, -math.inf, math.nan]
TEXTS = ["", " ", "x", "\0", "\ud800", "(", "{{", "../x", "<s>", "é" * 5000]
VALUES = [*NUMBERS, *FLOATS, *TEXTS, 10**400, None, True, False, [], {}, [None], [[1]], [-1, 2**70], {"": {}}]
DTYPE_BYTES = {"U8": 1, "BOOL": 1, "F8_E4M3": 1, "F16": 2, "BF16": 2, "I16": 2, "F32": 4, "I32": 4, "I64": 8}
# Settings that the tiny checkpoints leave out.
ABSENT = {
    "config.json": "rope_scaling rope_theta sliding_window head_dim layer_types quantization_config "
    "text_config partial_rotary_factor original_max_position_embeddings factor attention_factor mscale",
    "generation_config.json": "temperature top_k do_sample logit_bias suppress_tokens allowed_tokens",
    "tokenizer_config.json": "added_tokens_decoder extra_special_tokens add_bos_token pad_token legacy",
}


def mutate(path, random):
    content = path.read_bytes()
    if random.random() < 0.2 or path.suffix not in {".json", ".safetensors", ".gguf"}:
        content = _bytes(content, random)
    elif path.suffix == ".json":
        content = json.dumps(_tree(json.loads(content), random, ABSENT.get(path.name, "").split())).encode()
    else:
        content = (_gguf if path.suffix == ".gguf" else _safetensors)(content, random)
    path.write_bytes(content)


def _bytes(content, random):
    """Mostly near the start, where headers are."""
    start = int(len(content) * random.random() ** random.choice([1, 4]))
    end = start + random.choice([1, 1, 4, 50])
    if random.random() < 0.15:
        return content[:start]
    piece = content[start:end]
    return content[:start] + random.choice([random.randbytes(len(piece)), b"", piece * 2]) + content[end:]


def _tree(root, random, absent):
    node = root
    while True:
        key = random.choice(list(node)) if isinstance(node, dict) else random.randrange(len(node))
        if not (isinstance(node[key], dict | list) and node[key] and random.random() < 0.85):
            break
        node = node[key]
    if isinstance(node, dict) and absent and random.random() < 0.2:
        node[random.choice(absent)] = random.choice(VALUES)
    elif random.random() < 0.15:
        del node[key]
    else:
        alike = {int: NUMBERS, float: FLOATS, str: TEXTS, bool: [not node[key]]}.get(type(node[key]), VALUES)
        node[key] = random.choice(random.choice([alike, VALUES]))
    return root


def _safetensors(content, random):
    """The file stays well formed, so that the damage reaches what interprets its tensors."""
    size = int.from_bytes(content[:8], "little")
    header, body = json.loads(content[8 : 8 + size]), content[8 + size :]
    header.pop("__metadata__", None)
    tensors = {
        name: (each["dtype"], each["shape"], body[slice(*each["data_offsets"])])
        for name, each in header.items()
    }
    name = random.choice(list(tensors))
    dtype, shape, values = tensors.pop(name)
    match random.randrange(6):
        case 0:
            dtype = random.choice(list(DTYPE_BYTES))
        case 1:
            shape = random.choice([[], [0], shape[::-1], [*shape, 1], shape[1:], [math.prod(shape)]])
        case 2:
            axis = random.randrange(len(shape))
            shape[axis] = random.choice([0, 1, shape[axis] - 1, shape[axis] // 2, shape[axis] * 2])
        case 3:
            name = random.choice(["", name[:-1], name.replace("0", "9"), name.rpartition(".")[0] + ".bias"])
        case 4:
            values = random.choice([b"\0", b"\xff", b"\x7b", b"\x7f\x7e", random.randbytes(len(values))])
        case 5:
            values = _bytes(values, random) or b"\0"
    tensors[name] = dtype, shape, values
    header, body = {}, b""
    for name, (dtype, shape, values) in tensors.items():
        values = np.resize(np.frombuffer(values, np.uint8), math.prod(shape) * DTYPE_BYTES[dtype]).tobytes()
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [len(body), len(body) + len(values)]}
        body += values
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + body


def _gguf(content, random):
    """Overwrites a type, count, value, size or offset, all of which closely follow a name."""
    endings = b"_count", b"_length", b"epsilon", b"_id", b"_base", b"factor", b"tokens", b"_type", b".weight"
    ending = random.choice([each for each in endings if each in content])
    found = content.find(ending, random.randrange(content.rindex(ending) + 1))
    start = found + len(ending) + random.choice([0, 4, 4, 4, 8, 12, 20, 24])
    number, real = random.choice(NUMBERS), random.choice([each for each in FLOATS if each != 1e300])
    new = random.choice(
        [struct.pack("<I", number % 2**32), struct.pack("<Q", number % 2**64), struct.pack("<f", real)]
    )
    return content[:start] + new + content[start + len(new) :]
