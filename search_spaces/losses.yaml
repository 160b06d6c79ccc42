# NODE's other losses and links for classes, around its default sizes. Use it with --families node.
# A sparse link gives exact zeros, which log loss penalizes, so compare on --metric brier or accuracy.

node:
  loss: [cross_entropy, brier]
  link: [softmax, entmax, sparsemax]
  label_smoothing: {low: 1e-3, high: 0.2, log: true, or_zero: true, default: 0}
  learning_rate: {low: 5e-3, high: 6e-2, log: true, default: 3e-2}
  starts:
    - {loss: brier}
    - {link: entmax}
    - {link: sparsemax}
    - {label_smoothing: 0.05}
