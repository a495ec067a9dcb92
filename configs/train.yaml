# After configs/collect.yaml: torch-ope train --config configs/train.yaml
data: out/cartpole.npz
policies:
  - torch_ope/demo/run
stochastic: true
effort: default
objective: td
out: out/cartpole-features
