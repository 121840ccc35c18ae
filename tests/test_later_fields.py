"""Resuming a run that was saved before the config had some of its fields."""

import json
from pathlib import Path

import pytest

from decab_jax.config import load_config
from decab_jax.config.records import with_later_fields
from decab_jax.errors import InputError
from decab_jax.experiment import prepare
from decab_jax.training.run_folder import check_can_continue, make_record

SAVED = Path(__file__).parent / "format_1"


def check(*overrides, lacking=""):
    """The released run's record, less the field or section `lacking`, against today's config."""
    saved = json.loads((SAVED / "run/config.json").read_text())
    section, _, name = lacking.rpartition(".")
    if lacking:
        del (saved[section] if section else saved)[name]
    made = prepare(load_config(str(SAVED / "config.py"), [f"--config.{flag}" for flag in overrides]))
    check_can_continue(
        SAVED / "run",
        with_later_fields(saved),
        make_record(made.settings.to_dict(), made.dataset, "", {}),
        40,
    )


@pytest.mark.parametrize(
    ("lacking", "override", "message"),
    [
        ("ema_decay", "ema_decay=0.5", "ema_decay was 0.999 and is now 0.5"),
        ("data.groups", "data.groups=(2,2,3)", r"data.groups was \[\] and is now \[2, 2, 3\]"),
        ("augment", "augment.flip=false", "augment.flip was True and is now False"),
        ("lla.epsilon", "lla.epsilon=0.5", "lla.epsilon was 1e-08 and is now 0.5"),
    ],
)
def test_a_setting_that_the_saved_config_lacks_had_its_default(lacking, override, message):
    check(lacking=lacking)
    with pytest.raises(InputError, match=message):
        check(override, lacking=lacking)


def test_a_later_field_that_may_change_still_may():
    check("steps_per_call=5")


def test_another_method_is_not_compared_with_defaults_that_never_applied():
    with pytest.raises(InputError, match="method was") as refusal:
        check("method=fixmatch+lla")
    assert "fixmatch." not in str(refusal.value)
