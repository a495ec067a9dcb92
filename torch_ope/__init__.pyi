# The public names. `__init__.py` reads this file, and imports each on first use.

from .comparison.files import load_comparison as load_comparison
from .comparison.results import Comparison as Comparison
from .comparison.sweep import compare as compare
from .comparison.table import print_comparison as print_comparison
from .data.sources import load_log as load_log
from .data.storage import save_log as save_log
from .data.transitions import Transitions as Transitions
from .errors import InputError as InputError
from .features.learned import LearnedFeatures as LearnedFeatures
from .features.learned import load_features as load_features
from .features.learned import save_features as save_features
from .features.protocol import FeatureMap as FeatureMap
from .features.protocol import StateFeatureMap as StateFeatureMap
from .jobs.callback import EstimateCallback as EstimateCallback
from .jobs.checks import check_features as check_features
from .jobs.checks import check_policy as check_policy
from .jobs.inspection import inspect as inspect
from .jobs.monitor import Monitor as Monitor
from .jobs.offline import collect as collect
from .jobs.offline import evaluate as evaluate
from .jobs.offline import train as train
from .jobs.watching import watch as watch
from .linear.certificate import Certificate as Certificate
from .linear.certificate import certify as certify
from .linear.fit import RidgeFit as RidgeFit
from .linear.moments import Moments as Moments
from .linear.ridge import RidgeEmbedding as RidgeEmbedding
from .linear.theory.dual_dice import dual_dice as dual_dice
from .linear.theory.fqi import fitted_q_iteration as fitted_q_iteration
from .linear.theory.inhomogeneous import inhomogeneous_fit as inhomogeneous_fit
from .linear.theory.mdp import LinearMdp as LinearMdp
from .linear.theory.mdp import two_state_example as two_state_example
from .linear.theory.rates import error_rates as error_rates
from .policies.loading import load_policies as load_policies
from .policies.protocol import Policy as Policy
from .ranks import distributed as distributed
from .report.folder import save_results as save_results
from .report.results_file import load_results as load_results
from .report.terminal import print_check as print_check
from .report.terminal import print_results as print_results
from .results import PolicyResult as PolicyResult
from .results import Results as Results
from .uncertainty.decisions import check as check
from .uncertainty.decisions import difference as difference

__version__: str
