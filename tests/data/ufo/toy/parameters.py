from object_library import Parameter

ZERO = Parameter("ZERO", "internal", "real", "0.0", "0")

aEWM1 = Parameter("aEWM1", "external", "real", 128.0, "aEWM1", "SMINPUTS", [1])
aS = Parameter("aS", "external", "real", 0.118, "aS", "SMINPUTS", [3])

# The vector and axial couplings of the Z' to quarks and electrons, and the Yukawa coupling of s3, u and chi.
gVq = Parameter("gVq", "external", "real", 0.25, "gVq", "TOY", [1])
gAq = Parameter("gAq", "external", "real", 0.1, "gAq", "TOY", [2])
gVe = Parameter("gVe", "external", "real", 0.2, "gVe", "TOY", [3])
gAe = Parameter("gAe", "external", "real", -0.15, "gAe", "TOY", [4])
yS = Parameter("yS", "external", "real", 0.5, "yS", "TOY", [5])

# L = ctu/Lambda^2 (t~ gamma^mu P_R t)(u~ gamma_mu P_R u) + ctG MT/Lambda^2 (t~ sigma^{mu nu} T^a t) G^a_{mu nu}
Lambda = Parameter("Lambda", "external", "real", 1000.0, "Lambda", "EFT", [1])
ctu = Parameter("ctu", "external", "real", 0.0, "ctu", "EFT", [2])
ctG = Parameter("ctG", "external", "real", 0.0, "ctG", "EFT", [3])

MT = Parameter("MT", "external", "real", 173.0, "MT", "MASS", [6])
MZp = Parameter("MZp", "external", "real", 1000.0, "MZp", "MASS", [9000032])
MS3 = Parameter("MS3", "external", "real", 500.0, "MS3", "MASS", [9000002])
MChi = Parameter("MChi", "external", "real", 100.0, "MChi", "MASS", [9000022])

# The top has no decay in this model. The other widths are the tree-level values.
WT = Parameter("WT", "external", "real", 1.5, "WT", "DECAY", [6])
WZp = Parameter("WZp", "external", "real", 18.80, "WZp", "DECAY", [9000032])
WS3 = Parameter("WS3", "external", "real", 2.292, "WS3", "DECAY", [9000002])

G = Parameter("G", "internal", "real", "cmath.sqrt(4*cmath.pi*aS)", "G")
ee = Parameter("ee", "internal", "real", "cmath.sqrt(4*cmath.pi/aEWM1)", "ee")
