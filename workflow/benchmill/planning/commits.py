"""Resolve the commit of each hub model once, before a run is planned."""

from benchmill.config import ConfigError
from benchmill.models.hub import pinned
from benchmill.results.status import TargetError
from benchmill.spec.target import Suite


def with_commits(suite: Suite, required: bool = True) -> Suite:
    """Return the suite with its hub models pinned. A model that is pinned already stays so.

    A listing of jobs needs no model, so it does not have them `required`.
    """
    models = {target.model.name: target.model for target in suite.targets if target.model}
    wanted = {target.model.name for target in suite.selected if target.model}
    for name, model in models.items():
        try:
            reference = model.reference and pinned(model.reference)
            models[name] = pinned(model).model_copy(update={"reference": reference})
        except TargetError as error:
            if required and name in wanted:
                raise ConfigError(f"the model {name!r} cannot be loaded: {error}") from None
    targets = (
        target.model_copy(update={"model": models[target.model.name]}) if target.model else target
        for target in suite.targets
    )
    return suite.model_copy(update={"targets": tuple(targets)})
