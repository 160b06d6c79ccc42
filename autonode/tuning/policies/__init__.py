"""The search policy: which fit runs next, and for how long.

Data flows one way. `planner` queries the policy modules (`baseline`, `exploration`, `promotion`, `refit`, `retention`,
`stopping`, `time_budget`), which read `state.SearchState` and `config.PolicyConfig` and change nothing. It then applies
their decisions through `transitions`, the only module that changes trials, saves them and logs why.
"""
