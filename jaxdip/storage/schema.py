"""Format 2: the records that a stored directory may hold, and their encoding as JSON and arrays.

The record names and keys in `RECORDS` are the format. They are independent of Python names: after renaming a class,
change its import path, and after renaming a field, write `key=new_attribute`. Adding or removing a key needs a new
format version.
"""

import math
import pkgutil
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxdip.models.model import Model
from jaxdip.models.standard_model import build_default_model
from jaxdip.storage.models import decode_model, encode_model

FORMAT_VERSION = 2


class RecordSchema(NamedTuple):
    """How one class is stored.

    Attributes:
        import_path: "module:Class". It is imported on first use, since some modules are slow to import.
        keys: the stored keys, separated by spaces. Each is `key`, or `key=attribute` if the field has another name.
    """

    import_path: str
    keys: str

    @property
    def attributes(self) -> dict[str, str]:
        """The attribute that holds each stored key."""
        return {entry.partition("=")[0]: entry.rpartition("=")[2] for entry in self.keys.split()}


RECORDS = {
    "amplitude_tape": RecordSchema(
        "jaxdip.amplitudes.amplitude_tape:AmplitudeTape",
        "tape input_table colour_matrix_sqrt order_matrix is_leading_flow colour_tags helicity_table "
        "alpha_s_power input_names",
    ),
    "calibration": RecordSchema(
        "jaxdip.training.calibration:Calibration",
        "cross_section error weight_max x_max unit_weight efficiency_stage1 efficiency_stage2 efficiency_full "
        "cut_efficiency trials non_finite",
    ),
    "cell_sampler": RecordSchema("jaxdip.sampling.cells:CellSampler", "base entries probabilities"),
    "chain_space": RecordSchema(
        "jaxdip.phasespace.chains:ChainSpace",
        "legs stages mass_indices resonance_indices breit_wigner_cutoff stage_masks",
    ),
    "channel_partition": RecordSchema("jaxdip.phasespace.tables:Partition", "factors prior images"),
    "cluster_channels": RecordSchema(
        "jaxdip.phasespace.channels.clusters:ClusterChannels",
        "steps cluster_index identical_beams factors partition",
    ),
    "cluster_splits": RecordSchema("jaxdip.phasespace.channels.clusters:ClusterSteps", "packed"),
    "colour_assignments": RecordSchema(
        "jaxdip.amplitudes.colour_assignments:ColourAssignments", "representatives sizes probabilities"
    ),
    "coupling_flow": RecordSchema("jaxdip.sampling.coupling:CouplingStack", "networks transform"),
    "decay_channels": RecordSchema(
        "jaxdip.phasespace.channels.trees:DecayChannels",
        "lines first second relatives angular_peaks factors partition",
    ),
    "decay_propagators": RecordSchema(
        "jaxdip.phasespace.channels.trees:NodeTable", "mask shape mass_index resonance_mass sampled_first"
    ),
    "feature_layout": RecordSchema(
        "jaxdip.surrogate.feature_layout:FeatureLayout",
        "mass_squared is_non_gluon identical beam_exchange conjugation fermion_sign quark_currents dipole_mask "
        "propagator_poles boson_pole pair_couplings incoming_count roles identical_pairs lepton_pair dipoles "
        "propagator_masks orderings links",
    ),
    "filters": RecordSchema(
        "jaxdip.processes.spec:Filters", "excluded excluded_s_channels vetoed_s_channels required_s_channels"
    ),
    "function_fingerprint": RecordSchema(
        "jaxdip.config.user_functions:FunctionFingerprint", "name momenta values"
    ),
    "helicity_data": RecordSchema("jaxdip.training.helicities:HelicityData", "momenta flip_masks shares"),
    "helicity_network": RecordSchema(
        "jaxdip.surrogate.helicities.sampler:HelicityNetwork",
        "layout is_conjugating feature_mean feature_inverse_std parameters",
    ),
    "helicity_sampler": RecordSchema(
        "jaxdip.surrogate.helicities.sampler:HelicitySampler",
        "state_masks leg_mask is_parity_symmetric draw_count uniform_fraction network",
    ),
    "helicity_table": RecordSchema(
        "jaxdip.amplitudes.helicities:HelicityTable", "helicities transform rotated_legs"
    ),
    "input_table": RecordSchema(
        "jaxdip.amplitudes.inputs:InputTable",
        "denominator_legs is_imaginary poles constants dimensions strong_powers vetoed_masses wavefunction_count",
    ),
    "integrand": RecordSchema(
        "jaxdip.integrands.born:Integrand", "space legs pair_counts alpha_s_power identical_leg_ids mirrored"
    ),
    "leg_classes": RecordSchema(
        "jaxdip.physics.legs:LegClasses",
        "dileptons roles colourless incoming massive_roles pdg resonances resonance_indices "
        "breit_wigner_cutoff",
    ),
    "mcnn_map": RecordSchema("jaxdip.sampling.mcnn:McnnMap", "network sharpness"),
    "mlp": RecordSchema("jaxdip.sampling.network:Network", "weights biases"),
    "neural_sampler": RecordSchema(
        "jaxdip.sampling.warped:WarpedSampler", "base warp index_logits defensive_period"
    ),
    "order_constraint": RecordSchema(
        "jaxdip.processes.orders:OrderConstraint", "name relation value squared"
    ),
    "pdf": RecordSchema("jaxdip.physics.pdf.member:Pdf", "grid name member lhapdf_id members"),
    "pdf_axis": RecordSchema(
        "jaxdip.physics.pdf.spline:SplineAxis", "knots inverse_widths slope_weights is_cubic"
    ),
    "pdf_grid": RecordSchema(
        "jaxdip.physics.pdf.grid:Grid",
        "x_axis q_axis values alpha_s_axis alpha_s_values flavours force_positive",
    ),
    "phase_space": RecordSchema(
        "jaxdip.phasespace.stable:PhaseSpace",
        "energy legs clusters trees mass_indices symmetric subprocess_mass_indices resonant",
    ),
    "resampler": RecordSchema("jaxdip.sampling.resampling:Resampler", "base parameters ratio"),
    "subprocess": RecordSchema(
        "jaxdip.processes.subprocess:Subprocess",
        "flavours incoming mirrored model constraints flavour_factors filters polarisations production decays "
        "process_id breit_wigner_cutoff",
    ),
    "surrogate": RecordSchema(
        "jaxdip.surrogate.surrogate:NeuralSurrogate",
        "layout feature_mean feature_inverse_std constants parameters margin kind",
    ),
    "surrogate_fit": RecordSchema(
        "jaxdip.surrogate.fit:Fit",
        "subprocess surrogate history seed training_points test_points x_max points_above_x_max efficiency_stage2 "
        "efficiency_full efficiency_stage1",
    ),
    "symbolic_array": RecordSchema("jaxdip.tape.ir:SymbolicArray", "row scale"),
    "tape": RecordSchema("jaxdip.tape.ir:Tape", "input_count terms depth outputs"),
    "tape_terms": RecordSchema("jaxdip.tape.ir:Terms", "target left right factor"),
    "training_data": RecordSchema(
        "jaxdip.formats.training:TrainingData",
        "momenta m2 weights pdg hypercube_points channel_indices densities trial_count",
    ),
    "training_metrics": RecordSchema(
        "jaxdip.surrogate.spec:Checkpoint",
        "step training_loss validation_loss x_max efficiency",
    ),
    "vegas": RecordSchema("jaxdip.sampling.vegas:Vegas", "edges probabilities target evidence"),
    "weight_statistics": RecordSchema(
        "jaxdip.unweighting.maxima:WeightStatistics",
        "overweight_share trial_count non_zero_count non_finite_count weight_sum abs_weight_sum squared_weight_sum "
        "tail_values tail_weights tail_threshold",
    ),
}
_RECORD_NAMES = {schema.import_path: name for name, schema in RECORDS.items()}


class Document(NamedTuple):
    """An encoded value. Arrays are pooled by dtype, since a file with thousands of small arrays is slow.

    Attributes:
        tree: JSON data. Besides scalars, its nodes are {"record": name, "fields": {key: node}}, {"dict": {key: node}},
            {"tuple": [node]}, {"list": [node]} and {"array": dtype, "end": offset in the pool, "shape": [size]}.
            A model is {"model": array of its JSON document}, or {"model": null} for the default one.
        pools: for each dtype, the flattened arrays one after another.
    """

    tree: Any
    pools: Mapping[str, np.ndarray]


class _Encoder:
    """Collects the arrays of one document. Recursive closures would keep them alive in a reference cycle."""

    def __init__(self) -> None:
        self.pools: dict[str, list[np.ndarray]] = defaultdict(list)
        self._sizes: dict[str, int] = defaultdict(int)
        self._models: dict[Model, Any] = {build_default_model(): None}

    def encode_node(self, item: Any) -> Any:
        if isinstance(item, Model):
            if item not in self._models:
                self._models[item] = self.encode_node(np.frombuffer(encode_model(item), np.uint8))
            return {"model": self._models[item]}
        if name := _RECORD_NAMES.get(f"{type(item).__module__}:{type(item).__name__}"):
            attributes = RECORDS[name].attributes.items()
            fields = {key: self.encode_node(getattr(item, field)) for key, field in attributes}
            return {"record": name, "fields": fields}
        if isinstance(item, np.ndarray | jax.Array):
            dtype = item.dtype.name
            self.pools[dtype].append(np.asarray(item))
            self._sizes[dtype] += item.size
            return {"array": dtype, "end": self._sizes[dtype], "shape": list(item.shape)}
        if isinstance(item, dict):
            return {"dict": {key: self.encode_node(each) for key, each in item.items()}}
        if type(item) in (tuple, list):
            return {type(item).__name__: [self.encode_node(each) for each in item]}
        scalar = item.item() if isinstance(item, np.generic) else item
        if not isinstance(scalar, str | int | float | None):
            raise TypeError(f"The storage schema has no record for {type(item)}.")
        return scalar


def encode_document(value: Any) -> Document:
    """Encode nested records, dictionaries, sequences, arrays and scalars."""
    encoder = _Encoder()
    tree = encoder.encode_node(value)
    return Document(tree, {dtype: np.concatenate(pool, axis=None) for dtype, pool in encoder.pools.items()})


def _decode_node(node: Any, pools: Mapping[str, np.ndarray], read_model: Callable[[bytes], Model]) -> Any:
    decode_child = partial(_decode_node, pools=pools, read_model=read_model)
    match node:
        case {"model": array}:
            return read_model(decode_child(array).tobytes()) if array else build_default_model()
        case {"array": dtype, "end": end, "shape": shape}:
            size = math.prod(shape)
            return pools[dtype][end - size : end].reshape(shape) if size else np.zeros(shape, dtype)
        case {"record": name, "fields": fields}:
            arguments = {field: decode_child(fields[key]) for key, field in RECORDS[name].attributes.items()}
            return pkgutil.resolve_name(RECORDS[name].import_path)(**arguments)
        case {"dict": entries}:
            return {key: decode_child(each) for key, each in entries.items()}
        case {"tuple": items}:
            return tuple(map(decode_child, items))
        case {"list": items}:
            return list(map(decode_child, items))
    return node


def decode_document(document: Document) -> Any:
    """Invert `encode_document`. It constructs only the classes in `RECORDS`, and raises KeyError for any other."""
    return _decode_node(document.tree, document.pools, cache(decode_model))
