# A Ray autoscaler file for on-premises machines, reached by SSH. Set their private addresses and your user.
# Run `ray up examples/on_premises.yaml` from the root of this checkout. Each machine needs Python 3.14.
# Ray listens on those addresses, so keep them behind a firewall.
cluster_name: autonode
auth_mode: token

provider:
  type: local
  head_ip: 10.0.0.10
  worker_ips: [10.0.0.11, 10.0.0.12]

auth:
  ssh_user: ubuntu

min_workers: 2
max_workers: 2

file_mounts:
  ~/autonode: .
cluster_synced_files: []
rsync_exclude: [.git, .venv, mlflow.db, mlruns, runs]

setup_commands:
  - test -d ~/venv || python3.14 -m venv ~/venv
  - ~/venv/bin/pip install --constraint ~/autonode/constraints.txt ~/autonode "ray[default]"
  - grep -q venv/bin ~/.bashrc || echo 'export PATH="$HOME/venv/bin:$PATH"' >> ~/.bashrc
head_setup_commands: []
worker_setup_commands: []

head_start_ray_commands:
  - ray stop
  - >-
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
