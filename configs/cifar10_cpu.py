"""DeCAB's CIFAR-10-LT split with Tiny ImageNet outliers, on a network small enough for a laptop."""

from ml_collections import ConfigDict

from decab_jax.config import decab_protocol


def get_config() -> ConfigDict:
    config = decab_protocol("cifar10", ood="tin")
    config.update(method="balance", table="laptop", labeled_batch=64, ema_decay=0.99, checkpoint_every=500)
    config.model.update(depth=10, width=1, stem_stride=2)
    config.optimizer.update(schedule="cosine", warmup=0.05, l2=0.0)
    # These differ between our recipe and the published methods.
    config.steps = config.unlabeled_batch = config.augment.shift = None
    config.optimizer.update(name=None, learning_rate=None, weight_decay=None)
    return config
