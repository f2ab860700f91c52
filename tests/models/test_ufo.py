import tempfile
import time
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxdip import ModelError, load_model
from jaxdip.models.model import Coupling, CouplingOrder, ExternalParameter, Particle, Vertex, VertexTerm
from jaxdip.models.source_files import MAX_FILE_BYTES
from tests.models.ufo_files import SOURCE_TOKENS, TOY, copy_toy, exercise_model, mutate_text


def define_parameter(value, name="x"):
    return f"{name} = Parameter('{name}', 'internal', 'complex', {value}, '')\n"


def define_particle(pdg, name, antiname=None, options="", spin=1, mass="ZERO"):
    return f"Particle({pdg}, {name!r}, {antiname or name!r}, {spin}, 1, {mass}, ZERO, '', '', 0, {options})\n"


def test_toy_model_has_its_files_contents():
    model = load_model(TOY)
    assert model.get_particle(-9000002) == Particle(-9000002, "s3~", 1, -3, -2 / 3, "MS3", "WS3")
    assert model.get_antiparticle(9000022) == 9000022
    assert (
        Vertex((-2, 9000022, 9000002), (VertexTerm("Identity(1,3)", "ProjP(2,1)", "yukawa"),))
        in model.vertices
    )
    assert model.couplings["dipole_gluon"] == Coupling("-G*ctG*MT/Lambda**2", {"NP": 1, "QCD": 1})
    assert model.externals["gAe"] == ExternalParameter(-0.15, "TOY", (4,))
    assert model.definitions["G"] == "re(cmath.sqrt(4*cmath.pi*aS))"
    assert model.orders["NP"] == CouplingOrder(99, 99)
    for vertex in model.vertices:
        assert sum(model.get_particle(pdg).charge for pdg in vertex.particles) == pytest.approx(0)


PYTHON_2 = b"""
# Universit\xe9
print "loading", 10L, 0777, `1`
print >>sys.stderr, ur'\\upsilon', '\\upsilon \\Nu', "print 'x'"
try:
\tcount = 010
        if count <> 8:
\t\traise ValueError, "not octal"
except (KeyError, ValueError), error:
        print error
x = Parameter(name='x', nature='internal', type='complex', value='%d + 1e-05' % (count + 2L), texname='\\upsilon')
"""


@pytest.mark.parametrize("newline", [b"\n", b"\r\n", b"\r"])
def test_python_2_source_loads(tmp_path, newline):
    path = copy_toy(tmp_path, parameters=PYTHON_2, object_library="def (", write_param_card="def (")
    source = path / "parameters.py"
    source.write_bytes(b"\xef\xbb\xbf" + source.read_bytes().replace(b"\n", newline))
    assert load_model(path).definitions["x"] == "10 + 1e-05"


@pytest.mark.parametrize(
    "source",
    [
        "from options import *\nvalue = 'a' if SCHEME == 'mw' and not LOOP else 'b'",
        "from . import options as O\nif O.LOOP: value = 'b'\nelif O.SCHEME in ('mw', 'x'): value = 'a'",
        "from edited.options import NAMES\nvalue = NAMES['first']",
        "import options\nvalue = options.NAMES.get('second', 'A'.lower())",
        "try:\n  from options import MISSING as value\nexcept ImportError:\n  value = 'a'",
        "try:\n  import absent\n  value = 'b'\nexcept ImportError:\n  value = 'a'",
        "import options\ntry:\n  value = options.MISSING\nexcept AttributeError:\n  value = 'a'",
        "try:\n  import options\nexcept ImportError:\n  value = 'b'\nelse:\n  value = 'a'",
        "import sys\nvalue = 'a' if sys.version_info[0] > 2 else 'b'",
        "value = 'a'\nif __name__ == '__main__':\n  value = 'b'",
        "empty, letter = '', 'a'\nvalue = f'{empty}' + '{}'.format(empty)\nvalue += '%(k)s' % {'k': letter}",
        "date = 'Date: 2020, (%d)*100' % 1\nvalue = 'a'",
        "parts = []\nparts.append('a')\nvalue = '+'.join(parts)",
    ],
)
def test_constants_and_conditionals_are_evaluated(tmp_path, source):
    options = "SCHEME = 'mw'\nLOOP = False\nNAMES = {'first': 'a'}\n"
    path = copy_toy(tmp_path, options=options, parameters=f"{source}\n{define_parameter('value')}")
    assert load_model(path).definitions["x"] == "a"


@pytest.mark.parametrize(
    "source",
    [
        "open(OUTPUT, 'w').write('x')",
        "with open(OUTPUT, 'w') as file:\n  file.write('x')",
        "import os\nos.mkdir(OUTPUT)",
        "__import__('pathlib').Path(OUTPUT).touch()",
        "def write():\n  open(OUTPUT, 'w')\nwrite()",
        "try:\n  open(OUTPUT, 'w')\nexcept IOError:\n  pass",
        "zp.texname = open(OUTPUT, 'w')",
        "import outside",
        "from .. import outside",
    ],
)
@pytest.mark.parametrize("module", ["particles", "__init__"])
def test_statement_that_would_write_a_file_is_ignored(tmp_path, monkeypatch, source, module):
    output = tmp_path / "output"
    (tmp_path / "outside.py").write_text(f"open({str(output)!r}, 'w')\nraise ValueError")
    monkeypatch.syspath_prepend(tmp_path)
    path = copy_toy(tmp_path, **{module: source.replace("OUTPUT", repr(str(output)))})
    assert load_model(path).digest == load_model(TOY).digest
    assert not output.exists() and not (path / "__pycache__").exists()


@pytest.mark.parametrize(
    "source",
    [
        "for name in 'ab': Parameter(name, 'internal', 'real', '1', '')",
        "[Parameter(name, 'internal', 'real', '1', '') for name in 'ab']",
        "import os; " + define_parameter("os.environ['X']"),
        "setattr(MT, 'value', 1.0)",
        "MT.set('value', 1.0)",
        "exec('MT.value = 1.0')",
        "exec 'MT.value = 1.0'",
        "def change(): later.value = 1.0\nlater = MT; change()",
        "import os\nif os.environ: MT.value = 1.0",
        "from elsewhere import Parameter; " + define_parameter("'1'"),
        "raise ValueError('unsupported scheme')",
        define_parameter("undefined"),
        define_parameter("'1'", name="MT"),
        "Parameter('x', 'external', 'real', 1j, '', 'TOY', [9])",
        "Parameter('x', 'external', 'real', 1.0, '')",
        "x = (",
    ],
)
def test_unsupported_code_is_refused_with_file_and_line(tmp_path, source):
    path = copy_toy(tmp_path, parameters=source)
    line_count = len((path / "parameters.py").read_text().splitlines())
    with pytest.raises(ModelError, match=rf"parameters\.py, line {line_count}:"):
        load_model(path)


def test_value_that_depends_on_a_skipped_exception_is_unknown(tmp_path):
    source = "try:\n  open('options')\n  value = 'a'\nexcept IOError:\n  value = 'b'\n"
    with pytest.raises(ModelError, match="cannot be evaluated statically"):
        load_model(copy_toy(tmp_path, parameters=source + define_parameter("value")))


def test_ghosts_goldstones_and_counter_terms_are_dropped(tmp_path):
    particles = [
        define_particle(82, "ghg", "ghg~", spin=-1),
        define_particle(9000250, "G0", options="goldstone=True"),
        define_particle(9000251, "G+", "G-", options="GoldstoneBoson=True"),
    ]
    vertex = "Vertex('v', [P.{0}, P.{0}.anti(), P.g], ['1'], [L.vector], {{(0, 0): C.gluon}})\n"
    path = copy_toy(
        tmp_path,
        particles="".join(f"p{index} = {source}" for index, source in enumerate(particles))
        + "import CT_parameters\ng.counterterm = {(1, 0, 0): CT_parameters.delta.value}\n",
        vertices=vertex.format("p0") + vertex.format("p2"),
        CT_parameters="from object_library import *\ndelta = CTParameter('delta', 'real', value={0: 'G'})",
        CT_vertices="def (",
        __init__="import vertices, CT_vertices\nall_CTvertices = CT_vertices.all_CTvertices\n",
    )
    assert load_model(path).digest == load_model(TOY).digest


def test_names_are_madgraphs_and_distinct(tmp_path):
    definitions = [(15, "tau-", "tau+"), (1000006, "su3", "su3~"), (8, "T", "T~"), (35, "H0"), (99, "h2")]
    model = load_model(copy_toy(tmp_path, particles="".join(define_particle(*each) for each in definitions)))
    names = [model.get_particle(pdg).name for pdg in (-15, -1000006, 6, 8, -8, 35, 99)]
    assert names == ["ta+", "t1~", "t", "t_8", "t~_8", "h0", "h2"]
    assert model.aliases == {"tau-": 15, "tau+": -15, "su3": 1000006, "su3~": -1000006, "T": 8, "T~": -8}


def test_custom_propagators_are_kept_and_standard_ones_dropped(tmp_path):
    source = """from object_library import Propagator
square = "P('mu', id) * P('mu', id)"
g.propagator = Propagator('V2', '-1 * Metric(1, 2)', square)
s3.propagator = {0: Propagator('unitary', 'yS', square + '**2'), 1: Propagator('Feynman', '2')}
"""
    model = load_model(copy_toy(tmp_path, particles=source))
    assert model.get_particle(21).propagator is None
    assert model.get_particle(-9000002).propagator == ("yS", "P('mu', id) * P('mu', id)**2")


def test_form_factors_and_unsupported_spins_are_kept(tmp_path):
    path = copy_toy(
        tmp_path,
        particles="graviton = " + define_particle(39, "y", spin=5),
        form_factors="from object_library import FormFactor\nF = FormFactor('F', 'real', '1 + P(-1,1)*P(-1,2)')",
        lorentz="import form_factors\nnew = Lorentz('new', [1, 1, 5], 'F*P(-1,1)', formfactors=[form_factors.F])",
        vertices="Vertex('v', [P.s3_bar, P.s3, P.graviton], ['1'], [L.new], {(0, 0): [C.gluon, C.yukawa]})",
    )
    vertex = load_model(path).vertices[-1]
    assert vertex.particles == (-9000002, 9000002, 39)
    assert vertex.terms == tuple(
        VertexTerm("1", "(1 + P(-1001,1)*P(-1001,2))*P(-1,1)", name) for name in ("gluon", "yukawa")
    )


def test_undeclared_orders_have_the_default_hierarchy(tmp_path):
    path = copy_toy(tmp_path)
    (path / "coupling_orders.py").unlink()
    assert {order.hierarchy for order in load_model(path).orders.values()} == {1}
    couplings = path / "couplings.py"
    couplings.write_text(couplings.read_text().replace('"BSM"', '"QED"').replace('"NP"', '"QED"'))
    assert load_model(path).orders == {"QCD": CouplingOrder(1), "QED": CouplingOrder(2)}


def test_strong_coupling_is_renamed(tmp_path):
    source = copy_toy(tmp_path) / "parameters.py"
    source.write_text(source.read_text().replace("aS", "alphaS"))
    model = load_model(source.parent)
    assert "alphaS" not in model.parameters and model.build_evaluator({"aS": 0.0})("G") == 0


NESTED_FUNCTIONS = "from object_library import Function\nFunction('f0', 'z', 'z')\n" + "".join(
    f"Function('f{level + 1}', ('z',), 'f{level}(z) + f{level}(z)')\n" for level in range(40)
)
NESTED_LISTS = "a = b = 0\n" + "a = (a, a)\nb = (b, b)\n" * 60


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("text = 'x' * 10000000000", "exceed the limit"),
        ("text = 'x'\n" + "text = text + text\n" * 60, "exceed the limit"),
        ("text = 'xx'\n" + "text = text.replace('x', text)\n" * 9, "exceed the limit"),
        ("text = '%9999999999d' % 1", "format field"),
        ("text = '%(key).9999999999f' % {'key': 1}", "format field"),
        ("text = '{:x>9999999999}'.format(1)", "format field"),
        ("text = '{:{}}'.format(1, 9999999999)", "format field"),
        (define_parameter("9**9**9**9"), "fails"),
        (NESTED_LISTS + define_parameter("str(a == b)"), "cannot be evaluated"),
        (NESTED_LISTS + define_parameter("'%s' % [a]"), "cannot be evaluated"),
        ("x = " + "[" * 5000 + "]" * 5000, "cannot be parsed"),
        ("x = 1" + " + 1" * 2000, "nested too deeply"),
        (define_parameter("'y'") + define_parameter("'2*x'", "y"), "circular: . -> . -> ."),
        ("".join(define_parameter(f"'x{n + 1}'", f"x{n}") for n in range(70)), "64 levels"),
        (NESTED_FUNCTIONS + define_parameter("'f40(1)'"), "expand to more than"),
    ],
    ids=range(15),
)
def test_input_past_a_limit_is_refused_quickly(tmp_path, source, message):
    path, start = copy_toy(tmp_path, parameters=source), time.process_time()
    with pytest.raises(ModelError, match=message):
        load_model(path)
    assert time.process_time() - start < 2


def test_oversized_or_missing_file_is_refused(tmp_path):
    path = copy_toy(tmp_path)
    with (path / "vertices.py").open("ab") as file:
        file.truncate(MAX_FILE_BYTES + 1)
    with pytest.raises(ModelError, match="32 MiB"):
        load_model(path)
    (path / "vertices.py").unlink()
    with pytest.raises(ModelError, match=r"no vertices\.py"):
        load_model(path)


@settings(max_examples=80, deadline=None, derandomize=True, database=None)
@given(st.sampled_from(sorted(path.name for path in TOY.iterdir() if path.is_file())), st.data())
def test_mutated_model_raises_only_model_errors(filename, data):
    with tempfile.TemporaryDirectory() as directory:
        source = copy_toy(Path(directory)) / filename
        source.write_text(data.draw(mutate_text(source.read_text(), SOURCE_TOKENS)))
        exercise_model(f"{source.parent}-no_eft")
