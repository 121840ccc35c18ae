"""Training and prediction in the manner of scikit-learn."""

import contextlib
import os
import tempfile
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from ml_collections import ConfigDict
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted

from decab_jax.config import load_config, set_encoder
from decab_jax.config.loading import set_fields
from decab_jax.data.images import ImageSet
from decab_jax.data.inputs import to_image_set
from decab_jax.deploy.folder import export_model
from decab_jax.deploy.loading import load_model
from decab_jax.errors import InputError
from decab_jax.run import train_model


class Classifier(ClassifierMixin, BaseEstimator):
    """An image classifier that also learns from unlabelled images.

    Args:
        config: a shipped config's name, a config file or a config. Its data sources are not used.
        method: in place of the config's.
        encoder: in place of the config's: a pretrained model's name or folder, or a Flax module.
        encoder_variables: trained variables for a Linen module.
        overrides: config fields by their dotted names, such as `{"data.image_size": 112}`.
        workdir: a run folder to keep, and to resume. By default it is temporary.
    """

    def __init__(
        self,
        config: str | ConfigDict = "photos",
        *,
        method: str | None = None,
        encoder: Any = None,
        encoder_variables: Mapping[str, Any] | None = None,
        overrides: Mapping[str, Any] | None = None,
        workdir: str | os.PathLike[str] | None = None,
    ) -> None:
        self.config, self.method, self.overrides, self.workdir = config, method, overrides, workdir
        self.encoder, self.encoder_variables = encoder, encoder_variables

    def fit(self, X: Any, y: Any = None, unlabeled: Any = None) -> Self:
        """`X` is images or their paths, with −1 in `y` for those without a label; or else a source, alone."""
        config, given = self._config(), {}
        sources = {"train": (X, y), "unlabeled": (unlabeled, None)}
        for role, (source, labels) in sources.items():
            if isinstance(source, str | os.PathLike) and labels is None:
                config.data[role] = os.fspath(source)
            elif source is not None:
                config.data[role], given[role] = "images in memory", _images(source, labels, role, config)
        with contextlib.ExitStack() as stack:
            workdir = self.workdir or stack.enter_context(tempfile.TemporaryDirectory())
            self.results_, self.model_ = train_model(config, workdir, given=given)
        return self

    @property
    def classes_(self) -> np.ndarray:
        """In the order of the columns of `predict_proba`."""
        names = np.array(self.model_.class_names)
        return names.astype(np.int64) if self.model_.card["integer_labels"] else names

    def predict(self, X: Any) -> np.ndarray:
        best = self.predict_proba(X).argmax(axis=-1)
        return self.classes_[best]

    def predict_proba(self, X: Any) -> np.ndarray:
        """(N, K), for classes that are equally likely if the method corrects for the long tail."""
        return self._outputs(X)[0]

    def ood_score(self, X: Any) -> np.ndarray:
        """(N,), higher for an image that is less like any class."""
        return self._outputs(X)[1]

    def image_names(self, X: Any) -> list[str]:
        """Which image each row of a prediction is about: in a folder, its path from there."""
        check_is_fitted(self)
        return list(self.model_.open(X).names)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """As an export."""
        check_is_fitted(self)
        export_model(self.model_, folder)

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> Self:
        """For prediction, from an export or a run folder."""
        loaded = cls()
        loaded.model_ = load_model(folder)
        return loaded

    def _config(self) -> ConfigDict:
        config = load_config(self.config)
        config.data.update(train="", test="", unlabeled="", ood="", test_share=0.0)
        if self.method:
            config.method = self.method
        if self.encoder_variables is not None and isinstance(self.encoder, str | os.PathLike | None):
            raise InputError("encoder_variables are for a Linen module given as the encoder")
        if isinstance(self.encoder, str | os.PathLike):
            config.model.pretrained = os.fspath(self.encoder)
        elif self.encoder is not None:
            set_encoder(config, self.encoder, self.encoder_variables)
        set_fields(config, self.overrides or {})
        return config

    def _outputs(self, X: Any) -> tuple[np.ndarray, np.ndarray]:
        check_is_fitted(self)
        chunks = list(self.model_.predict(self.model_.open(X)))
        if unreadable := [f"{x.names[place]} ({why})" for x in chunks for place, why in x.errors.items()]:
            raise InputError("these images cannot be read:\n" + "\n".join(unreadable))
        return np.concatenate([x.probabilities for x in chunks]), np.concatenate(
            [x.ood_scores for x in chunks]
        )


def _images(source: Any, labels: Any, role: str, config: ConfigDict) -> ImageSet:
    if isinstance(source, str | os.PathLike):
        raise InputError(f"{source} brings its own labels: leave y out, or give X as a list of paths")
    if role == "train" and labels is None:
        raise InputError("images need their labels in y, with −1 for those that have none")
    return to_image_set(source, labels, config.data.image_size)
