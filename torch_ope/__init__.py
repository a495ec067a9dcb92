"""Estimate what each RL checkpoint would earn, from logged transitions alone."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.3.0"

if TYPE_CHECKING:
    from torch_ope.comparison.files import load_comparison as load_comparison
    from torch_ope.comparison.results import Comparison as Comparison
    from torch_ope.comparison.sweep import compare as compare
    from torch_ope.comparison.table import print_comparison as print_comparison
    from torch_ope.data.sources import load_log as load_log
    from torch_ope.data.storage import save_log as save_log
    from torch_ope.data.transitions import Transitions as Transitions
    from torch_ope.errors import InputError as InputError
    from torch_ope.features.learned import LearnedFeatures as LearnedFeatures
    from torch_ope.features.learned import load_features as load_features
    from torch_ope.features.learned import save_features as save_features
    from torch_ope.features.protocol import FeatureMap as FeatureMap
    from torch_ope.features.protocol import StateFeatureMap as StateFeatureMap
    from torch_ope.jobs.callback import EstimateCallback as EstimateCallback
    from torch_ope.jobs.checks import check_features as check_features
    from torch_ope.jobs.checks import check_policy as check_policy
    from torch_ope.jobs.inspection import inspect as inspect
    from torch_ope.jobs.monitor import Monitor as Monitor
    from torch_ope.jobs.offline import collect as collect
    from torch_ope.jobs.offline import evaluate as evaluate
    from torch_ope.jobs.offline import train as train
    from torch_ope.jobs.watching import watch as watch
    from torch_ope.linear.certificate import Certificate as Certificate
    from torch_ope.linear.certificate import certify as certify
    from torch_ope.linear.fit import RidgeFit as RidgeFit
    from torch_ope.linear.moments import Moments as Moments
    from torch_ope.linear.ridge import RidgeEmbedding as RidgeEmbedding
    from torch_ope.linear.theory.dual_dice import dual_dice as dual_dice
    from torch_ope.linear.theory.fqi import fitted_q_iteration as fitted_q_iteration
    from torch_ope.linear.theory.inhomogeneous import inhomogeneous_fit as inhomogeneous_fit
    from torch_ope.linear.theory.mdp import LinearMdp as LinearMdp
    from torch_ope.linear.theory.mdp import two_state_example as two_state_example
    from torch_ope.linear.theory.rates import error_rates as error_rates
    from torch_ope.policies.loading import load_policies as load_policies
    from torch_ope.policies.protocol import Policy as Policy
    from torch_ope.ranks import distributed as distributed
    from torch_ope.report.folder import save_results as save_results
    from torch_ope.report.results_file import load_results as load_results
    from torch_ope.report.terminal import print_check as print_check
    from torch_ope.report.terminal import print_results as print_results
    from torch_ope.results import PolicyResult as PolicyResult
    from torch_ope.results import Results as Results
    from torch_ope.uncertainty.decisions import check as check
    from torch_ope.uncertainty.decisions import difference as difference

# Names load on first use, so that `torch-ope --help` does not wait for torch.
_HOMES = {
    "Certificate": "linear.certificate",
    "Comparison": "comparison.results",
    "EstimateCallback": "jobs.callback",
    "FeatureMap": "features.protocol",
    "InputError": "errors",
    "LearnedFeatures": "features.learned",
    "LinearMdp": "linear.theory.mdp",
    "Moments": "linear.moments",
    "Monitor": "jobs.monitor",
    "Policy": "policies.protocol",
    "PolicyResult": "results",
    "Results": "results",
    "RidgeEmbedding": "linear.ridge",
    "RidgeFit": "linear.fit",
    "StateFeatureMap": "features.protocol",
    "Transitions": "data.transitions",
    "certify": "linear.certificate",
    "check": "uncertainty.decisions",
    "check_features": "jobs.checks",
    "check_policy": "jobs.checks",
    "collect": "jobs.offline",
    "compare": "comparison.sweep",
    "difference": "uncertainty.decisions",
    "distributed": "ranks",
    "dual_dice": "linear.theory.dual_dice",
    "error_rates": "linear.theory.rates",
    "evaluate": "jobs.offline",
    "fitted_q_iteration": "linear.theory.fqi",
    "inhomogeneous_fit": "linear.theory.inhomogeneous",
    "inspect": "jobs.inspection",
    "load_comparison": "comparison.files",
    "load_features": "features.learned",
    "load_log": "data.sources",
    "load_policies": "policies.loading",
    "load_results": "report.results_file",
    "print_check": "report.terminal",
    "print_comparison": "comparison.table",
    "print_results": "report.terminal",
    "save_features": "features.learned",
    "save_log": "data.storage",
    "save_results": "report.folder",
    "train": "jobs.offline",
    "two_state_example": "linear.theory.mdp",
    "watch": "jobs.watching",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
