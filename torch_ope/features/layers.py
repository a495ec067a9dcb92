"""Reading a frozen layer out of an agent."""

from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from torch_ope.errors import InputError
from torch_ope.modules import Frozen, copy_of
from torch_ope.observations import Observations
from torch_ope.policies.formats.sb3.policy import SB3Policy
from torch_ope.policies.target import Target


class _Reached(Exception):
    """Ends a forward pass at the layer that was wanted."""


@dataclass(frozen=True)
class Layer:
    """The input or output of `module` while `route` runs on the observations, and actions if it sees them."""

    route: Frozen
    module: nn.Module
    reads_input: bool
    sees_actions: bool

    def __call__(self, *sample: Observations) -> Any:
        found = []

        def keep(_: nn.Module, inputs: tuple[Any, ...], output: Any = None) -> None:
            found.append(inputs[0] if self.reads_input else output)
            raise _Reached

        register = (
            self.module.register_forward_pre_hook if self.reads_input else self.module.register_forward_hook
        )
        with self.route.lock, register(keep), suppress(_Reached):
            self.route(*(sample if self.sees_actions else sample[:1]))
        return found[0] if found else None


def _modules_run(route: Frozen, inputs: tuple[Observations, ...], network: nn.Module) -> list[nn.Module]:
    """The parts of `network` that `route` calls, in the order in which they finish."""
    called: list[nn.Module] = []
    with ExitStack() as hooks:
        for module in network.modules():
            hooks.enter_context(module.register_forward_hook(lambda module, *_: called.append(module)))
        route(*inputs)
    return called


def _with_layers(target: Target) -> nn.Module:
    if not isinstance(target.policy, nn.Module):
        raise InputError(target.source, "it has no layers to read", "Pass a network of your own as features")
    return target.policy


def untrained(target: Target) -> Target:
    """A copy whose layers have new random weights. It keeps its normaliser."""
    policy = copy_of(_with_layers(target))
    for module in policy.modules():
        getattr(module, "reset_parameters", lambda: None)()
    return replace(target, policy=policy)


def agent_layer(
    target: Target,
    name: str | None,
    observations: Observations,
    actions: Tensor | None,
    *,
    actor: bool = False,
) -> Layer:
    """The output of the module called `name`; with no name, what the agent's last linear layer reads.

    The sample of `observations` and `actions` shows which of the agent's networks runs that module. With no
    `actions`, a critic that needs them is passed over for the actor. With `actor`, any critic is.
    """
    network = head = policy = _with_layers(target)
    routes: list[tuple[Frozen, tuple[Observations, ...]]] = [(Frozen(policy, target.source), (observations,))]
    if isinstance(policy, SB3Policy) and not actor:
        network, head = policy.agent, policy.agent.get_submodule(policy.head)
        routes.append((Frozen(policy, target.source, policy.state_critic), (observations,)))
        if actions is not None:
            routes.append((Frozen(policy, target.source, policy.action_critic), (observations, actions)))
        else:
            head = getattr(network, "actor", head)

    names = {module: path for path, module in network.named_modules()}
    wanted = dict(network.named_modules(remove_duplicate=False)).get(name) if name else None
    head_layers = {module for module in head.modules() if isinstance(module, nn.Linear)}
    available: list[str] = []
    for route, inputs in routes:
        sees_actions = len(inputs) == 2
        called = _modules_run(route, inputs, network)
        linear = [module for module in called if module in head_layers]
        if name is None and linear:
            return Layer(route, linear[-1], True, sees_actions)
        if wanted is not None and wanted in called:
            return Layer(route, wanted, False, sees_actions)
        available += [names[module] for module in called if names[module]]
    cause = "it runs no nn.Linear layer" if name is None else f"it runs no layer called '{name}'"
    choices = ", ".join(dict.fromkeys(available))
    remedy = f"Use agent:LAYER with one of {choices}" if choices else "Use --features learned"
    raise InputError(target.source, cause, remedy)
