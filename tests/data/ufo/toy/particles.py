# QCD and QED with u, d, t and e, a Z', a colour-triplet scalar and a Majorana fermion.
import parameters as Param
from object_library import Particle

ZERO = Param.ZERO

g = Particle(21, "g", "g", 3, 8, ZERO, ZERO, "g", "g", 0)
a = Particle(22, "a", "a", 3, 1, ZERO, ZERO, "a", "a", 0)
d = Particle(1, "d", "d~", 2, 3, ZERO, ZERO, "d", "d~", -1 / 3)
u = Particle(2, "u", "u~", 2, 3, ZERO, ZERO, "u", "u~", 2 / 3)
t = Particle(6, "t", "t~", 2, 3, Param.MT, Param.WT, "t", "t~", 2 / 3)
e = Particle(11, "e-", "e+", 2, 1, ZERO, ZERO, "e-", "e+", -1)
zp = Particle(9000032, "Zp", "Zp", 3, 1, Param.MZp, Param.WZp, "Zp", "Zp", 0)
s3 = Particle(9000002, "S3", "S3~", 1, 3, Param.MS3, Param.WS3, "S3", "S3~", 2 / 3)
chi = Particle(9000022, "chi", "chi", 2, 1, Param.MChi, ZERO, "chi", "chi", 0)

d_bar = d.anti()
u_bar = u.anti()
t_bar = t.anti()
e_bar = e.anti()
s3_bar = s3.anti()
