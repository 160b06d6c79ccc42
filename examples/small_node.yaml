# A space for --space. The parameters that it leaves out keep their defaults, and so do the other families.
node:
  total_trees: [32, 64]
  depth: {low: 3, high: 5}
  learning_rate: {low: 5e-3, high: 5e-2, log: true}
