import couplings as C
import lorentz as L
import particles as P
from object_library import Vertex

Vertex("ggg", [P.g, P.g, P.g], ["f(1,2,3)"], [L.three_vectors], {(0, 0): C.three_gluons})
Vertex(
    "gggg",
    [P.g, P.g, P.g, P.g],
    ["f(1,2,-1)*f(3,4,-1)", "f(1,3,-1)*f(2,4,-1)", "f(1,4,-1)*f(2,3,-1)"],
    [L.s_channel, L.t_channel, L.u_channel],
    {(0, 0): C.two_gluons, (1, 1): C.two_gluons, (2, 2): C.two_gluons},
)

Vertex("ddg", [P.d_bar, P.d, P.g], ["T(3,2,1)"], [L.vector], {(0, 0): C.gluon})
Vertex("dda", [P.d_bar, P.d, P.a], ["Identity(1,2)"], [L.vector], {(0, 0): C.photon_down})
Vertex("ddzp", [P.d_bar, P.d, P.zp], ["Identity(1,2)"], [L.vector, L.axial], {(0, 0): C.quark_vector, (0, 1): C.quark_axial})

Vertex("uug", [P.u_bar, P.u, P.g], ["T(3,2,1)"], [L.vector], {(0, 0): C.gluon})
Vertex("uua", [P.u_bar, P.u, P.a], ["Identity(1,2)"], [L.vector], {(0, 0): C.photon_up})
Vertex("uuzp", [P.u_bar, P.u, P.zp], ["Identity(1,2)"], [L.vector, L.axial], {(0, 0): C.quark_vector, (0, 1): C.quark_axial})

Vertex("ttg", [P.t_bar, P.t, P.g], ["T(3,2,1)"], [L.vector, L.dipole], {(0, 0): C.gluon, (0, 1): C.dipole})
Vertex("tta", [P.t_bar, P.t, P.a], ["Identity(1,2)"], [L.vector], {(0, 0): C.photon_up})
Vertex("ttzp", [P.t_bar, P.t, P.zp], ["Identity(1,2)"], [L.vector, L.axial], {(0, 0): C.quark_vector, (0, 1): C.quark_axial})

Vertex("eea", [P.e_bar, P.e, P.a], ["1"], [L.vector], {(0, 0): C.photon_electron})
Vertex("eezp", [P.e_bar, P.e, P.zp], ["1"], [L.vector, L.axial], {(0, 0): C.electron_vector, (0, 1): C.electron_axial})

Vertex("gss", [P.g, P.s3_bar, P.s3], ["T(1,3,2)"], [L.scalar_current], {(0, 0): C.gluon})
Vertex("a_ss", [P.a, P.s3_bar, P.s3], ["Identity(2,3)"], [L.scalar_current], {(0, 0): C.photon_up})
Vertex(
    "ggss",
    [P.g, P.g, P.s3_bar, P.s3],
    ["T(1,4,-1)*T(2,-1,3)", "T(2,4,-1)*T(1,-1,3)"],
    [L.seagull],
    {(0, 0): C.two_gluons, (1, 0): C.two_gluons},
)
Vertex("agss", [P.a, P.g, P.s3_bar, P.s3], ["T(2,4,3)"], [L.seagull], {(0, 0): C.photon_gluon})
Vertex("aass", [P.a, P.a, P.s3_bar, P.s3], ["Identity(3,4)"], [L.seagull], {(0, 0): C.two_photons})
Vertex("uchis", [P.u_bar, P.chi, P.s3], ["Identity(1,3)"], [L.right], {(0, 0): C.yukawa})
Vertex("chius", [P.chi, P.u, P.s3_bar], ["Identity(2,3)"], [L.left], {(0, 0): C.yukawa})

Vertex("ttuu", [P.t_bar, P.t, P.u_bar, P.u], ["Identity(1,2)*Identity(3,4)"], [L.right_currents], {(0, 0): C.four_quarks})
Vertex("ttgg", [P.t_bar, P.t, P.g, P.g], ["f(-1,3,4)*T(-1,2,1)"], [L.commutator], {(0, 0): C.dipole_gluon})
