# The paper's comparison of feature selectors, on a small NODE. Use it with --families node.
# The first four trials are its four functions; then Optuna samples, with entmax's alpha too.

node:
  choice: [entmax, softmax, gumbel_softmax, sparsemax]
  alpha: {low: 1.1, high: 2, default: 1.5}
  total_trees: 64
  depth: 4
  learning_rate: {low: 3e-3, high: 6e-2, log: true, default: 2e-2}
  starts:
    - {choice: softmax}
    - {choice: gumbel_softmax}
    - {choice: sparsemax}
