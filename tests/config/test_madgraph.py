"""The conversion of MadGraph's cards. The expected values follow MadGraph's definitions of its parameters."""

import re
import shlex
import shutil
import tomllib
from pathlib import Path

import pytest
from typer.testing import CliRunner

import jaxdip
from jaxdip.cli.main import app
from jaxdip.config.card import flatten_table
from jaxdip.config.madgraph.conversion import convert_cards
from jaxdip.config.madgraph.names import suggest_card_key
from jaxdip.config.madgraph.run_card import DEFAULTS
from tests.models.ufo_files import TOY

TUTORIAL = Path(__file__).parents[2] / "docs" / "tutorials" / "madgraph.md"
FOUR_FLAVOURS, FIVE_FLAVOURS = "g u d c s u~ d~ c~ s~", "g u d c s b u~ d~ c~ s~ b~"
DIJET = "generate p p > j j\n"
NO_CUTS = DIJET + "set no_parton_cut\n"
DISABLED_CUTS = {"jet_pt": 0, "jet_dr": 0, "dilepton_mass": 0}
COMMON_CUTS = {"max_jet_flavour": 4, "bwcutoff": 15, "cut_decays": False}


@pytest.fixture(autouse=True)
def in_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def convert_texts(proc, run=None, param=None, customize=None, overrides=()):
    """Return the parsed TOML card, and the notes as one string."""
    texts = {"proc.dat": proc, "run.dat": run, "param.dat": param, "customize.dat": customize}
    for name, text in texts.items():
        Path(name).write_bytes((text or "").encode())
    conversion = convert_cards(
        *(None if text is None else Path(name) for name, text in texts.items()), overrides
    )
    return tomllib.loads(conversion.to_toml()), "\n".join(conversion.notes)


def format_commands(assignments):
    return "".join(f"set {each}\n" for each in assignments.split(";"))


def test_tutorial():
    proc, run, session, *_ = re.findall(
        r"^```text\n(.*?)^```", TUTORIAL.read_text(), re.DOTALL | re.MULTILINE
    )
    (card,) = re.findall(r"^```toml\n(.*?)^```", TUTORIAL.read_text(), re.DOTALL | re.MULTILINE)
    Path("proc_card.dat").write_text(proc)
    Path("run_card.dat").write_text(run)
    command, _, expected_output = session.partition("\n")
    assert CliRunner().invoke(app, shlex.split(command)[2:]).output == expected_output
    assert tomllib.loads(Path("ttbar.toml").read_text()) == tomllib.loads(card)


def test_output_is_replaced_only_with_force_and_on_success():
    Path("proc.dat").write_text(DIJET)
    Path("card.toml").write_text("previous")
    assert isinstance(CliRunner().invoke(app, ["convert", "proc.dat"]).exception, jaxdip.FileError)
    refused = CliRunner().invoke(app, ["convert", "proc.dat", "--force", "--set", "ickkw=1"])
    assert isinstance(refused.exception, jaxdip.CardError) and Path("card.toml").read_text() == "previous"
    assert CliRunner().invoke(app, ["convert", "proc.dat", "--force"]).exit_code == 0
    assert tomllib.loads(Path("card.toml").read_text())["process"] == "p p > j j"


def test_spelling_makes_no_difference():
    clean = convert_texts(
        "import model sm-no_b_mass\ndefine q = u d\ngenerate p p > z q QED=1 @1\nlaunch\nset ptl 30",
        "1000 = ptj\nTrue = cut_decays\n6800 = ebeam1\n6800 = ebeam2\n{6: 50} = pt_min_pdg",
    )
    untidy = convert_texts(
        "\ufeff# größe\r\nset nb_core 4\r\nIMPORT  Model\tSM-no_b_mass --modelname ; DEFINE Q U D # quarks\r\n"
        "Generate p p > \\\r\n\tz Q @1 QED=1 --no_warning=duplicate\r\noutput x -nojpeg\r\nLAUNCH\r\n0\r\n"
        "SET run_card PTL = 3D1\r\ndone",
        "\ufeff 1d3\t= PTJ ! a = b\r\n# 5 = ptb\r\n.TRUE.=Cut_Decays\r\n6.8k = ebeam1 # c\r\n13600/2 = ebeam2\r\n"
        "{ '6' : 5d1 } = pt_min_pdg\r\n  ! comment\r\n",
    )
    assert untidy == clean


@pytest.mark.parametrize(
    ("commands", "expected"),
    [
        ("", FOUR_FLAVOURS),
        ("import model sm-no_b_mass", FIVE_FLAVOURS),
        ("define p = p b b~", FIVE_FLAVOURS),
        ("define p = p b b~; import model sm", FOUR_FLAVOURS),
        ("define p = g u a; import model sm-no_b_mass", "g u b b~"),
        ("import model sm-no_b_mass; define p = p / b b~", FOUR_FLAVOURS),
        ("define p 21 2 -2", "g u u~"),
    ],
)
def test_members_of_the_proton(commands, expected):
    card, _ = convert_texts(f"{commands}\ngenerate p p > t t~")
    assert card["define"] == {"p": expected}
    assert card["cuts"]["max_jet_flavour"] == (5 if "b" in expected else 4)


def test_multiparticle_that_changes_between_lines_is_renamed():
    card, _ = convert_texts(
        "define l = e- mu-; define j_2 = g; generate u u~ > z{L} l e+\n"
        "add process u u~ > z j; define j = j / g; define l = e-\n"
        "add process u u~ > z{L} l e+; add process u u~ > z 2j; define j = g"
    )
    assert card["process"] == ["u u~ > z{L} l e+", "u u~ > z j", "u u~ > z{L} l_2 e+", "u u~ > z 2j_3"]
    assert card["define"] == {"l": "e- mu-", "j": FOUR_FLAVOURS, "l_2": "e-", "j_3": FOUR_FLAVOURS[2:]}


def test_filter_may_follow_a_parenthesised_decay():
    card, _ = convert_texts("generate u u~ > t t~, (t > b e+ ve) / h")
    assert jaxdip.subprocesses(card["process"]) == jaxdip.subprocesses("u u~ > t t~, t > b e+ ve / h")


def test_defaults_depend_on_the_process():
    card, notes = convert_texts("generate p p > e+ e-")
    assert card["beams"] == {"energy": 6500, "pdf": 261000} and card["scales"] == {"mu": "HT/2"}
    assert card["cuts"]["dilepton_mass"] == 0 and card["cuts"]["lepton_pt"] == 10
    assert "embedded" in notes and "clustering scale" in notes and "matching" not in notes

    card, _ = convert_texts("generate e+ e- > mu+ mu-")
    assert card["beams"] == {"energy": 500} and card["cuts"]["lepton_eta"] == 2.5

    card, _ = convert_texts("generate t > b e+ ve")
    assert "beams" not in card and card["cuts"] == COMMON_CUTS

    assert convert_texts("generate p p > j j QCD^2==2")[0]["scales"] == {"mu": "sum(mT)/2"}


def test_default_matching_is_switched_off():
    lines = "generate p p > z; add process p p > z j"
    card, notes = convert_texts(lines)
    cuts = card["cuts"]
    assert (cuts["jet_kt"], cuts["jet_pt"], cuts["mass"]["jet_jet"], cuts["jet_dr"]) == (30, 30, 30, 0)
    assert "No matching" in notes
    for card, notes in (convert_texts(lines, "0 = ickkw"), convert_texts(lines.replace("z j", "z a"))):
        assert "jet_kt" not in card["cuts"] and "No matching" not in notes


@pytest.mark.parametrize(
    ("assignments", "expected"),
    [
        (
            "ptj 30; ptjmax 90; etajmin 1; etaj 4",
            {"jet_pt": 30, "pt.jet": [0, 90], "abs_rapidity.jet": 1, "jet_y": 4},
        ),
        ("ptb 10; etab 2.5; eb 5", {"pt.b": 10, "abs_rapidity.b": [0, 2.5], "energy.b": 5}),
        ("ptl -1; ptjmax 1d5; drllmax 100; etab 1d2", {}),
        ("draj 0.3; dral 0.3", {"photon_dr": 0.3}),
        ("draj 0.3; dral 0.1; drbj 0.2", {"dr.jet_photon": 0.3, "dr.lepton_photon": 0.1, "dr.b_jet": 0.2}),
        ("mmll 4; mmllmax 50; mmjj 120", {"dilepton_mass": [4, 50], "mass.jet_jet": 120}),
        ("mmnl 50; dsqrt_shat 99", {"total_mass.lepton_neutrino": 50, "total_mass.all": 99}),
        ("misset 20; missetmax 80", {"missing_pt": 20, "total_pt.neutrino": [0, 80]}),
        ("ptj1min 50; ptj1max 90; xptj 60; ptl2min 3", {"pt.jet1": [60, 90], "pt.lepton2": 3}),
        ("htjmin 8; ihtmax 9; ht2min 7", {"sum_pt.jet": 8, "sum_pt.b_jet": [0, 9], "sum_pt.jet1_jet2": 7}),
        ("deltaeta 3", {"delta_rapidity.jet1_jet2": 3, "opposite_rapidity.jet1_jet2": 0}),
        (
            "ptllmin 9",
            {
                f"pair_pt.{each}": 9
                for each in ("lepton_antiparticle", "lepton_neutrino", "neutrino_neutrino")
            },
        ),
        (
            "pt_min_pdg {6: 100}; eta_max_pdg {25: 2}; mxx_min_pdg {6: 400, 24: 200};"
            "mxx_only_part_antipart {'default': False, 6: True}",
            {"pt.6": 100, "abs_rapidity.25": [0, 2], "mass.6_antiparticle": 400, "mass.24_24": 200},
        ),
        (
            "ptgmin 15; pta 40; draj 0.4; r0gamma 0.1; xn -2; isoem F",
            {"photon_pt": 15, "isolation_radius": 0.1, "isolation_epsilon": 1}
            | {"isolation_exponent": 2, "isolation_em": False},
        ),
        ("xqcut 10; ptj 20; drjj 0.4; drjl 0.4", {"jet_kt": 10, "jet_pt": 10, "mass.jet_jet": 10}),
        ("xqcut 10; auto_ptj_mjj F; ptj 5; mmjj 100", {"jet_kt": 10, "jet_pt": 5}),
        ("ktdurham 25", {"jet_kt": 25, "jet_kt_radius": 0.4}),
    ],
)
def test_cuts(assignments, expected):
    card, _ = convert_texts(NO_CUTS + format_commands(assignments))
    assert dict(flatten_table(card["cuts"])) == DISABLED_CUTS | COMMON_CUTS | expected


@pytest.mark.parametrize(
    ("assignments", "expected"),
    [
        *(
            (f"dynamical_scale_choice {n}", {"mu": mu})
            for n, mu in ((1, "sum(ET)"), (2, "sum(mT)"), (4, "sqrt(s)"))
        ),
        ("scalefact 0.5", {"mu": "HT/2", "mur_factor": 0.5, "muf_factor": 0.5}),
        ("fixed_scale 80; scalefact 2", {"mu": 80}),
        ("fixed_scale 80; scale 40", {"mur": 40, "muf": 80}),
        ("fixed_ren_scale T; scalefact 2", {"mu": "HT/2", "mur": 91.188, "muf_factor": 2}),
        ("fixed_fac_scale T; dsqrt_q2fact1 10; dsqrt_q2fact2 40", {"mu": "HT/2", "muf": 20}),
    ],
)
def test_scales(assignments, expected):
    assert convert_texts(DIJET + format_commands(assignments))[0]["scales"] == expected


def test_beams():
    card, notes = convert_texts(
        DIJET, "-1 = lpp2\n980 = ebeam1\n900 = ebeam2\nlhapdf = pdlabel\n261000 = lhaid"
    )
    assert card["beams"] == {"energy": [980, 900], "particles": ["p", "p~"], "pdf": 261000}
    assert "The PDF" not in notes
    card, _ = convert_texts("generate e+ e- > j j\n" + format_commands("ilc 250; polbeam2 -80; ktdurham 25"))
    assert card["beams"] == {"energy": 125, "polarisation": [0, -0.8]}
    assert card["cuts"]["durham_y"] == pytest.approx(0.01)


def test_later_inputs_override_earlier_ones():
    card, _ = convert_texts(
        DIJET + format_commands("ptl 2; pta 2; misset 2; mass t 171; wz 2.5; decay 25 Auto; mb default"),
        "".join(f"1 = {name}\n" for name in ("ptj", "ptl", "pta", "misset")) + "PLACEHOLDER = ptb",
        "BLOCK MASS\n 6 170\n 5 4\n 25 126\n 15 1.777\nBLOCK SMINPUTS\n 3 0.13",
        format_commands("run_card pta 3; run_card misset 3; param_card YUKAWA 6 172"),
        ["misset=4", "ptb=0"],
    )
    assert [card["cuts"][key] for key in ("jet_pt", "lepton_pt", "photon_pt", "missing_pt")] == [1, 2, 3, 4]
    assert card["model"]["parameters"] == {"MT": 171, "MH": 126, "WZ": 2.5, "WH": "auto", "ymt": 172}


def test_paths_are_relative_to_the_proc_card():
    shutil.copytree(TOY, "cards/my-model")
    Path("cards/my_run_card.dat").write_text("33 = ptj")
    Path("cards/a_madspin_card.dat").touch()
    Path("cards/a_proc_card.dat").write_text(
        "import model my-model-full\ngenerate p p > j j\nlaunch\nmy_run_card.dat"
    )
    conversion = convert_cards(Path("cards/a_proc_card.dat"))
    assert conversion.table["model"]["name"] == str(Path("cards/my-model-full").absolute())
    assert conversion.table["cuts"]["jet_pt"] == 33
    assert "a_madspin_card.dat" in conversion.notes[-1]


def test_every_parameter_changes_the_card_or_is_named():
    """`base` activates the settings that other parameters depend on."""
    base = {"ptgmin": 5, "xqcut": 0, "fixed_ren_scale": True, "pdlabel": "lhapdf", "ptj1min": 1}
    conditions = {
        **{name: {"xqcut": 9} for name in ("ktscheme", "d", "auto_ptj_mjj")},
        **{name: {"ktdurham": 9} for name in ("dparameter", "pdgs_for_merging_cut")},
        **{name: {"fixed_fac_scale": True} for name in ("dsqrt_q2fact1", "dsqrt_q2fact2")},
        **{name: {"pdlabel": "cteq6l1"} for name in ("pdlabel1", "pdlabel2")},
        "mxx_only_part_antipart": {"mxx_min_pdg": "{6: 1}"},
    }

    def get_outcome(values):
        try:
            return convert_texts("generate p p > z{0} j j", overrides=[f"{k}={v}" for k, v in values.items()])
        except jaxdip.CardError as error:
            return str(error)

    for name in DEFAULTS.keys() - {"nevents", "iseed"}:
        values = base | conditions.get(name, {})
        current = values.get(name, DEFAULTS[name])
        changed = not current if isinstance(current, bool) else "{6: 1}" if isinstance(current, dict) else 2
        outcome = get_outcome(values | {name: changed})
        assert outcome != get_outcome(values) and "the value of" not in outcome, name


@pytest.mark.parametrize(
    ("commands", "expected"),
    [
        ("set ptjj 30", "unknown parameter ptjj = 30 has no effect. Did you mean 'ptj'"),
        ("set pdlabel lhapdf; set lhaid 999999", "lhaid = 999999 is not on LHAPDF_DATA_PATH"),
        ("set param_card mass 24 80.4", "mass 24 80.4` is skipped"),
        ("set mc 1.3", "MC = 1.3 is skipped"),
        ("set as 0.13", "aS = 0.13 becomes 0.118"),
        ("set complex_mass_scheme True", "complex_mass_scheme = True is replaced"),
        ("launch; shower=Pythia8; madspin=OFF", "'shower=Pythia8' is skipped"),
        ("generate p p > t t~", "discards the earlier process lines"),
        ("!touch created; touch created", "is not run"),
    ],
)
def test_notes(commands, expected):
    assert expected in convert_texts(DIJET + commands)[1]
    assert not Path("created").exists()


def test_text_in_a_note_stays_a_comment():
    card, notes = convert_texts(DIJET, '1 = ptj\n"""\x1b\x7f = [model]', overrides=["a\u202e=1\n[beams]"])
    assert card == convert_texts(DIJET, "1 = ptj")[0]
    assert all(line.isprintable() for line in notes.split("\n")) and "\\x1b" in notes


@pytest.mark.parametrize(
    ("proc", "run", "message"),
    [
        (DIJET, "1 = ickkw", "MLM matching.*--set ickkw=0"),
        ("generate p p > t t~ [QCD]", None, r"line 1: .*\[QCD\].*Remove"),
        (DIJET, "PYTHIA8 = parton_shower", "NLO run card"),
        (DIJET, "ptj_bias = bias_module", "biases the sample"),
        (DIJET, "2 = lpp1", "lpp1 = 2"),
        (DIJET + "set pbpb", None, "ion beam"),
        ("generate e+ e- > z h", "-3 = lpp1", "initial-state radiation"),
        ("generate e- p > e- j", None, "beams are not supported"),
        (DIJET + "launch\nmadspin=ON", None, "line 3: MadSpin"),
        (DIJET + "launch\ndecay t > w+ b", None, "MadSpin"),
        ("generate p p > z{0} z{0} j", "3,4 = me_frame", "me_frame"),
        ("generate p p > t t~ j", "30 = ktdurham", "PDG number 6"),
        (DIJET, "100 = mmll\n80 = mmllmax", "mmll = 100 is not below"),
        (DIJET, "#\nxHT = htjmin", "run.dat, line 2: the value of htjmin must be a number, not 'xHT'"),
        (DIJET, "1d999 = ptj", "finite"),
        (DIJET, "1 = ptl\nptj = 30", "value first"),
        (DIJET, "BLOCK MASS", "not a run card"),
        (DIJET + "set mt scan:[170, 175]", None, "is a scan"),
        (DIJET + "set mt auto", None, "only a width"),
        (DIJET + "output a\ngenerate p p > z", None, "second process"),
        (DIJET + "launch\nlaunch", None, "second run"),
        ("genrate p p > z", None, "Did you mean 'generate'"),
        ("define ll = e+ mu+\ngenerate p p > lle-", None, "Separate the particle names"),
        ("import model sm", None, "has no process"),
        ("\0g\0e", None, "UTF-8"),
        pytest.param("\n" * 6000, None, "5000 lines", id="too many lines"),
    ],
)
def test_refusals(proc, run, message):
    with pytest.raises(jaxdip.JaxdipError, match=message):
        convert_texts(proc, run)


def test_frame_of_all_final_legs_is_the_partonic_frame():
    for process, frame in (("z{0} z{0}", "3, 4"), ("z{0} z{0}, z > e+ e-", "[3,4,5,6]"), ("z z j", "3")):
        assert convert_texts(f"generate p p > {process}", f"{frame} = me_frame")[0]["process"].endswith(
            process
        )


def test_suggest_card_key():
    names = ("ptj", "MMJJ", "drjl", "ebeam1", "ptjmax", "jet_pt")
    expected = ["cuts.jet_pt", "cuts.mass.jet_jet", "cuts.dr.jet_lepton", "beams.energy", "cuts.pt.jet", None]
    assert list(map(suggest_card_key, names)) == expected
