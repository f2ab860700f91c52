# lazy-loader reads this stub at run time: each name below is imported on first use.

from .amplitudes.amplitude import matrix_element as matrix_element
from .amplitudes.external import ExternalAmplitude as ExternalAmplitude
from .api.generate import generate as generate
from .api.generate import generate_file as generate_file
from .api.merge import merge as merge
from .api.prepare import CrossSection as CrossSection
from .api.prepare import cross_section as cross_section
from .api.prepare import prepare as prepare
from .api.surrogates import export as export
from .api.surrogates import fit as fit
from .dipoles.dipoles import dipoles as dipoles
from .errors import CardError as CardError
from .errors import FileError as FileError
from .errors import JaxdipError as JaxdipError
from .errors import MissingExtraError as MissingExtraError
from .errors import PdfError as PdfError
from .errors import ProcessError as ProcessError
from .errors import SamplingError as SamplingError
from .errors import Terminated as Terminated
from .formats.events import Events as Events
from .formats.reader import read_events as read_events
from .formats.training import TrainingData as TrainingData
from .formats.writer import write_events as write_events
from .generation.reweighting import reweight as reweight
from .generation.reweighting import score as score
from .integrands.hypercube import integrand as integrand
from .integrands.real import subtracted_integrand as subtracted_integrand
from .models.standard_model import StandardModel as StandardModel
from .phasespace.multichannel import multichannel as multichannel
from .phasespace.rambo import rambo as rambo
from .phasespace.rambo import rambo_inverse as rambo_inverse
from .physics.pdf.member import load_pdf as load_pdf
from .processes.subprocesses import subprocesses as subprocesses
from .sampling.integrate import Integral as Integral
from .sampling.integrate import integrate as integrate
from .sampling.options import FlowOptions as FlowOptions
from .sampling.options import McnnOptions as McnnOptions
from .sampling.options import VegasOptions as VegasOptions
from .sampling.vegas import Vegas as Vegas
from .studies.gradients import cross_section_function as cross_section_function
from .studies.report import report as report
from .training.generator import Generator as Generator
from .unweighting.unweight import unweight as unweight

__version__: str
