"""Our own recipe on DeCAB's CIFAR-10-LT with Tiny ImageNet outliers, in a tenth of that paper's steps."""

from ml_collections import ConfigDict

from decab_jax.config import decab_protocol


def get_config() -> ConfigDict:
    config = decab_protocol("cifar10", ood="tin")
    config.update(method="balance", steps=25_000, labeled_batch=128, unlabeled_batch=192, ema_decay=0.999)
    config.optimizer.update(schedule="cosine", warmup=0.05, l2=0.0)
    # The method chooses these.
    config.optimizer.update(name=None, learning_rate=None, weight_decay=None)
    config.augment.shift = None
    return config
