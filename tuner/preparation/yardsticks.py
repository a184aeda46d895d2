"""Which of a run's models are quantizations of one model, and what to compare them with."""

from collections.abc import Mapping

from tuner.engines.base import Model
from tuner.errors import BadInput
from tuner.records import Yardstick


def yardsticks(models: Mapping[str, Model], reference: Model | None) -> dict[str, Yardstick]:
    """Return the yardstick of each model that has one, by the model's name.

    That is the reference, or without one, the largest of several files of the same model.
    """
    if reference and all(each.fingerprint == reference.fingerprint for each in models.values()):
        raise BadInput(
            f"{reference.path} is both the model and --reference.",
            "Give --reference a more precise file of the same model.",
        )
    found = {}
    for name, model in models.items():
        alike = [each for each in models.values() if _kind(each) == _kind(model)]
        if reference and reference.vocabulary_digest == model.vocabulary_digest:
            found[name] = _yardstick(reference, models)
        elif not reference and len(alike) > 1:
            found[name] = _yardstick(max(alike, key=lambda each: each.size_bytes), models)
    if reference and not found:
        raise BadInput(
            f"{reference.path} has another vocabulary than {' or '.join(models)}, "
            "so their predictions cannot be compared.",
            "Give --reference a more precise file of the same model, or leave it out.",
        )
    return found


def _kind(model: Model) -> object:
    return model.vocabulary_digest, model.shape


def _yardstick(model: Model, tuned: Mapping[str, Model]) -> Yardstick:
    """Return the model under the name that it has in the run, if it is tuned too."""
    names = (name for name, each in tuned.items() if each.fingerprint == model.fingerprint)
    return Yardstick(
        name=next(names, model.name), path=str(model.path), fingerprint=model.fingerprint
    )
