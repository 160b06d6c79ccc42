# The configurations from which portfolio.py chooses. Each lists its changes to its family's defaults.
candidates:
  lightgbm:
    - {}
    - {extra_trees: true, num_leaves: 32, feature_fraction: 0.4, min_data_in_leaf: 3, generated_expressions: 40, generated_keys: 48}
    - {extra_trees: true, learning_rate: 0.08, num_leaves: 48, feature_fraction: 0.6, min_data_in_leaf: 3, generated_expressions: 8, generated_keys: 8}
    - {extra_trees: true, learning_rate: 0.05, num_leaves: 32, feature_fraction: 0.3, min_data_in_leaf: 3, generated_keys: 72}
    - {learning_rate: 0.05, num_leaves: 24, feature_fraction: 0.3, min_data_in_leaf: 20, generated_expressions: 24, generated_keys: 24}
    - {extra_trees: true, learning_rate: 0.08, num_leaves: 64, feature_fraction: 0.5, min_data_in_leaf: 3, generated_expressions: 72, generated_keys: 8}
    - {extra_trees: true, learning_rate: 0.06, num_leaves: 8, feature_fraction: 0.4, generated_expressions: 24, generated_keys: 24}
    - {extra_trees: true, learning_rate: 0.08, num_leaves: 128, feature_fraction: 0.8, min_data_in_leaf: 2}
  xgboost:
    - {}
    - {learning_rate: 0.1, max_depth: 4, min_child_weight: 2, subsample: 0.8, generated_expressions: 8, generated_keys: 8}
    - {max_depth: 8, colsample_bylevel: 0.5, colsample_bynode: 0.5, min_child_weight: 3, generated_expressions: 24, generated_keys: 24}
  catboost:
    - {}
    - {learning_rate: 0.1, rsm: 0.3, max_ctr_complexity: 1, l2_leaf_reg: 3, generated_expressions: 24, generated_keys: 24}
    - {learning_rate: 0.15, depth: 8, rsm: 0.4, max_ctr_complexity: 1, l2_leaf_reg: 3, generated_expressions: 8, generated_keys: 8}
  node:
    - {}
    - {generated_expressions: 8, generated_keys: 8}
    - {embedding_dim: 0, depth: 4, groups: 8, weight_decay: 0.03, generated_expressions: 24, generated_keys: 24}
    - {depth: 4, groups: 16, learning_rate: 1.5e-2, batch_size: 128, embedding_dim: 4, frequency_scale: 0.1, linearity: 1.0, dropout: 0.1, weight_decay: 0.05, averaged_checkpoints: 15}
    - {total_trees: 256, depth: 4, tree_dim: 4, groups: 8, learning_rate: 4.5e-2, mixes: 32, linearity: 1.0, frequency_scale: 0.6, weight_decay: 0.03}
  extra_trees:
    - {}
    - {trees: 50, min_samples_leaf: 3, max_features: 0.4, generated_expressions: 8, generated_keys: 8}
  linear:
    - {}
    - {segments: 5, generated_expressions: 24, generated_keys: 24}
  kernel:
    - {}
    - {generated_expressions: 8, generated_keys: 8}
    - {centers: 2000, bandwidth: 1.0, metric_iterations: 3, linearity: 0.0}
    - {metric_iterations: 1, diagonal_weight: 1.0, bandwidth: 4.0, linearity: 1.0, centers: 500}
