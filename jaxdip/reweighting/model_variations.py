"""The weights that a run card requests at other model parameters."""

from dataclasses import replace

import numpy as np

from jaxdip.config.card import VariationsSection
from jaxdip.config.run_config import RunConfig
from jaxdip.errors import CardError, ModelError
from jaxdip.formats.events import Events, Variation
from jaxdip.models.parameters import ParameterPoint
from jaxdip.reweighting.points import build_varied_point
from jaxdip.reweighting.polynomial import PolynomialEvaluator, list_term_names
from jaxdip.reweighting.reweight import compute_model_weights
from jaxdip.reweighting.source import EventSource


def _build_points(source: EventSource, requested: VariationsSection) -> dict[str, ParameterPoint]:
    """Return the points of `variations.models`, by names such as "z_width=2.5"."""
    points = {}
    for changes in requested.models:
        if not changes:
            raise CardError("An entry of variations.models is empty: it must set at least one parameter.")
        name = ",".join(f"{parameter}={value}" for parameter, value in changes.items())
        try:
            points[name] = build_varied_point(source, changes)
        except (CardError, ModelError) as error:
            raise CardError(f"In the entry {name} of variations.models: {error}") from None
    return points


class WeightAppender:
    """Appends the weights of `variations.models` and `variations.polynomial`. Construction validates the request."""

    def __init__(self, source: EventSource, requested: VariationsSection) -> None:
        self._source, self._points, self._polynomial = source, _build_points(source, requested), None
        if requested.polynomial:
            self._polynomial = PolynomialEvaluator(source, requested.polynomial, bool(requested.truncate))

    def describe_weights(self, pdf_id: int) -> tuple[Variation, ...]:
        """Return the entries of `RunInfo.variations` for the weights that `append_weights` adds."""
        term_names = list_term_names(self._polynomial.names) if self._polynomial else ()
        return tuple(Variation(name, pdf_id=pdf_id) for name in (*self._points, *term_names))

    def append_weights(self, events: Events) -> Events:
        """Return `events`, whose arrays are on the host, with the new weights after its other variations."""
        if not (self._points or self._polynomial):
            return events
        columns = [events.variations]
        if self._points:
            columns.append(compute_model_weights(events, self._source, list(self._points.values())))
        if self._polynomial:
            columns.append(self._polynomial.compute_polynomial(events).terms)
        variations = events.info.variations + self.describe_weights(events.info.pdf_id)
        return replace(
            events, variations=np.hstack(columns), info=replace(events.info, variations=variations)
        )


class ModelVariations(WeightAppender):
    """The `WeightAppender` of a run."""

    def __init__(self, config: RunConfig, has_external_amplitudes: bool) -> None:
        requested = config.card.variations
        if has_external_amplitudes and (requested.models or requested.polynomial):
            key = "models" if requested.models else "polynomial"
            raise CardError(f"variations.{key} needs the built-in amplitudes.")
        super().__init__(EventSource(config.card, config.subprocesses, config.model), requested)
