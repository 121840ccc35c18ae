"""Views that were made and encoded beforehand: (N, V, 1, 1, D) features, the weak ones first."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp


@dataclass(frozen=True)
class StoredViews:
    weak: int
    strong: int

    @property
    def kinds(self) -> tuple[str, ...]:
        return ("plain", *["weak"] * (self.weak - 1), *["strong"] * self.strong)

    def __call__(self, stored: jax.Array, kind: str, count: int, key: jax.Array) -> tuple[jax.Array, ...]:
        """As `make_views`. An image's views differ from each other for as long as there are enough."""
        is_strong = kind in ("strong", "jitter")
        first, size = (self.weak, self.strong) if is_strong else (0, 1 if kind == "plain" else self.weak)
        start = jax.random.randint(key, (len(stored), 1), 0, size)
        chosen = jax.nn.one_hot(first + (start + jnp.arange(count)[None]) % size, len(self.kinds))
        # A product, since XLA fuses a gather with the sampler, and then runs that again for every feature.
        return jnp.unstack(jnp.einsum("ncv,nv...->nc...", chosen, stored, precision="highest"), axis=1)
