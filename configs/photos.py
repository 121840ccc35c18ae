"""Your own photos: --config.data.train=labeled/ --config.data.unlabeled=pile/"""

from ml_collections import ConfigDict

from decab_jax.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.update(method="balance", table="photos", ema_decay=0.99)
    config.model.update(pretrained="facebook/dinov2-small", frozen=None)
    config.data.image_size = 224
    config.optimizer.update(schedule="cosine", warmup=0.05)
    # These depend on the data, and on whether the encoder is frozen.
    config.update(steps=None, labeled_batch=None, unlabeled_batch=None)
    config.optimizer.update(name=None, learning_rate=None, l2=None, encoder_rate=None)
    return config
