# The covariant derivative is d - i g A.
from object_library import Coupling

I = "complex(0,1)*"

gluon = Coupling("gluon", I + "G", {"QCD": 1})
three_gluons = Coupling("three_gluons", "G", {"QCD": 1})
two_gluons = Coupling("two_gluons", I + "G**2", {"QCD": 2})
photon_up = Coupling("photon_up", I + "2*ee/3", {"QED": 1})
photon_down = Coupling("photon_down", I + "(-ee/3)", {"QED": 1})
photon_electron = Coupling("photon_electron", I + "(-ee)", {"QED": 1})
two_photons = Coupling("two_photons", I + "8*ee**2/9", {"QED": 2})
photon_gluon = Coupling("photon_gluon", I + "4*ee*G/3", {"QCD": 1, "QED": 1})

quark_vector = Coupling("quark_vector", I + "gVq", {"BSM": 1})
quark_axial = Coupling("quark_axial", I + "gAq", {"BSM": 1})
electron_vector = Coupling("electron_vector", I + "gVe", {"BSM": 1})
electron_axial = Coupling("electron_axial", I + "gAe", {"BSM": 1})
yukawa = Coupling("yukawa", I + "yS", {"BSM": 1})

four_quarks = Coupling("four_quarks", I + "ctu/Lambda**2", {"NP": 1})
dipole = Coupling("dipole", I + "ctG*MT/Lambda**2", {"NP": 1})
dipole_gluon = Coupling("dipole_gluon", "-G*ctG*MT/Lambda**2", {"NP": 1, "QCD": 1})
