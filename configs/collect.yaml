# From the checkout: torch-ope collect --config configs/collect.yaml
env: CartPole-v1
policies:
  - torch_ope/demo/run
stochastic: true
steps: 40000
out: out/cartpole.npz
