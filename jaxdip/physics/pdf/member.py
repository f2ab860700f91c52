"""Parton distributions and their strong coupling, loaded from LHAPDF6 sets."""

import hashlib
import os
import re
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxdip.errors import PdfError
from jaxdip.physics.pdf.grid import Grid, order_flavours
from jaxdip.physics.pdf.lhapdf import find_numbered_member, find_set, read_member
from jaxdip.physics.pdf.spline import SplineAxis

DEFAULT_PDF = "NNPDF30_nnlo_as_0118"

type Values = ArrayLike | list[Any] | tuple[Any, ...]


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Pdf:
    """One member of a PDF set. It is a pytree, differentiable by x, Q and the grid's values.

    Attributes:
        grid: the tabulated values, with the same three methods. Pass it to a jitted function to share one compiled
            program among all members of a set.
        name: the name of the set.
        member: the index of this member.
        lhapdf_id: the set's `SetIndex` plus `member`; 0 if the set has no index.
        members: the number of members in the set.

    Example:
        >>> pdf = jaxdip.load_pdf()
        >>> pdf.lhapdf_id, pdf.members
        (261000, 101)
    """

    grid: Grid
    name: str = field(metadata={"static": True})
    member: int = field(metadata={"static": True})
    lhapdf_id: int = field(metadata={"static": True})
    members: int = field(metadata={"static": True})

    def xfx(self, pid: Values, x: Values, q: Values) -> Array:
        """Evaluate the momentum density of a parton. The arguments broadcast.

        Args:
            pid: the PDG id. The gluon is 21 or 0.
            x: the momentum fraction.
            q: the factorisation scale in GeV.

        Returns:
            x·f(x, Q); 0 for a flavour that the set lacks.

        Example:
            >>> round(float(jaxdip.load_pdf().xfx(21, 0.01, 100.0)))
            8
        """
        return self.grid.xfx(_convert_sequence(pid), _convert_sequence(x), _convert_sequence(q))

    def partons(self, x: Values, q: Values) -> Float[Array, "11 ..."]:
        """Evaluate the momentum densities of all eleven partons. The arguments broadcast.

        Args:
            x: the momentum fraction.
            q: the factorisation scale in GeV.

        Returns:
            x·f(x, Q), with a leading axis for the PDG ids -5 to 5 and the gluon in row 5.

        Example:
            >>> jaxdip.load_pdf().partons([0.01, 0.1], 100.0).shape
            (11, 2)
        """
        return self.grid.partons(_convert_sequence(x), _convert_sequence(q))

    def alpha_s(self, q: Values) -> Array:
        """Evaluate the strong coupling of this member.

        Args:
            q: the renormalisation scale in GeV.

        Returns:
            α_s(Q), with the shape of `q`.

        Example:
            >>> round(float(jaxdip.load_pdf().alpha_s(91.188)), 3)
            0.118
        """
        return self.grid.alpha_s(_convert_sequence(q))

    @property
    def checksum(self) -> str:
        """The SHA-256 of the knots and values, independent of the set's name and of its files' layout."""
        grid = self.grid
        knots = grid.x_axis.knots, grid.q_axis.knots, grid.alpha_s_axis.knots
        leaves = [np.asarray(leaf, "<f8") for leaf in (*knots, grid.values, grid.alpha_s_values)]
        layout = [leaf.shape for leaf in leaves], tuple(grid.flavours), grid.force_positive
        return hashlib.sha256(b"".join([repr(layout).encode(), *map(np.ndarray.tobytes, leaves)])).hexdigest()


def load_pdf(name_or_folder: str | os.PathLike[str] = DEFAULT_PDF, member: int = 0) -> Pdf:
    """Load one member of an LHAPDF6 set of proton PDFs.

    Args:
        name_or_folder: the name of a set on LHAPDF_DATA_PATH or LHAPATH, the set's directory, or an LHAPDF number
            such as "261000". The central member of NNPDF30_nnlo_as_0118 (NNPDF Collaboration, arXiv:1410.8849)
            is embedded.
        member: the index of the member; 0 is the central one.

    Returns:
        The member, with its own α_s.

    Raises:
        PdfError: the set or member is missing or corrupt, is not of the proton, or needs an unsupported algorithm.

    Example:
        >>> jaxdip.load_pdf("NNPDF30_nnlo_as_0118", member=0).lhapdf_id
        261000
    """
    if not isinstance(member, int | np.integer) or not 0 <= member < 10_000:
        raise PdfError(f"A PDF member index must be an integer from 0 to 9999, not {member!r}.")
    if isinstance(name_or_folder, str | int) and re.fullmatch("[0-9]{1,9}", str(name_or_folder).strip()):
        info_path, offset = find_numbered_member(int(name_or_folder))
        if offset and member:
            raise PdfError(
                f"The LHAPDF number {name_or_folder} selects member {offset}, so the member index must be 0."
            )
        member += offset
    else:
        info_path = find_set(name_or_folder)
    data = read_member(info_path, int(member))
    x, q, values_by_flavour = data.grid
    flavours = tuple(values_by_flavour)
    values = np.stack(
        [values_by_flavour.get(pid, np.zeros((len(x), len(q)))) for pid in order_flavours(flavours)], -1
    )
    grid = Grid(
        x_axis=SplineAxis.from_knots(x),
        q_axis=SplineAxis.from_knots(q),
        values=jax.device_put(values),
        alpha_s_axis=SplineAxis.from_knots(data.alpha_s_q),
        alpha_s_values=jax.device_put(data.alpha_s_values),
        flavours=flavours,
        force_positive=data.force_positive,
    )
    return Pdf(grid, info_path.stem, int(member), data.lhapdf_id, data.members)


def _convert_sequence(value: Values) -> ArrayLike:
    """Convert a list or tuple to one array, because `jit` would treat each element as a separate argument."""
    return jax.numpy.asarray(value) if isinstance(value, list | tuple) else value
