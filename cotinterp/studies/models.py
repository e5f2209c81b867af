"""A study's model: loaded as its config says, or handed in by the user already loaded."""

from pathlib import Path
from typing import Any

from cotinterp.engine.loading import device_of, load
from cotinterp.engine.model import Model
from cotinterp.errors import InputError
from cotinterp.studies import identity, processes
from cotinterp.studies.config import Config


def load_for(config: Config, path: Path, source: str | None = None, **options: Any) -> Model:
    """The config's model, or the one at `source`, for the run at `path`.

    `options` are arguments of `load`, which take the place of the config's.
    """
    return load(source or config.model, **loading_for(config, path) | options)


def loading_for(config: Config, path: Path) -> dict[str, Any]:
    """The arguments of `load`, with what the config leaves to the process and to the run."""
    options = config.loading.model_dump()
    if not (options["device"] or options["device_map"]):
        options["device"] = processes.local_device()
    # Some chat templates write today's date into the prompt. A run keeps the day that it began.
    options["template_options"]["strftime_now"] = lambda form: (
        config.prompting.date or identity.started(path)
    ).strftime(form)
    return options


def fitted_to(model: Model, config: Config) -> Config:
    """The config with the loaded model's template options and markers, so that the run has them.

    Refuses a config that asks for the model to be loaded in some other way.
    """
    loading = config.loading
    options = dict(model.engine.template_options)
    options.pop("strftime_now", None)
    reasoning = tuple(model.engine.reasoning_markers or ()) or loading.reasoning
    comparisons: dict[str, tuple[object, object]] = {
        "dtype": (loading.dtype, str(model.dtype).removeprefix("torch.")),
        "device": (loading.device and device_of(loading.device).type, model.device.type),
        "revision": (loading.revision, model.revision),
        "tokenizer": (loading.tokenizer, getattr(model.tokenizer, "name_or_path", None)),
        "reasoning": (loading.reasoning, reasoning),
    }
    for name, value in options.items():
        comparisons[f"template_options.{name}"] = loading.template_options.get(name), value
    for key, (asked, actual) in comparisons.items():
        if asked is not None and asked != actual:
            raise InputError(
                f"loading.{key} is {asked!r} in the config, and {actual!r} in the model that was "
                "given. Make them agree, or give the model by name."
            )
    options = loading.template_options | options
    return config.changed("loading", template_options=options, reasoning=reasoning)


def prompted_for(model: Model, config: Config, path: Path) -> Model:
    """The loaded model's weights, with the template options and markers of the run at `path`."""
    options = loading_for(config, path)["template_options"] | dict(model.engine.template_options)
    return model.with_template(options, config.loading.reasoning)
