# The default search space. docs/search-spaces.md explains the format and the parameters.
# Each family's `portfolio` runs first, then its defaults and its `starts`, and then Optuna samples.

node:
  layers: {low: 1, high: 3, default: 1}
  total_trees: {low: 64, high: 1024, log: true, default: 256}
  depth: {low: 3, high: 7, default: 6}
  tree_dim: {low: 1, high: 4, default: 2}
  learning_rate: {low: 5e-3, high: 6e-2, log: true, default: 3e-2}
  batch_size: {choices: [128, 256, 512], default: 256}
  beta2: 0.97
  head: linear
  groups: {choices: [2, 4, 8, 16], default: 4}
  embedding_dim: {choices: [0, 4, 8], default: 8}
  frequency_scale: {low: 0.05, high: 1.5, log: true, default: 0.2}
  mixes: {choices: [0, 16, 32], default: 16}
  dropout: {low: 0, high: 0.3, default: 0}
  weight_decay: {low: 1e-3, high: 0.3, log: true, or_zero: true, default: 0}
  split_scale: {low: 0.2, high: 1, default: 0.5}
  linearity: {choices: [0, 0.5, 1], default: 0.5}
  choice: entmax
  alpha: 1.5
  loss: cross_entropy
  link: softmax
  label_smoothing: 0
  components: {low: 1, high: 5, default: 3}
  checkpoint_steps: 50
  averaged_checkpoints: [5, 15]
  patience: [300, 600]
  max_steps: 1000000
  shorten_for_small_tables: true
  generated_expressions: {choices: [0, 8, 24], default: 0}
  generated_keys: {choices: [0, 8, 24], default: 0}
  portfolio:
    - {}
    - {depth: 4, tree_dim: 4, groups: 8, learning_rate: 4.5e-2, mixes: 32, linearity: 1, frequency_scale: 0.6,
       weight_decay: 0.03}
    - {embedding_dim: 0, depth: 4, groups: 8, weight_decay: 0.03, generated_expressions: 24, generated_keys: 24}
    - &regularized {depth: 4, groups: 16, learning_rate: 1.5e-2, batch_size: 128, embedding_dim: 4,
       frequency_scale: 0.1, linearity: 1, dropout: 0.1, weight_decay: 0.05, averaged_checkpoints: 15}
  starts:
    - {generated_expressions: 8, generated_keys: 8}
    - {total_trees: 384, groups: 8, mixes: 32, weight_decay: 0.03, averaged_checkpoints: 15}
    - {total_trees: 1024, groups: 16, mixes: 32, weight_decay: 0.01, averaged_checkpoints: 15, patience: 600}
    - {total_trees: 384, depth: 5, groups: 8, batch_size: 128, frequency_scale: 0.6, averaged_checkpoints: 15,
       patience: 600}
    - {total_trees: 512, depth: 4, tree_dim: 4, groups: 8, learning_rate: 4.5e-2, mixes: 32, linearity: 1,
       averaged_checkpoints: 15}
  small_table_starts:  # NodeClassifier and NodeRegressor use this one too
    - *regularized

lightgbm:
  learning_rate: {low: 5e-3, high: 0.2, log: true, default: 0.06}
  num_leaves: {low: 4, high: 255, log: true, default: 40}
  min_data_in_leaf: {low: 1, high: 100, log: true, default: 10}
  feature_fraction: {low: 0.3, high: 1, default: 0.7}
  bagging_fraction: {low: 0.6, high: 1, default: 1}
  lambda_l1: {low: 1e-4, high: 2, log: true, or_zero: true, default: 0}
  lambda_l2: {low: 1e-4, high: 10, log: true, default: 0.3}
  max_delta_step: 3
  extra_trees: [false, true]
  min_data_per_group: {low: 2, high: 100, log: true, default: 50}
  cat_l2: {low: 0.01, high: 20, log: true, default: 10}
  cat_smooth: {low: 0.01, high: 100, log: true, default: 10}
  max_cat_to_onehot: {low: 4, high: 100, log: true, default: 16}
  max_rounds: 20000
  large_table: {learning_rate: 0.12, num_leaves: 128, min_data_in_leaf: 20, lambda_l2: 5}
  generated_expressions: {choices: [0, 8, 24, 40, 72], default: 0}
  generated_keys: {choices: [0, 8, 24, 48, 72], default: 0}
  portfolio:
    - {}
    - {extra_trees: true, learning_rate: 0.08, num_leaves: 48, feature_fraction: 0.6, min_data_in_leaf: 3,
       generated_expressions: 8, generated_keys: 8}
    - {learning_rate: 0.05, num_leaves: 24, feature_fraction: 0.3, min_data_in_leaf: 20, generated_expressions: 24,
       generated_keys: 24}
    - {extra_trees: true, learning_rate: 0.08, num_leaves: 128, feature_fraction: 0.8, min_data_in_leaf: 2}
  starts:
    - {extra_trees: true, num_leaves: 32, feature_fraction: 0.4, min_data_in_leaf: 3, generated_expressions: 40,
       generated_keys: 48}
    - {extra_trees: true, num_leaves: 8, feature_fraction: 0.4, generated_expressions: 24, generated_keys: 24}
    - {learning_rate: 0.03, num_leaves: 100, feature_fraction: 0.5, min_data_in_leaf: 4}

xgboost:
  learning_rate: {low: 5e-3, high: 0.2, log: true, default: 0.08}
  max_depth: {low: 3, high: 12, default: 7}
  min_child_weight: {low: 1e-3, high: 10, log: true, default: 1}
  subsample: {low: 0.6, high: 1, default: 0.9}
  colsample_bylevel: {low: 0.4, high: 1, default: 0.8}
  colsample_bynode: {low: 0.4, high: 1, default: 0.7}
  reg_alpha: {low: 1e-4, high: 5, log: true, or_zero: true, default: 0}
  reg_lambda: {low: 1e-3, high: 10, log: true, default: 1}
  max_cat_to_onehot: {low: 4, high: 100, log: true, default: 50}
  max_bin: 256
  max_rounds: 20000
  large_table: {learning_rate: 0.12, max_depth: 8}
  generated_expressions: {choices: [0, 8, 24, 40, 72], default: 0}
  generated_keys: {choices: [0, 8, 24, 48, 72], default: 0}
  portfolio:
    - {learning_rate: 0.1, max_depth: 4, min_child_weight: 2, subsample: 0.8, generated_expressions: 8,
       generated_keys: 8}
  starts:
    - {learning_rate: 0.04, max_depth: 4, min_child_weight: 2, subsample: 0.8}
    - {learning_rate: 0.03, max_depth: 10, min_child_weight: 2, subsample: 0.8, colsample_bynode: 0.5}

catboost:
  learning_rate: {low: 0.01, high: 0.4, log: true, default: 0.12}
  depth: {low: 4, high: 8, default: 6}
  l2_leaf_reg: {low: 1e-2, high: 10, log: true, default: 1}
  random_strength: {low: 0, high: 2, default: 1}
  rsm: {low: 0.3, high: 1, default: 0.6}
  leaf_estimation_iterations: {low: 1, high: 10, log: true, default: 1}
  one_hot_max_size: {low: 2, high: 100, log: true, default: 50}
  max_ctr_complexity: {low: 1, high: 4, default: 2}
  border_count: [128, 254]
  bootstrap_type: MVS
  bagging_temperature: 1
  max_rounds: 20000
  large_table: {learning_rate: 0.2, max_ctr_complexity: 1}
  generated_expressions: {choices: [0, 8, 24], default: 0}
  generated_keys: {choices: [0, 8, 24], default: 0}
  portfolio:
    - {learning_rate: 0.1, rsm: 0.3, max_ctr_complexity: 1, l2_leaf_reg: 3, generated_expressions: 24,
       generated_keys: 24}
  starts:
    - {learning_rate: 0.06, depth: 8, l2_leaf_reg: 3, max_ctr_complexity: 3}
    - {learning_rate: 0.03, depth: 5, l2_leaf_reg: 3, one_hot_max_size: 4, border_count: 254}

extra_trees:
  trees: 80
  max_features: {low: 0.1, high: 1, default: 0.5}
  min_samples_leaf: {low: 1, high: 20, log: true, default: 1}
  generated_expressions: {choices: [0, 8, 24], default: 0}
  generated_keys: {choices: [0, 8, 24], default: 0}
  starts:
    - {min_samples_leaf: 3, max_features: 0.4, generated_expressions: 8, generated_keys: 8}
    - {max_features: 0.9}

linear:
  segments: {choices: [1, 5, 10], default: 10}
  smoothness: {low: 0.1, high: 30, log: true, default: 1}
  linearity: {choices: [0, 0.5, 1], default: 0.5}
  generated_expressions: {choices: [0, 8, 24, 40, 72], default: 0}
  generated_keys: {choices: [0, 8, 24, 48, 72], default: 0}
  portfolio:
    - {segments: 5, generated_expressions: 24, generated_keys: 24}

kernel:
  centers: {choices: [500, 1000, 2000], default: 1000}
  bandwidth: {low: 0.3, high: 10, log: true, default: 2}
  metric_iterations: {low: 0, high: 4, default: 2}
  diagonal_weight: {low: 0, high: 1, default: 0.5}
  linearity: {choices: [0, 0.5, 1], default: 0.5}
  generated_expressions: {choices: [0, 8, 24], default: 0}
  generated_keys: {choices: [0, 8, 24], default: 0}
  portfolio:
    - {metric_iterations: 1, diagonal_weight: 1, bandwidth: 4, linearity: 1, centers: 500}
    - {}
    - {generated_expressions: 8, generated_keys: 8}
