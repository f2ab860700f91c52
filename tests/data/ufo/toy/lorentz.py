from object_library import Lorentz

vector = Lorentz("vector", [2, 2, 3], "Gamma(3,2,1)")
axial = Lorentz("axial", [2, 2, 3], "Gamma(3,2,-1)*Gamma5(-1,1)")
left = Lorentz("left", [2, 2, 1], "ProjM(2,1)")
right = Lorentz("right", [2, 2, 1], "ProjP(2,1)")
scalar_current = Lorentz("scalar_current", [3, 1, 1], "P(1,3) - P(1,2)")
seagull = Lorentz("seagull", [3, 3, 1, 1], "Metric(1,2)")

three_vectors = Lorentz(
    "three_vectors",
    [3, 3, 3],
    "Metric(1,2)*(P(3,2) - P(3,1)) + Metric(2,3)*(P(1,3) - P(1,2)) + Metric(3,1)*(P(2,1) - P(2,3))",
)
s_channel = Lorentz("s_channel", [3, 3, 3, 3], "Metric(1,4)*Metric(2,3) - Metric(1,3)*Metric(2,4)")
t_channel = Lorentz("t_channel", [3, 3, 3, 3], "Metric(1,4)*Metric(2,3) - Metric(1,2)*Metric(3,4)")
u_channel = Lorentz("u_channel", [3, 3, 3, 3], "Metric(1,3)*Metric(2,4) - Metric(1,2)*Metric(3,4)")

right_currents = Lorentz("right_currents", [2, 2, 2, 2], "Gamma(-1,2,-2)*ProjP(-2,1)*Gamma(-1,4,-3)*ProjP(-3,3)")
dipole = Lorentz("dipole", [2, 2, 3], "P(-1,3)*(Gamma(3,2,-2)*Gamma(-1,-2,1) - Gamma(-1,2,-2)*Gamma(3,-2,1))")
commutator = Lorentz("commutator", [2, 2, 3, 3], "Gamma(3,2,-1)*Gamma(4,-1,1) - Gamma(4,2,-1)*Gamma(3,-1,1)")
