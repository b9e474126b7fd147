"""Seeded damage to files: to their bytes, and to the values in their JSON."""

import json

SCRAPS = [
    *(bytes([byte]) for byte in b'\0\xff\n\r\t"\\,;|[]{}:- 09'),
    *(text.encode() for text in ("\ufeff", "\u2028", "\n---\n", "\\ud800", "null", "1e999", "nan", "prompt")),
    b"[" * 100,
    b"," * 300,
    b"9" * 30,
]
VALUES = [
    *(None, True, 0, -1, 1, 7, 0.5, -1e9, 1e-320, 1e308, -1e308, 2**31, 2**64, 10**400),
    *("", "a", "inf", "\x1b[2J", "[/", "cancelled", "error", "typed"),
    *([], [None], [[]], [1], [1e308, -1e308], ["a", "b"], ["new_tokens", "queue_s"], ["text"], [{}]),
    *({}, {"a": None}, [{"role": 1}], [{"from": []}], [{"role": "user", "content": [1, {}]}]),
]


def damaged_bytes(data, draws):
    data = bytearray(data)
    for _ in range(draws.choice([1, 1, 2, 5])):
        start = draws.randrange(len(data) + 1)
        end = start + draws.choice([0, 1, 1, 4, 30, len(data)])
        elsewhere = draws.randrange(len(data) + 1)
        data[start:end] = draws.choice(
            [b"", draws.randbytes(1), draws.choice(SCRAPS), data[elsewhere : elsewhere + 40]]
        )
    return bytes(data)


def damaged_values(jsonl, draws):
    """It is still JSON, so it gets past the parser."""
    records = [json.loads(line) for line in jsonl.splitlines()]
    for _ in range(draws.choice([1, 1, 2, 4])):
        holder = draws.choice(records)
        while holder:
            key = draws.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
            if isinstance(holder[key], dict | list) and holder[key] and draws.random() < 0.7:
                holder = holder[key]
                continue
            if draws.random() < 0.15:
                del holder[key]
            else:
                holder[key] = json.loads(json.dumps(draws.choice(VALUES)))
            break
    return "".join(json.dumps(record) + "\n" for record in records).encode()
