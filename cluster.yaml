# A Ray autoscaler file for AWS: a CPU head, and spot workers that have four GPUs or none. See docs/clusters.md.
# Run `ray up` from the root of this checkout, which is copied to each node and installed there.
cluster_name: autonode
max_workers: 3
idle_timeout_minutes: 5
auth_mode: token

provider:
  type: aws
  region: us-west-2
  use_internal_ips: true  # reach the head from inside the VPC, through a VPN or a bastion

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # runs the driver, and no trials
    node_config:
      InstanceType: m6i.2xlarge
      # Replace the three ids. Without a security group, Ray creates one that opens port 22 to the internet.
      NetworkInterfaces: &network
        - DeviceIndex: 0
          AssociatePublicIpAddress: false
          SubnetId: subnet-REPLACE  # private, with a NAT gateway for the installation
          Groups: [sg-REPLACE]  # allows all traffic from itself, and SSH from your own network only
      ImageId: &image ami-REPLACE  # with conda, glibc 2.28 or later and NVIDIA driver 580 or later
      BlockDeviceMappings: &disk
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200}}
  # Both worker types scale from zero. Remove `InstanceMarketOptions` for on-demand instances.
  gpu_worker:
    min_workers: 0
    max_workers: 2
    resources: {CPU: 48, GPU: 4}
    node_config:
      InstanceType: g5.12xlarge
      NetworkInterfaces: *network
      ImageId: *image
      InstanceMarketOptions: {MarketType: spot}
      BlockDeviceMappings: *disk
  cpu_worker:
    min_workers: 0
    max_workers: 1
    resources: {CPU: 32}
    node_config:
      InstanceType: c6i.8xlarge
      NetworkInterfaces: *network
      ImageId: *image
      InstanceMarketOptions: {MarketType: spot}
      BlockDeviceMappings: *disk

file_mounts:
  ~/autonode: .
cluster_synced_files: []
rsync_exclude: [.git, .venv, mlflow.db, mlruns, runs]

setup_commands:
  - test -d ~/venv || conda create --yes --prefix ~/venv python=3.14
  - ~/venv/bin/pip install --constraint ~/autonode/constraints.txt ~/autonode "ray[default]" boto3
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
