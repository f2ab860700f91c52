"""Export of a surrogate as a TensorFlow SavedModel."""

import json
from collections.abc import Mapping
from pathlib import Path

from jaxdip.errors import import_extra
from jaxdip.surrogate.surrogate import NeuralSurrogate


def export(surrogate: NeuralSurrogate, path: Path, metadata: Mapping[str, str]) -> None:
    """Write the directory `path`, whose function `m2` maps float64 momenta [batch, legs, 4] to |M|² [batch]."""
    tf = import_extra("tensorflow", extra="savedmodel")
    from jax.experimental import jax2tf

    converted = jax2tf.convert(
        lambda momenta: surrogate(momenta.transpose(1, 2, 0)),
        polymorphic_shapes=["(batch, _, _)"],
        with_gradient=False,
    )
    module, momenta = tf.Module(), tf.TensorSpec((None, surrogate.layout.leg_count, 4), tf.float64, "momenta")
    module.m2 = tf.function(converted, input_signature=[momenta], autograph=False)
    tf.saved_model.save(module, str(path))
    (path / "jaxdip.json").write_text(json.dumps(dict(metadata), indent=1))
