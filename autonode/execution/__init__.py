"""Run the planner's jobs on Ray. `scheduler`, `worker_pool`, `messages` and `resources` do not import Ray."""
