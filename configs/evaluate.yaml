# After configs/collect.yaml: torch-ope evaluate --config configs/evaluate.yaml
data: out/cartpole.npz
policies:
  - {path: torch_ope/demo/run, stochastic: true}
  - {path: torch_ope/demo/run/rl_model_16384_steps.zip, name: final-exploring, epsilon: 0.5}
gamma: 0.99
rollouts: 50
out: out/cartpole
