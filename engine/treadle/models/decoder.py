"""Turns any family's design, and its tensors, into a Program."""

from collections.abc import Sequence

import numpy as np

from treadle.backends.program import (
    LOGITS,
    ROUTES,
    Attend,
    Attention,
    Embed,
    Experts,
    KeepOutputs,
    LayerNorm,
    Linear,
    Norm,
    Normalise,
    Op,
    Program,
    RmsNorm,
    RotateAndStore,
    Scoring,
)
from treadle.checkpoint import Checkpoint
from treadle.models.design import ACTIVATION_NAMES, Design, Mixture
from treadle.models.weights import Projection, Weights, stacked

RESIDUAL = "residual"
# Older checkpoints store frequencies and masks that the config determines.
DERIVED_TENSORS = r"rotary_emb\.inv_freq$|\.(attn|attention)\.(masked_)?bias$"

# A product's source, and the norm that it takes in.
Input = tuple[str, RmsNorm | None]


class Decoder:
    def __init__(self, checkpoint: Checkpoint, design: Design, weights: Weights):
        self._checkpoint, self._design, self._weights = checkpoint, design, weights
        self._config, self._names = design.config, design.names
        self._hidden = design.config.hidden_size
        self._root = weights.find_root(design.names.roots, f"{design.names.layers}.0.")
        self._ops: list[Op] = []
        self._buffers: dict[str, int] = {}

    def program(self) -> Program:
        config, design, weights = self._config, self._design, self._weights
        weights.ignore("|".join(filter(None, (DERIVED_TENSORS, design.ignored))))
        head = weights.find_module(self._names.heads)
        names = f"{self._root}{self._names.embedding}.weight", f"{head}.weight"
        shape = config.vocab_size, design.embedding_width or self._hidden
        table, head_weight = (
            weights.take_tied(*names, *shape)
            if config.tie_word_embeddings
            else (weights.take(name, *shape) for name in names)
        )
        self._embed(table)
        layer_ends = []
        for layer in range(config.num_hidden_layers):
            self._layer(layer)
            layer_ends.append(len(self._ops))
        self._head(head, head_weight)
        return Program(
            ops=tuple(self._ops),
            buffers=self._buffers,
            attention=Attention(
                layers=config.num_hidden_layers,
                heads=config.num_attention_heads,
                kv_heads=config.kv_heads,
                head_width=config.head_width,
            ),
            context_tokens=self._checkpoint.context_tokens,
            layer_ends=tuple(layer_ends),
        )

    def _embed(self, table: str) -> None:
        design, names, residual = self._design, self._names, self._buffer(RESIDUAL)
        if width := design.embedding_width:
            project = self._weights.take(f"{self._root}project_in.weight", self._hidden, width)
            self._ops.append(Embed(self._buffer("embedded", width), table))
            self._ops.append(Linear(source="embedded", target=residual, weights=(project,)))
        else:
            self._ops.append(Embed(residual, table, design.embedding_scale))
        if names.positions:
            rows = design.first_position + self._checkpoint.config["max_position_embeddings"]
            stored = self._weights.take(f"{self._root}{names.positions}.weight", rows, self._hidden)
            positions = self._weights.select(stored, "positions", range(design.first_position, rows))
            self._ops.append(Embed(residual, positions, by_position=True, accumulate=True))
        if names.embedding_norm:
            self._ops.append(Normalise(residual, residual, self._norm(self._root + names.embedding_norm)))

    def _head(self, module: str, weight: str) -> None:
        design, vocabulary = self._design, self._config.vocab_size
        final_norm = self._names.final_norm and self._root + self._names.final_norm
        source, norm = self._input(final_norm, gain=design.logit_scale)
        if width := design.embedding_width:
            project = self._weights.take(f"{self._root}project_out.weight", width, self._hidden)
            self._ops.append(Linear(source=source, target="embedded", weights=(project,), norm=norm))
            source, norm = "embedded", None
        self._ops.append(
            Linear(
                source=source,
                target=self._buffer(LOGITS, vocabulary),
                weights=(self._weights.view(weight, "unit", unit_rows=design.unit_head),),
                biases=(self._weights.take(f"{module}.bias", vocabulary),) if "head" in design.biases else (),
                norm=norm,
                activation="soft_cap" if design.logit_cap else None,
                limit=design.logit_cap or 0,
                precise=design.precise_head,
            )
        )

    def _layer(self, layer: int) -> None:
        design, names, prefix = self._design, self._names, f"{self._root}{self._names.layers}.{layer}."
        mixture = design.mixture if design.mixture and layer not in design.mixture.dense_layers else None
        attention_norm, mlp_norm = prefix + names.attention_norm, names.mlp_norm and prefix + names.mlp_norm

        attention_input = self._input(None if design.norms_follow else attention_norm)
        mlp_input = None
        if design.parallel:
            mlp_input = self._input(mlp_norm, "normed for the MLP") if mlp_norm else attention_input
        self._attend(layer, prefix, attention_input)
        if layer == self._config.num_hidden_layers - 1:  # from here on, no row affects another
            self._ops.append(KeepOutputs((RESIDUAL, "attended", *(mlp_input[:1] if mlp_input else ()))))
        self._add(prefix, "attended", names.out, "out" in design.biases, names.after_attention)

        if design.norms_follow:
            self._ops.append(Normalise(RESIDUAL, RESIDUAL, self._norm(attention_norm)))
            mlp_input = self._input(None)
        source, norm = mlp_input or self._input(mlp_norm, apart=mixture is not None)
        if mixture:
            self._route(prefix, source, mixture)
        else:
            self._expand(prefix, source, norm)
            self._add(prefix, "expanded", names.down, "mlp" in design.biases, names.after_mlp)
        if design.norms_follow and mlp_norm:
            self._ops.append(Normalise(RESIDUAL, RESIDUAL, self._norm(mlp_norm)))

    def _attend(self, layer: int, prefix: str, given: Input) -> None:
        config, design = self._config, self._design
        counts = config.num_attention_heads, config.kv_heads, config.kv_heads
        qkv = self._buffer("qkv", sum(counts) * config.head_width)
        head_norms = [
            self._norm(prefix + name.format(head=head), config.head_width, biased=design.head_norm_biases)
            for name, count in zip(self._names.head_norms or (), counts, strict=False)
            for head in range(count)
        ]
        window = design.windows[layer] if design.windows else 0
        rotation = design.sliding_rotation if window and design.sliding_rotation else design.rotation
        scoring = Scoring(
            scale=design.scales[layer] if design.scales else config.head_width**-0.5,
            window=window if window < self._checkpoint.context_tokens else 0,
            soft_cap=design.attention_cap or 0,
            slopes=design.slopes,
        )
        projections = self._qkv(prefix, counts)
        if not (head_norms or design.clip_qkv or design.attention_cap):
            self._centre_keys(projections, 2 * len(rotation.frequencies))
        self._ops += [
            Linear(
                source=given[0],
                target=qkv,
                norm=given[1],
                activation="clip" if design.clip_qkv else None,
                limit=design.clip_qkv or 0,
                **stacked(projections),
            ),
            RotateAndStore(qkv, layer, rotation, tuple(head_norms)),
            Attend(qkv, self._buffer("attended", counts[0] * config.head_width), layer, scoring),
        ]

    def _qkv(self, prefix: str, counts: Sequence[int]) -> list[Projection]:
        """Queries, keys and values, reordered so that no kernel needs to know how they were stored."""
        design, names, width = self._design, self._names.qkv, self._config.head_width
        biased = "qkv" in design.biases
        if len(names) == 1:
            fused = self._projection(prefix + names[0], sum(counts) * width, self._hidden, biased)
            rows = np.arange(sum(counts) * width).reshape(counts[1] if design.grouped_qkv else 1, -1)
            ends = np.cumsum(counts[:2]) * width // len(rows)
            return [
                self._weights.reorder(
                    fused, "qkv", np.concatenate(np.split(rows, ends, axis=1), axis=None).tolist()
                )
            ]
        parts = [
            self._projection(prefix + name, count * width, self._hidden, biased)
            for name, count in zip(names, counts, strict=True)
        ]
        if design.interleaved:  # a query's product with a key is the same in any order that they share
            turned = 2 * len(design.rotation.frequencies)
            order = [*range(0, turned, 2), *range(1, turned, 2), *range(turned, width)]
            for part in (0, 1):
                paired = [head * width + element for head in range(counts[part]) for element in order]
                parts[part] = self._weights.reorder(parts[part], "paired", paired)
        return parts

    def _centre_keys(self, qkv: list[Projection], turned: int) -> None:
        """Drops the bias of the elements that do not rotate, which adds the same to all of a query's scores.

        Nothing holds it back in training, so it can grow until it drowns the keys in the cache's rounding.
        """
        config, width = self._config, self._config.head_width
        part, first = (0, config.num_attention_heads * width) if len(qkv) == 1 else (1, 0)
        weight, bias = qkv[part]
        still = tuple(first + row for row in range(config.kv_heads * width) if row % width >= turned)
        qkv[part] = Projection(weight, bias and self._weights.view(bias, "centred", zeroed=still))

    def _expand(self, prefix: str, source: str, norm: RmsNorm | None) -> None:
        design, names, inner = self._design, self._names.up, self._config.inner_width
        fused, activation = design.gated and len(names) == 1, ACTIVATION_NAMES[self._config.activation]
        parts = [
            self._projection(prefix + name, inner * (1 + fused), self._hidden, "mlp" in design.biases)
            for name in names
        ]
        if fused:
            halves = {"gate": range(inner), "up": range(inner, 2 * inner)}
            parts = [self._weights.reorder(parts[0], label, rows) for label, rows in halves.items()]
        self._ops.append(
            Linear(
                source=source,
                target=self._buffer("expanded", inner),
                norm=norm,
                gated=design.gated,
                activation=None if design.gated and activation == "silu" else activation,
                **stacked(parts),
            )
        )

    def _route(self, prefix: str, source: str, mixture: Mixture) -> None:
        take, inner = self._weights.take, self._buffer("expanded by an expert", mixture.width)
        by_router = {f"{prefix}{names.module}.{names.router}": names for names in mixture.names}
        names = by_router[router := self._weights.find_module(list(by_router))]

        def expert(number: int) -> tuple[Linear, Linear]:
            *ups, down = (
                f"{prefix}{names.module}.experts.{number}.{name}.weight" for name in names.projections
            )
            gate_and_up = tuple(take(name, mixture.width, self._hidden) for name in ups)
            return (
                Linear(source=source, target=inner, weights=gate_and_up, gated=True),
                Linear(source=inner, target=RESIDUAL, weights=(take(down, self._hidden, mixture.width),)),
            )

        # A router is tiny, and its errors send rows to other experts.
        router = take(f"{router}.weight", mixture.experts, self._hidden)
        self._ops += [
            Linear(
                source=source, target=self._buffer(ROUTES, mixture.experts), weights=(router,), precise=True
            ),
            Experts(
                experts=tuple(map(expert, range(mixture.experts))),
                chosen=self._checkpoint.experts_per_token or mixture.chosen,
                renormalises=mixture.renormalises,
            ),
        ]

    def _add(self, prefix: str, source: str, name: str, biased: bool, norm: str | None) -> None:
        """Projects a branch's result, and adds it to the residual."""
        projection = stacked([self._projection(prefix + name, self._hidden, self._buffers[source], biased)])
        if norm is None:
            self._ops.append(Linear(source=source, target=RESIDUAL, accumulate=True, **projection))
        else:
            self._ops.append(Linear(source=source, target=self._buffer("branch"), **projection))
            self._ops.append(Normalise("branch", RESIDUAL, self._norm(prefix + norm), accumulate=True))

    def _input(
        self, module: str | None, buffer: str = "normed", *, apart: bool = False, gain: float = 1
    ) -> Input:
        """The residual through a norm, which the product takes in if it can."""
        if module is None:
            return RESIDUAL, None
        norm = self._norm(module, gain=gain)
        if isinstance(norm, RmsNorm) and not (apart or self._design.parallel):
            return RESIDUAL, norm
        self._ops.append(Normalise(RESIDUAL, self._buffer(buffer), norm))
        return buffer, None

    def _norm(self, module: str, width: int | None = None, *, biased: bool = True, gain: float = 1) -> Norm:
        design, weights, width = self._design, self._weights, width or self._hidden
        stored = weights.take(f"{module}.weight", width)
        weight = weights.view(stored, "adjusted", shift=design.norm_shift, gain=gain)
        if not design.layer_norm:
            return RmsNorm(weight, self._config.epsilon)
        bias = weights.take(f"{module}.bias", width) if biased and design.norm_biases else None
        return LayerNorm(weight, self._config.epsilon, bias and weights.view(bias, "adjusted", gain=gain))

    def _projection(self, module: str, outputs: int, inputs: int, biased: bool) -> Projection:
        return self._weights.take_projection(
            module, outputs, inputs, biased=biased, transposed=self._design.transposed
        )

    def _buffer(self, name: str, width: int | None = None) -> str:
        self._buffers[name] = width or self._hidden
        return name
