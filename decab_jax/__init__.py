"""Semi-supervised image classification with long-tailed labels and outliers, in JAX."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from decab_jax.estimator import Classifier

__all__ = ["Classifier"]
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    """On demand, so that `decab_jax.losses` does not wait for the trainer and scikit-learn."""
    if name != "Classifier":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from decab_jax.estimator import Classifier

    return Classifier
