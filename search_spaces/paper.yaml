# The grid of Popov, Morozov and Babenko (arXiv 1909.06312), and their spaces for the boosters.
# It needs a long budget. LightGBM and extra trees are not in the paper, so they keep their default spaces.

node:
  # The paper's default is one layer, and its grid is the other three choices.
  layers: {choices: [1, 2, 4, 8], default: 1}
  total_trees: {choices: [1024, 2048], default: 2048}
  depth: {choices: [6, 8], default: 6}
  tree_dim: {choices: [2, 3], default: 3}
  learning_rate: 1e-3
  batch_size: 512
  beta2: 0.998
  head: mean
  groups: 1
  embedding_dim: 0
  mixes: 0
  dropout: 0
  weight_decay: 0
  split_scale: 1
  linearity: 0
  checkpoint_steps: 100
  patience: 5000
  shorten_for_small_tables: false

catboost:
  learning_rate: {low: 6.7379e-3, high: 1, log: true, default: 0.08}  # from e^-5
  random_strength: {low: 1, high: 20, default: 1}
  one_hot_max_size: {low: 0, high: 25, default: 2}
  l2_leaf_reg: {low: 1, high: 10, log: true, default: 3}
  bootstrap_type: Bayesian
  bagging_temperature: {low: 0, high: 1, default: 1}
  leaf_estimation_iterations: {low: 1, high: 10, default: 1}
  depth: 6
  rsm: 1
  border_count: 254
  max_ctr_complexity: 4
  max_rounds: 2048

xgboost:
  learning_rate: {low: 9.1188e-4, high: 1, log: true, default: 0.1}  # from e^-7
  max_depth: {low: 2, high: 10, default: 6}
  subsample: {low: 0.5, high: 1, default: 1}
  colsample_bytree: {low: 0.5, high: 1, default: 1}
  colsample_bylevel: {low: 0.5, high: 1, default: 1}
  colsample_bynode: 1
  min_child_weight: {low: 1.1254e-7, high: 148.41, log: true, default: 1}  # e^-16 to e^5
  reg_alpha: {low: 1.1254e-7, high: 7.3891, log: true, or_zero: true, default: 0}  # e^-16 to e^2
  reg_lambda: {low: 1.1254e-7, high: 7.3891, log: true, or_zero: true, default: 1}
  gamma: {low: 1.1254e-7, high: 7.3891, log: true, or_zero: true, default: 0}
  max_rounds: 2048
