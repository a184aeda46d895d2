"""The folder of a run that tunes a config's models. Each model has an ordinary run folder in it."""

import re
from collections.abc import Collection
from pathlib import Path

from tuner.errors import BadInput, did_you_mean
from tuner.records import ConfigManifest, ConfigModel
from tuner.store.stored import CONFIG_MANIFEST, StoredRun, read_listing, read_run


class ConfigRun:
    """A read-only view of the folder."""

    def __init__(self, path: Path, manifest: ConfigManifest) -> None:
        self.path = path
        self.manifest = manifest
        self.deployment = path / "deployed.json"
        self.night = path / "night.json"
        self.runs = [self.run_of(model) for model in manifest.models]

    def run_of(self, model: ConfigModel) -> StoredRun:
        return read_run(self.path / Path(model.folder).name)

    def model_named(self, name: str | None) -> ConfigModel:
        """Return the model with this name, or the only model."""
        names = [model.name for model in self.manifest.models]
        if name in names or (name is None and len(names) == 1):
            return self.manifest.models[names.index(name) if name else 0]
        raise BadInput(
            f"{self.path} has no model {name}." if name else f"{self.path} has several models.",
            did_you_mean(name or "", names) + f"Give --model one of {', '.join(names)}.",
        )


def read_any_run(path: Path) -> StoredRun | ConfigRun:
    """Return a view of a run folder of either kind. Both have the list `runs`."""
    if not (path / CONFIG_MANIFEST).exists():
        return read_run(path)
    return ConfigRun(path, read_listing(path / CONFIG_MANIFEST, ConfigManifest))


def folder_name(model: str, taken: Collection[str]) -> str:
    """Return a plain name for a model's folder, which differs from the others in any case."""
    name = "model-" + re.sub(r"[^\w.+-]+", "-", model)[:100]
    while name.lower() in map(str.lower, taken):
        name += "-2"
    return name
